"""`fewshot reproduce`: the runs that the tables lack, as many at a time as the cluster can hold."""

import logging
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial

from fewshot.cluster.launch import launch_job
from fewshot.cluster.session import Session
from fewshot.data.benchmarks import stage_benchmark
from fewshot.data.dataset import Dataset
from fewshot.data.staging import copy_dataset
from fewshot.errors import UserError
from fewshot.provenance import get_commit
from fewshot.reproduction.plan import Run
from fewshot.reproduction.results import REPRODUCTION, BenchmarkResult, add_results
from fewshot.reproduction.tables import write_tables
from fewshot.reproduction.tracks import SCORES, build_test_sampler, limit_rows, score_tracks
from fewshot.storage import Location
from fewshot.storage.artifacts import MANIFEST_FILE, get_artifact_format
from fewshot.training.job import TrainingJob
from fewshot.training.planning import adjust_config
from fewshot.training.run import prepare_run
from fewshot.training.state import TrainerState

log = logging.getLogger(__name__)

_MAX_CONCURRENT_RUNS = 8


def _stage_shared_dataset(name: str, user_datasets: Mapping[str, Dataset], directory: Location) -> Dataset:
    if name in user_datasets:
        return copy_dataset(user_datasets[name], directory / f"{name}-{user_datasets[name].fingerprint[:10]}")
    location = directory / name
    return Dataset(location) if get_artifact_format(location) else stage_benchmark(name, location)


def _read_results(run: Run, directory: Location, workers: str) -> list[BenchmarkResult]:
    state = TrainerState.read(directory)
    assert state is not None
    if state.end_reason == "diverged":
        raise UserError(f"The loss of {directory} became NaN, so it has no result. Lower --lr or --head-lr.")
    fields = {"digest": run.digest, "best_step": state.best.step, "training_seconds": round(state.seconds, 1)}
    fields |= {"subject": run.subject, "workers": workers, "commit": get_commit()}
    return [
        BenchmarkResult.model_validate(fields | {"shots": shots, "scores": scores})
        for shots, scores in (directory / SCORES).read_json().items()
    ]


def run_reproduction(
    runs: list[Run], user_datasets: Mapping[str, Dataset], output: Location, max_concurrent: int | None
) -> None:
    """Train and score `runs`, and update the tables in `output` after each. `user_datasets` replace benchmarks."""
    first_config, concurrency = runs[0].config, min(len(runs), max_concurrent or _MAX_CONCURRENT_RUNS)
    is_stopped = threading.Event()
    seed_lock = threading.Lock()  # `prepare_run` seeds PyTorch's global generator

    def prepare_datasets() -> dict[str, Dataset]:
        (output / MANIFEST_FILE).write_json(REPRODUCTION.header)
        names = {run.subject.dataset for run in runs}
        datasets = {name: _stage_shared_dataset(name, user_datasets, output / "data") for name in names}
        for run in runs:  # rejects an infeasible run before any training
            dataset = datasets[run.subject.dataset]
            config = adjust_config(run.config, dataset, workers.count)
            build_test_sampler(dataset, config, max(run.shots), limit_rows(dataset, run.rows_per_class))
        return datasets

    def execute_run(run: Run) -> list[BenchmarkResult]:
        directory, dataset = output / "runs" / run.name, datasets[run.subject.dataset]
        with seed_lock:
            if is_stopped.is_set():
                return []
            config = prepare_run(directory, run.config, dataset, workers.count)
        job = TrainingJob(config, directory, dataset, should_finalize=False, on_training_end=partial(score_tracks, run))
        launch_job(job, workers, lambda _: is_stopped.is_set())
        return [] if is_stopped.is_set() else _read_results(run, directory, str(workers))

    with Session(first_config.replace(workers=first_config.workers or 1), output) as session:
        workers = session.plan_workers(concurrency)
        datasets, concurrency = session.start(prepare_datasets), min(concurrency, workers.max_runs)
        log.info("%d run(s) to do, %d at a time, on %s.", len(runs), concurrency, workers)
        executor = session.enter_context(ThreadPoolExecutor(concurrency))
        session.callback(is_stopped.set)
        futures = {executor.submit(execute_run, run): run for run in runs}
        for finished_count, future in enumerate(as_completed(futures), 1):
            results = future.result()
            write_tables(output, add_results(output, results))
            scores = ", ".join(f"{result.shots}-shot {result.scores.labelled:.1f}%" for result in results)
            log.info("%d of %d, %s: %s", finished_count, len(runs), futures[future].name, scores)
