"""Writes datasets: rows stream into shards, and the manifest is written last."""

import hashlib
import json
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from fewshot.data.dataset import DATASET_FORMAT, Dataset
from fewshot.data.labels import unify_spellings
from fewshot.data.names import LabelNames, get_readable_name
from fewshot.data.splits import Splits, derive_splits, generate_splits, read_splits, validate_splits
from fewshot.errors import UserError
from fewshot.storage import Location, Uri, parse_uri
from fewshot.storage.artifacts import ArtifactWriter, get_artifact_format, write_artifact
from fewshot.storage.temporary import create_temporary_directory
from fewshot.tables.columns import ColumnSpec, TextColumns
from fewshot.tables.reading import read_source_rows
from fewshot.tables.sources import find_sources

SAMPLE_PATH = Path(__file__).with_name("sample.jsonl")
MAX_SHARD_ROWS = 200_000
_MAX_SHARD_CHARACTERS = 32_000_000
_SHARD_SCHEMA = pa.schema({"text": pa.large_string(), "label": pa.dictionary(pa.int32(), pa.string())})


class DatasetWriter:
    """Call `add_row` for each row, and then `finalize`."""

    def __init__(self, artifact: ArtifactWriter) -> None:
        self._artifact = artifact
        self.reset()

    def reset(self) -> None:
        """Discard all rows and shards."""
        self._artifact.files.clear()
        self.label_counts: Counter[str] = Counter()
        self._shards: list[dict[str, Any]] = []
        self._fingerprint = hashlib.sha256()
        self._texts: list[str] = []
        self._labels: list[str] = []
        self._character_count = 0

    def add_row(self, text: str, label: str) -> None:
        self._texts.append(text)
        self._labels.append(label)
        self.label_counts[label] += 1
        self._fingerprint.update(f"{len(label)},{len(text)},{label}{text}".encode())
        self._character_count += len(text)
        if len(self._texts) >= MAX_SHARD_ROWS or self._character_count >= _MAX_SHARD_CHARACTERS:
            self._write_shard()

    def _write_shard(self) -> None:
        name = f"shard-{len(self._shards):05}.arrow"
        shard = pa.record_batch([self._texts, self._labels], schema=_SHARD_SCHEMA)
        with self._artifact.open_for_writing(name) as path, pa.ipc.new_file(str(path), _SHARD_SCHEMA) as file:
            file.write_batch(shard)
        self._shards.append({"file": name, "rows": len(shard)})
        self._texts, self._labels, self._character_count = [], [], 0

    def finalize(
        self, splits: Splits, names: Mapping[str, str], origin: object, dataset_indices: Mapping[str, int] | None = None
    ) -> None:
        """Fill the manifest. `names` and `dataset_indices` are by label. Errors in `splits` name `origin`."""
        partitions = validate_splits(splits, sorted(self.label_counts), names, origin)
        if self._texts:
            self._write_shard()
        classes = [
            {"label": label, "name": get_readable_name(names.get(label, label)), "rows": row_count}
            | ({"source": dataset_indices[label]} if dataset_indices else {})
            for label, row_count in sorted(self.label_counts.items())
        ]
        self._fingerprint.update(json.dumps([classes, partitions]).encode())
        self._artifact.manifest.update(fingerprint=self._fingerprint.hexdigest(), rows=self.label_counts.total())
        self._artifact.manifest.update(classes=classes, partitions=partitions, shards=self._shards)


@contextmanager
def open_dataset_writer(out: Location) -> Iterator[DatasetWriter]:
    """Lock `out` and yield its writer. The dataset becomes visible atomically when the block exits."""
    with out.acquire_lock(), write_artifact(out, DATASET_FORMAT) as artifact:
        yield DatasetWriter(artifact)


def stage_dataset(
    inputs: Uri | Sequence[Uri],
    out: Uri,
    *,
    splits: Uri | None = None,
    text_column: TextColumns = None,
    label_column: str | None = None,
    label_names: Uri | None = None,
    encoding: str | None = None,
    seed: int = 0,
) -> Dataset:
    """Stream `inputs` into a new dataset at `out`, or write nothing. The keywords are `fewshot stage`'s flags."""
    sources = find_sources(inputs)
    explicit_splits = None if splits is None else read_splits(parse_uri(splits))
    names_file = None if label_names is None else LabelNames(parse_uri(label_names), encoding)
    column_spec = ColumnSpec.for_texts(text_column, encoding).with_label(label_column, keep_class_ids=bool(names_file))

    def write_rows(spellings: Mapping[str, str]) -> dict[str | None, set[str]]:
        writer.reset()
        labels_by_role: dict[str | None, set[str]] = defaultdict(set)
        previous_source = None
        for source, row in read_source_rows(sources, column_spec):
            if source is not previous_source:  # `role` is too slow to compute for every row
                previous_source, role_labels = source, labels_by_role[source.role]
            label = spellings.get(row.label, row.label)
            role_labels.add(label)
            writer.add_row(row.text, label)
        return labels_by_role

    with open_dataset_writer(parse_uri(out)) as writer:
        labels_by_role = write_rows({})
        spellings = unify_spellings(writer.label_counts)
        if len(set(spellings.values())) < len(spellings):  # the most frequent spelling is known only after one pass
            labels_by_role = write_rows(spellings)
        labels = sorted(writer.label_counts)
        partitions = explicit_splits or derive_splits(labels_by_role, seed) or generate_splits(labels, seed)
        writer.finalize(partitions, names_file.get_names(labels) if names_file else {}, splits)
    return Dataset(parse_uri(out))


@contextmanager
def open_dataset(uri: Uri | None, **options: Any) -> Iterator[Dataset]:
    """Yield the dataset at `uri`, or the sample for None. Raw input is staged temporarily, with `options`."""
    location = parse_uri(SAMPLE_PATH if uri is None else uri)
    if is_staged(location):
        dataset = Dataset(location)
        if flags := " and ".join(f"--{name.replace('_', '-')}" for name, value in options.items() if value):
            raise UserError(f"{location} is already staged, so {flags} cannot apply. Omit that, or restage the data.")
        yield dataset
    else:
        with create_temporary_directory() as directory:
            yield stage_dataset([location], directory, **options)


def is_staged(location: Location) -> bool:
    """Whether `location` is a dataset. A partial copy counts, so that it is not read as a directory of documents."""
    return not location.is_file() and bool(
        get_artifact_format(location)
        or any(name.startswith("shard-") and name.endswith(".arrow") for name in location.list_files())
    )


def copy_dataset(dataset: Dataset, out: Location) -> Dataset:
    """Copy `dataset` to `out`, verifying each shard. An existing copy with the same fingerprint is reused."""
    if get_artifact_format(out) == DATASET_FORMAT.name and (copy := Dataset(out)).fingerprint == dataset.fingerprint:
        return copy
    with write_artifact(out, DATASET_FORMAT) as writer:
        writer.manifest.update(dataset.artifact.manifest)
        for name in dataset.artifact.files:
            with dataset.artifact.open_for_reading(name) as source, writer.open_for_writing(name) as target:
                shutil.copyfile(source, target)
    return Dataset(out)
