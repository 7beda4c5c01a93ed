"""Writes the formats whose header comes first: CSV, TSV, xlsx and Parquet.

A later file or JSON row may add a column or a type, so all rows are spooled to disk first.
"""

import csv
import gzip
import math
import pickle
import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, time, timedelta
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from fewshot.errors import UserError
from fewshot.tables.batches import Batch, Column, Dialect, format_cell, to_python_values
from fewshot.tables.text_files import get_table_suffix

MAX_SHEET_ROWS = 1_048_576
_MAX_CELL_CHARACTERS = 32_767
_MAX_CELL_DIGITS = 15
_ROW_GROUP_BYTES = 32 << 20
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"\s*[+-]?(\d[\d.,]*|\.\d+)([eE][+-]?\d+)?%?\s*")
_INVALID_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_CONVERSION_ERRORS = (pa.ArrowException, OverflowError, UnicodeEncodeError, TypeError)


@dataclass(frozen=True)
class OutputBatch:
    """An input batch, the output name of each of its columns, and the columns to add."""

    input: Batch
    output_names: dict[str, str]
    added_columns: dict[str, Column]

    def to_columns(self) -> dict[str, Column]:
        cells = self.input.cells
        if isinstance(cells, list):
            return {new: [row.get(old) for row in cells] for old, new in self.output_names.items()} | self.added_columns
        return dict(zip(self.output_names.values(), cells.columns, strict=True)) | self.added_columns


@dataclass
class Spool:
    """Buffers batches in `file`. With `is_sheet`, content that xlsx cannot store is rejected as it arrives."""

    file: IO[bytes]
    is_sheet: bool
    dialect: Dialect | None = None  # of the first delimited input
    _row_counts: list[int] = field(default_factory=list)
    _input_names: dict[str, None] = field(default_factory=dict)
    _added_names: dict[str, None] = field(default_factory=dict)

    @property
    def column_names(self) -> list[str]:
        return list(self._input_names | self._added_names)

    def add_batch(self, batch: OutputBatch) -> None:
        self._row_counts.append(len(batch.input))
        if self.is_sheet:
            _validate_sheet_size(batch, sum(self._row_counts))
        self.dialect = self.dialect or batch.input.dialect
        self._input_names |= dict.fromkeys(batch.output_names.values())
        self._added_names |= dict.fromkeys(batch.added_columns)
        pickle.dump(batch.to_columns(), self.file)

    def read_batches(self) -> Iterator[list[Column]]:
        """Yield the columns of each batch, in the order of `column_names`."""
        self.file.seek(0)
        for row_count in self._row_counts:
            columns = pickle.load(self.file)
            yield [columns.get(name, [None] * row_count) for name in self.column_names]

    def read_rows(self) -> Iterator[tuple[Any, ...]]:
        """Yield the header, then every row."""
        yield tuple(self.column_names)
        for columns in self.read_batches():
            yield from zip(*map(to_python_values, columns), strict=True)


def open_text_output(path: Path, encoding: str = "utf-8") -> IO[str]:
    """Open `path` for writing text, compressed if its suffix is .gz."""
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    # A lone surrogate was read from a JSON escape, and is written as one.
    errors = "backslashreplace" if encoding.startswith("utf") else "strict"
    return open_file(path, "wt", encoding=encoding, errors=errors, newline="")


def _write_delimited(spool: Spool, path: Path) -> None:
    """Keep the input's delimiter and encoding, so that the spreadsheet that wrote it can open the output."""
    dialect = spool.dialect or Dialect()
    csv_delimiter = dialect.delimiter if dialect.delimiter != "\t" or dialect.encoding.startswith("utf-16") else ","
    delimiter = "\t" if get_table_suffix(path.name) == ".tsv" else csv_delimiter
    for encoding in (dialect.encoding, "utf-8-sig"):  # a label or a later file may exceed the input's code page
        with suppress(UnicodeEncodeError), open_text_output(path, encoding) as stream:
            writer = csv.writer(stream, delimiter=delimiter, lineterminator=dialect.line_terminator)
            writer.writerows(map(_escape_formula, row) for row in spool.read_rows())
            return


def _escape_formula(value: Any) -> str:
    """Format `value`, with a leading apostrophe if a spreadsheet would evaluate it."""
    text = format_cell(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _validate_sheet_size(batch: OutputBatch, total_row_count: int) -> None:
    hint = "Write .csv, .jsonl or .parquet instead."
    if total_row_count >= MAX_SHEET_ROWS:
        raise UserError(f"The output exceeds the xlsx limit of {MAX_SHEET_ROWS - 1:,} rows below the header. {hint}")
    for name, column in batch.to_columns().items():
        for row_number, value in zip(batch.input.row_numbers, to_python_values(column), strict=True):
            if len(_escape_xml(value)) > _MAX_CELL_CHARACTERS:
                reason = f"{name!r} exceeds the xlsx limit of {_MAX_CELL_CHARACTERS:,} characters"
                raise UserError(f"{batch.input.file_name}, row {row_number}: {reason}. {hint}")


def _escape_xml(value: Any) -> str:
    return _INVALID_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", format_cell(value))


def _is_native_cell_value(value: Any) -> bool:
    """Return whether Excel can store `value` without converting it to text."""
    if isinstance(value, int | float):
        return math.isfinite(value) if isinstance(value, float) else abs(value) < 10**_MAX_CELL_DIGITS
    if isinstance(value, date | time | timedelta):
        return getattr(value, "tzinfo", None) is None and getattr(value, "year", 1900) >= 1900
    return value is None


def _write_workbook(spool: Spool, path: Path) -> None:
    from openpyxl import Workbook  # slow to import
    from openpyxl.cell import WriteOnlyCell

    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet()

    def create_text_cell(value: Any) -> Any:
        cell = WriteOnlyCell(sheet, _escape_xml(value))
        cell.data_type = "s"  # otherwise openpyxl stores =... as a formula and #N/A as an error
        return cell if cell.value else None

    # openpyxl buffers the rows in tempfile's directory. The next run cleans this one after a kill.
    system_directory, tempfile.tempdir = tempfile.tempdir, str(path.parent)
    try:
        for row in spool.read_rows():
            sheet.append([value if _is_native_cell_value(value) else create_text_cell(value) for value in row])
    finally:
        tempfile.tempdir = system_directory
    workbook.save(path)


def _write_parquet(spool: Spool, path: Path) -> None:
    schema = _infer_schema(spool)
    with pq.ParquetWriter(path, schema) as writer:
        row_group, byte_count = [], 0
        for columns in spool.read_batches():
            row_group.append(pa.record_batch(list(map(_to_array, columns, schema.types, strict=True)), schema=schema))
            byte_count += row_group[-1].nbytes
            if byte_count > _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(row_group))
                row_group, byte_count = [], 0
        if row_group:
            writer.write_table(pa.Table.from_batches(row_group))


def _infer_schema(spool: Spool) -> pa.Schema:
    """Give each column the one type that can represent all of its values, or else the string type."""
    batch_types = [tuple(map(_infer_type, columns)) for columns in spool.read_batches()]
    return pa.schema(
        (name, _unify_types({types[index] for types in batch_types}, (batch[index] for batch in spool.read_batches())))
        for index, name in enumerate(spool.column_names)
    )


def _infer_type(column: Column) -> pa.DataType:
    if not isinstance(column, list):
        return column.type
    python_types = set(map(type, column)) - {type(None)}
    try:
        return pa.array(column).type if len(python_types) <= 1 or python_types == {int, float} else pa.string()
    except _CONVERSION_ERRORS:
        return pa.string()


def _unify_types(types: set[pa.DataType], chunks: Iterator[Column]) -> pa.DataType:
    schemas = [pa.schema({"": data_type}) for data_type in types - {pa.null()} or types]
    try:
        (common_type,) = pa.unify_schemas(schemas, promote_options="permissive").types
        if len(schemas) > 1:
            for chunk in chunks:
                _to_array(chunk, common_type)  # raises if, for example, a large integer does not fit a float
    except _CONVERSION_ERRORS:
        return pa.string()
    return pa.string() if "struct<>" in str(common_type) else common_type  # Parquet cannot store {}


def _to_array(column: Column, data_type: pa.DataType) -> pa.Array:
    if not isinstance(column, list) and (column.type == data_type or data_type != pa.string()):
        return column if column.type == data_type else column.cast(data_type)
    if data_type == pa.string():
        column = [None if value is None else format_cell(value) for value in to_python_values(column)]
    return pa.array(column, data_type)


WRITERS = {".csv": _write_delimited, ".tsv": _write_delimited, ".parquet": _write_parquet, ".xlsx": _write_workbook}
