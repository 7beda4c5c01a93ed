"""`fewshot train`: from a resolved config to a finished run."""

import logging
import sys
import time
from typing import Any

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from fewshot.cluster.launch import launch_job
from fewshot.cluster.resources import WorkerSpec
from fewshot.cluster.session import Session
from fewshot.config.schema import RunConfig
from fewshot.data.dataset import Dataset
from fewshot.data.texts import read_unlabelled
from fewshot.storage import Location
from fewshot.training.finalization import RESULT
from fewshot.training.job import TrainingJob
from fewshot.training.planning import adjust_config, open_training_data
from fewshot.training.run import ensure_shared_dataset, load_resume_config, prepare_run
from fewshot.training.state import ProgressEvent

log = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 30
_BAR_FORMAT = "{l_bar}{bar}| {n_fmt}/{total_fmt} steps, {remaining} left{postfix}"


def launch_with_progress(job: TrainingJob, workers: WorkerSpec, steps: int, name: str | None = None) -> None:
    """Launch `job`, and show its progress towards `steps`: as a bar on a terminal, and otherwise as log lines."""
    is_terminal = sys.stderr.isatty()
    bar = tqdm(total=steps, disable=not (is_terminal and steps), bar_format=_BAR_FORMAT, smoothing=0.02)
    metrics: dict[str, str] = {}
    first_step, start_time, log_time = 0, 0.0, 0.0

    def show_event(event: ProgressEvent) -> bool:
        nonlocal first_step, start_time, log_time
        now, is_validation = time.monotonic(), event.kind == "validation"
        if event.kind == "note":
            log.info("%s", event.text)
        elif event.kind == "idle" and not start_time:
            log.info("Waiting for Ray to provide %s.", workers)
        elif event.kind == "started":
            if steps and (event.step or start_time):
                log.info("Resuming from the checkpoint of step %d.", event.step)
            first_step, start_time, log_time = event.step, now, now
            bar.update(event.step - bar.n)
        elif event.kind != "idle":
            metrics.update({"validation": f"{event.value:.1%}"} if is_validation else {"loss": f"{event.value:.3f}"})
            status = ", ".join(f"{key} {value}" for key, value in sorted(metrics.items()))
            if is_terminal:
                bar.set_postfix_str(status, refresh=is_validation)
                bar.update(max(0, event.step - bar.n))  # a validation arrives once its checkpoint is stored
            elif is_validation or now - log_time > _LOG_INTERVAL_SECONDS:
                if event.step > first_step:
                    seconds_left = (now - start_time) * (steps - event.step) / (event.step - first_step)
                    status += f", {tqdm.format_interval(seconds_left)} left"
                log.info("Step %d/%d: %s", event.step, steps, status)
                log_time = now
        return False

    with bar, logging_redirect_tqdm([logging.getLogger("fewshot")]):
        launch_job(job, workers, show_event, name)


def run_training(config: RunConfig, output: Location | None) -> dict[str, Any]:
    """Start or resume the run in `output`, and return its result. Without `output`, return the adjusted `config`."""
    with Session(config, output) as session:
        workers = session.plan_workers()
        dataset = session.enter_context(open_training_data(config))
        if output is None:
            return adjust_config(config, dataset, workers.count).to_flat_dict()
        load_resume_config(output, config, dataset, workers.count)  # before the lock, which writes a file
        if (output / RESULT).is_file():
            log.info("%s is already finished.", output)
            if config.unlabelled:
                log.info("To score it with another pool, pass --unlabelled to `fewshot evaluate`.")
            return (output / RESULT).read_json()
        unlabelled = read_unlabelled(config.unlabelled, config.text_column, config.encoding)
        if isinstance(dataset, Dataset) and dataset.location.is_local:  # opening a mixture reads every shard
            dataset.verify()

        def prepare_job() -> TrainingJob:
            run_config = prepare_run(output, config, dataset, workers.count)
            shared_dataset = ensure_shared_dataset(dataset, config, output, on_cluster=not workers.is_local)
            log.info("Training %s on %s, with %s.", run_config.model.method, run_config.encoder, workers)
            return TrainingJob(run_config, output, shared_dataset, unlabelled=unlabelled)

        job = session.start(prepare_job)
        launch_with_progress(job, workers, job.config.steps)
    return (output / RESULT).read_json()
