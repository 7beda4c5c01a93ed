"""Builds folds, and predicts the examples of each with a head that was fitted without them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fewshot.classifier.encoding import EncodedExamples
from fewshot.classifier.examples import Examples
from fewshot.classifier.scoring import HeadType, Scorer
from fewshot.data.texts import hash_text
from fewshot.methods.base import Method

_FOLD_COUNT = 5
MAX_VALIDATION_EXAMPLES = 4000


@dataclass(frozen=True)
class OutOfFoldPredictions:
    """V examples, each scored while it was held out."""

    indices: Tensor  # [V], into the examples
    targets: Tensor  # [V]
    logits: Tensor  # [V, N]
    scope_scores: Tensor  # [V]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, selection: slice) -> OutOfFoldPredictions:
        return OutOfFoldPredictions(*(getattr(self, field.name)[selection] for field in fields(self)))

    @property
    def is_correct(self) -> Tensor:
        return (self.logits.argmax(1) == self.targets).float()

    @property
    def soft_correctness(self) -> Tensor:
        """A sigmoid of the true class's margin. It is more sensitive to a change than `is_correct`."""
        targets = self.targets[:, None]
        margins = self.logits.gather(1, targets)[:, 0] - self.logits.scatter(1, targets, -torch.inf).amax(1)
        return (4 * margins / margins.abs().mean()).sigmoid()

    @property
    def class_counts(self) -> Tensor:
        return self.targets.bincount(minlength=self.logits.shape[1])

    def add_biases(self, logit_biases: Tensor) -> OutOfFoldPredictions:
        return replace(self, logits=self.logits + logit_biases)

    def average_by_class(self, values: Tensor) -> Tensor:
        """[V] -> [N], NaN for a class with no validation example."""
        return self.targets.bincount(values, self.logits.shape[1]) / self.class_counts

    @classmethod
    def concatenate(cls, parts: Sequence[OutOfFoldPredictions]) -> OutOfFoldPredictions | None:
        """Return None if there are no `parts`."""
        if not parts:
            return None
        return cls(*(torch.cat([getattr(part, field.name) for part in parts]) for field in fields(cls)))


class Fold(NamedTuple):
    excluded_indices: np.ndarray  # from training
    validation_indices: np.ndarray  # one example for each label of each excluded group


def build_folds(examples: Examples, group_ids: np.ndarray, trained_hashes: Collection[int], seed: int) -> list[Fold]:
    """Return stratified folds that keep each of the near-duplicate `group_ids` together.

    A group is never held out if one of its texts is in `trained_hashes`, or if that would empty a class.
    """
    targets, class_count = examples.targets, len(examples.names)
    shuffled = np.random.default_rng(seed).permutation(len(targets))
    texts = zip(group_ids.tolist(), examples.texts, strict=True)
    trained_groups = {group for group, text in texts if trained_hashes and hash_text(text) in trained_hashes}
    fold_by_group: dict[int, int] = {}
    for group in group_ids[shuffled[targets[shuffled].argsort(kind="stable")]].tolist():
        if group not in trained_groups:
            fold_by_group.setdefault(group, len(fold_by_group) % _FOLD_COUNT)
    fold_indices = np.array([fold_by_group.get(group, -1) for group in group_ids[shuffled].tolist()])
    support_counts = np.bincount(targets, minlength=class_count) + [bool(name) for name in examples.names.values()]
    folds, remaining_count = [], MAX_VALIDATION_EXAMPLES
    for fold_index in range(_FOLD_COUNT):
        indices: np.ndarray = shuffled[fold_indices == fold_index]
        fold_groups, fold_targets = group_ids.take(indices), targets.take(indices)
        is_emptied: np.ndarray = np.bincount(fold_targets, minlength=class_count) == support_counts
        required_groups = fold_groups.compress(is_emptied.take(fold_targets))
        _, first_indices = np.unique(fold_groups * class_count + fold_targets, return_index=True)
        first_indices.sort()
        is_allowed = np.isin(fold_groups.take(first_indices), required_groups, invert=True)
        validation_indices = indices.take(first_indices).compress(is_allowed)[:remaining_count]
        remaining_count -= len(validation_indices)
        if len(validation_indices):
            is_excluded = np.isin(fold_groups, group_ids.take(validation_indices))
            folds.append(Fold(indices.compress(is_excluded), validation_indices))
    return folds


@torch.no_grad()
def predict_fold(method: Method, encoded: EncodedExamples, fold: Fold, head_type: HeadType) -> OutOfFoldPredictions:
    """Fit a head on `encoded` without `fold`, and score the fold's validation examples."""
    scorer = Scorer.fit(method, encoded.exclude(fold.excluded_indices), head_type)
    validation, indices = encoded.select(fold.validation_indices), torch.from_numpy(fold.validation_indices)
    logits, scope_scores = scorer(method, scorer.pool_windows(validation.vectors, validation.windows))
    return OutOfFoldPredictions(indices, validation.targets.cpu(), logits.cpu(), scope_scores.cpu())
