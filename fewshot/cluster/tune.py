"""`fewshot tune`: from a search space to the best run."""

import logging
import math
import time
from typing import Any

from fewshot.cluster.resources import WorkerSpec
from fewshot.cluster.session import Session
from fewshot.cluster.train import launch_with_progress
from fewshot.cluster.trials import run_trials
from fewshot.config.schema import SweepOptions
from fewshot.data.texts import read_unlabelled
from fewshot.storage import Location
from fewshot.training.finalization import RESULT
from fewshot.training.job import TrainingJob
from fewshot.training.planning import open_training_data
from fewshot.training.run import ensure_shared_dataset, prepare_run
from fewshot.tuning.space import SearchSpace
from fewshot.tuning.sweep import Sweep, validate_search_space

log = logging.getLogger(__name__)

# Each running trial holds about a gigabyte on the driver's node.
_MAX_CONCURRENT_GPU_TRIALS = 8
_MAX_CONCURRENT_CPU_TRIALS = 4


def _finalize_best_trial(sweep: Sweep, workers: WorkerSpec, unlabelled: list[str]) -> None:
    trials, output = sweep.write_table(), sweep.location / "best"
    source = sweep.get_trial_location(trials[0].index)
    output.remove()  # an interrupted copy, possibly of another trial
    for name in source.list_files():
        (output / name).copy_from(source / name)
    config = sweep.get_trial_config(trials[0].index, trials[0].settings).replace(out=str(output))
    config = prepare_run(output, config, sweep.dataset, workers.count)
    # With one trial there was no search, and the sweep equals a plain run.
    grid = sweep.space.build_scoring_grid(config) if len(trials) > 1 else {}
    log.info("Trial %d is the best. Running its final evaluation.", trials[0].index)
    job = TrainingJob(config, output, sweep.dataset, unlabelled=unlabelled, scoring_grid=grid)
    launch_with_progress(job, workers, 0, f"{sweep.location.name}/best")


def run_sweep(space: SearchSpace, output: Location | None, options: SweepOptions) -> dict[str, Any]:
    """Start or resume the sweep in `output`, and return the best run's result.

    Without `output`, validate `space` and return the first trial's settings.
    """
    deadline = time.time() + 60 * options.time_budget if options.time_budget else math.inf
    config, trial_count = space.config, space.count_trials(options.trials)
    with Session(config.replace(workers=config.workers or 1), output, space.methods) as session:
        workers = session.plan_workers(min(trial_count, options.concurrent or _MAX_CONCURRENT_CPU_TRIALS))
        dataset = session.enter_context(open_training_data(config))
        if output:
            Sweep(output, space, dataset, trial_count).validate_manifest()
            if (output / "best" / RESULT).is_file():
                log.info("%s is already finished.", output)
                return (output / "best" / RESULT).read_json()
        default_config = validate_search_space(space, dataset, workers.count)
        unlabelled = read_unlabelled(config.unlabelled, config.text_column, config.encoding)
        if output is None:
            return default_config.to_flat_dict()

        def prepare_sweep() -> Sweep:
            Sweep(output, space, dataset, trial_count).write_manifest()
            shared_dataset = ensure_shared_dataset(dataset, config, output, on_cluster=not workers.is_local)
            return Sweep(output, space, shared_dataset, trial_count, deadline)

        sweep = session.start(prepare_sweep)
        default_concurrency = _MAX_CONCURRENT_GPU_TRIALS if workers.gpus else _MAX_CONCURRENT_CPU_TRIALS
        concurrency = min(workers.max_runs, options.concurrent or default_concurrency)
        log.info("Up to %d trials, %d at a time, on %s.", trial_count, concurrency, workers)
        run_trials(sweep, default_config, workers, concurrency)
        _finalize_best_trial(sweep, session.plan_workers(), unlabelled)
    return (output / "best" / RESULT).read_json()
