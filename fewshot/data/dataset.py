"""A staged dataset: Arrow shards of texts and labels, and a manifest of classes and partitions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from fewshot.errors import UserError, format_list
from fewshot.storage import Location
from fewshot.storage.artifacts import MANIFEST_FILE, ArtifactFormat, ArtifactReader, translate_format_errors

DATASET_FORMAT = ArtifactFormat("dataset", 1)
PARTITION_ROLES = ("train", "valid", "test")


@dataclass(frozen=True)
class Partition:
    """Three disjoint sets of class ids."""

    train: tuple[int, ...]
    valid: tuple[int, ...]
    test: tuple[int, ...]


def gather_texts(
    rows: Sequence[int] | np.ndarray, offsets: np.ndarray, read_part: Callable[[int, np.ndarray], list[str]]
) -> list[str]:
    """Return the texts at `rows` of parts with the boundaries `offsets`. `read_part` takes a part's index and rows."""
    indices = np.asarray(rows, dtype=np.int64)
    if indices.size and not 0 <= indices.min() <= indices.max() < offsets[-1]:
        raise IndexError(f"rows must be in [0, {offsets[-1]}); got {indices.min()} to {indices.max()}.")
    part_indices = np.searchsorted(offsets, indices, side="right") - 1
    texts = np.empty(len(indices), dtype=object)
    for index in np.unique(part_indices).tolist():
        mask = part_indices == index
        texts[mask] = read_part(index, indices.compress(mask) - offsets[index])
    return texts.tolist()


class Dataset:
    """The dataset at `location`. Each shard is downloaded, verified and memory-mapped on first use."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.artifact = ArtifactReader(location, DATASET_FORMAT)
        manifest = self.artifact.manifest
        with translate_format_errors(location / MANIFEST_FILE):
            self.artifact.validate_manifest("fingerprint", "rows", "classes", "partitions", "shards")
        try:
            self.labels: list[str] = [entry["label"] for entry in manifest["classes"]]
            self.names: list[str] = [entry["name"] for entry in manifest["classes"]]
            self.row_counts: list[int] = [entry["rows"] for entry in manifest["classes"]]
            self.dataset_indices = np.array(
                [entry.get("source", 0) for entry in manifest["classes"]]
            )  # in a merged dataset
            self.fingerprint: str = manifest["fingerprint"]
            self._class_ids = {label: class_id for class_id, label in enumerate(self.labels)}
            self.partitions = {
                name: Partition(*(tuple(self._class_ids[label] for label in roles[role]) for role in PARTITION_ROLES))
                for name, roles in manifest["partitions"].items()
            }
            self._shard_files: list[str] = [shard["file"] for shard in manifest["shards"]]
            self._shard_offsets = np.cumsum([0, *(shard["rows"] for shard in manifest["shards"])])
            if sum(self.row_counts) != len(self) or not set(self._shard_files) <= self.artifact.files.keys():
                raise self._create_manifest_error()
        except KeyError, TypeError, AttributeError:
            raise self._create_manifest_error() from None
        self._shards: dict[int, pa.RecordBatch] = {}

    def __len__(self) -> int:
        return int(self._shard_offsets[-1])

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self.location,)  # each worker memory-maps the shards itself

    def _create_manifest_error(self) -> UserError:
        return UserError(
            f"{self.location / MANIFEST_FILE} is corrupt: it does not match the shards. Stage the data again."
        )

    def get_partition(self, name: str | int) -> Partition:
        """Return the partition called `name`. `1` also matches `01`."""
        if partition := self.partitions.get(str(name)) or self.partitions.get(str(name).zfill(2)):
            return partition
        names = format_list(self.partitions, 12)
        raise UserError(f"The dataset has no partition {name!r}. --split must be one of {names}.")

    def get_class_rows(self, class_id: int) -> np.ndarray:
        """Return the ascending row indices of `class_id`, as a read-only array."""
        return self._rows_by_class[class_id]

    def get_texts(self, rows: Sequence[int] | np.ndarray) -> list[str]:
        """Return the texts at the row indices `rows`, in that order."""
        return gather_texts(
            rows, self._shard_offsets, lambda index, ids: self._load_shard(index)["text"].take(ids).to_pylist()
        )

    def verify(self) -> None:
        """Reload every shard, and raise `UserError` if one does not match the manifest."""
        self._shards.clear()
        self._read_class_ids()

    def close(self) -> None:
        """Release the shards and the row index. Later calls load them again."""
        self._shards.clear()
        vars(self).pop("_rows_by_class", None)

    def _load_shard(self, index: int) -> pa.RecordBatch:
        if index not in self._shards:
            path = self.artifact.get_cached_path(self._shard_files[index])
            shard = pa.ipc.open_file(pa.memory_map(str(path))).get_batch(0)
            if len(shard) != self._shard_offsets[index + 1] - self._shard_offsets[index]:
                raise self._create_manifest_error()
            self._shards[index] = shard
        return self._shards[index]

    def _read_class_ids(self) -> np.ndarray:
        chunks = []
        for index in range(len(self._shard_files)):
            column = self._load_shard(index)["label"]
            ids = np.array([self._class_ids.get(label, -1) for label in column.dictionary.to_pylist()], dtype=np.int32)
            chunks.append(ids[column.indices.to_numpy()])
        class_ids = np.concatenate(chunks)  # [rows]
        if class_ids.min() < 0 or np.bincount(class_ids).tolist() != self.row_counts:
            raise self._create_manifest_error()
        return class_ids

    @cached_property
    def _rows_by_class(self) -> list[np.ndarray]:
        order = np.argsort(self._read_class_ids(), kind="stable")
        order.flags.writeable = False
        return np.split(order, np.cumsum(self.row_counts)[:-1])
