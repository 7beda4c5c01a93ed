"""Streams and validates labelled examples from users' files."""

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fewshot.data.limits import MAX_CLASSES, MAX_LABEL_CHARACTERS
from fewshot.errors import UserError, format_list
from fewshot.storage import Uri
from fewshot.tables.columns import ColumnSpec
from fewshot.tables.sources import Source, find_sources

log = logging.getLogger(__name__)


class LabelledRow(NamedTuple):
    text: str  # "" if the cell is blank
    label: str  # stripped of surrounding whitespace
    file: str
    row: int  # 1-based, as a spreadsheet or an editor shows it


def read_labelled_rows(
    inputs: Uri | Sequence[Uri], text_column: str | None = None, label_column: str | None = None
) -> Iterator[LabelledRow]:
    """Yield the examples in the files and directories `inputs`. See `read_source_rows`."""
    spec = ColumnSpec.for_examples(text_column, label_column)
    return (row for _, row in read_source_rows(find_sources(inputs), spec))


def read_source_rows(
    sources: Sequence[Source], spec: ColumnSpec, keep_empty: bool = False
) -> Iterator[tuple[Source, LabelledRow]]:
    """Yield each example in `sources` with its source. Raise `UserError` for an unlabelled text, or if there is none.

    A row with a label and no text is skipped with a warning, unless `keep_empty` is set.
    """
    labels: set[str] = set()
    for source in sources:
        for row in _read_examples(source, spec, keep_empty):
            labels.add(row.label)
            if len(labels) > MAX_CLASSES:
                raise _create_label_error(row, f"there are more classes than the limit of {MAX_CLASSES:,}")
            if len(row.label) > MAX_LABEL_CHARACTERS:
                raise _create_label_error(row, f"the label is over the limit of {MAX_LABEL_CHARACTERS:,} characters")
            yield source, row
    if not labels:
        file_names = format_list(str(source.location) for source in sources)
        raise UserError(f"There are no examples in {file_names}. Add rows that have a text and a label.")


def _create_label_error(row: LabelledRow, reason: str) -> UserError:
    return UserError(f"{row.file}, row {row.row}: {reason}. Check that --label-column names the labels.")


def _read_examples(source: Source, spec: ColumnSpec, keep_empty: bool) -> Iterator[LabelledRow]:
    file_name, skipped_rows = str(source.location), []
    for batch in source.read_batches(spec):
        for row_number, text, label in zip(batch.row_numbers, batch.texts, batch.labels, strict=True):
            if text and not label:
                raise UserError(f"{file_name}, row {row_number}, has a text and no label. Label it or remove it.")
            if label in batch.columns and spec.is_header([*text.split("\n", len(spec.extra_text)), label]):
                log.warning("%s, row %d, repeats the header and is skipped.", file_name, row_number)
            elif text or (label and keep_empty):
                yield LabelledRow(text, label, file_name, row_number)
            elif label:
                skipped_rows.append(row_number)
    if skipped_rows:
        message = "Skipped %d row(s) with an empty text; the first is %s, row %d."
        log.warning(message, len(skipped_rows), file_name, skipped_rows[0])
