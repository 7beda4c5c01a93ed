"""Stateless episode sampling: each episode is a function of the seed and its index."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Literal

import numpy as np

from fewshot.errors import UserError

if TYPE_CHECKING:
    from fewshot.data.mixture import TrainingData

Phase = Literal["train", "valid", "test"]
_RANDOM_STREAMS = {"train": 0, "valid": 1, "test": 2}


@dataclass(frozen=True)
class EpisodeRows:
    """E episodes as row indices of a dataset. Supports and queries are grouped by class."""

    classes: np.ndarray  # [E, N] class ids
    supports: np.ndarray  # [E, N, K]
    queries: np.ndarray  # [E, N, Q], padded with -1 where a class has too few rows
    sources: np.ndarray  # PGCA's source set: [E, N * Q] from classes outside the episode, or [E, 0]

    def __len__(self) -> int:
        return len(self.classes)

    def __getitem__(self, index: slice) -> EpisodeRows:
        return EpisodeRows(self.classes[index], self.supports[index], self.queries[index], self.sources[index])

    def get_unique_rows(self) -> np.ndarray:
        """Return the sorted indices of all rows that the episodes use."""
        queries = self.queries[self.queries >= 0]
        rows = np.concatenate([self.supports.ravel(), queries, self.sources.ravel()])
        return np.unique(rows)


@dataclass(frozen=True)
class EpisodeSampler:
    """Samples episodes of `ways` of the class ids `classes`, with `shots` supports and `queries` queries per class."""

    dataset: TrainingData
    classes: Sequence[int]
    phase: Phase
    ways: int
    shots: int
    queries: int
    seed: int = 0
    with_source_set: bool = False
    max_rows: int | None = None  # approximate limit on the total candidate rows, to reduce the encoding cost
    row_mask: np.ndarray | None = None  # [rows], False for rows that are never sampled

    def __post_init__(self) -> None:
        phase = {"train": "training", "valid": "validation", "test": "test"}[self.phase]
        if len(self.classes) < self.ways + self.with_source_set:
            flag = "--train-ways" if self.phase == "train" else "--ways"
            detail = ", one of them for PGCA's source set" if self.with_source_set else ""
            raise UserError(
                f"{self.ways}-way episodes need {self.ways + self.with_source_set} {phase} classes{detail}, and the "
                f"partition has {len(self.classes)} of the dataset's {len(self.dataset.labels)}. "
                f"Lower {flag}, add classes, or set another partition with --splits."
            )
        row_count, class_id = min((self._count_rows(class_id), class_id) for class_id in self.classes)
        if row_count <= self.shots:
            raise UserError(
                f"The {phase} class {self.dataset.labels[class_id]!r} has {row_count} row(s), and {self.shots}-shot "
                f"episodes need {self.shots + 1}, including one query. Add rows, remove the class, or lower --shots."
            )

    def _count_rows(self, class_id: int) -> int:
        return self.dataset.row_counts[class_id] if self.row_mask is None else len(self._select_candidates(class_id))

    def _select_candidates(self, class_id: int) -> np.ndarray:
        rows = self.dataset.get_class_rows(class_id)
        rows = rows if self.row_mask is None else rows[self.row_mask[rows]]
        if self.max_rows is None:
            return rows
        limit = max(self.max_rows // len(self.classes), 2 * (self.shots + self.queries))
        return rows if len(rows) <= limit else np.random.default_rng(class_id).choice(rows, limit, replace=False)

    def sample_episodes(self, indices: Iterable[int]) -> EpisodeRows:
        """Return the episodes at `indices`. Each depends only on `seed`, `phase` and its index."""
        get_candidates = cache(self._select_candidates)
        generators = [np.random.default_rng([self.seed, _RANDOM_STREAMS[self.phase], index]) for index in indices]
        episode_count, rows_per_class = len(generators), self.shots + self.queries
        classes = np.empty((episode_count, self.ways), dtype=np.int64)
        rows = np.full((episode_count, self.ways, rows_per_class), -1)
        sources = np.empty((episode_count, self.ways * self.queries * self.with_source_set), dtype=np.int64)
        for episode, generator in enumerate(generators):
            shuffled = generator.permutation(self.classes)
            # Classes of different datasets are too easy to separate, so prefer the first class's dataset.
            dataset_indices = self.dataset.dataset_indices[shuffled]
            order = shuffled[np.argsort(dataset_indices != dataset_indices[0], kind="stable")]
            classes[episode] = order[: self.ways]
            for way, candidates in enumerate(map(get_candidates, classes[episode].tolist())):
                sample = generator.choice(candidates, min(rows_per_class, len(candidates)), replace=False)
                rows[episode, way, : len(sample)] = sample
            if self.with_source_set:
                pools = map(get_candidates, generator.choice(order[self.ways :], sources.shape[1]).tolist())
                sources[episode] = [pool[generator.integers(len(pool))] for pool in pools]
        return EpisodeRows(classes, rows[..., : self.shots], rows[..., self.shots :], sources)
