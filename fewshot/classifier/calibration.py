"""Derives a temperature, a scope threshold and an accuracy estimate from out-of-fold predictions."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fewshot.classifier.cross_validation import OutOfFoldPredictions
from fewshot.classifier.examples import Examples, Label
from fewshot.classifier.scoring import Scorer
from fewshot.config.classifier import IN_SCOPE_RATE

_MAX_SUBSET_CORRECTION = 1.3  # of the inverse temperature
_FULL_DATA_ODDS_RATIO = 1.1  # the gain in the odds of a correct prediction from also fitting on the held-out fold
# Folds share their training examples, so their errors are correlated, and vary more than independent ones would.
_VARIANCE_INFLATION = 2.0
_PRIOR_L2_PENALTY = 1.0  # on a class's logit bias, so that it takes several false positives to move
_RARE_CLASS_RATIO = 0.5  # of the largest class's examples
_DIFFUSE_DEVIATIONS = 2.0  # within-class standard deviations of the scope score below the median class
# Standard deviations above the mean scope score of the background texts.
_BACKGROUND_CEILING, _UNCALIBRATED_THRESHOLD = 3.0, 1.1


@dataclass(frozen=True)
class Estimate:
    """The accuracy on new texts."""

    accuracy: float  # if classes are as frequent as among the examples
    macro_accuracy: float | None  # if all classes are equally frequent
    sample_size: int  # validation examples, near-duplicates counted once

    @property
    def margin(self) -> float:
        """The half-width of an interval around `accuracy` that contains Agresti and Coull's 95% interval."""
        size = self.sample_size / _VARIANCE_INFLATION
        center = (self.accuracy * size + 2) / (size + 4)
        return abs(center - self.accuracy) + 1.96 * math.sqrt(center * (1 - center) / (size + 4))


@dataclass(frozen=True)
class Calibration:
    inverse_temperature: float = 1.0  # logits are multiplied by it
    scope_scores: list[float] = field(default_factory=list)  # of the validation examples, except diffuse classes'
    estimate: Estimate | None = None
    logit_biases: dict[Label, float] = field(default_factory=dict)  # negative, for rare classes
    scope_deficits: dict[Label, float] = field(default_factory=dict)  # of diffuse classes, against the others
    default_threshold: float = 0.0  # for too few `scope_scores` to give a quantile

    @cached_property
    def _sorted_scores(self) -> np.ndarray:
        return np.sort(self.scope_scores)

    def get_threshold(self, in_scope_rate: float) -> float:
        """Return the scope score that the fraction `in_scope_rate` of the classes' texts reach."""
        count = len(self.scope_scores)
        if in_scope_rate == 1:
            return -1.0
        if (count + 1) * (1 - in_scope_rate) < 1:  # even the lowest of so few would flag too many
            return min([self.default_threshold, *self.scope_scores])
        # Weibull's quantile. `np.quantile` would sort again for every request, which is 4% of one text's time.
        return float(np.interp((count + 1) * (1 - in_scope_rate) - 1, np.arange(count), self._sorted_scores))

    def get_logit_biases(self, examples: Examples) -> Tensor:
        """Return [N]. A class that has gained `examples` since the calibration loses some of its bias."""
        biases = torch.tensor([self.logit_biases.get(label, 0.0) for label in examples.names])
        return biases.maximum(_compute_log_priors(examples) / self.inverse_temperature)

    def apply(self, scorer: Scorer, examples: Examples, background: Tensor) -> tuple[Scorer, Calibration]:
        """Return `scorer` with the per-class corrections, and this calibration with a threshold for its classes."""
        scores = scorer.compute_class_scope_scores(background).cpu()  # [background texts, N]
        nearest = scores.amax(1)
        deviations = _BACKGROUND_CEILING if self.scope_scores else _UNCALIBRATED_THRESHOLD
        calibration = replace(self, default_threshold=(nearest.mean() + deviations * nearest.std()).item())
        # A diffuse class gets a lower threshold, though never one that unrelated texts reach. A catch-all class, whose
        # examples are no closer to it than unrelated texts are, gets none.
        ceilings = scores.mean(0) + _BACKGROUND_CEILING * scores.std(0)
        deficits = torch.tensor([self.scope_deficits.get(label, 0.0) for label in examples.names])
        is_catch_all = calibration.get_threshold(0.5) - deficits < ceilings
        offsets = deficits.minimum(calibration.get_threshold(IN_SCOPE_RATE) - ceilings).clamp(min=0) * ~is_catch_all
        return scorer.add_biases(self.get_logit_biases(examples), offsets), calibration


def calibrate(
    examples: Examples, untuned: OutOfFoldPredictions, tuned: OutOfFoldPredictions | None = None
) -> Calibration:
    """Calibrate on the `untuned` encoder's predictions, or on the `tuned` encoder's if there are any.

    `tuned` covers only a prefix of `untuned`, which corrects for how easy that subset happens to be.
    """
    biases = _fit_logit_biases(untuned, _compute_log_priors(examples))
    untuned = untuned.add_biases(biases)
    accuracy = untuned_accuracy = untuned.is_correct.mean().item()
    if tuned:
        tuned, subset = tuned.add_biases(biases), untuned[: len(tuned)]
        correction = fit_inverse_temperature(subset) / fit_inverse_temperature(untuned)
        correction = min(max(correction, 1 / _MAX_SUBSET_CORRECTION), _MAX_SUBSET_CORRECTION)
        accuracy += (tuned.is_correct.mean() - subset.is_correct.mean()).item()
        inverse_temperature = fit_inverse_temperature(tuned) / correction
    else:
        accuracy = _FULL_DATA_ODDS_RATIO * accuracy / (_FULL_DATA_ODDS_RATIO * accuracy + 1 - accuracy)
        inverse_temperature = fit_inverse_temperature(untuned, accuracy - untuned_accuracy)
    final, deficits = tuned or untuned, _compute_scope_deficits(untuned)
    macro_accuracy = untuned.average_by_class(untuned.is_correct).nanmean().item() + accuracy - untuned_accuracy
    return Calibration(
        inverse_temperature,
        final.scope_scores[deficits[final.targets] == 0].tolist(),
        Estimate(min(max(accuracy, 0), 1), min(max(macro_accuracy, 0), 1), len(final)),
        {label: bias for label, bias in zip(examples.names, biases.tolist(), strict=True) if bias},
        {label: deficit for label, deficit in zip(examples.names, deficits.tolist(), strict=True) if deficit},
    )


def _compute_log_priors(examples: Examples) -> Tensor:
    """Return [N]: the log of a rare class's size over the largest's, and 0 for other classes and empty ones."""
    counts = torch.from_numpy(examples.targets).bincount(minlength=len(examples.names))
    ratios = counts / counts.max().clamp(min=1)
    return torch.where((counts > 0) & (ratios <= _RARE_CLASS_RATIO), ratios.log(), 0)


def _fit_logit_biases(predictions: OutOfFoldPredictions, log_priors: Tensor) -> Tensor:
    """Return [N] biases that lower a rare class as far as its false positives require.

    The head is class-balanced, so a rare class gets too much probability. The full log prior would keep a class of a
    few examples from ever winning, so it only bounds the bias.
    """
    biases, counts = torch.zeros_like(log_priors), predictions.class_counts
    for _ in range(4 if log_priors.any() else 0):
        scale = fit_inverse_temperature(predictions.add_biases(biases))
        for _ in range(8):  # damped Newton steps on the penalized log likelihood
            probabilities = (scale * (predictions.logits + biases)).softmax(1)
            gradient = probabilities.sum(0) - counts + _PRIOR_L2_PENALTY * scale * biases
            curvature = (probabilities * (1 - probabilities)).sum(0) + _PRIOR_L2_PENALTY
            biases = (scale * biases - 0.5 * gradient / curvature).maximum(log_priors).clamp(max=0) / scale
    return biases


def _compute_scope_deficits(predictions: OutOfFoldPredictions) -> Tensor:
    """Return [N]: how far the scope score of a diffuse class, such as `other`, is below the median class's, or 0."""
    means, counts = predictions.average_by_class(predictions.scope_scores), predictions.class_counts
    degrees_of_freedom = len(predictions) - counts.count_nonzero()
    deviation = ((predictions.scope_scores - means[predictions.targets]).square().sum() / degrees_of_freedom).sqrt()
    deficits = means.nanquantile(0.5, interpolation="higher") - means
    return torch.where((counts > 2) & (deficits > deviation * (_DIFFUSE_DEVIATIONS + 2 / counts.sqrt())), deficits, 0)


def fit_inverse_temperature(predictions: OutOfFoldPredictions, accuracy_gain: float = 0.0) -> float:
    """Return the factor on the logits at which the mean confidence equals the accuracy plus `accuracy_gain`.

    Unlike the likelihood, this is robust to a few mislabelled examples. By Laplace's rule, V correct predictions out
    of V give an accuracy of (V + 1) / (V + 2).
    """
    accuracy = (predictions.is_correct.sum().item() + accuracy_gain * len(predictions) + 1) / (len(predictions) + 2)
    low, high = math.log(1e-3), math.log(1e2)
    for _ in range(20):  # bisection
        middle = (low + high) / 2
        confidence = (math.exp(middle) * predictions.logits).softmax(1).amax(1).mean().item()
        low, high = (middle, high) if confidence < accuracy else (low, middle)
    return math.exp(middle)
