"""Reads the first sheet of an xlsx workbook that has the requested columns."""

import logging
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from fewshot.errors import UserError, format_list
from fewshot.tables.batches import Batch, batch_rows, format_cell
from fewshot.tables.columns import HEADER_SEARCH_ROWS, ColumnSpec

log = logging.getLogger(__name__)

_ESCAPED_CONTROL = re.compile("_x(00[01][0-9A-Fa-f])_")  # how xlsx stores the characters that XML cannot


def read_workbook(path: Path, file_name: str, spec: ColumnSpec) -> Iterator[Batch]:
    import openpyxl  # slow to import

    try:
        with path.open("rb") as stream:
            # openpyxl finds no sheets in a Strict Open XML workbook, and raises no error.
            if b"purl.oclc.org/ooxml" in zipfile.ZipFile(stream).read("_rels/.rels"):
                raise UserError(f"{file_name} is Strict Open XML. Save it as an Excel Workbook (.xlsx), or as CSV.")
            with warnings.catch_warnings(action="ignore"):  # about styles, which are not used
                workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            with closing(workbook):
                yield from _read_best_sheet(workbook.worksheets, file_name, spec)
    except UserError, MemoryError:
        raise
    except Exception as error:  # openpyxl propagates any error of its zip and XML parsers
        raise UserError(f"{file_name} is not a readable workbook ({error}). Save it as unencrypted .xlsx.") from None


def _read_best_sheet(sheets: list[Any], file_name: str, spec: ColumnSpec) -> Iterator[Batch]:
    tables = []
    for sheet in sorted(sheets, key=lambda sheet: sheet.sheet_state != "visible"):
        if head := [list(map(format_cell, cells)) for _, cells in islice(_read_rows(sheet), HEADER_SEARCH_ROWS)]:
            header_index = spec.find_header_index(head)
            tables.append((sheet, header_index + 1, head[header_index]))
    if not tables:
        return
    (sheet, start, header), *other_tables = [table for table in tables if spec.is_header(table[2])] or tables[:1]
    if other_tables:
        titles = format_list(table[0].title for table in other_tables)
        log.warning("%s: reading the sheet %r only, and not %s.", file_name, sheet.title, titles)
    column_count = max(len(cells) for _, cells in islice(_read_rows(sheet), start + HEADER_SEARCH_ROWS))
    header += [""] * (column_count - len(header))
    yield from batch_rows(islice(_read_rows(sheet), start, None), header, spec, file_name, padding=None)


def _read_rows(sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    """Yield numbered rows up to the last that has a value. Formatting alone often extends far below it."""
    sheet.reset_dimensions()  # some programs store a wrong size
    last_row_number = 0
    for row_number, cells in enumerate(sheet.iter_rows(), 1):
        values = [_get_cell_value(cell) for cell in cells]
        while values and values[-1] is None:
            values.pop()
        if values:
            yield from ((empty_row_number, []) for empty_row_number in range(last_row_number + 1, row_number))
            yield row_number, values
            last_row_number = row_number


def _get_cell_value(cell: Any) -> Any:
    if isinstance(cell.value, str):
        return _ESCAPED_CONTROL.sub(lambda match: chr(int(match[1], 16)), cell.value)
    if type(cell.value) is int and re.fullmatch("00+", cell.number_format or ""):
        return str(cell.value).zfill(len(cell.number_format))  # the sheet shows 007
    return cell.value
