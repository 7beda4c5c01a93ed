"""Bin-packs sequences into rows of equal width, so that CUDA graphs are captured for only a few batch shapes."""

from bisect import bisect_right

import numpy as np
from torch import Tensor

from fewshot.encoders.packing import Packing

_WIDTH_MULTIPLE = 64  # the attention kernel's tile size


def _assign_start_slots(lengths: np.ndarray, width: int) -> np.ndarray:
    """Return each sequence's first slot. Each row repeatedly takes the longest remaining sequence that fits."""
    pending_indices, pending_lengths = lengths.argsort(kind="stable").tolist(), np.sort(lengths).tolist()
    start_slots, slot = np.empty_like(lengths), 0
    while pending_lengths:
        step = width - slot % width  # to the end of the row
        if fitting_count := bisect_right(pending_lengths, step):
            start_slots[pending_indices.pop(fitting_count - 1)] = slot
            step = pending_lengths.pop(fitting_count - 1)
        slot += step
    return start_slots


def _round_row_count(count: int) -> int:
    """Round up to four significant bits, which adds at most 1/8, and to a multiple of 4."""
    step = max(4, 1 << count.bit_length() >> 4)
    return -(-count // step) * step


class RowLayout:
    """Assigns each token of `packing` to a slot of a [rows, width] matrix. No sequence spans two rows."""

    def __init__(self, packing: Packing) -> None:
        self.width = -(-int(packing.lengths.max()) // _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE
        slots = _assign_start_slots(packing.lengths, self.width)[packing.sequence_ids] + packing.positions  # [tokens]
        sequence_ids = np.full((_round_row_count(int(slots.max()) // self.width + 1), self.width), -1)
        sequence_ids.flat[slots] = packing.sequence_ids
        self.sequence_ids = packing.to_device(sequence_ids)  # [rows, width], -1 for padding
        self._slots = packing.to_device(slots)

    def scatter_states(self, states: Tensor) -> Tensor:
        """[tokens, H] -> [rows × width, H]."""
        return states.new_zeros(self.sequence_ids.numel(), states.shape[1]).index_copy_(0, self._slots, states)

    def gather_states(self, states: Tensor) -> Tensor:
        """[rows × width, H] -> [tokens, H]."""
        return states.index_select(0, self._slots)
