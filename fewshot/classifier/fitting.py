"""The full fit (cross-validate, fine-tune, calibrate, report), and the refit of the head after examples change."""

import logging
import math
from bisect import bisect_left
from dataclasses import replace
from itertools import accumulate, compress

import numpy as np
import torch
from tqdm import tqdm

from fewshot.classifier.calibration import calibrate
from fewshot.classifier.cross_validation import (
    MAX_VALIDATION_EXAMPLES,
    Fold,
    OutOfFoldPredictions,
    build_folds,
    predict_fold,
)
from fewshot.classifier.diagnostics import NO_NAMES_MESSAGE, Report, describe_examples, restrict_report
from fewshot.classifier.encoding import EncodedExamples, encode_examples
from fewshot.classifier.examples import Examples
from fewshot.classifier.finetuning import FineTuner
from fewshot.classifier.scoring import HeadType, Scorer
from fewshot.classifier.state import ClassifierState, InitialState
from fewshot.config.classifier import RECIPES, ClassifierConfig
from fewshot.data.texts import hash_text
from fewshot.semi_supervised.label_propagation import PseudoLabeler

log = logging.getLogger(__name__)

_MIN_DEFAULT_STEPS = 40
_EXAMPLES_PER_DEFAULT_STEP = 4
_TRIAL_FRACTION = 0.5  # of the steps, which are taken with a fold held out
_MIN_VALIDATION_EXAMPLES = 100  # with half as many, sampling noise moves the confidences by 0.05
_RECALIBRATION_GROWTH = 1.5  # of the validation examples, since a calibration fits five more heads
_POOL_IN_SCOPE_RATE = 0.97  # an unlabelled text must be in scope at this rate
_NO_INDICES = np.empty(0, dtype=np.int64)


def fit_classifier(
    initial: InitialState, examples: Examples, unlabelled: list[str] | None, config: ClassifierConfig
) -> ClassifierState:
    """Fit on `examples`. Fine-tuning is dropped if it hurts on held-out ones, and `unlabelled` unless it helps."""
    if _get_step_count(examples, config, has_pool=False):
        initial = replace(initial, has_episodic_head=False)
    method, head_type = initial.model.method, initial.select_head(examples)
    labeler = PseudoLabeler(method, encode_examples(method, examples))
    if not any(examples.names.values()):
        log.warning(NO_NAMES_MESSAGE)
    group_ids, folds = _split_examples(initial, examples, labeler.encoded, config.seed)
    predictions, pool_rejection = _cross_validate(labeler, folds, head_type), None
    refined = _cross_validate(labeler, folds, "refined") if head_type == "episodic" else None
    if predictions and refined and _is_significantly_worse(predictions, refined):
        initial, head_type, predictions = replace(initial, has_episodic_head=False), "refined", refined
    if unlabelled is not None:
        initial = initial.encode_background()
        labeler, predictions, pool_rejection = _add_pool(
            initial, examples, labeler, unlabelled, folds, predictions, config.seed
        )

    steps = _get_step_count(examples, config, has_pool=bool(labeler.texts))
    tuner, trials = _fine_tune(labeler, examples, folds, predictions, config, steps) if steps else (None, None)
    is_inherited = not _is_representative(initial, examples, predictions)
    if predictions and not is_inherited:
        initial = replace(initial, calibration=calibrate(examples, predictions, trials))
    if tuner:
        model = replace(initial.model, method=tuner.finalize_method())
        trained_texts = compress(examples.texts, tuner.objective.example_visits)
        hashes = initial.training_text_hashes.union(map(hash_text, trained_texts))
        initial = replace(initial, model=model, training_text_hashes=hashes, background=initial.background[:0])
        labeler = PseudoLabeler(model.method, encode_examples(model.method, examples, validate=False), labeler.texts)

    report = Report(
        steps=steps if tuner else 0,
        unlabelled=None if unlabelled is None else len(labeler.texts),
        pool_rejection=pool_rejection,
        head=head_type,
        estimate=initial.calibration.estimate,
        is_estimate_inherited=is_inherited,
    )
    if predictions:
        predictions = trials if trials and len(trials) == len(predictions) else predictions
        predictions = predictions.add_biases(initial.calibration.get_logit_biases(examples))
    report = describe_examples(report, examples, group_ids, predictions)
    return _build_state(initial, examples, labeler.add_centroids(_NO_INDICES), report)


def refit_classifier(previous: ClassifierState | InitialState, examples: Examples, seed: int) -> ClassifierState:
    """Fit the head of `previous` on changed `examples`, with its encoder frozen."""
    method = previous.model.method
    if isinstance(previous, ClassifierState):
        encoded = encode_examples(method, examples, (previous.examples, previous.encoded))
        initial, encoded, report = previous.initial, _copy_centroids(previous, examples, encoded), previous.report
        has_grown = not initial.calibration.scope_scores or len(examples.texts) > len(previous.examples.texts)
    else:
        initial, encoded, has_grown = previous, encode_examples(method, examples), True
        report = Report(estimate=initial.calibration.estimate)
    untrained_count = sum(hash_text(text) not in initial.training_text_hashes for text in examples.texts)
    validation_count = min(untrained_count, MAX_VALIDATION_EXAMPLES)
    if has_grown and validation_count > _RECALIBRATION_GROWTH * len(initial.calibration.scope_scores):
        _, predictions = _cross_validate_state(initial, examples, encoded, seed)
        initial = replace(initial, calibration=calibrate(examples, predictions)) if predictions else initial
    state = _build_state(initial, examples, encoded, restrict_report(report, examples))
    if isinstance(previous, InitialState):
        return state
    removed_classes = previous.removed_classes | (previous.examples.names.keys() - examples.names.keys())
    return replace(state, text_columns=previous.text_columns, removed_classes=removed_classes)


def refresh_report(state: ClassifierState, seed: int) -> ClassifierState:
    """Return `state` with a report on its current classes and examples."""
    initial, examples = state.initial, state.examples
    group_ids, predictions = _cross_validate_state(initial, examples, state.encoded, seed)
    report = replace(state.report, head=initial.select_head(examples), is_estimate_inherited=predictions is None)
    if predictions:
        report = replace(report, estimate=calibrate(examples, predictions).estimate)
        predictions = predictions.add_biases(initial.calibration.get_logit_biases(examples))
    return replace(state, report=describe_examples(report, examples, group_ids, predictions))


def _build_state(
    initial: InitialState, examples: Examples, encoded: EncodedExamples, report: Report
) -> ClassifierState:
    initial = initial.encode_background()
    scorer = Scorer.fit(initial.model.method, encoded, initial.select_head(examples))
    scorer, calibration = initial.calibration.apply(scorer, examples, initial.background)
    return ClassifierState(replace(initial, calibration=calibration), examples, encoded, scorer, report)


def _split_examples(
    initial: InitialState, examples: Examples, encoded: EncodedExamples, seed: int
) -> tuple[np.ndarray, list[Fold]]:
    """Return each example's near-duplicate group, and the folds."""
    from fewshot.classifier.near_duplicates import group_near_duplicates  # prediction must not wait for SciPy

    group_ids = group_near_duplicates(examples.texts, encoded.vectors, examples.targets)
    folds = build_folds(examples, group_ids, initial.training_text_hashes, seed) if len(examples.names) > 1 else []
    return group_ids, folds


def _add_pool(
    initial: InitialState,
    examples: Examples,
    labeler: PseudoLabeler,
    unlabelled: list[str],
    folds: list[Fold],
    predictions: OutOfFoldPredictions | None,
    seed: int,
) -> tuple[PseudoLabeler, OutOfFoldPredictions | None, str | None]:
    """Return `labeler` and `predictions` with the `unlabelled` texts if those help, or unchanged with the reason."""
    if predictions is None:
        return labeler, predictions, "their effect cannot be checked without examples to hold out"
    scorer = Scorer.fit(labeler.method, labeler.encoded, "refined")
    # Diffuse classes count here, or their texts would be left out of the pool.
    calibration = replace(initial.calibration, scope_scores=predictions.scope_scores.tolist())
    threshold = calibration.apply(scorer, examples, initial.background)[1].get_threshold(_POOL_IN_SCOPE_RATE)
    pool_labeler = labeler.sample_pool(unlabelled, scorer, threshold, seed)
    if not pool_labeler.texts:
        return labeler, predictions, "none of them is both new and close to a class"
    pool_predictions = _cross_validate(pool_labeler, folds, initial.select_head(examples))
    if pool_predictions and _is_significantly_better(pool_predictions, predictions):
        return pool_labeler, pool_predictions, None
    return labeler, predictions, "they did not help on held-out examples"


@torch.no_grad()
def _copy_centroids(previous: ClassifierState, examples: Examples, encoded: EncodedExamples) -> EncodedExamples:
    """Copy centroids from `previous`, except those whose class was removed or that are now predicted as a new class."""
    method, centroids = previous.model.method, previous.encoded.centroids
    if not len(centroids):
        return encoded
    target_by_label = {label: target for target, label in enumerate(examples.names)}
    new_targets = encoded.targets.new_tensor([target_by_label.get(label, -1) for label in previous.examples.names])
    targets = new_targets[previous.encoded.centroid_targets]
    is_previous_class = encoded.has_name.new_tensor([label in previous.examples.names for label in examples.names])
    is_kept = (targets >= 0) & is_previous_class[Scorer.fit(method, encoded, "refined")(method, centroids)[0].argmax(1)]
    return replace(encoded, centroids=centroids[is_kept], centroid_targets=targets[is_kept])


def _cross_validate(labeler: PseudoLabeler, folds: list[Fold], head_type: HeadType) -> OutOfFoldPredictions | None:
    return OutOfFoldPredictions.concatenate(
        [predict_fold(labeler.method, labeler.add_centroids(fold.excluded_indices), fold, head_type) for fold in folds]
    )


def _cross_validate_state(
    initial: InitialState, examples: Examples, encoded: EncodedExamples, seed: int
) -> tuple[np.ndarray, OutOfFoldPredictions | None]:
    """Return the near-duplicate groups, and the out-of-fold predictions if they represent the examples."""
    group_ids, folds = _split_examples(initial, examples, encoded, seed)
    predictions = _cross_validate(PseudoLabeler(initial.model.method, encoded), folds, initial.select_head(examples))
    return group_ids, predictions if _is_representative(initial, examples, predictions) else None


def _is_representative(initial: InitialState, examples: Examples, predictions: OutOfFoldPredictions | None) -> bool:
    """False if the encoder was fine-tuned on so many of the examples that too few could be held out."""
    min_count = min(_MIN_VALIDATION_EXAMPLES, len(examples.texts) / 2) if initial.training_text_hashes else 0
    return predictions is not None and len(predictions) >= min_count


def _get_step_count(examples: Examples, config: ClassifierConfig, has_pool: bool) -> int:
    if not examples.texts:
        return 0
    if config.steps is not None:
        return config.steps
    steps = max(len(examples.texts) // _EXAMPLES_PER_DEFAULT_STEP, _MIN_DEFAULT_STEPS)
    return min(steps, RECIPES[config.recipe].max_steps) * (2 if has_pool else 1)


def _fine_tune(
    labeler: PseudoLabeler,
    examples: Examples,
    folds: list[Fold],
    untuned: OutOfFoldPredictions | None,
    config: ClassifierConfig,
    steps: int,
) -> tuple[FineTuner | None, OutOfFoldPredictions | None]:
    """Return the fine-tune and its trials' predictions on held-out folds, or None twice if those are worse.

    Few examples give small folds, so several trials run. The last one continues on all examples.
    """
    validation_counts = list(accumulate(len(fold.validation_indices) for fold in folds))
    folds = folds[: 1 + bisect_left(validation_counts, _MIN_VALIDATION_EXAMPLES)]
    trial_steps, trial_labeler = math.ceil(_TRIAL_FRACTION * steps), labeler
    total = steps + trial_steps * max(len(folds) - 1, 0)
    log.info("Fine-tuning %s for %d steps.", labeler.method.backbone.origin.name, steps)
    with tqdm(total=total, unit="step", leave=False, disable=None if log.isEnabledFor(logging.INFO) else True) as bar:
        parts: list[OutOfFoldPredictions] = []
        for fold in reversed(folds):
            excluded = fold.excluded_indices
            tuner = FineTuner(labeler.method, examples, labeler.encoded, config, steps)
            tuner.train_until(trial_steps, excluded, labeler.label_texts(excluded), bar.update)
            with tuner.preview_method() as method:
                trial_labeler = PseudoLabeler(method, encode_examples(method, examples, validate=False), labeler.texts)
                parts.insert(0, predict_fold(method, trial_labeler.add_centroids(excluded), fold, "refined"))
        trials = OutOfFoldPredictions.concatenate(parts)
        if trials is None or untuned is None:
            tuner = FineTuner(labeler.method, examples, labeler.encoded, config, steps)
        elif _is_significantly_worse(trials, untuned):
            log.warning("Fine-tuning lowered the accuracy on held-out examples, so the encoder is left as it was.")
            return None, None
        tuner.train_until(steps, _NO_INDICES, trial_labeler.label_texts(_NO_INDICES), bar.update)
    return tuner, trials


def _is_significantly_worse(candidate: OutOfFoldPredictions, baseline: OutOfFoldPredictions) -> bool:
    """McNemar's test, at two standard errors."""
    gains = candidate.is_correct - baseline[: len(candidate)].is_correct
    return bool(not candidate.logits.isfinite().all() or gains.sum() < -2 * gains.abs().sum().sqrt())


def _is_significantly_better(candidate: OutOfFoldPredictions, baseline: OutOfFoldPredictions) -> bool:
    """Whether the accuracy is no lower, and the margins are wider at two standard errors."""
    gains = candidate.soft_correctness - baseline.soft_correctness
    has_wider_margins = len(gains) > 1 and gains.mean() > 2 * gains.std() / len(gains) ** 0.5
    return bool(has_wider_margins and candidate.is_correct.sum() >= baseline.is_correct.sum())
