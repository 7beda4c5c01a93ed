"""Synthetic episodes: Gaussian clusters of vectors."""

import torch
from torch.nn.functional import normalize

from fewshot.methods.base import EpisodeBatch, SupportSet


def make_episodes(ways=5, shots=2, queries=3, count=2, width=32, noise=0.7, unit=False, seed=0):
    generator = torch.Generator().manual_seed(seed)
    centres = torch.randn(count, ways, width, generator=generator)

    def sample_vectors(labels):
        vectors = centres[:, labels] + noise * torch.randn(count, len(labels), width, generator=generator)
        return normalize(vectors, dim=-1) if unit else vectors

    class_ids = torch.arange(ways)
    support_labels, query_labels = class_ids.repeat_interleave(shots), class_ids.repeat_interleave(queries)
    has_name = torch.ones(count, ways, dtype=torch.bool)
    support_set = SupportSet(
        normalize(sample_vectors(class_ids), dim=-1),
        has_name,
        sample_vectors(support_labels),
        support_labels.expand(count, -1),
    )
    sources = torch.randn(count, len(query_labels), width, generator=generator)
    return EpisodeBatch(support_set, sample_vectors(query_labels), query_labels.expand(count, -1), sources)
