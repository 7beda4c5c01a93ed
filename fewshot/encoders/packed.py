"""The fast path: BERT, DistilBERT, RoBERTa and MPNet as one network whose linear layers process no padding."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, gelu
from torch.utils.checkpoint import checkpoint

from fewshot.encoders.attention import Attention, RowAttention, build_attention
from fewshot.encoders.base import Encoder, PromptInsertion
from fewshot.encoders.cuda_graphs import CudaGraphs
from fewshot.encoders.linear import Linear
from fewshot.encoders.packing import Packing
from fewshot.encoders.rows import RowLayout

_RELATIVE_BUCKET_COUNT = 32
_UINT16_RANGE = 1 << 16


@dataclass(frozen=True)
class EncoderConfig:
    vocabulary_size: int
    max_positions: int
    width: int
    depth: int
    heads: int
    feed_forward_width: int
    epsilon: float
    has_segment_embedding: bool  # whether the first segment's embedding is added to every token
    has_relative_bias: bool  # MPNet's relative position bias


def apply_dropout(states: Tensor, rate: float) -> Tensor:
    """On a CPU, PyTorch's dropout takes 7 ns per element to sample its mask. NumPy's raw bits are 20 times faster."""
    if not rate:
        return states
    if not states.is_cpu:
        return nn.functional.dropout(states, rate)
    seed = torch.randint(1 << 62, (1,)).numpy()  # follows PyTorch's RNG state, also under gradient checkpointing
    samples = np.random.SFC64(seed).random_raw(-(-states.numel() // 4)).view(np.uint16)[: states.numel()]
    threshold = int(rate * _UINT16_RANGE)
    scaled_mask = np.multiply(samples >= threshold, np.float32(_UINT16_RANGE / (_UINT16_RANGE - threshold)))
    return states * torch.from_numpy(scaled_mask).view(states.shape).to(states.dtype)


class TransformerLayer(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.qkv = Linear(config.width, 3 * config.width)
        self.attention_output = Linear(config.width, config.width)
        self.attention_norm = nn.LayerNorm(config.width, config.epsilon)
        self.up = Linear(config.width, config.feed_forward_width)
        self.down = Linear(config.feed_forward_width, config.width)
        self.output_norm = nn.LayerNorm(config.width, config.epsilon)

    def forward(self, states: Tensor, attention: Attention, output_indices: Tensor | None = None) -> Tensor:
        """[tokens, H] -> [tokens, H], or only the tokens at `output_indices`."""
        context = attention(self.qkv(states))
        if output_indices is not None:
            context, states = context.index_select(0, output_indices), states.index_select(0, output_indices)
        states = self.attention_norm(states + apply_dropout(self.attention_output(context), attention.dropout))
        return self.output_norm(states + apply_dropout(self.down(gelu(self.up(states))), attention.dropout))


class _RowLayerStack(nn.Module):
    def __init__(self, layers: Iterable[nn.Module], head_count: int, dropout: float) -> None:
        super().__init__()
        self.layers, self.head_count, self.dropout = nn.ModuleList(layers), head_count, dropout

    def forward(self, states: Tensor, sequence_ids: Tensor, bias: Tensor | None = None) -> Tensor:
        attention = RowAttention(sequence_ids, self.head_count, self.dropout, bias)
        for layer in self.layers:
            states = layer(states, attention)
        return states


def compute_relative_buckets(length: int) -> np.ndarray:
    """Return MPNet's bucket for each query and key, [length, length]: exact to distance 8, then logarithmic to 128."""
    half, exact = _RELATIVE_BUCKET_COUNT // 2, _RELATIVE_BUCKET_COUNT // 4
    distances = torch.arange(length, device="cpu")
    log_buckets = exact + (torch.log(distances.clamp(min=1) / exact) / math.log(128 / exact) * (half - exact)).long()
    buckets_by_distance = torch.where(distances < exact, distances, log_buckets.clamp(max=half - 1)).numpy()
    offsets = np.arange(length) - np.arange(length)[:, None]
    return buckets_by_distance[abs(offsets)] + half * (offsets > 0)


class PackedEncoder(Encoder):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.width, self.depth, self.max_positions = config.width, config.depth, config.max_positions
        self.dropout = 0.0
        self._graphs: CudaGraphs | None = None
        self.words = nn.Parameter(torch.empty(config.vocabulary_size, config.width))
        self.positions = nn.Parameter(torch.empty(config.max_positions, config.width))
        self.segment = nn.Parameter(torch.empty(config.width)) if config.has_segment_embedding else None
        bias_shape = _RELATIVE_BUCKET_COUNT, config.heads
        self.relative_bias = nn.Parameter(torch.empty(bias_shape)) if config.has_relative_bias else None
        self.norm = nn.LayerNorm(config.width, config.epsilon)
        self.layers = nn.ModuleList(TransformerLayer(config) for _ in range(config.depth))

    @property
    def word_embeddings(self) -> Tensor:
        return self.words

    def set_dropout(self, rate: float) -> None:
        self.dropout = rate

    def freeze(self, embeddings: bool, layer_count: int) -> None:
        self.requires_grad_(not embeddings)
        for index, layer in enumerate(self.layers):
            layer.requires_grad_(index >= layer_count)

    def set_cuda_graphs(self, enabled: bool) -> bool:
        stack = _RowLayerStack([*self.layers][:-1], self.config.heads, self.dropout)
        is_trainable = any(parameter.requires_grad for parameter in stack.parameters())
        was_enabled, self._graphs = self._graphs is not None, CudaGraphs(stack) if enabled and is_trainable else None
        return was_enabled

    def _compute_bias(self, packing: Packing, length: int) -> Tensor | None:
        if self.relative_bias is None:
            return None
        buckets = packing.to_device(compute_relative_buckets(length))
        return embedding(buckets, self.relative_bias).permute(2, 0, 1).contiguous()  # [heads, length, length]

    def _build_attention(self, packing: Packing, dropout: float) -> Attention:
        bias = self._compute_bias(packing, packing.lengths.max())
        return build_attention(packing, self.config.heads, self.width, dropout, bias)

    def _run_lower_layers(self, states: Tensor, packing: Packing, dropout: float) -> tuple[Tensor, Attention | None]:
        """Run all layers but the last. Return the states, and the attention if the last layer can reuse it."""
        if self._graphs and self.training and torch.is_grad_enabled():
            layout = RowLayout(packing)
            biases = [] if (bias := self._compute_bias(packing, layout.width)) is None else [bias]
            return layout.gather_states(self._graphs(layout.scatter_states(states), layout.sequence_ids, *biases)), None
        attention = self._build_attention(packing, dropout)
        for layer in [*self.layers][:-1]:
            run_layer = partial(checkpoint, layer, use_reentrant=False) if self.gradient_checkpointing else layer
            states = run_layer(states, attention)
        return states, attention

    def _encode(
        self,
        inputs: Tensor,
        packing: Packing,
        pooling_indices: np.ndarray | None,
        prompt_insertion: PromptInsertion | None,
    ) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        states = inputs + embedding(packing.to_device(packing.positions), self.positions)  # [tokens, H]
        states = apply_dropout(self.norm(states if self.segment is None else states + self.segment), dropout)
        states, attention = self._run_lower_layers(states, packing, dropout)
        # In the last layer, only the tokens that pooling reads continue past the attention.
        indices = None if pooling_indices is None else packing.starts + pooling_indices
        if prompt_insertion:
            states, packing, new_indices = prompt_insertion.insert_prompts(states, packing, pooling_indices)
            attention, indices = None, new_indices if indices is None else new_indices[indices]
        attention = attention or self._build_attention(packing, dropout)
        return self.layers[-1](states, attention, None if indices is None else packing.to_device(indices))
