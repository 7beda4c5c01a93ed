"""Converts episodes of dataset rows to the vectors that a method takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from fewshot.data.sampling import EpisodeRows
from fewshot.encoders.packing import copy_to_device
from fewshot.methods.base import EpisodeBatch, Method, SupportSet
from fewshot.training import distributed

if TYPE_CHECKING:
    from fewshot.data.mixture import TrainingData

_TEXT_BATCH_SIZE = 8192
_MAX_CACHED_TEXTS = 20_000  # more than a validation, and than all of a small dataset


@dataclass(frozen=True)
class EmbeddedRows:
    """The `vectors` of sorted dataset `rows`, and the `names` vectors of sorted class ids."""

    rows: np.ndarray
    vectors: Tensor
    classes: np.ndarray
    names: Tensor
    has_name: np.ndarray

    def gather_episodes(self, episodes: EpisodeRows) -> EpisodeBatch:
        """Look up the vectors of `episodes`, all of whose rows and classes must be here."""
        device, (count, ways) = self.vectors.device, episodes.classes.shape

        def gather_vectors(table: Tensor, keys: np.ndarray, ids: np.ndarray) -> Tensor:
            indices = copy_to_device(np.searchsorted(keys, ids.ravel()), device)
            return table.index_select(0, indices).view(count, ids.size // count, table.shape[1])

        def get_labels(rows: np.ndarray) -> Tensor:
            return copy_to_device(np.where(rows < 0, -1, np.arange(ways)[:, None]).reshape(count, -1), device)

        gather_rows = partial(gather_vectors, self.vectors, self.rows)
        names = gather_vectors(self.names, self.classes, episodes.classes)
        has_name = copy_to_device(self.has_name[episodes.classes], device)
        support_set = SupportSet(names, has_name, gather_rows(episodes.supports), get_labels(episodes.supports))
        queries, sources = gather_rows(episodes.queries), gather_rows(episodes.sources)
        return EpisodeBatch(support_set, queries, get_labels(episodes.queries), sources)


def get_unique_ids(episodes: Sequence[EpisodeRows]) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted row indices and class ids that `episodes` use."""
    rows = np.concatenate([batch.get_unique_rows() for batch in episodes])
    classes = np.concatenate([batch.classes.ravel() for batch in episodes])
    return np.unique(rows), np.unique(classes)


class EpisodeEncoder:
    """Encodes episodes of `dataset` with `method`. Texts are tokenized when first sampled, into a bounded cache."""

    def __init__(self, method: Method, dataset: TrainingData) -> None:
        self.method = method
        self.dataset = dataset
        self.names = [
            label if label in method.label_words else name
            for label, name in zip(dataset.labels, dataset.names, strict=True)
        ]
        self.has_name = np.array([bool(name) for name in self.names])
        self.truncated_count = 0
        self._tokens: dict[int, np.ndarray] = {}
        self._prepared_names: dict[int, np.ndarray] = {}

    @property
    def tokenized_count(self) -> int:
        return len(self._tokens)

    def tokenize_rows(self, rows: np.ndarray) -> list[np.ndarray]:
        row_ids = rows.tolist()
        if len(self._tokens) > _MAX_CACHED_TEXTS:
            self._tokens = {row: self._tokens[row] for row in row_ids if row in self._tokens}
        if missing_ids := [row for row in row_ids if row not in self._tokens]:
            sequences, truncated_count = self.method.tokenize(self.dataset.get_texts(missing_ids))
            self._tokens.update(zip(missing_ids, sequences, strict=True))
            self.truncated_count += truncated_count
        return [self._tokens[row] for row in row_ids]

    def prepare_names(self, classes: np.ndarray) -> list[np.ndarray]:
        class_ids = classes.tolist()
        if missing_ids := [class_id for class_id in class_ids if class_id not in self._prepared_names]:
            prepared = self.method.prepare_names([self.names[class_id] for class_id in missing_ids])
            self._prepared_names.update(zip(missing_ids, prepared, strict=True))
        return [self._prepared_names[class_id] for class_id in class_ids]

    def encode_for_training(self, *episodes: EpisodeRows) -> list[EpisodeBatch]:
        """Encode the supports, queries, sources and names of all `episodes` in one pass, with gradients."""
        rows, classes = get_unique_ids(episodes)
        vectors, names = self.method.embed(self.tokenize_rows(rows), self.prepare_names(classes))
        return list(map(EmbeddedRows(rows, vectors, classes, names, self.has_name).gather_episodes, episodes))

    def encode_for_evaluation(self, *episodes: EpisodeRows) -> EmbeddedRows:
        """Encode each text of `episodes` once. No method adapts its encoder within an episode."""
        self.method.eval()
        rows, classes = get_unique_ids(episodes)
        names = self.method.encode_names([self.names[class_id] for class_id in classes])
        vectors = encode_distributed(self.method, len(rows), lambda shard: self.tokenize_rows(rows[shard]))
        return EmbeddedRows(rows, vectors, classes, names, self.has_name)


@torch.no_grad()
def encode_distributed(method: Method, count: int, tokenize: Callable[[slice], list[np.ndarray]]) -> Tensor:
    """Return the vectors of `count` texts on every rank. Each rank calls `tokenize` on its own shard."""
    rank, world_size = distributed.get_rank(), distributed.get_world_size()
    vectors = torch.zeros(count, method.embed([])[0].shape[1], device=method.encoder.device)
    stride = _TEXT_BATCH_SIZE * world_size
    for start in range(0, count - rank, stride):
        shard = slice(start + rank, start + stride, world_size)
        vectors[shard] = method.encode_sequences(tokenize(shard))
    return distributed.all_reduce_sum(vectors) if count else vectors
