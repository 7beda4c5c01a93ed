"""Finds the header row and the text and label columns, ignoring case and spacing."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from fewshot.errors import UserError, format_list

TEXT_COLUMNS = ("text", "sentence", "raw", "utterance", "message")
LABEL_COLUMNS = ("label", "intent", "category", "class")
HEADER_SEARCH_ROWS = 50

type TextColumns = str | Sequence[str] | None


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", name).casefold()


def find_column(columns: Iterable[str], names: Sequence[str]) -> str | None:
    """Return the column that matches the earliest of `names`. An exact match takes priority over a normalized one."""
    columns = list(columns)
    for name in names:
        if matches := [column for column in columns if _normalize_name(column) == _normalize_name(name)]:
            return name if name in matches else matches[0]
    return None


def make_unique_name(name: str, existing_names: Iterable[str]) -> str:
    """Return the first of `name`, `name_2`, `name_3`... that is not in `existing_names`."""
    existing_names = set(existing_names)
    candidates = (name if suffix == 1 else f"{name}_{suffix}" for suffix in range(1, len(existing_names) + 2))
    return next(candidate for candidate in candidates if candidate not in existing_names)


@dataclass(frozen=True)
class ColumnSpec:
    """The candidate names of the text column and the label column. If `label` is empty, no label is read."""

    text: tuple[str, ...]
    label: tuple[str, ...] = ()
    extra_text: tuple[str, ...] = ()  # further text columns, appended to the column text[0]
    encoding: str | None = None  # detected by default
    keep_class_ids: bool = False  # of a Parquet ClassLabel column, instead of its names

    @classmethod
    def for_texts(cls, text_columns: TextColumns, encoding: str | None = None, *, optional: bool = False) -> ColumnSpec:
        """With `optional`, a file that lacks `text_columns` may have a standard text column instead."""
        names = [text_columns] if isinstance(text_columns, str) else list(dict.fromkeys(text_columns or ()))
        fallbacks = TEXT_COLUMNS if optional or not names else ()
        return cls((*names[:1], *fallbacks), extra_text=tuple(names[1:]), encoding=encoding)

    @classmethod
    def for_examples(cls, text: TextColumns, label: str | None, encoding: str | None = None) -> ColumnSpec:
        """Select the `text` columns and the `label` column. None selects the standard names."""
        return cls.for_texts(text, encoding).with_label(label)

    def with_label(self, label_column: str | None, *, keep_class_ids: bool = False) -> ColumnSpec:
        """Return a copy that also reads `label_column`, by default a standard label column."""
        names = LABEL_COLUMNS if label_column is None else (label_column,)
        return replace(self, label=names, keep_class_ids=keep_class_ids)

    def count_matches(self, cells: Sequence[str]) -> int:
        """Return how many of the text column and the label column are named in `cells`."""
        return sum(find_column(cells, names) is not None for names in (self.text, self.label))

    def is_header(self, cells: Sequence[str]) -> bool:
        return self.count_matches(cells) == 1 + bool(self.label)

    def find_header_index(self, rows: Sequence[Sequence[str]]) -> int:
        """Return the index of the header in a file's first `rows`, or else of the row that most resembles one."""
        scores, max_width = [], 0  # the maximum since the last empty row
        for index, cells in enumerate(rows):
            width, match_count = sum(map(bool, cells)), self.count_matches(cells)
            if match_count == 1 and max_width >= max(2, width):
                match_count = 0  # a data cell that equals "text", in a table that began above
            if match_count == 1 + bool(self.label):
                return index
            scores.append((match_count, min(2, width)))
            max_width = max(max_width, width) if width else 0
        return scores.index(max(scores))

    def resolve_columns(self, columns: Sequence[str], file_name: str) -> tuple[list[str], str | None]:
        """Return the text columns and the label column among `columns`. Raise `UserError` if one is missing."""
        texts = [_require_column(columns, self.text, "text", file_name)]
        uses_fallback = find_column(texts, self.text[1:]) and not find_column(set(columns) - {*texts}, self.extra_text)
        if self.extra_text and not uses_fallback:
            texts = [_require_column(columns, [name], "text", file_name) for name in (self.text[0], *self.extra_text)]
        label = _require_column(columns, self.label, "label", file_name) if self.label else None
        if label in texts:
            raise UserError(f"{file_name}: {label!r} cannot be both the text and the label. Name different columns.")
        return texts, label


def _require_column(columns: Sequence[str], names: Sequence[str], role: str, file_name: str) -> str:
    column = find_column(columns, names)
    if column is None:
        raise UserError(
            f"{file_name} has no {role} column (looked for {format_list(names)}). Its columns are "
            f"{format_list((name[:40] for name in columns), 12)}. Name one with --{role}-column, or add a header row."
        )
    if columns.count(column) > 1:
        raise UserError(f"{file_name} has two columns named {column!r}. Rename the one that is not the {role}.")
    return column
