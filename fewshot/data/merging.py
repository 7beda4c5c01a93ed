"""Merges datasets without leaking one dataset's held-out classes or texts into another's training data."""

import logging
from collections.abc import Iterator, Sequence

from fewshot.data.dataset import Dataset
from fewshot.data.names import get_readable_name
from fewshot.data.staging import open_dataset_writer
from fewshot.data.texts import normalize_text
from fewshot.storage import Location
from fewshot.tables.columns import make_unique_name

log = logging.getLogger(__name__)

_READ_BATCH_SIZE = 10_000


def merge_datasets(datasets: Sequence[Dataset], split: str, min_row_count: int, out: Location) -> Dataset:
    """Merge partition `split` of each dataset into `out`. A shared class or text goes to test, else valid, else train.

    A class that this reduces below `min_row_count` rows is dropped. Classes of the same role and name are merged.
    """
    partition: dict[str, list[str]] = {"test": [], "valid": [], "train": []}
    names: dict[str, str] = {}
    dataset_indices: dict[str, int] = {}
    first_occurrences: dict[int, tuple[str, int]] = {}  # text hash -> role and dataset index
    held_out_keys: set[str] = set()  # readable labels and names of the previous roles

    def read_new_texts(role: str, index: int, class_id: int) -> Iterator[str]:
        rows, occurrence = datasets[index].get_class_rows(class_id), (role, index)
        for start in range(0, len(rows), _READ_BATCH_SIZE):
            for text in datasets[index].get_texts(rows[start : start + _READ_BATCH_SIZE]):
                if first_occurrences.setdefault(hash(normalize_text(text)), occurrence) == occurrence:
                    yield text

    with open_dataset_writer(out) as writer:
        for role, labels in partition.items():
            labels_by_name: dict[str, str] = {}
            role_keys: set[str] = set()
            for index, dataset in enumerate(datasets):
                for class_id in getattr(dataset.get_partition(split), role):
                    original_label, name = dataset.labels[class_id], dataset.names[class_id]
                    texts = list(read_new_texts(role, index, class_id))
                    # A number or a code identifies a class only within one dataset.
                    class_keys = {get_readable_name(original_label), name} - {""}
                    role_keys |= class_keys
                    is_too_small = len(texts) < min(min_row_count, dataset.row_counts[class_id])
                    if (is_too_small and name not in labels_by_name) or held_out_keys & class_keys:
                        continue
                    label = labels_by_name.get(name) or make_unique_name(original_label, names)
                    if label not in names:
                        labels.append(label)
                        names[label], dataset_indices[label] = name, index
                        labels_by_name |= {name: label} if name else {}
                    for text in texts:
                        writer.add_row(text, label)
            held_out_keys |= role_keys
        writer.finalize({split: partition}, names, "The merged datasets", dataset_indices)
    merged = Dataset(out)
    if dropped_count := sum(map(len, datasets)) - len(merged):
        log.info("Dropped %d rows whose text or class also occurs in another dataset.", dropped_count)
    return merged
