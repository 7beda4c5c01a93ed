"""Reads the examples and class descriptions for `fewshot fit`."""

import logging
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

from fewshot.classifier.examples import Label
from fewshot.config.classifier import FitOptions
from fewshot.data.labels import unify_spellings
from fewshot.data.names import LabelNames, get_readable_name
from fewshot.errors import UserError, format_list
from fewshot.storage import parse_uri
from fewshot.tables.columns import ColumnSpec, find_column
from fewshot.tables.reading import LabelledRow, read_source_rows
from fewshot.tables.sources import Source, find_sources

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExampleFiles:
    rows: list[LabelledRow]
    labels: list[Label]
    descriptions: dict[Label, str]

    @property
    def texts(self) -> list[str]:
        return [row.text for row in self.rows]

    def format_position(self, position: int) -> str:
        """Return the file and row of the example at `position`."""
        return _format_row(self.rows[position])


def _format_row(row: LabelledRow) -> str:
    return f"{PurePosixPath(row.file).name}, row {row.row}"


def read_examples(options: FitOptions) -> ExampleFiles:
    """Read the files that `options` name. A label whose rows all lack a text is a class with only a name."""
    sources, encoding = find_sources(options.examples, "train"), options.encoding
    column_spec = ColumnSpec.for_texts(options.text_column, encoding)
    column_spec = column_spec.with_label(options.label_column, keep_class_ids=bool(options.label_names))
    all_rows = _read_rows(sources, column_spec)
    rows, skipped = [row for row in all_rows if row.text], [row for row in all_rows if not row.text]
    if skipped:
        log.warning("Skipped %d row(s) with an empty text; the first is %s.", len(skipped), _format_row(skipped[0]))
    labels = list(dict.fromkeys(row.label for row in all_rows))
    label_names = LabelNames(parse_uri(options.label_names), encoding).get_names(labels) if options.label_names else {}
    names = {label: get_readable_name(label_names.get(label, label)) for label in labels}
    if options.descriptions:
        description_spec = ColumnSpec.for_examples("description", options.label_column, encoding)
        for row in _read_rows(find_sources(options.descriptions), description_spec, labels):
            names[row.label] = row.text or names.get(row.label) or get_readable_name(row.label)

    used_labels = {row.label for row in rows}
    if dropped_labels := [label for label in names if label not in used_labels and not names[label]]:
        log.warning("Left out %s: no example and no readable name.", format_list(dropped_labels))
    names = {label: name for label, name in names.items() if label not in dropped_labels}
    if zero_shot_labels := [label for label in names if label not in used_labels]:
        log.info("Classes with a name or description but no example: %s.", format_list(zero_shot_labels))
    if len(names) < 2:
        problem = f"only one class, {format_list(names)}" if names else "no examples"
        raise UserError(f"{all_rows[0].file} has {problem}. Pass examples of at least two classes.")
    convert = int if _has_integer_labels(names, sources, column_spec) else str
    return ExampleFiles(rows, [convert(row.label) for row in rows], {convert(key): name for key, name in names.items()})


def _read_rows(sources: list[Source], column_spec: ColumnSpec, classes: Iterable[str] = ()) -> list[LabelledRow]:
    """Return the rows, those without a text too, with one spelling for each class."""
    rows = [row for _, row in read_source_rows(sources, column_spec, keep_empty=True)]
    spellings = unify_spellings(Counter(row.label for row in rows), classes)
    return [row._replace(label=spellings[row.label]) for row in rows]


def _has_integer_labels(labels: Iterable[str], sources: list[Source], column_spec: ColumnSpec) -> bool:
    """Whether the files store every label as an integer, as JSON, Parquet and xlsx can. Such labels stay integers."""
    if not all(re.fullmatch("0|-?[1-9][0-9]{0,17}", label) for label in labels):
        return False
    batches = (batch for source in sources for batch in source.read_batches(column_spec))
    cells = (row.get(find_column(row, column_spec.label) or "") for batch in batches for row in batch.to_records())
    return not any(isinstance(cell, str) for cell in cells)
