"""The head of a sentence-transformers model: pooling, then dense and normalization layers."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from fewshot.storage.serializer import FormatError, validate_keys

# In the order in which sentence-transformers concatenates them.
POOLING_MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU", "LeakyReLU", "ELU")


class _Dense(nn.Module):
    def __init__(self, input_width: int, output_width: int, bias: bool, activation: str, residual: bool) -> None:
        super().__init__()
        if activation not in _ACTIVATIONS:
            raise FormatError(f"unsupported Dense activation {activation!r}")
        self.linear = nn.Linear(input_width, output_width, bias)
        self.activation = getattr(nn, activation)()
        shortcut = nn.Identity() if input_width == output_width else nn.Linear(input_width, output_width, bias=False)
        self.residual = shortcut if residual else None

    def forward(self, vectors: Tensor) -> Tensor:
        outputs = self.activation(self.linear(vectors))
        return outputs if self.residual is None else outputs + self.residual(vectors)


class _Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return normalize(vectors, dim=-1)


def _build_layer(spec: dict[str, Any]) -> nn.Module:
    match spec["type"]:
        case "dense":
            keys = ("input_width", "output_width", "bias", "activation", "residual")
            validate_keys(spec, ("type", *keys))
            return _Dense(*(spec[key] for key in keys))
        case "layer_norm":
            validate_keys(spec, ("type", "width"))
            return nn.Sequential(OrderedDict(norm=nn.LayerNorm(spec["width"])))  # `norm` is a stored key
        case "normalize":
            validate_keys(spec, ("type",))
            return _Normalize()
    raise FormatError(f"unknown layer type {spec['type']!r}")


def pool_states(states: Tensor, mask: Tensor, mode: str) -> Tensor:
    """Pool `states` [texts, L, H] over the contiguous positions where `mask` [texts, L] is True, with `mode`."""
    positions = torch.arange(1, states.shape[1] + 1, device=states.device)
    if mode == "max":
        return states.masked_fill(~mask[..., None], -torch.inf).amax(1)
    if mode in ("cls", "lasttoken"):
        ranks = mask.long().cumsum(1)
        mask = mask & (ranks == (1 if mode == "cls" else ranks[:, -1:]))
    weights = (mask * positions if mode == "weightedmean" else mask).to(states.dtype)[..., None]  # [texts, L, 1]
    totals = weights.sum(1).clamp(min=1)
    return (weights * states).sum(1) / (totals.sqrt() if mode == "mean_sqrt_len_tokens" else totals)


class SentenceHead(nn.Module):
    """Maps padded token states to one vector per text.

    Args:
        modes: pooling modes, whose outputs are concatenated.
        skipped_tokens: leading tokens that pooling ignores, for a model that excludes its prompt.
        layer_specs: the layers after pooling, in their stored form.
        output_width: the width of the result. The last layer's output is truncated to it.
    """

    def __init__(
        self, modes: list[str], skipped_tokens: int, layer_specs: list[dict[str, Any]], output_width: int
    ) -> None:
        super().__init__()
        if unknown_modes := set(modes) - set(POOLING_MODES):
            raise FormatError(f"unsupported pooling mode {min(unknown_modes)!r}")
        self.modes, self.skipped_tokens = modes, skipped_tokens
        self.layer_specs, self.output_width = layer_specs, output_width
        self.layers = nn.Sequential(*map(_build_layer, layer_specs))

    def forward(self, states: Tensor, lengths: Tensor) -> Tensor:
        """[texts, L, H], padded on the right, and [texts] -> [texts, output_width]."""
        positions, ends = torch.arange(states.shape[1], device=states.device), lengths[:, None]
        mask = (positions >= (ends - 1).clamp(max=self.skipped_tokens)) & (positions < ends)
        pooled = torch.cat([pool_states(states.float(), mask, mode) for mode in self.modes], -1)
        return self.layers(pooled)[:, : self.output_width]
