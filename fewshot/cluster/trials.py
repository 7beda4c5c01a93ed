"""Ray Tune around Ray Train: each trial is a run with its own workers.

`Tuner.restore` loses ASHA's rungs, so a sweep resumes from `trials.json`: Tune gets the stored trials first, and each
reports its stored validations again.
"""

import logging
import math
import random
import tempfile
import time
from contextlib import chdir
from itertools import product
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

from fewshot.cluster.compat import get_driver_node_selector, wrap_trial_function
from fewshot.cluster.launch import launch_job
from fewshot.cluster.resources import WorkerSpec
from fewshot.config.schema import RunConfig
from fewshot.errors import RunFailed, UserError
from fewshot.methods.registry import import_method
from fewshot.training.checkpoint import get_checkpoint_location
from fewshot.training.job import TrainingJob
from fewshot.training.run import load_resume_config, prepare_run
from fewshot.training.state import ProgressEvent, TrainerState
from fewshot.tuning.space import Dimension
from fewshot.tuning.sweep import Sweep, Trial

log = logging.getLogger(__name__)

_METRIC = "best_accuracy"
_STARTUP_TRIALS = 4  # random trials before TPE; Optuna's default of 10 is most of a typical sweep
_MAX_SAMPLES_PER_GRID_POINT = 200


def _run_trial(settings: dict[str, Any], sweep: Sweep, workers: WorkerSpec) -> None:
    index = int(tune.get_context().get_trial_name().removeprefix("trial_"))
    output, best_accuracy = sweep.get_trial_location(index), 0.0

    def report_event(event: ProgressEvent) -> bool:
        nonlocal best_accuracy
        if event.kind == "validation" and event.step:  # step 0 is independent of the training settings
            best_accuracy = max(best_accuracy, event.value)
            metrics = {"step": event.step, "accuracy": event.value, _METRIC: best_accuracy}
            tune.report(metrics | {"checkpoint_path": str(get_checkpoint_location(output, event.step))})
        return index > 0 and time.time() > sweep.deadline

    state = TrainerState.read(output) or TrainerState()
    for validation in state.validations:
        report_event(ProgressEvent("validation", validation.step, validation.accuracy))
    if sweep.read_trials()[index].status == "running" and not state.end_reason:
        with chdir(sweep.working_directory):
            import_method(sweep.space.config.model.method)
            config = prepare_run(output, sweep.get_trial_config(index, settings), sweep.dataset, workers.count)
        job = TrainingJob(config, output, sweep.dataset, should_finalize=False)
        launch_job(job, workers, report_event, f"{sweep.location.name}/trials/{output.name}")


def _build_distribution(dimension: Dimension) -> Any:
    if dimension.kind == "choice":
        return CategoricalDistribution(range(len(dimension.values)))  # by index, since a value may be a list
    return (IntDistribution if dimension.is_integer else FloatDistribution)(*dimension.values, log=dimension.log)


class SweepSearch(OptunaSearch):
    """Adds what `OptunaSearch` lacks: stored trials, a default trial outside the space, grids, and no duplicates."""

    def __init__(self, sweep: Sweep, default_config: RunConfig, worker_count: int) -> None:
        self.sweep, self.default_config, self.worker_count = sweep, default_config, worker_count
        self.trials = sweep.read_trials()
        self.trials_by_id: dict[str, Trial] = {}
        self.sample_ids: dict[str, str] = {}  # Tune's trial id -> the id of the Optuna sample that it runs
        dimensions = sweep.space.dimensions
        self.sampled = {name: dimension for name, dimension in dimensions.items() if dimension.kind != "grid"}
        grids = {name: dimension.values for name, dimension in dimensions.items() if dimension.kind == "grid"}
        self.grid_points = [dict(zip(grids, values, strict=True)) for values in product(*grids.values())]
        random.Random(default_config.seed).shuffle(self.grid_points)  # so that a partial grid varies every setting
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        has_ranges = any(dimension.kind == "range" for dimension in dimensions.values())
        seed = (default_config.seed + len(self.trials)) % 2**32
        sampler = optuna.samplers.TPESampler(n_startup_trials=_STARTUP_TRIALS if has_ranges else 10**9, seed=seed)
        distributions = {name: _build_distribution(dimension) for name, dimension in self.sampled.items()}
        super().__init__(distributions, _METRIC, "max", sampler=sampler)

    def _sample_new_settings(self, trial_id: str) -> dict[str, Any] | None:
        previous = [self.sweep.space.normalize(trial.settings) for trial in self.trials]
        choice_count = math.prod(len(dimension.values) for dimension in self.sampled.values())
        sample_count = min(_MAX_SAMPLES_PER_GRID_POINT, 20 * choice_count) if self.sampled else 1
        for attempt in range(len(self.grid_points) * sample_count):
            settings = dict(self.grid_points[(len(self.trials) - 1 + attempt) % len(self.grid_points)])
            sample_id = f"{trial_id}-{attempt}"
            for name, value in super().suggest(sample_id).items() if self.sampled else ():
                settings[name] = self.sampled[name].values[value] if self.sampled[name].kind == "choice" else value
            if self.sweep.space.normalize(settings) not in previous:
                self.sample_ids[trial_id] = sample_id
                return {name: settings[name] for name in self.sweep.space.dimensions}
            if self.sampled:
                super().on_trial_complete(sample_id, error=True)
        return None

    def _add_trial(self, settings: dict[str, Any]) -> None:
        sweep, trial = self.sweep, Trial(index=len(self.trials), settings=settings)
        try:
            config = sweep.get_trial_config(trial.index, settings)
            load_resume_config(sweep.get_trial_location(trial.index), config, sweep.dataset, self.worker_count)
            log.info("Trial %d starts: %s", trial.index, trial.format_settings())
        except UserError as error:  # each value was validated alone, but this combination is infeasible
            trial.status = "invalid"
            log.warning("Trial %d is skipped: %s", trial.index, error)
        self.trials.append(trial)
        sweep.write_trials(self.trials)

    def suggest(self, trial_id: str) -> Any:
        index = len(self.trials_by_id)
        if not self.trials:
            self._add_trial(
                {name: self.default_config.to_flat_dict().get(name) for name in self.sweep.space.dimensions}
            )
        elif index == len(self.trials):
            if time.time() > self.sweep.deadline or not (settings := self._sample_new_settings(trial_id)):
                return self.FINISHED
            self._add_trial(settings)
        self.trials_by_id[trial_id] = self.trials[index]
        return self.trials[index].settings

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        """Do nothing: intermediate results are for Optuna's pruner, which ASHA replaces."""

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        if error:
            return
        trial = self.trials_by_id[trial_id]
        trial.record_state(TrainerState.read(self.sweep.get_trial_location(trial.index)) or TrainerState())
        self.sweep.write_trials(self.trials)
        if self.sampled and trial_id in self.sample_ids:
            super().on_trial_complete(self.sample_ids[trial_id], {_METRIC: trial.accuracy})
        elif self.sampled and trial.accuracy is not None:
            parameters = {name: dimension.encode(trial.settings[name]) for name, dimension in self.sampled.items()}
            if None not in parameters.values():
                self.add_evaluated_point(parameters, trial.accuracy)


class SweepScheduler(ASHAScheduler):
    """ASHA, except that it stops neither the default trial nor one that only reports its stored validations."""

    def __init__(self, search: SweepSearch) -> None:
        # The time attribute is the optimizer step, since Tune's `training_iteration` restarts in a resumed trial.
        super().__init__("step", max_t=10**9, grace_period=search.default_config.eval_every, reduction_factor=3)
        self.search = search

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        record = self.search.trials_by_id[trial.trial_id]
        decision = super().on_trial_result(tune_controller, trial, result)
        if decision == self.STOP and record.index > 0 and record.status == "running":
            record.status = "stopped early"
            return self.STOP
        return self.CONTINUE


def run_trials(sweep: Sweep, default_config: RunConfig, workers: WorkerSpec, concurrency: int) -> tune.ResultGrid:
    """Run the trials of `sweep`, starting with `default_config`, `concurrency` at a time and each on `workers`."""
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    search = SweepSearch(sweep, default_config, workers.count)
    # Tune's default of one CPU would deadlock workers that need every CPU, and it rejects an empty reservation.
    resources = tune.PlacementGroupFactory([{"memory": 2**20}], bundle_label_selector=[get_driver_node_selector()])
    function = tune.with_resources(lambda settings: _run_trial(settings, sweep, workers), resources)
    with tempfile.TemporaryDirectory(prefix="fewshot-tune-", ignore_cleanup_errors=True) as storage_path:
        results = tune.Tuner(
            wrap_trial_function(function, sweep.location.name),
            tune_config=tune.TuneConfig(
                metric=_METRIC,
                mode="max",
                search_alg=search,
                scheduler=SweepScheduler(search),
                num_samples=sweep.trial_count,
                max_concurrent_trials=concurrency,
                reuse_actors=True,
                trial_name_creator=lambda trial: f"trial_{search.trials_by_id[trial.trial_id].index:03d}",
            ),
            run_config=tune.RunConfig(
                name="sweep", storage_path=storage_path, verbose=0, failure_config=tune.FailureConfig(fail_fast=True)
            ),
        ).fit()
        for error in results.errors:
            cause = getattr(error, "cause", error)
            raise cause if isinstance(cause, UserError) else RunFailed(f"{cause}\nThe same command resumes the sweep.")
    if any(trial.status == "running" for trial in search.trials):
        raise RunFailed("Tune exited before all trials ended. The same command resumes the sweep.")
    return results
