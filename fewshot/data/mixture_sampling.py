"""Episodes of a mixture. Each stays within one dataset, and is a function of the seed and its index."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from fewshot.data.mixture import Mixture
from fewshot.data.sampling import EpisodeRows, EpisodeSampler
from fewshot.errors import UserError

if TYPE_CHECKING:
    from fewshot.config.schema import RunConfig

_RANDOM_STREAM = 3  # after those of `EpisodeSampler`
_MAX_TRAINING_SHOTS = 8


class MixtureSampler:
    """Samples training episodes of up to `config.train_ways` classes. With fewer classes, each has more texts.

    An episode is a list of views of the same texts, so that one encoder pass trains several numbers of shots: a random
    one, and zero if the method uses class names.
    """

    def __init__(self, mixture: Mixture, config: RunConfig) -> None:
        self.mixture, self.seed = mixture, config.seed
        self.text_count = config.train_ways * (1 + config.train_queries)
        self.with_zero_shot, self.with_source_set = config.model.uses_class_names, config.model.uses_source_set
        self.classes = range(sum(len(task.classes) for task in mixture.train_tasks))
        self.ways = min(config.train_ways, len(self.classes) - self.with_source_set)
        if self.ways < 2:
            raise UserError("PGCA's source set needs a third training class, and --data has 2. Add a dataset.")
        weights = np.array([task.weight for task in mixture.train_tasks])
        self._probabilities = weights / weights.sum()

    def sample_episodes(self, indices: Iterable[int]) -> list[list[EpisodeRows]]:
        """Return the views of each episode at `indices`."""
        return [self._sample_views(np.random.default_rng([self.seed, _RANDOM_STREAM, index])) for index in indices]

    def _sample_views(self, generator: np.random.Generator) -> list[EpisodeRows]:
        mixture = self.mixture
        task = mixture.train_tasks[generator.choice(len(self._probabilities), p=self._probabilities)]
        classes = generator.permutation(mixture.class_ids[task.name])[: self.ways]
        candidates = [mixture.get_class_rows(class_id) for class_id in classes.tolist()]
        size = min(max(2, self.text_count // len(classes)), *map(len, candidates))
        rows = np.stack([generator.choice(class_rows, size, replace=False) for class_rows in candidates])  # [N, M]
        shots = int(generator.integers(1, min(_MAX_TRAINING_SHOTS, size - 1), endpoint=True))
        sources = self._sample_sources(generator, classes, rows.size if self.with_source_set else 0)

        def build_view(orders: np.ndarray, support_count: int) -> EpisodeRows:
            ordered = rows.take(orders, axis=1).swapaxes(0, 1)  # [E, N, M]
            supports, queries = np.split(ordered, [support_count], axis=2)
            repeats = len(orders), 1
            return EpisodeRows(
                np.tile(classes, repeats), supports, queries, np.tile(sources[: queries[0].size], repeats)
            )

        # With every rotation of a class's texts, each text is a support and a query.
        rotations = (np.arange(size)[:, None] + np.arange(size)) % size
        has_zero_shot = self.with_zero_shot and all(mixture.names[class_id] for class_id in classes.tolist())
        return [build_view(rotations, shots), *([build_view(rotations[:1], 0)] if has_zero_shot else [])]

    def _sample_sources(self, generator: np.random.Generator, classes: np.ndarray, count: int) -> np.ndarray:
        """Return `count` rows of other classes: of the same task if it has any, and otherwise of one other task."""
        if not count:
            return np.empty(0, dtype=np.int64)
        other_classes, task_indices = np.setdiff1d(self.classes, classes), self.mixture.dataset_indices
        other_tasks = task_indices.take(other_classes)
        task_index = (
            task_indices[classes[0]] if task_indices[classes[0]] in other_tasks else generator.choice(other_tasks)
        )
        class_ids = generator.choice(other_classes.compress(other_tasks == task_index), count)
        return np.array([generator.choice(self.mixture.get_class_rows(class_id)) for class_id in class_ids.tolist()])


def sample_mixture_validation(mixture: Mixture, config: RunConfig) -> dict[str, EpisodeRows]:
    """Return each validation dataset's episodes by `NAME/K-shot`. The datasets share `config.valid_rows` equally."""
    episodes, max_rows = {}, config.valid_rows // len(mixture.valid_tasks)
    class_count = max(config.ways, max_rows // (2 * (config.shots + config.queries)))
    for task in mixture.valid_tasks:
        classes = np.random.default_rng(0).permutation(mixture.class_ids[task.name])[:class_count].tolist()
        ways = min(config.ways, len(classes))
        sampler = EpisodeSampler(mixture, classes, "valid", ways, config.shots, config.queries, max_rows=max_rows)
        rows = episodes[f"{task.name}/{config.shots}-shot"] = sampler.sample_episodes(range(config.episodes))
        if config.model.uses_class_names and all(mixture.names[class_id] for class_id in classes):
            episodes[f"{task.name}/0-shot"] = replace(rows, supports=rows.supports[..., :0])
    return episodes
