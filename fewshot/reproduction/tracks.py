"""Scores a finished run on each track: labelled data only, with an unlabelled pool, and transductive."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fewshot.config.schema import EvaluationConfig
from fewshot.data.dataset import Dataset
from fewshot.data.sampling import EpisodeRows, EpisodeSampler, Phase
from fewshot.data.texts import deduplicate_texts, hash_text
from fewshot.evaluation.episodic import build_evaluation_sampler
from fewshot.reproduction.plan import Run
from fewshot.reproduction.results import WHOLE
from fewshot.training import distributed
from fewshot.training.checkpoint import load_checkpoint
from fewshot.training.finalization import evaluate_run
from fewshot.training.job import TrainingJob
from fewshot.training.state import TrainerState

SCORES = "scores.json"
_MIN_ROWS_FOR_POOL = 50  # in the median class
_POOL_PHASES: tuple[Phase, Phase] = ("valid", "test")
_RESULT_KEYS = {"start": "start", "labelled": "test", "transductive": "transductive", "pool": "test_with_pool"}


def limit_rows(dataset: Dataset, rows_per_class: int | None) -> np.ndarray:
    """Return a row mask that keeps at most `rows_per_class` rows of each class."""
    row_mask = np.zeros(len(dataset), dtype=bool)
    for class_id in range(len(dataset.labels)):
        row_mask[np.random.default_rng(class_id).permutation(dataset.get_class_rows(class_id))[:rows_per_class]] = True
    return row_mask


def split_pool(dataset: Dataset, row_mask: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Halve `row_mask` by text hash, so no text is in both halves. Return one half's mask and the other's texts."""
    rows, is_labelled = np.flatnonzero(row_mask), row_mask.copy()
    texts = dataset.get_texts(rows)
    is_labelled[rows] = [hash_text(text) % 2 == 1 for text in texts]
    return is_labelled, deduplicate_texts(
        text for text, keeps_label in zip(texts, is_labelled[rows], strict=True) if not keeps_label
    )


def build_test_sampler(dataset: Dataset, config: EvaluationConfig, shots: int, row_mask: np.ndarray) -> EpisodeSampler:
    """Return the test sampler. Raise `UserError` if `row_mask` leaves a class too few rows for `shots`."""
    return replace(build_evaluation_sampler(dataset, config, "test"), shots=shots, row_mask=row_mask)


def _sample_pool_episodes(job: TrainingJob, phase: Phase, shots: int, is_labelled: np.ndarray) -> EpisodeRows | None:
    """Sample from the labelled half, without the classes that have too few rows there."""
    assert isinstance(job.dataset, Dataset)
    sampler = build_evaluation_sampler(job.dataset, job.config, phase)
    classes = [index for index in sampler.classes if is_labelled[job.dataset.get_class_rows(index)].sum() > shots]
    if len(classes) < sampler.ways:
        return None
    max_rows = job.config.valid_rows if phase == "valid" else None
    sampler = replace(sampler, classes=classes, shots=shots, row_mask=is_labelled, max_rows=max_rows)
    return sampler.sample_episodes(range(job.config.episodes))


def _convert_scores(result: dict[str, Any]) -> dict[str, Any]:
    """Convert a result of `evaluate_run` to the fields of `Scores`, in percent."""
    accuracies = {track: result[key]["accuracy"] for track, key in _RESULT_KEYS.items() if key in result}
    if pool := result.get("test_with_pool", {}).get("pool", {}):
        accuracies["pool_rows"] = pool["accuracy_without"]
    return {track: round(100 * value, 3) for track, value in accuracies.items()} | {
        "pool_used_for": pool.get("used_for")
    }


def score_tracks(run: Run, job: TrainingJob, device: torch.device) -> None:
    """Evaluate the finished `job` on each track of `run`, and write its `scores.json`."""
    dataset, state = job.dataset, TrainerState.read(job.run)
    assert state is not None and isinstance(dataset, Dataset)
    row_mask, pool_texts, pool_episodes = limit_rows(dataset, run.rows_per_class), list[str](), {}
    median_rows = np.median(np.minimum(dataset.row_counts, run.rows_per_class or len(dataset)))
    # Variants are compared on labelled data, and a pool would double their evaluation time.
    if run.subject.variant == WHOLE and median_rows >= _MIN_ROWS_FOR_POOL:
        is_labelled, texts = split_pool(dataset, row_mask)
        for shots in run.shots:
            valid, test = (_sample_pool_episodes(job, phase, shots, is_labelled) for phase in _POOL_PHASES)
            if valid and test:
                pool_texts, pool_episodes[shots] = texts, (valid, test)
    model = load_checkpoint(job.run, state.best.step, device, job.config.precision)
    samplers = [build_test_sampler(dataset, job.config, shots, row_mask) for shots in run.shots]
    results = evaluate_run(job, state, model, samplers, pool_texts, pool_episodes, transductive=True)
    if distributed.get_rank() == 0:
        (job.run / SCORES).write_json({shots: _convert_scores(result) for shots, result in results.items()})
