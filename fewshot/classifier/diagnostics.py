"""The report of a fit: the estimated accuracy, confused classes, suspect labels and duplicates."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from operator import attrgetter
from textwrap import shorten
from typing import NamedTuple

import numpy as np

from fewshot.classifier.calibration import Estimate, fit_inverse_temperature
from fewshot.classifier.cross_validation import OutOfFoldPredictions
from fewshot.classifier.examples import Examples, Label
from fewshot.classifier.scoring import HeadType

NO_NAMES_MESSAGE = "No class has a name, so only the examples count. Pass class_names or --label-names to use names."
_MAX_SHOWN_ENTRIES = 5
_MIN_SUSPECT_ODDS = 50  # of another class against the example's label


class Confusion(NamedTuple):
    first: Label
    second: Label
    times: int  # in either direction


class Example(NamedTuple):
    position: int  # in the texts passed to `fit`
    text: str
    label: Label


class Suspect(NamedTuple):
    example: Example
    likelier: Label
    confidence: float


class ClassScore(NamedTuple):
    """Counts among the held-out examples."""

    label: Label
    held_out: int
    correct: int
    predicted: int

    @property
    def recall(self) -> float | None:
        return self.correct / self.held_out if self.held_out else None

    @property
    def precision(self) -> float | None:
        return self.correct / self.predicted if self.predicted else None


@dataclass(frozen=True)
class Report:
    classes: int = 0
    examples: int = 0
    steps: int | None = 0  # of fine-tuning; 0 also if it was dropped; None if a stored classifier lacks it
    unlabelled: int | None = None  # texts of the pool that were used; None without a pool
    pool_rejection: str | None = None  # the reason that none were used
    head: HeadType = "refined"
    has_names: bool = True  # whether any class has a name or a description
    estimate: Estimate | None = None  # None where no example could be held out
    is_estimate_inherited: bool = False  # from before a change, since fine-tuned examples cannot be held out
    is_outdated: bool = False  # `Classifier.report_` refreshes it on first use, since that costs five heads
    class_scores: list[ClassScore] = field(default_factory=list)
    confusions: list[Confusion] = field(default_factory=list)  # the most frequent first
    suspects: list[Suspect] = field(default_factory=list)  # the most suspicious first
    duplicates: list[list[Example]] = field(default_factory=list)  # those whose labels differ first

    @property
    def accuracy(self) -> float | None:
        """Estimated for texts whose classes are as frequent as among the examples."""
        return self.estimate.accuracy if self.estimate else None

    @property
    def macro_accuracy(self) -> float | None:
        """Estimated for equally frequent classes."""
        return self.estimate.macro_accuracy if self.estimate else None

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% interval of `accuracy`."""
        if self.estimate is None:
            return None
        accuracy, margin = self.estimate.accuracy, self.estimate.margin
        return max(accuracy - margin, 0.0), min(accuracy + margin, 1.0)

    @property
    def held_out(self) -> int:
        return self.estimate.sample_size if self.estimate else 0

    def __str__(self) -> str:
        return self.format_text(lambda position: f"texts[{position}]")

    def _format_summary(self) -> list[str]:
        step_count = f" for {self.steps} steps" if self.steps else ""
        tuning = "the encoder left as it was" if self.steps == 0 else f"fine-tuned{step_count}"
        lines = [f"{self.classes} classes, {self.examples} examples, {tuning}."]
        if not self.has_names:
            lines.append(NO_NAMES_MESSAGE)
        if self.unlabelled:
            lines.append(f"{self.unlabelled} unlabelled texts were used.")
        elif self.pool_rejection:
            lines.append(f"The unlabelled texts were left out, since {self.pool_rejection}.")
        if (estimate := self.estimate) is None:
            return [*lines, "No example could be held out, so accuracy is unknown and confidences are not calibrated."]
        margin = math.ceil(100 * estimate.margin)
        lines.append(f"Estimated accuracy: {estimate.accuracy:.0%} ± {margin} ({self.held_out} examples held out)")
        lines.append("  It assumes the examples' distribution of classes.")
        if estimate.macro_accuracy is not None:
            lines[-1] += f" With equally frequent classes (macro): {estimate.macro_accuracy:.0%}."
        if self.is_estimate_inherited:
            lines.append("  It is based on examples held out before the latest change, and does not cover new classes.")
        return lines

    def format_text(self, format_position: Callable[[int], str]) -> str:
        """Return the report. `format_position` tells the user where the example at a position is."""
        lines = self._format_summary()
        scores = sorted((score for score in self.class_scores if score.held_out), key=attrgetter("recall"))
        sections = {
            "Held-out recall by class, lowest first": [
                f"{score.label}: {score.recall:.0%} ({score.correct} of {score.held_out})"
                + (f", precision {score.precision:.0%}" if score.predicted else "")
                for score in scores
            ],
            "Most often confused": ["{} and {}: {} time(s)".format(*pair) for pair in self.confusions],
            "Possibly mislabelled": [
                f"{format_position(position)}: {_quote_text(text)} is labelled {label}, and looks like {predicted}"
                for (position, text, label), predicted, _ in self.suspects
            ],
            "Duplicated or nearly so": [
                f"{_quote_text(group[0].text)}, {len(group)} times: "
                + "; ".join(f"{format_position(position)} ({label})" for position, _, label in group[:3])
                for group in self.duplicates
            ],
        }
        for title, entries in sections.items():
            if shown := entries[:_MAX_SHOWN_ENTRIES]:
                lines.append(f"{title} ({len(shown)} of {len(entries)}):" if shown != entries else f"{title}:")
                lines += [f"  {entry}" for entry in shown]
        return "\n".join(lines)


def _quote_text(text: str) -> str:
    return repr(shorten(text[:200], 70, placeholder="…") if " " in text[:60] else text[:70])


def describe_examples(
    report: Report, examples: Examples, group_ids: np.ndarray, predictions: OutOfFoldPredictions | None
) -> Report:
    """Return `report` with the diagnostics of `examples`. Without `predictions`, its held-out diagnostics stay."""
    entries = list(map(Example, examples.positions, examples.texts, examples.labels, strict=True))
    classes, has_names = examples.classes, any(examples.names.values())
    report = replace(report, classes=len(classes), examples=len(entries), has_names=has_names, is_outdated=False)
    report = replace(report, duplicates=_find_duplicates(entries, group_ids))
    if predictions is None:
        return report
    targets, predicted = predictions.targets, predictions.logits.argmax(1)
    columns = targets, targets[predicted == targets], predicted
    counts = (column.bincount(minlength=len(classes)).tolist() for column in columns)
    errors = (pair for pair in zip(targets.tolist(), predicted.tolist(), strict=True) if pair[0] != pair[1])
    pair_counts = Counter((min(pair), max(pair)) for pair in errors).most_common()
    return replace(
        report,
        class_scores=list(map(ClassScore, classes, *counts, strict=True)),
        confusions=[Confusion(classes[first], classes[second], count) for (first, second), count in pair_counts],
        suspects=_find_suspects(predictions, classes, entries),
    )


def restrict_report(report: Report, examples: Examples) -> Report:
    """Return `report` without the classes and examples that `examples` no longer has, marked as outdated."""
    classes, positions, estimate = examples.names.keys(), set(examples.positions), report.estimate
    scores = [score for score in report.class_scores if score.label in classes]
    old_scores, new_scores = ([score for score in side if score.held_out] for side in (report.class_scores, scores))
    if estimate and len(new_scores) < len(old_scores):
        estimate = _adjust_estimate(estimate, old_scores, new_scores) if new_scores else None
    suspects = [suspect for suspect in report.suspects if suspect.example.position in positions]
    return replace(
        report,
        estimate=estimate,
        is_outdated=True,
        class_scores=scores,
        confusions=[pair for pair in report.confusions if pair.first in classes and pair.second in classes],
        suspects=[suspect for suspect in suspects if suspect.likelier in classes],
        duplicates=[],
    )


def _adjust_estimate(estimate: Estimate, old_scores: list[ClassScore], new_scores: list[ClassScore]) -> Estimate:
    def summarize_scores(scores: list[ClassScore]) -> tuple[int, np.ndarray]:
        correct, held_out = np.array([(score.correct, score.held_out) for score in scores]).T
        return held_out.sum(), np.array([correct.sum() / held_out.sum(), (correct / held_out).mean()])

    (old_count, old_accuracies), (new_count, new_accuracies) = map(summarize_scores, (old_scores, new_scores))
    accuracies = new_accuracies - old_accuracies + [estimate.accuracy, estimate.macro_accuracy]
    accuracy, macro_accuracy = accuracies.clip(0, 1).tolist()
    return Estimate(accuracy, macro_accuracy, math.ceil(estimate.sample_size * new_count / old_count))


def _find_suspects(predictions: OutOfFoldPredictions, classes: list[Label], examples: list[Example]) -> list[Suspect]:
    """Return the examples that were confidently predicted as another class while held out."""
    # A mislabelled example lowers the inverse temperature that should expose it, especially in a small set.
    log_probabilities = (max(fit_inverse_temperature(predictions), 1) * predictions.logits).log_softmax(1)
    maxima, predicted = log_probabilities.max(1)
    log_odds = maxima - log_probabilities.gather(1, predictions.targets[:, None])[:, 0]
    return [
        Suspect(examples[int(predictions.indices[index])], classes[int(predicted[index])], maxima[index].exp().item())
        for index in log_odds.argsort(descending=True).tolist()
        if log_odds[index] > math.log(_MIN_SUSPECT_ODDS) and maxima[index] > math.log(0.5)
    ]


def _find_duplicates(examples: list[Example], group_ids: np.ndarray) -> list[list[Example]]:
    groups = defaultdict(list)
    for example, group_id in zip(examples, group_ids.tolist(), strict=True):
        groups[group_id].append(example)
    duplicates = [group for group in groups.values() if len(group) > 1]
    return sorted(duplicates, key=lambda group: len({example.label for example in group}) == 1)
