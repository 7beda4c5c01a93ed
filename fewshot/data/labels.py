"""Label normalization: which spellings of a label denote the same class."""

import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping

from fewshot.errors import format_list

log = logging.getLogger(__name__)

_INTEGRAL_FLOAT = re.compile(r"(0|-?[1-9][0-9]*)[.,]0{1,2}")  # not 1.000, which may be a thousand
_ZERO_WIDTH = re.compile("[\u200b\ufeff]")


def normalize_label(label: object) -> str:
    """Return a comparison key for `label` that ignores case, whitespace, type and a trailing `.` or `.0`."""
    key = " ".join(unicodedata.normalize("NFKC", _ZERO_WIDTH.sub("", str(label))).casefold().split())
    return match[1] if (match := _INTEGRAL_FLOAT.fullmatch(key)) else key.removesuffix(".") or key


def match_labels[T: Hashable](labels: Iterable[T], classes: Iterable[T]) -> dict[T, T]:
    """Map each of `labels` that matches one of `classes` to that class. An exact match takes precedence."""
    exact_matches = {name: name for name in classes}
    classes_by_key = {normalize_label(name): name for name in exact_matches}
    matches = {label: exact_matches.get(label, classes_by_key.get(normalize_label(label))) for label in set(labels)}
    return {label: match for label, match in matches.items() if match is not None}


def unify_spellings[T: Hashable](label_counts: Mapping[T, int], classes: Iterable[T] = ()) -> dict[T, T]:
    """Map each label of `label_counts` to one of `classes`, or else to its most frequent spelling. Log each merge."""
    spellings = match_labels(label_counts, classes)
    groups: dict[str, Counter[T]] = defaultdict(Counter)
    for label, count in label_counts.items():
        if label not in spellings:
            groups[normalize_label(label)][label] = count
    for group in groups.values():
        # Ties do not depend on the row order.
        canonical = min(group, key=lambda label: (-group[label], len(str(label)), str(label)))
        spellings |= dict.fromkeys(group, canonical)
    if merges := [f"{label!r} as {canonical!r}" for label, canonical in spellings.items() if label != canonical]:
        log.warning("Merged spellings of one label: reading %s.", format_list(sorted(merges), quote=False))
    return spellings
