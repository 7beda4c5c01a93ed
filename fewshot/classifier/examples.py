"""A classifier's classes and examples, and the validation of texts, labels and weights from Python callers."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fewshot.data.labels import match_labels, unify_spellings
from fewshot.data.limits import MAX_LABEL_CHARACTERS, MAX_ROW_CHARACTERS
from fewshot.data.names import get_readable_name
from fewshot.data.texts import normalize_text
from fewshot.errors import UserError, format_list
from fewshot.tables.batches import format_cell, join_texts

log = logging.getLogger(__name__)

Label = str | int | float | bool
MAX_CLASSES = 10_000  # the head's work is examples × classes


def _convert_column(column: Iterable[Any], item_name: str) -> list[Any]:
    """Return built-in Python values, with None for each of pandas' and NumPy's missing values."""
    if getattr(column, "shape", ())[1:] == (1,):  # df[["text"]]
        column = np.asarray(column, dtype=object)[:, 0]
    if isinstance(column, str | bytes | Mapping) or not isinstance(column, Iterable) or getattr(column, "ndim", 1) != 1:
        raise UserError(f"The {item_name}s must be a list or one column; got a {type(column).__name__}. Pass [...].")
    values = [value.item() if isinstance(value, np.generic) else value for value in column]
    for position, value in enumerate(values):
        if isinstance(value, str):
            continue
        if isinstance(value, Iterable) and not isinstance(value, bytes):
            raise UserError(f"{item_name}s[{position}] has several values. Give each row one {item_name}.")
        if type(value).__name__ in ("NAType", "NaTType") or (isinstance(value, float) and math.isnan(value)):
            values[position] = None
    return values


def validate_texts(texts: Any, text_columns: Sequence[str] = ()) -> list[str]:
    """Return `texts` as strings, "" where missing or blank. A data frame's `text_columns` are joined."""
    if text_columns and set(text_columns) <= set(getattr(texts, "columns", ())):
        texts = list(map(join_texts, zip(*(validate_texts(texts[name]) for name in text_columns), strict=True)))
    cells = [format_cell(value) for value in _convert_column(texts, "text")]
    for position, text in enumerate(cells):
        if len(text) > MAX_ROW_CHARACTERS:
            raise UserError(f"texts[{position}] exceeds the limit of {MAX_ROW_CHARACTERS:,} characters. Truncate it.")
    return ["" if text.isspace() else text for text in cells]


def validate_labels(labels: Iterable[Any], texts: Sequence[str]) -> list[Any]:
    """Return one of `labels` for each of `texts`. Only an empty text may lack its label."""
    values = _convert_column(labels, "label")
    if len(values) != len(texts):
        raise UserError(f"There are {len(texts)} texts and {len(values)} labels. Give each text one label.")
    for position, (text, label) in enumerate(zip(texts, values, strict=True)):
        if text:
            _validate_label(label, f"labels[{position}]")
    return values


def validate_weights(sample_weight: Iterable[Any] | None, text_count: int) -> np.ndarray:
    """Return one finite, non-negative weight for each text."""
    try:
        values = [1.0] * text_count if sample_weight is None else _convert_column(sample_weight, "weight")
        weights: np.ndarray = np.array(values, float)
    except TypeError, ValueError:
        raise UserError("sample_weight must be a list of numbers, one for each text.") from None
    if len(weights) != text_count:
        raise UserError(f"sample_weight has {len(weights)} values for {text_count} texts. Pass one for each text.")
    if not np.isfinite(weights).all() or (weights < 0).any() or (text_count and not weights.any()):
        raise UserError("sample_weight must be finite and non-negative, with at least one weight above zero.")
    return weights


def _validate_label(label: Any, subject: str) -> Label:
    label = label.item() if isinstance(label, np.generic) else label
    if label is None or label != label or (isinstance(label, str) and not label.strip()):
        raise UserError(f"{subject} is empty. Label the text or remove it.")
    if not isinstance(label, Label):
        raise UserError(f"{subject} is a {type(label).__name__}. Pass a string or a number.")
    if len(str(label)) > MAX_LABEL_CHARACTERS:
        raise UserError(f"{subject} exceeds the limit of {MAX_LABEL_CHARACTERS:,} characters. Shorten it.")
    return label


def _sort_labels(labels: Iterable[Any]) -> list[Any]:
    return sorted(labels, key=lambda label: (isinstance(label, str), label))


@dataclass(frozen=True)
class Examples:
    names: dict[Label, str] = field(default_factory=dict)  # by sorted label: the text that the encoder reads, or ""
    texts: list[str] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)  # in the texts passed to `fit`; additions follow
    weights: list[float] = field(default_factory=list)

    @property
    def classes(self) -> list[Label]:
        return list(self.names)

    @property
    def targets(self) -> np.ndarray:
        """Each example's class index."""
        target_by_label = {label: target for target, label in enumerate(self.names)}
        return np.array([target_by_label[label] for label in self.labels], dtype=np.int64)

    @property
    def class_array(self) -> np.ndarray:
        """`classes`, with a numeric dtype if they are numbers of one type."""
        is_numeric = len(set(map(type, self.names))) == 1 and not isinstance(self.classes[0], str)
        return np.array(self.classes, dtype=None if is_numeric else object)

    def extend(
        self, texts: list[str], labels: list[Label], descriptions: Mapping[Any, Any], weights: np.ndarray | None = None
    ) -> Examples:
        """Return a copy with the non-empty `texts` and the classes in `descriptions`, which replace their names."""
        if "" in texts:
            log.warning("Skipped %d empty text(s); the first is texts[%d].", texts.count(""), texts.index(""))
        weights = np.ones(len(texts)) if weights is None else weights
        indices = [index for index, text in enumerate(texts) if text and weights[index]]
        described = {
            _validate_label(label, "A class's label"): text.strip()
            for label, text in zip(descriptions, validate_texts(descriptions.values()), strict=True)
        }
        label_counts = Counter(labels[index] for index in indices)
        label_counts.update(dict.fromkeys(described, 0))
        spellings = unify_spellings(label_counts, self.names)
        new_labels = [spellings[labels[index]] for index in indices]
        new_keys = [label for label in dict.fromkeys(spellings.values()) if label not in self.names]
        if len(self.names) + len(new_keys) > MAX_CLASSES:
            raise UserError(f"The number of classes exceeds the limit of {MAX_CLASSES:,}. Check the labels.")
        names = self.names | {label: get_readable_name(label) if isinstance(label, str) else "" for label in new_keys}
        names |= {spellings[label]: text for label, text in described.items() if text}
        used_labels = {*self.labels, *new_labels}
        for label in described:
            if not names[spellings[label]] and spellings[label] not in used_labels:
                raise UserError(f"The label {label!r} has no readable name. Give it a description or an example.")
        first_position = max(self.positions, default=-1) + 1
        return Examples(
            {label: names[label] for label in _sort_labels(names)},
            self.texts + [texts[index] for index in indices],
            self.labels + new_labels,
            self.positions + [first_position + index for index in indices],
            self.weights + (weights[indices] / weights[indices].mean() if indices else weights[:0]).tolist(),
        )

    def select(self, indices: Sequence[int]) -> Examples:
        """Keep only the examples at `indices`, and every class that still has a name or an example."""
        columns: tuple[list[Any], ...] = self.texts, self.labels, self.positions, self.weights
        texts, labels, positions, weights = ([column[index] for index in indices] for column in columns)
        used_labels = set(labels)
        names = {label: name for label, name in self.names.items() if name or label in used_labels}
        return Examples(names, texts, labels, positions, weights)

    def upsert(self, texts: list[str], labels: list[Label]) -> Examples:
        """Add examples. Each replaces any earlier example with the same text."""
        examples = self.extend(texts, labels, {})
        keys = list(map(normalize_text, examples.texts))
        latest_indices = {key: index for index, key in enumerate(keys[len(self.texts) :], len(self.texts))}
        return examples.select([index for index, key in enumerate(keys) if latest_indices.get(key, index) == index])

    def remove_class(self, label: Label) -> Examples:
        examples = self.select([index for index, example_label in enumerate(self.labels) if example_label != label])
        return replace(examples, names={other: name for other, name in examples.names.items() if other != label})

    def apply_class_names(self, class_names: Mapping[Any, str] | Iterable[str] | None) -> Examples:
        """Return a copy in which `class_names`, as `Classifier` takes them, name the classes with no description."""
        if class_names is None:
            return self
        if isinstance(class_names, str):
            raise UserError(f"class_names must be a list, or a mapping from labels; got the string {class_names!r}.")
        names = dict(class_names if isinstance(class_names, Mapping) else enumerate(class_names))
        if not match_labels(self.names, names):  # `cross_val_predict` numbers the labels in sorted order
            names = {index: names[label] for index, label in enumerate(_sort_labels(names))}
        keys = match_labels(self.names, names)
        if unnamed := [label for label, name in self.names.items() if not name and label not in keys]:
            raise UserError(f"class_names has no name for the labels {format_list(unnamed)}. Add them.")
        undescribed = [label for label in keys if self.names[label] in ("", get_readable_name(str(label)))]
        return self.extend([], [], {label: get_readable_name(str(names[keys[label]])) for label in undescribed})
