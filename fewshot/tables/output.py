"""Writes input rows with added columns, in the format that the output's suffix names."""

import json
import logging
import math
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, repeat
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from fewshot.errors import UserError
from fewshot.storage import Location, Uri, parse_uri
from fewshot.tables.batches import Batch, Column, Record, format_cell, to_python_values
from fewshot.tables.columns import make_unique_name
from fewshot.tables.text_files import get_table_suffix
from fewshot.tables.writers import WRITERS, OutputBatch, Spool, open_text_output

log = logging.getLogger(__name__)

_TEXT_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json")


class TableWriter:
    """Passes batches to `sink`, in output order."""

    def __init__(self, sink: Callable[[OutputBatch], None]) -> None:
        self.rows = 0
        self._sink = sink
        self._renamed_columns: set[str] = set()

    def write(self, batch: Batch, added_columns: Mapping[str, Sequence[Any] | np.ndarray | pa.Array]) -> None:
        """Append `batch` with `added_columns`, which have one value per row. None is an empty cell.

        An input column that has an added column's name is kept as `input_NAME`, with a warning.
        """
        if any(len(values) != len(batch) for values in added_columns.values()):
            raise ValueError(f"Each of added_columns must have {len(batch)} values, one per row of the batch.")
        names = {name: name for name in batch.columns}
        for name in names.keys() & added_columns.keys():
            names[name] = make_unique_name(f"input_{name}", [*names, *added_columns])
            if name not in self._renamed_columns:
                self._renamed_columns.add(name)
                log.warning("%s already has a column %r; it is written as %r.", batch.file_name, name, names[name])
        self._sink(OutputBatch(batch, names, {name: _to_column(values) for name, values in added_columns.items()}))
        self.rows += len(batch)


def _to_column(values: Sequence[Any] | np.ndarray | pa.Array) -> Column:
    if isinstance(values, pa.Array):
        return values
    return [value.item() if isinstance(value, np.generic) else value for value in values]


@contextmanager
def open_table_writer(uri: Uri) -> Iterator[TableWriter]:
    """Write `uri` as .csv, .tsv, .jsonl or .json (each also as .gz), .parquet or .xlsx, in constant memory.

    An unknown suffix is rejected on entry. The file is replaced atomically, if the block raises no error.
    """
    location = parse_uri(uri)
    suffix = get_table_suffix(location.name)
    if suffix not in _TEXT_SUFFIXES and Path(location.name.lower()).suffix not in WRITERS:
        raise UserError(f"{location} names no format. Use the suffix .csv, .tsv, .jsonl, .json, .parquet or .xlsx.")
    if not location.is_file() and location.list_files():
        raise UserError(f"{location} is a directory. Pass the path of a file to write.")
    with location.open_for_writing() as path:
        if suffix in WRITERS:
            with tempfile.TemporaryFile(dir=path.parent) as file:  # anonymous, so no other process can read it
                spool = Spool(file, is_sheet=suffix == ".xlsx")
                yield TableWriter(spool.add_batch)
                WRITERS[suffix](spool, path)
        elif suffix == ".json":
            with open_text_output(path) as stream:
                prefixes = chain(["\n"], repeat(",\n"))
                stream.write("[")
                yield TableWriter(lambda batch: stream.writelines(next(prefixes) + row for row in _encode_rows(batch)))
                stream.write("\n]\n")
        else:
            with open_text_output(path) as stream:
                yield create_json_lines_writer(stream)


def validate_output_file(output: Location, inputs: Sequence[Uri]) -> None:
    """Raise `UserError` if writing `output` would destroy data, or make a rerun read it as one of `inputs`."""
    for location in map(parse_uri, inputs):
        are_local_files = output.is_local and location.is_local and output.is_file()
        if output == location or (are_local_files and Path(str(output)).samefile(str(location))):
            raise UserError(f"--out {output} is the input file itself. Choose another name for the output.")
        if str(output).startswith(f"{location}/"):
            raise UserError(f"--out {output} is inside the input directory {location}. Choose a path outside it.")
    if get_table_suffix(output.name) == ".xlsx" and output.is_file():
        with output.open_for_reading() as path:
            members = zipfile.ZipFile(path).namelist() if zipfile.is_zipfile(path) else []
        if sum(name.startswith("xl/worksheets/sheet") for name in members) > 1:
            raise UserError(f"--out {output} has several sheets, which writing it would delete. Choose another name.")


def write_records(uri: Uri, records: list[Record]) -> None:
    """Write `records`, which all have the same keys, as a table at `uri`."""
    with open_table_writer(uri) as writer:
        writer.write(Batch(str(uri), list(records[0]), records, list(range(len(records))), [""] * len(records)), {})


def create_json_lines_writer(stream: IO[str]) -> TableWriter:
    """Return a writer of JSON Lines to the open `stream`, such as standard output."""
    return TableWriter(lambda batch: stream.writelines(f"{row}\n" for row in _encode_rows(batch)))


def _encode_rows(batch: OutputBatch) -> Iterator[str]:
    encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=format_cell).encode
    added_columns = {name: to_python_values(values) for name, values in batch.added_columns.items()}
    for index, record in enumerate(batch.input.to_records()):
        row = {batch.output_names[name]: value for name, value in record.items()}
        row.update((name, values[index]) for name, values in added_columns.items())
        try:
            yield encode(row)
        except ValueError:  # JSON has no NaN and no infinity
            yield encode(_replace_non_finite(row))


def _replace_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_non_finite(item) for item in value]
    return (format_cell(value) or None) if isinstance(value, float) and not math.isfinite(value) else value
