"""Reads CSV, TSV, and plain text with one text per line."""

import csv
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from fewshot.data.limits import MAX_ROW_CHARACTERS
from fewshot.errors import UserError
from fewshot.tables.batches import Batch, Dialect, batch_lines, batch_rows
from fewshot.tables.columns import HEADER_SEARCH_ROWS, TEXT_COLUMNS, ColumnSpec
from fewshot.tables.text_files import detect_encoding, get_table_suffix, read_lines

log = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # with one column, a comma is part of the text


@dataclass
class _Layout:
    delimiter: str
    skip_space: bool = True  # after each delimiter
    quote: str | None = '"'
    header: list[str] = field(default_factory=list)
    header_line_index: int = 0
    header_row_index: int = 0  # less than header_line_index below a title that spans lines

    def parse_rows(self, lines: Iterable[str], strict: bool = True) -> Any:
        return csv.reader(
            lines, delimiter=self.delimiter, skipinitialspace=self.skip_space, quotechar=self.quote, strict=strict
        )


def read_delimited(path: Path, file_name: str, spec: ColumnSpec) -> Iterator[Batch]:
    """Read the file at `path`, detecting its encoding, delimiter, quoting and header row."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    suffix, encoding = get_table_suffix(file_name), detect_encoding(path, file_name, spec.encoding)
    open_lines = partial(read_lines, path, file_name, encoding)
    head = list(islice(open_lines(), HEADER_SEARCH_ROWS))
    if not "".join(head).strip():
        return
    layout = _detect_layout(head, spec)
    start = layout.header_line_index
    may_be_plain_text = suffix == ".txt" and not spec.label and set(TEXT_COLUMNS) <= set(spec.text)
    if may_be_plain_text and not (start == 0 and spec.is_header(layout.header)):
        yield from batch_lines(open_lines(), file_name)
        return
    is_tsv = layout.delimiter == "\t" or (layout.delimiter == _NO_DELIMITER and suffix != ".csv")
    if is_tsv and _has_literal_quotes(islice(open_lines(), start, None), layout):
        log.info("%s has quotes that enclose no cell, so all of its quotes are read as text.", file_name)
        layout.quote = None
    last_header_line = head[min(start + "".join(layout.header).count("\n"), len(head) - 1)]
    line_terminator = "\r\n" if last_header_line.endswith("\r\n") else "\n"
    dialect = Dialect(layout.delimiter.replace(_NO_DELIMITER, ","), encoding, line_terminator)
    rows = _read_rows(islice(open_lines(), start, None), layout, file_name)
    yield from (replace(batch, dialect=dialect) for batch in batch_rows(rows, layout.header, spec, file_name, ""))


def _split_rows(lines: list[str], layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's first line index and its cells. A quoted cell may span lines; a stray quote does not."""
    line_index = 0
    while line_index < len(lines):
        reader = layout.parse_rows(lines[line_index:])
        try:
            yield line_index, next(reader)
            line_index += reader.line_num
        except csv.Error:
            yield line_index, next(layout.parse_rows([lines[line_index]], strict=False), [])
            line_index += 1


def _detect_layout(head: list[str], spec: ColumnSpec) -> _Layout:
    """Return the layout whose header, in the lines `head`, best matches `spec`."""
    candidates = []
    for layout in map(_Layout, _DELIMITERS):
        line_indices, rows = zip(*_split_rows(head, layout), strict=True)
        layout.header_row_index = spec.find_header_index(rows)
        start = layout.header_line_index = line_indices[layout.header_row_index]
        layout.skip_space = 0 < head[start].count(f"{layout.delimiter} ") == head[start].count(layout.delimiter)
        header = layout.header = next(layout.parse_rows(head[start:], strict=False), [])
        candidates.append(((spec.count_matches(header), len(header) > 1, -start, len(header)), layout))
    _, best = max(candidates, key=lambda candidate: candidate[0])
    return best if len(best.header) > 1 else replace(best, delimiter=_NO_DELIMITER)


def _has_literal_quotes(lines: Iterable[str], layout: _Layout) -> bool:
    """Return whether each line is a full row and some quote is stray. Spreadsheets quote TSV; most scripts do not."""
    has_stray_quote = False
    for line in lines:
        if line.strip() and line.count(layout.delimiter) != len(layout.header) - 1:
            return False
        if '"' in line and not has_stray_quote:
            has_stray_quote = True
            with suppress(csv.Error):
                has_stray_quote = len(next(layout.parse_rows([line]))) != len(layout.header)
    return has_stray_quote


def _read_rows(lines: Iterable[str], layout: _Layout, file_name: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the 1-based number and the cells of each row below the header, with which `lines` starts."""
    row_number, should_warn = layout.header_row_index, layout.delimiter == "\t"
    try:
        for row_number, cells in enumerate(layout.parse_rows(lines), layout.header_row_index + 1):
            if should_warn and any("\t" in cell and "\n" in cell for cell in cells):
                message = "%s, row %d: a quoted cell contains tabs and line breaks. Check for a stray quote."
                log.warning(message, file_name, row_number)
                should_warn = False
            is_row = len(cells) > 1 or len(layout.header) == 1 or "".join(cells).strip()
            if is_row and row_number > layout.header_row_index + 1:
                yield row_number, cells
    except csv.Error as error:
        raise UserError(
            f"{file_name}, row {row_number + 1}: a quote is stray or never closed ({error}). "
            'Quote the entire cell, and double each quote ("") inside it.'
        ) from None
