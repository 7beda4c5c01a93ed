"""The final evaluation of a run: the best model and the untrained one on the test classes, and the run's outputs."""

from collections.abc import Mapping, Sequence
from itertools import product
from statistics import fmean
from typing import Any

import torch

from fewshot.data.dataset import Dataset
from fewshot.data.mixture import Mixture
from fewshot.data.sampling import EpisodeRows, EpisodeSampler
from fewshot.evaluation.episodic import (
    Evaluator,
    build_evaluation_sampler,
    compute_accuracies,
    sample_validation_episodes,
)
from fewshot.evaluation.plots import write_plots
from fewshot.model import Model
from fewshot.provenance import get_provenance
from fewshot.training import distributed
from fewshot.training.checkpoint import load_checkpoint
from fewshot.training.inputs import EpisodeEncoder
from fewshot.training.job import TrainingJob
from fewshot.training.state import TrainerState
from fewshot.training.tensorboard import EventWriter

RESULT = "result.json"


def evaluate_run(
    job: TrainingJob,
    state: TrainerState,
    model: Model,
    samplers: Sequence[EpisodeSampler],
    pool_texts: Sequence[str],
    pool_episodes: Mapping[int, tuple[EpisodeRows, EpisodeRows]],
    transductive: bool = False,
) -> dict[int, dict[str, Any]]:
    """Score `model` and the run's initial checkpoint, and on rank 0 write `model/`, the plots and their events.

    `samplers` have the test classes and differ in shots. `pool_episodes` maps shots to the validation and test episodes
    to score with `pool_texts`. Returns the `start`, `test`, `transductive` and `test_with_pool` scores by shots.
    """
    config, first = job.config, samplers[0]
    episodes = {sampler.shots: sampler.sample_episodes(range(config.episodes)) for sampler in samplers}
    all_pool_episodes = [rows for pair in pool_episodes.values() for rows in pair]
    final = initial = Evaluator(model, first, episodes.values(), pool_texts, all_pool_episodes)
    if state.best.step or job.scoring_grid:
        initial_model = load_checkpoint(job.run, 0, model.method.encoder.device, config.precision)
        initial = Evaluator(initial_model, first, episodes.values())
    scores = {shots: {"test": final.score(rows), "start": initial.score(rows)} for shots, rows in episodes.items()}
    for shots, rows in episodes.items() if transductive else ():
        scores[shots]["transductive"] = final.score(rows, transductive=True)
    for shots, (valid, test) in pool_episodes.items():
        scores[shots]["test_with_pool"] = final.score_with_pool(valid, test)
    if distributed.get_rank() == 0:
        model.save(job.run / "model")
        events, tags = (
            EventWriter(job.run / "tensorboard"),
            {"accuracy/test": "test", "accuracy/test_untrained": "start"},
        )
        events.add_scalars(state.step, {tag: scores[first.shots][key]["accuracy"] for tag, key in tags.items()})
        for name, png in write_plots(job.run / "pictures", final, first, episodes[first.shots]).items():
            events.add_image(f"test/{name}", state.step, png)
        events.detach_writer(f"{state.step:010d}.1")()
    return scores


def _validate_model(
    job: TrainingJob, model: Model, grid: Mapping[str, list[Any]]
) -> tuple[dict[str, Any], dict[str, float]]:
    """Apply the point of `grid` that validates best, and return it with its accuracies. A tie keeps the model's."""
    method, trained_config = model.method, model.method.config
    episodes = sample_validation_episodes(job.dataset, job.config)
    embedded = EpisodeEncoder(method, job.dataset).encode_for_evaluation(*episodes.values())
    points = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())] if grid else []
    results = []
    for point in [{}, *points]:
        method.config = trained_config.model_copy(update=point)
        results.append((point, compute_accuracies(method, embedded, episodes)))
    best_point, accuracies = distributed.broadcast_object(max(results, key=lambda result: fmean(result[1].values())))
    method.config = trained_config.model_copy(update=best_point)
    return best_point, accuracies


def _test_model(job: TrainingJob, dataset: Dataset, state: TrainerState, model: Model) -> dict[str, Any]:
    config, pool_episodes = job.config, {}
    test, indices = build_evaluation_sampler(dataset, config, "test"), range(config.episodes)
    if job.unlabelled:
        pool_episodes[config.shots] = sample_validation_episodes(dataset, config)[""], test.sample_episodes(indices)
    return evaluate_run(job, state, model, [test], job.unlabelled, pool_episodes)[config.shots]


def finalize_run(job: TrainingJob, state: TrainerState, device: torch.device, resumed_from: int) -> None:
    """Evaluate the best checkpoint of a finished run, and write `model/`, `last/` and `result.json`."""
    config, dataset, best = job.config, job.dataset, state.best
    model = load_checkpoint(job.run, best.step, device, config.precision)
    selected, accuracies = dict[str, Any](), {"": best.accuracy}
    if job.scoring_grid or isinstance(dataset, Mixture):
        selected, accuracies = _validate_model(job, model, job.scoring_grid)
    if isinstance(dataset, Dataset):
        scores = _test_model(job, dataset, state, model)
    else:  # a mixture has no test classes
        scores = {
            "datasets": accuracies,
            "excluded_texts": sum(len(member.excluded_rows) for member in dataset.members),
        }
        if distributed.get_rank() == 0:
            model.save(job.run / "model")
    if distributed.get_rank():
        return
    load_checkpoint(job.run, state.step, device, config.precision).save(job.run / "last")
    origin = model.method.backbone.origin
    result = {
        "valid": {"accuracy": fmean(accuracies.values()), "start": state.validations[0].accuracy},
        "best_step": best.step,
        "last_step": state.step,
        "ended": state.end_reason,
        "resumed_from_step": resumed_from,
        "chosen_after_training": selected,
        "training_seconds": state.seconds,
        "episodes_per_second": state.episodes / state.seconds if state.seconds else None,
        "workers": distributed.get_world_size(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "dataset": job.dataset.fingerprint,
        "encoder": {"name": origin.name, "revision": origin.revision},
    }
    (job.run / RESULT).write_json(scores | result | get_provenance())
