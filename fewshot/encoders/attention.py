"""Self-attention over packed sequences: no token attends to padding or to another sequence.

Each class is called with the concatenated queries, keys and values: [tokens, 3H] -> [tokens, H].
"""

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from fewshot.encoders.packing import Packing

# Excludes cuDNN, the default on recent GPUs: it builds a plan for each new shape, and nearly every batch has one.
_DYNAMIC_SHAPE_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# Costs in query-key pairs: of one more attention call, and of copying one token into its bucket and back.
_CPU_CALL_COST = 8_000
_GPU_CALL_COST = 4_000_000
_TOKEN_COPY_COST = 48


def _has_flash_attention(device: torch.device) -> bool:
    """PyTorch's variable-length kernel requires half precision and an Ampere or later GPU."""
    uses_half_precision = device.type == "cuda" and torch.is_autocast_enabled("cuda")
    return uses_half_precision and torch.cuda.get_device_capability(device) >= (8,)


def build_attention(packing: Packing, head_count: int, width: int, dropout: float, bias: Tensor | None) -> Attention:
    """Return the attention for `packing`, which all layers share. `bias` [heads, L, L] is added to the scores."""
    if bias is None and not dropout and width // head_count % 8 == 0 and _has_flash_attention(packing.device):
        return VariableLengthAttention(packing, head_count)
    return BucketedAttention(packing, head_count, dropout, bias)


class VariableLengthAttention:
    """One kernel call without padding. It supports neither dropout nor a bias."""

    dropout = 0.0

    def __init__(self, packing: Packing, head_count: int) -> None:
        self.head_count, self.max_length = head_count, int(packing.lengths.max())
        self.offsets = packing.to_device(np.append(packing.starts, len(packing.sequence_ids)).astype(np.int32))

    def __call__(self, qkv: Tensor) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn  # slow to import, and unused on a CPU

        query, key, value = qkv.view(len(qkv), 3, self.head_count, -1).unbind(1)  # each [tokens, heads, H / heads]
        context: Any = varlen_attn(query, key, value, self.offsets, self.offsets, self.max_length, self.max_length)
        return context.flatten(1)


def _attend_padded(qkv: Tensor, row_count: int, head_count: int, mask: Tensor | None, dropout: float) -> Tensor:
    """Attend within each of `row_count` rows of equal length L: [rows × L, 3H] -> [rows × L, H]."""
    head_width = qkv.shape[1] // 3 // head_count
    query, key, value = qkv.view(row_count, -1, 3, head_count, head_width).transpose(1, 3).unbind(2)
    with sdpa_kernel(_DYNAMIC_SHAPE_BACKENDS) if qkv.is_cuda else nullcontext():
        context = scaled_dot_product_attention(query, key, value, mask, dropout)  # [rows, heads, L, head_width]
    return context.transpose(1, 2).reshape(qkv.shape[0], -1)


class RowAttention:
    """One call for rows that each contain several sequences, which `sequence_ids` [rows, L] distinguishes."""

    def __init__(self, sequence_ids: Tensor, head_count: int, dropout: float, bias: Tensor | None) -> None:
        self.head_count, self.dropout = head_count, dropout
        is_same_sequence = sequence_ids[:, None, :, None] == sequence_ids[:, None, None]  # [rows, 1, L, L]
        self.mask = torch.where(is_same_sequence, 0.0 if bias is None else bias, -torch.inf)

    def __call__(self, qkv: Tensor) -> Tensor:
        self.mask = self.mask.to(qkv.dtype)  # cast once; autocast would cast in every layer
        return _attend_padded(qkv, len(self.mask), self.head_count, self.mask, self.dropout)


def compute_bucket_widths(lengths: np.ndarray, call_cost: int) -> np.ndarray:
    """Return the ascending bucket widths for `lengths` that minimize the padding cost plus `call_cost` per bucket."""
    widths, counts = np.unique(lengths, return_counts=True)
    cumulative_counts = np.concatenate([[0], counts.cumsum()])
    min_costs = np.zeros(len(widths) + 1)  # dynamic programming over prefixes of `widths`
    best_starts = np.zeros(len(widths) + 1, dtype=int)
    for end, width in enumerate(widths.tolist(), 1):
        bucket_sizes = cumulative_counts[end] - cumulative_counts[:end]
        costs = min_costs[:end] + bucket_sizes * width * (width + _TOKEN_COPY_COST) + call_cost
        best_starts[end] = costs.argmin()
        min_costs[end] = costs[best_starts[end]]
    ends = [len(widths)]
    while best_starts[ends[-1]]:
        ends.append(best_starts[ends[-1]])
    return widths[np.array(ends[::-1]) - 1]


class BucketedAttention:
    """One call for each bucket of sequences of similar length, padded to the bucket's width."""

    def __init__(self, packing: Packing, head_count: int, dropout: float, bias: Tensor | None) -> None:
        self.head_count, self.dropout = head_count, dropout
        self.buckets: list[tuple[int, int, Tensor | None]] = []  # sequence count, width and attention mask
        self.token_indices = self.slot_indices = None  # [slots] and [tokens], unless all lengths are equal
        lengths = packing.lengths
        if (lengths == lengths[0]).all():
            self._add_bucket(len(lengths), int(lengths[0]), None, bias)
            return
        widths = compute_bucket_widths(lengths, _CPU_CALL_COST if packing.device.type == "cpu" else _GPU_CALL_COST)
        bucket_indices = np.searchsorted(widths, lengths)
        index_chunks, mask_chunks = [], []
        for index, width in enumerate(widths.tolist()):
            members = np.flatnonzero(bucket_indices == index)
            mask = np.arange(width) < lengths[members, None]  # [members, width], False for padding
            self._add_bucket(len(members), width, None if mask.all() else packing.to_device(mask[:, None, None]), bias)
            index_chunks.append((packing.starts[members, None] + np.arange(width) * mask).ravel())
            mask_chunks.append(mask.ravel())
        token_indices, is_token = np.concatenate(index_chunks), np.concatenate(mask_chunks)
        used_slots = np.flatnonzero(is_token)
        slot_indices = np.empty_like(used_slots)
        slot_indices[token_indices[used_slots]] = used_slots
        self.token_indices, self.slot_indices = packing.to_device(token_indices), packing.to_device(slot_indices)

    def _add_bucket(self, count: int, width: int, mask: Tensor | None, bias: Tensor | None) -> None:
        if bias is not None:
            bias = bias[None, :, :width, :width]
            mask = bias if mask is None else torch.where(mask, bias, -torch.inf)
        self.buckets.append((count, width, mask))

    def __call__(self, qkv: Tensor) -> Tensor:
        slots = qkv if self.token_indices is None else qkv.index_select(0, self.token_indices)
        chunks = slots.split([count * width for count, width, _ in self.buckets]) if len(self.buckets) > 1 else [slots]
        outputs = [
            _attend_padded(chunk, count, self.head_count, mask, self.dropout)
            for (count, _, mask), chunk in zip(self.buckets, chunks, strict=True)
        ]
        context = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return context if self.slot_indices is None else context.index_select(0, self.slot_indices)


Attention = VariableLengthAttention | RowAttention | BucketedAttention
