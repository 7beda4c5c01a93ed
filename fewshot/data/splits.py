"""Partitions classes into train, valid and test sets: from a splits file, from the input files' names, or by seed."""

import hashlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any

from fewshot.data.dataset import PARTITION_ROLES
from fewshot.data.labels import match_labels
from fewshot.errors import UserError, format_list
from fewshot.storage import Location
from fewshot.tables.sources import ROLE_ALIASES

log = logging.getLogger(__name__)

Splits = dict[str, dict[str, list[str]]]  # partition name -> role -> labels
NUMBERED_PARTITIONS = ("01", "02", "03", "04", "05")


def _shuffle_labels(labels: Iterable[str], key: str) -> list[str]:
    # Sorting by hash is independent of the row order and of a random generator's version.
    return sorted(labels, key=lambda label: hashlib.sha256(f"{key}/{label}".encode()).digest())


def _get_held_out_count(class_count: int) -> int:
    return max(5, class_count // 5) if class_count >= 12 else class_count // 3


def generate_splits(labels: Sequence[str], seed: int) -> Splits:
    """Return five pseudo-random partitions of `labels`, determined by `seed`."""
    count = _get_held_out_count(len(labels))
    orders = {name: _shuffle_labels(labels, f"{seed}/{name}") for name in NUMBERED_PARTITIONS}
    return {
        name: {"train": order[2 * count :], "valid": order[count : 2 * count], "test": order[:count]}
        for name, order in orders.items()
    }


def derive_splits(labels_by_role: Mapping[str | None, set[str]], seed: int) -> Splits | None:
    """Return `labels_by_role` as partition `01`, or None unless it has disjoint train and test classes."""
    if None in labels_by_role or not {"train", "test"} <= labels_by_role.keys():
        return None
    if any(first & second for first, second in combinations(labels_by_role.values(), 2)):
        log.warning("The train and test inputs share classes, so their rows are pooled and the classes split by seed.")
        return None
    partition = {role: sorted(labels_by_role.get(role, ())) for role in PARTITION_ROLES}
    if not partition["valid"]:
        order = _shuffle_labels(partition["train"], str(seed))
        count = _get_held_out_count(len(order))
        partition["valid"], partition["train"] = order[:count], order[count:]
        log.info("No input is named valid, so %d training classes are held out for validation.", count)
    return {"01": partition}


def read_splits(file: Location) -> Splits:
    """Read the partitions in the JSON `file`. A single unnamed partition is named `01`."""
    content = file.read_json()
    if isinstance(content, dict) and all(isinstance(value, list) for value in content.values()):
        content = {"01": content}
    if not isinstance(content, dict) or not all(map(_is_partition, content.values())):
        expected = '{"01": {"train": [LABEL, ...], "valid": [...], "test": [...]}}'
        raise UserError(f"Invalid splits file {file}: expected {expected}.")
    return {
        name: {
            ROLE_ALIASES[role.lower()]: [str(label).strip() for label in labels] for role, labels in partition.items()
        }
        for name, partition in content.items()
    }


def _is_partition(value: Any) -> bool:
    roles = sorted(ROLE_ALIASES.get(role.lower(), "") for role in value) if isinstance(value, dict) else []
    return roles == sorted(PARTITION_ROLES) and all(isinstance(labels, list) for labels in value.values())


def validate_splits(splits: Splits, labels: Sequence[str], names: Mapping[str, str], origin: object) -> Splits:
    """Resolve the entries of `splits`, each one of `labels` or of their `names`, to sorted labels.

    An unknown class or an overlap between roles raises a `UserError` that names `origin`.
    """
    aliases = {name: label for label, name in names.items()} | {label: label for label in labels}
    resolved: Splits = {}
    for name, partition in sorted(splits.items()):
        entries = [entry for role in PARTITION_ROLES for entry in partition[role]]
        matches = match_labels(entries, aliases)
        if unknown := [entry for entry in entries if entry not in matches]:
            raise UserError(
                f"{origin}: partition {name!r} has unknown classes, with no rows in the data: {format_list(unknown)}. "
                "Correct their spelling, or remove them."
            )
        resolved[name] = {role: sorted({aliases[matches[key]] for key in partition[role]}) for role in PARTITION_ROLES}
        for first, second in combinations(PARTITION_ROLES, 2):
            if overlap := sorted(set(resolved[name][first]) & set(resolved[name][second])):
                raise UserError(
                    f"{origin}: in partition {name!r}, {first} and {second} overlap in {format_list(overlap)}. "
                    "Assign each class to one of them."
                )
    return resolved
