"""Nearest neighbours by cosine, computed in blocks to bound memory."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fewshot.encoders.linear import matmul_transposed

_PAIR_BATCH_SIZE = 1 << 24


def find_nearest_neighbours(vectors: Tensor, directions: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the cosines and indices of the `count` unit `directions` [P, D] nearest to `vectors` [R, D], sorted."""
    blocks = normalize(vectors, dim=-1).split(max(1, _PAIR_BATCH_SIZE // len(directions)))
    results = [matmul_transposed(block, directions).topk(min(count, len(directions))) for block in blocks]
    return torch.cat([result.values for result in results]), torch.cat([result.indices for result in results])
