"""Reads Parquet, keeping its types."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fewshot.errors import UserError
from fewshot.tables.batches import MAX_BATCH_ROWS, Batch, to_python_values
from fewshot.tables.columns import ColumnSpec

log = logging.getLogger(__name__)


def _get_class_names(schema: pa.Schema, column: str | None) -> list[str] | None:
    """Return the class names of `column`, if Hugging Face `datasets` wrote it as a ClassLabel."""
    try:
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]
        feature = feature.get("feature", feature)  # a list of labels
        return list(map(str, feature["names"])) if feature["_type"] == "ClassLabel" else None
    except ValueError, KeyError, TypeError, AttributeError:
        return None


def _decode_class_id(value: Any, class_names: list[str]) -> Any:
    if isinstance(value, list):
        return [_decode_class_id(item, class_names) for item in value]
    return class_names[value] if type(value) is int and 0 <= value < len(class_names) else value


def read_parquet(path: Path, file_name: str, spec: ColumnSpec) -> Iterator[Batch]:
    try:
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as parquet:
            schema = parquet.schema_arrow
            text_columns, label_column = spec.resolve_columns(schema.names, file_name)
            class_names = _get_class_names(schema, label_column)
            if not parquet.metadata.num_rows:
                yield Batch(file_name, schema.names, pa.RecordBatch.from_pylist([], schema))
            row_number = unlabelled_count = 0
            for cells in parquet.iter_batches(MAX_BATCH_ROWS, use_threads=False):
                batch = Batch(file_name, schema.names, cells)
                labels = [None] * len(cells) if label_column is None else to_python_values(cells[label_column])
                texts = zip(*(to_python_values(cells[column]) for column in text_columns), strict=True)
                for text_cells, label in zip(texts, labels, strict=True):
                    row_number += 1
                    if class_names and label == -1:
                        text_cells, label, unlabelled_count = (), None, unlabelled_count + 1
                    elif class_names and not spec.keep_class_ids:
                        label = _decode_class_id(label, class_names)
                    batch.add_row(row_number, text_cells, label)
                yield batch
            if unlabelled_count:
                log.warning("%s: skipped %d unlabelled row(s), whose class id is -1.", file_name, unlabelled_count)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{file_name} is not a valid Parquet file ({error}). Write or copy it again.") from None
