"""Sequence packing: sequences concatenated into one [tokens, ...] tensor, and the indices that separate them."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor


def copy_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy `array` to `device`. A CUDA copy goes through pinned memory, so it does not block the host."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class Packing:
    """The layout of sequences with the token counts `lengths`. All indices are computed on the host."""

    def __init__(self, lengths: np.ndarray, device: torch.device) -> None:
        self.lengths, self.device = lengths, device
        self.starts = lengths.cumsum() - lengths  # [sequences]
        self.sequence_ids = np.repeat(np.arange(len(lengths)), lengths)  # [tokens]
        self.positions = np.arange(len(self.sequence_ids)) - self.starts[self.sequence_ids]  # [tokens]

    def to_device(self, array: np.ndarray) -> Tensor:
        return copy_to_device(array, self.device)

    @cached_property
    def attention_mask(self) -> np.ndarray:
        """[sequences, max length], False for padding."""
        return np.arange(self.lengths.max()) < self.lengths[:, None]

    @cached_property
    def _padded_indices(self) -> Tensor:
        return self.to_device(np.flatnonzero(self.attention_mask))

    def pad_states(self, states: Tensor) -> Tensor:
        """[tokens, H] -> [sequences, max length, H], zero-padded on the right."""
        zeros = states.new_zeros(self.attention_mask.size, states.shape[1])
        return zeros.index_copy(0, self._padded_indices, states).view(*self.attention_mask.shape, -1)

    def unpad_states(self, states: Tensor) -> Tensor:
        """[sequences, max length, H] -> [tokens, H]."""
        return states.flatten(0, 1).index_select(0, self._padded_indices)

    def pool_states(self, states: Tensor, pooling_indices: np.ndarray | None = None) -> Tensor:
        """[tokens, H] -> [sequences, H]: each sequence's state at `pooling_indices`, or else its mean state."""
        if pooling_indices is not None:
            return states.index_select(0, self.to_device(self.starts + pooling_indices))
        zeros = states.new_zeros(len(self.lengths), states.shape[1])
        return zeros.index_add(0, self.to_device(self.sequence_ids), states) / self.to_device(self.lengths[:, None])
