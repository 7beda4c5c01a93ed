"""A weighted mixture of datasets, read in place, with whole datasets held out for validation."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from fewshot.data.dataset import Dataset, gather_texts
from fewshot.storage import Location

_MAX_OPEN_DATASETS = 128  # each holds its memory-mapped shards and an index of 8 bytes per row


@dataclass(frozen=True)
class Member:
    """One dataset of a mixture."""

    name: str
    location: Location
    fingerprint: str
    is_temporary: bool  # staged from a plain file
    row_count: int
    excluded_rows: np.ndarray  # those whose text also occurs in a validation dataset


@dataclass(frozen=True)
class TaskClass:
    label: str
    name: str
    member_class_ids: tuple[int, ...]  # a relabelling may merge several
    row_count: int


@dataclass(frozen=True)
class Task:
    """One labelling of a member's rows. An episode stays within one task."""

    name: str
    member_index: int
    classes: tuple[TaskClass, ...]
    weight: float  # the relative sampling probability; 0 for validation


class Mixture:
    """Presents `members` as one dataset: row indices run through the members, and class ids through the tasks."""

    def __init__(self, members: Sequence[Member], train_tasks: Sequence[Task], valid_tasks: Sequence[Task]) -> None:
        self.members, self.train_tasks, self.valid_tasks = members, train_tasks, valid_tasks
        tasks = [*train_tasks, *valid_tasks]
        self._classes = [(task, task_class) for task in tasks for task_class in task.classes]
        self.labels = [f"{task.name}/{task_class.label}" for task, task_class in self._classes]
        self.names = [task_class.name for _, task_class in self._classes]
        self.row_counts = [task_class.row_count for _, task_class in self._classes]
        class_counts = [len(task.classes) for task in tasks]
        self.dataset_indices = np.repeat(np.arange(len(tasks)), class_counts)
        ends = np.cumsum(class_counts).tolist()
        self.class_ids: Mapping[str, range] = {
            task.name: range(end - len(task.classes), end) for task, end in zip(tasks, ends, strict=True)
        }
        self._row_offsets = np.cumsum([0, *(member.row_count for member in members)])
        self._open_member = lru_cache(_MAX_OPEN_DATASETS)(lambda index: Dataset(members[index].location))
        identity = [
            [
                members[task.member_index].fingerprint,
                task.weight,
                [[entry.name, entry.member_class_ids] for entry in task.classes],
            ]
            for task in tasks
        ]
        self.fingerprint = hashlib.sha256(json.dumps(identity).encode()).hexdigest()

    def __len__(self) -> int:
        return int(self._row_offsets[-1])

    def __reduce__(self) -> tuple[Any, ...]:
        return Mixture, (self.members, self.train_tasks, self.valid_tasks)

    def get_class_rows(self, class_id: int) -> np.ndarray:
        """Return the row indices of `class_id`, without the excluded rows."""
        task, task_class = self._classes[class_id]
        dataset = self._open_member(task.member_index)
        rows = np.concatenate([dataset.get_class_rows(index) for index in task_class.member_class_ids])
        is_kept = np.isin(rows, self.members[task.member_index].excluded_rows, invert=True)
        return rows.compress(is_kept) + self._row_offsets[task.member_index]

    def get_texts(self, rows: Sequence[int] | np.ndarray) -> list[str]:
        """Return the texts at the row indices `rows`, in that order."""
        return gather_texts(rows, self._row_offsets, lambda index, ids: self._open_member(index).get_texts(ids))


type TrainingData = Dataset | Mixture
