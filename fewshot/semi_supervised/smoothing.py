"""Smoothing with a pool of unlabelled texts: each vector moves towards its neighbours in the pool."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from fewshot.methods.base import Method
from fewshot.semi_supervised.neighbours import find_nearest_neighbours
from fewshot.training.inputs import EmbeddedRows, encode_distributed

PoolUsage = Literal["nothing", "texts", "texts and names"]

_NEIGHBOUR_COUNT = 20
_SECOND_HOP_COUNT = 10
_MUTUAL_RANK = 30  # a neighbour is mutual if the text would be among this many of that neighbour's nearest
_POOL_WEIGHT = 0.7


def encode_pool(method: Method, texts: Sequence[str]) -> Tensor:
    """Return the unit vectors of `texts`."""
    return normalize(encode_distributed(method, len(texts), lambda shard: method.tokenize(texts[shard])[0]), dim=-1)


def _smooth_vectors(vectors: Tensor, pool: Tensor, *, mutual: bool) -> Tensor:
    """With `mutual`, only mutual neighbours count, so a vector from outside the pool's classes is unchanged."""
    cosines, rows = find_nearest_neighbours(vectors, pool, _NEIGHBOUR_COUNT)
    unique_rows, indices = rows.unique(return_inverse=True)
    second_cosines, second_rows = find_nearest_neighbours(pool[unique_rows], pool, 1 + _MUTUAL_RANK)
    local_means = normalize(embedding_bag(second_rows[:, : 1 + _SECOND_HOP_COUNT], pool), dim=-1)
    is_included = (cosines >= second_cosines[indices, -1]) | (not mutual)
    targets = embedding_bag(indices, local_means, mode="sum", per_sample_weights=is_included / _NEIGHBOUR_COUNT)
    smoothed = normalize(normalize(vectors, dim=-1).lerp(targets, _POOL_WEIGHT), dim=-1)
    return smoothed * vectors.norm(dim=-1, keepdim=True)


def smooth_with_pool(embedded: EmbeddedRows, pool: Tensor) -> dict[PoolUsage, EmbeddedRows]:
    """Return `embedded` under each usage of the unit vectors in `pool`, in order of increasing change."""
    if not len(pool):
        return {"nothing": embedded}
    texts = replace(embedded, vectors=_smooth_vectors(embedded.vectors, pool, mutual=True))
    # A name is worded unlike any text, so it has no mutual neighbours.
    names = replace(texts, names=_smooth_vectors(embedded.names, pool, mutual=False))
    return {"nothing": embedded, "texts": texts, "texts and names": names}
