"""Builds a mixture from `--data`, `--valid-data` and the `--mixture` file, and validates every dataset."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import batched
from typing import Any

import numpy as np
from pydantic import Field, ValidationError

from fewshot.config.loading import read_mapping
from fewshot.config.schema import BaseConfig
from fewshot.data.dataset import Dataset
from fewshot.data.mixture import Member, Mixture, Task, TaskClass
from fewshot.data.names import get_readable_name
from fewshot.data.staging import is_staged, open_dataset
from fewshot.data.texts import normalize_text
from fewshot.errors import UserError, format_list, format_suggestion
from fewshot.storage import Location, parse_uri
from fewshot.tables.columns import make_unique_name
from fewshot.tables.sources import list_entries

log = logging.getLogger(__name__)

_ROW_BATCH_SIZE = 8192
_MIN_TRAINING_ROWS = 2  # one support and one query


class MemberConfig(BaseConfig):
    """A dataset's entry in the `--mixture` file."""

    weight: float | None = Field(default=None, gt=0)
    relabel: list[dict[str, list[str]]] = Field(default=[])  # each maps new class names to the labels that they merge


def find_datasets(uris: Sequence[str]) -> dict[str, Location]:
    """Return the datasets at `uris` by name. Each file or subdirectory of an unstaged directory is one dataset."""
    datasets: dict[str, Location] = {}
    for location in map(parse_uri, uris):
        for entry in [location] if location.is_file() or is_staged(location) else list_entries(location):
            name = re.sub(r"\.[a-z]+(\.gz)?$", "", entry.name, flags=re.I) if entry.is_file() else entry.name
            datasets[make_unique_name(name, datasets.keys())] = entry
    return datasets


def open_member(location: Location, options: Mapping[str, Any]) -> AbstractContextManager[Dataset]:
    """Open the dataset at `location`. The reader `options` apply only if it is not staged."""
    return open_dataset(location, **({} if is_staged(location) else options))


def _describe_member(name: str, source: Location, dataset: Dataset, excluded_rows: np.ndarray) -> Member:
    dataset.close()
    return Member(name, dataset.location, dataset.fingerprint, dataset.location != source, len(dataset), excluded_rows)


def _hash_rows(dataset: Dataset) -> np.ndarray:
    """Return a 64-bit hash of each row's normalized text. It is comparable only within this process."""
    batches = batched(range(len(dataset)), _ROW_BATCH_SIZE, strict=False)
    hashes = (hash(normalize_text(text)) for rows in batches for text in dataset.get_texts(rows))
    return np.fromiter(hashes, dtype=np.int64, count=len(dataset))


def _read_member_configs(uri: str | None, names: Sequence[str]) -> dict[str, MemberConfig]:
    configs = {}
    for name, entry in (read_mapping(uri, as_typed=True) if uri else {}).items():
        if name not in names:
            raise UserError(f"{uri}: {name!r} is not a dataset of --data. {format_suggestion(name, names)}")
        try:
            configs[name] = MemberConfig.model_validate(entry if isinstance(entry, dict) else {"weight": entry})
        except ValidationError as error:
            detail = error.errors()[0]
            raise UserError(f"{uri}: {name}.{detail['loc'][0]} is not valid: {detail['msg']}.") from None
    return configs


def _build_classes(
    name: str,
    dataset: Dataset,
    counts: Sequence[int],
    min_rows: int,
    labels_by_name: Mapping[str, list[str]] | None = None,
) -> tuple[TaskClass, ...]:
    """Return the classes that have `min_rows`: those of `dataset`, or those of the relabelling `labels_by_name`."""
    class_ids = {label: class_id for class_id, label in enumerate(dataset.labels)}
    classes = [TaskClass(label, dataset.names[index], (index,), counts[index]) for label, index in class_ids.items()]
    if labels_by_name is not None:
        labels = [label for group in labels_by_name.values() for label in group]
        for label in labels:
            if label not in class_ids:
                raise UserError(f"--mixture: {name} has no label {label!r}. {format_suggestion(label, class_ids)}")
            if labels.count(label) > 1:
                raise UserError(f"--mixture: a relabelling of {name} lists {label!r} twice. List it once.")
        groups = {new_name: tuple(map(class_ids.__getitem__, group)) for new_name, group in labels_by_name.items()}
        classes = [
            TaskClass(new_name, get_readable_name(new_name), ids, sum(counts[index] for index in ids))
            for new_name, ids in groups.items()
        ]
    kept = tuple(task_class for task_class in classes if task_class.row_count >= min_rows)
    if len(kept) < 2:
        raise UserError(
            f"The dataset {name!r} is too small: an episode needs 2 classes with {min_rows} rows each, and it has "
            f"{len(kept)}. Texts that also occur in --valid-data do not count for training. Remove it, or add rows."
        )
    if len(kept) < len(classes):
        log.info("%s: skipping %d classes with fewer than %d rows.", name, len(classes) - len(kept), min_rows)
    return kept


@contextmanager
def open_mixture(
    train_uris: Sequence[str], valid_uris: Sequence[str], mixture_file: str | None, shots: int, **options: Any
) -> Iterator[Mixture]:
    """Yield the mixture that trains on `train_uris` and validates on `valid_uris` with `shots` supports.

    Staged datasets are read in place. Each plain one is staged temporarily, with `options`.
    """
    train_locations, valid_locations = find_datasets(train_uris), find_datasets(valid_uris)
    configs = _read_member_configs(mixture_file, list(train_locations))
    members: list[Member] = []
    train_tasks, valid_tasks, valid_hashes = [], [], []
    with ExitStack() as stack:
        for name, location in valid_locations.items():
            dataset = stack.enter_context(open_member(location, options))
            valid_tasks.append(
                Task(name, len(members), _build_classes(name, dataset, dataset.row_counts, shots + 1), 0)
            )
            members.append(_describe_member(name, location, dataset, np.empty(0, dtype=np.int64)))
            valid_hashes.append(np.unique(_hash_rows(dataset)))
        held_out, task_names = np.unique(np.concatenate(valid_hashes)), set(valid_locations)
        for name, location in train_locations.items():
            dataset, config = stack.enter_context(open_member(location, options)), configs.get(name, MemberConfig())
            hashes = _hash_rows(dataset)
            is_excluded = held_out.take(held_out.searchsorted(hashes), mode="clip") == hashes
            class_rows = map(dataset.get_class_rows, range(len(dataset.labels)))
            counts = [len(rows) - int(is_excluded.take(rows).sum()) for rows in class_rows]
            labellings = [
                _build_classes(name, dataset, counts, _MIN_TRAINING_ROWS, groups) for groups in (None, *config.relabel)
            ]
            weight = (config.weight or len(labellings[0]) ** 0.5) / len(labellings)
            for classes in labellings:
                task_names.add(task_name := make_unique_name(name, task_names))
                train_tasks.append(Task(task_name, len(members), classes, weight))
            members.append(_describe_member(name, location, dataset, np.flatnonzero(is_excluded)))
        if overlaps := {member.name: len(member.excluded_rows) for member in members if len(member.excluded_rows)}:
            total = sum(overlaps.values())
            log.info(
                "Excluding %d training texts that also occur in --valid-data, from %s.", total, format_list(overlaps)
            )
        yield Mixture(members, train_tasks, valid_tasks)
