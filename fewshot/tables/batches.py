"""The batches of rows that every reader yields, and the conversion of cells to text."""

import json
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, time
from itertools import starmap
from typing import Any

import pyarrow as pa

from fewshot.data.limits import MAX_ROW_CHARACTERS
from fewshot.errors import UserError
from fewshot.tables.columns import ColumnSpec, find_column, make_unique_name
from fewshot.tables.text_files import create_length_error

log = logging.getLogger(__name__)

type Record = dict[str, Any]
type Column = list[Any] | pa.Array

MAX_BATCH_ROWS = 2048
_MAX_BATCH_CHARACTERS = 8_000_000
# What a spreadsheet shows, and writes to CSV, for a formula that failed.
_ERROR_VALUES = {"#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!", "#CALC!", "#ERROR!"}


@dataclass(frozen=True)
class Dialect:
    """The format of a delimited file."""

    delimiter: str = ","
    encoding: str = "utf-8"
    line_terminator: str = "\r\n"


@dataclass
class Batch:
    """Consecutive rows of one file; picklable. A file with a header and no rows yields one empty batch."""

    file_name: str
    columns: list[str]
    cells: list[Record] | pa.RecordBatch = field(default_factory=list)  # unconverted; Arrow keeps Parquet's types
    row_numbers: list[int] = field(default_factory=list)  # 1-based, as a spreadsheet or an editor shows them
    texts: list[str] = field(default_factory=list)  # "" where the cell is empty or blank
    labels: list[str] = field(default_factory=list)  # likewise, and where no label column was requested
    dialect: Dialect | None = None  # of a delimited file

    def __len__(self) -> int:
        return len(self.texts)

    def to_records(self) -> list[Record]:
        """Return each row as Python values by column name. A JSON row has only its original keys."""
        if isinstance(self.cells, list):
            return self.cells
        columns = map(to_python_values, self.cells.columns)
        return [dict(zip(self.columns, values, strict=True)) for values in zip(*columns, strict=True)]

    def add_row(self, row_number: int, text_cells: Iterable[Any], label_cell: Any) -> None:
        """Append `row_number`, the joined `text_cells` and `label_cell`. The caller fills `cells`."""
        text = join_texts([self._parse_cell(row_number, cell, "text") for cell in text_cells])
        if len(text) > MAX_ROW_CHARACTERS:
            raise create_length_error(f"{self.file_name}, row {row_number},")
        self.row_numbers.append(row_number)
        self.texts.append(text)
        self.labels.append("" if label_cell is None else self._parse_cell(row_number, label_cell, "label").strip())

    def _parse_cell(self, row_number: int, cell: Any, role: str) -> str:
        if isinstance(cell, list | dict):
            is_flat_list = isinstance(cell, list) and not any(isinstance(item, list | dict) for item in cell)
            if not is_flat_list or (role == "label" and len(cell) > 1):
                raise UserError(f"{self.file_name}, row {row_number}: the {role} has several values. Use one per row.")
            cell = " ".join(map(format_cell, cell))
        text = format_cell(cell)
        return "" if text.isspace() or text in _ERROR_VALUES else text


def join_texts(texts: Iterable[str]) -> str:
    """Join the non-empty `texts` of a row's text columns."""
    return "\n".join(filter(None, texts))


def to_python_values(column: Column) -> list[Any]:
    if isinstance(column, list):
        return column
    try:
        return column.to_pylist()
    except ValueError:  # Python's times have no nanoseconds
        return column.cast(pa.string()).to_pylist()


def format_cell(value: Any) -> str:
    """Return `value` as a spreadsheet shows it. A missing value is "", never "nan" or "None"."""
    if isinstance(value, str):
        # JSON can contain a lone surrogate, which neither Arrow nor a tokenizer accepts.
        return value if value.isascii() else value.encode(errors="replace").decode()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, bool | list | tuple | dict):
        return format_cell(json.dumps(value, ensure_ascii=False, default=format_cell))
    if isinstance(value, datetime) and value.tzinfo is None and value.time() == time():
        return str(value.date())  # a spreadsheet's date
    return str(value)


def batch_records(
    records: Iterable[tuple[int, Record]], columns: Sequence[str], spec: ColumnSpec, file_name: str
) -> Iterator[Batch]:
    """Group `records`, which are (row number, record) pairs, into batches of bounded size."""
    text_columns, label_column = spec.resolve_columns(columns, file_name)
    batch, character_count, is_first = Batch(file_name, list(columns)), 0, True
    for row_number, record in records:
        label_cell = None if label_column is None else _get_cell(record, label_column)
        batch.add_row(row_number, [_get_cell(record, column) for column in text_columns], label_cell)
        batch.cells.append(record)
        character_count += len(batch.texts[-1])
        if len(batch) == MAX_BATCH_ROWS or character_count > _MAX_BATCH_CHARACTERS:
            yield batch
            batch, character_count, is_first = Batch(file_name, list(columns)), 0, False
    if batch or is_first:
        yield batch


def _get_cell(record: Record, column: str) -> Any:
    # Each JSON row can spell its keys differently.
    return record[column] if column in record else record.get(find_column(record, [column]) or column)


def batch_lines(lines: Iterable[str], file_name: str, first_row_number: int = 1) -> Iterator[Batch]:
    """Yield batches with the single column `text`, and a row for each of `lines`, including empty ones."""
    records = enumerate(({"text": line.rstrip("\r\n")} for line in lines), first_row_number)
    return batch_records(records, ["text"], ColumnSpec(("text",)), file_name)


def batch_rows(
    rows: Iterable[tuple[int, list[Any]]], header: Sequence[str], spec: ColumnSpec, file_name: str, padding: Any
) -> Iterator[Batch]:
    """Group `rows`, the (row number, cells) pairs below `header`, into batches. `padding` fills short rows."""
    spec.resolve_columns(header, file_name)  # rejects a duplicate text or label column before it is renamed
    columns: list[str] = []
    for name in header:
        columns.append(make_unique_name(name, [*header, *columns]) if name in columns else name)
        if name and columns[-1] != name:
            log.warning("%s has several columns named %r; one is read as %r.", file_name, name, columns[-1])

    def create_record(row_number: int, cells: list[Any]) -> tuple[int, Record]:
        if len(cells) != len(columns):
            if any(format_cell(cell).strip() for cell in cells[len(columns) :]):
                raise UserError(
                    f"{file_name}, row {row_number}, has {len(cells)} cells and the header has {len(columns)}. "
                    "Quote any text that contains the delimiter, or name every column."
                )
            cells = (cells + [padding] * len(columns))[: len(columns)]
        return row_number, dict(zip(columns, cells, strict=True))

    return batch_records(starmap(create_record, rows), columns, spec, file_name)
