"""Pseudo-labels unlabelled texts by label propagation (Zhou et al. 2004) over their nearest neighbours."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import batched

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize, one_hot

from fewshot.classifier.encoding import EncodedExamples
from fewshot.classifier.scoring import Scorer
from fewshot.classifier.windows import TEXT_BATCH_SIZE, encode_texts
from fewshot.methods.base import Method
from fewshot.methods.heads import compute_class_means
from fewshot.semi_supervised.neighbours import find_nearest_neighbours

_MAX_TEXTS_PER_CLASS = 300
_MAX_TEXTS = 30_000  # the neighbour search is quadratic
_MAX_SCORES = 30_000_000  # texts × classes
_NEIGHBOUR_COUNT = 10
_ALPHA = 0.9  # the neighbours' weight against a node's initial scores
_ITERATIONS = 30
_HEAD_WEIGHT = 0.2  # of the head's probabilities for a text, against 1 for an example's label
_KEPT_FRACTION = 0.85  # of a class's pseudo-labelled texts, by confidence
_MAX_CLUSTERS = 16
_MIN_CLUSTER_SIZE = 3  # so that no stored vector is one text's


class _NeighbourGraph:
    """A symmetric, normalized k-nearest-neighbour graph."""

    def __init__(self, vectors: Tensor) -> None:
        cosines, neighbours = find_nearest_neighbours(vectors, normalize(vectors, dim=-1), 1 + _NEIGHBOUR_COUNT)
        cosines, neighbours = cosines[:, 1:], neighbours[:, 1:]
        nodes = torch.arange(len(vectors), device=vectors.device)
        origins = nodes.repeat_interleave(neighbours.shape[1])
        destinations, order = torch.cat([origins, neighbours.flatten()]).sort(stable=True)
        self.sources = torch.cat([neighbours.flatten(), origins])[order]
        weights = cosines.flatten().clamp(min=1e-3).pow(3).repeat(2)[order]
        scales = weights.new_zeros(len(vectors)).index_add_(0, destinations, weights).rsqrt()
        self.weights = weights * scales[destinations] * scales[self.sources]
        self.offsets = torch.searchsorted(destinations, nodes)

    def propagate_scores(self, initial_scores: Tensor) -> Tensor:
        """[nodes, N] -> [nodes, N]."""
        scores = initial_scores
        for _ in range(_ITERATIONS):
            messages = embedding_bag(self.sources, scores, self.offsets, mode="sum", per_sample_weights=self.weights)
            scores = initial_scores.lerp(messages, _ALPHA)
        return scores


def _compute_centroids(vectors: Tensor) -> Tensor:
    """Spherical k-means. The centroids have the mean norm of `vectors`."""
    count = max(1, min(_MAX_CLUSTERS, len(vectors) // (_MIN_CLUSTER_SIZE + 2)))
    means = vectors[torch.linspace(0, len(vectors) - 1, count).long()]
    for _ in range(5):
        assignments = (vectors @ normalize(means, dim=-1).T).argmax(1)
        means = compute_class_means(vectors[None], assignments[None], count)[0]
    is_large = assignments.bincount(minlength=count) >= _MIN_CLUSTER_SIZE
    return vectors.norm(dim=-1).mean() * normalize(means[is_large], dim=-1)


class PseudoLabeler:
    """Labels a pool of `texts`, which may be empty, from the `encoded` examples except any `excluded_indices`."""

    @torch.no_grad()
    def __init__(
        self, method: Method, encoded: EncodedExamples, texts: Sequence[str] = (), vectors: Tensor | None = None
    ) -> None:
        self.method, self.encoded, self.texts = method, encoded, texts
        if vectors is None:
            vectors = encode_texts(method, texts).remove_boilerplate(encoded.boilerplate)
        self._vectors = vectors
        self._graph = _NeighbourGraph(torch.cat([encoded.append_names()[0], vectors])) if texts else None

    @torch.no_grad()
    def sample_pool(self, texts: Sequence[str], scorer: Scorer, threshold: float, seed: int) -> PseudoLabeler:
        """Return a labeler for a sample of the `texts` whose scope score reaches `threshold`, capped for each class."""
        ways = len(self.encoded.has_name)
        quotas = [min(_MAX_TEXTS_PER_CLASS, _MAX_TEXTS // ways, _MAX_SCORES // ways**2)] * ways
        order = np.random.default_rng(seed).permutation(len(texts)).tolist()
        pool_texts, pool_vectors = [], [self.encoded.vectors[:0]]
        for batch in batched((texts[index] for index in order), TEXT_BATCH_SIZE, strict=False):
            if not any(quotas):
                break
            encoded = encode_texts(self.method, batch)
            vectors = encoded.remove_boilerplate(self.encoded.boilerplate)
            logits, scope_scores = scorer(self.method, scorer.pool_windows(vectors, encoded.windows))
            indices = []
            for index, (target, score) in enumerate(zip(logits.argmax(1).tolist(), scope_scores.tolist(), strict=True)):
                if score >= threshold and quotas[target] and encoded.is_readable[index]:
                    quotas[target] -= 1
                    indices.append(index)
            pool_texts += [batch[index] for index in indices]
            pool_vectors.append(vectors[indices])
        return PseudoLabeler(self.method, self.encoded, pool_texts, torch.cat(pool_vectors))

    @torch.no_grad()
    def _assign_classes(self, excluded_indices: np.ndarray) -> list[Tensor]:
        """Return the pool's indices for each class, in descending confidence."""
        if self._graph is None:
            return []
        targets, ways = self.encoded.append_names()[1], len(self.encoded.has_name)
        labels = one_hot(targets, ways).float()
        labels[excluded_indices] = 0
        scorer = Scorer.fit(self.method, self.encoded.exclude(excluded_indices), "refined")
        probabilities = scorer(self.method, self._vectors)[0].softmax(1)
        scores = self._graph.propagate_scores(torch.cat([labels, _HEAD_WEIGHT * probabilities]))[len(targets) :]
        confidences, classes = normalize(normalize(scores, p=1, dim=0), p=1, dim=1).max(1)  # class-balanced
        order = confidences.argsort(descending=True, stable=True)
        by_class = order[classes[order].argsort(stable=True)].split(classes.bincount(minlength=ways).tolist())
        return [indices[: math.ceil(_KEPT_FRACTION * len(indices))] for indices in by_class]

    def label_texts(self, excluded_indices: np.ndarray) -> list[list[str]]:
        """Return the pool's texts by class, or [] for an empty pool."""
        return [[self.texts[index] for index in indices.tolist()] for indices in self._assign_classes(excluded_indices)]

    def add_centroids(self, excluded_indices: np.ndarray) -> EncodedExamples:
        """Return `encoded` with the centroids of each class's pseudo-labelled texts."""
        by_class = enumerate(self._assign_classes(excluded_indices))
        centroids = {target: _compute_centroids(self._vectors[indices]) for target, indices in by_class if len(indices)}
        if not centroids:
            return self.encoded
        targets = self.encoded.targets.new_tensor([target for target, means in centroids.items() for _ in means])
        return replace(self.encoded, centroids=torch.cat(list(centroids.values())), centroid_targets=targets)
