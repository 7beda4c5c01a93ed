"""Runs a prepared job on Ray Train."""

import logging
import os
import time
from functools import partial

import ray.train
import torch
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray.train import Checkpoint, CheckpointConfig, FailureConfig, Result, RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer, get_device

from fewshot.cluster import compat
from fewshot.cluster.resources import WorkerSpec
from fewshot.errors import RunFailed, UserError
from fewshot.methods.registry import import_method
from fewshot.storage import Location
from fewshot.training import distributed
from fewshot.training.checkpoint import get_checkpoint_location
from fewshot.training.job import TrainingJob
from fewshot.training.memory import retain_freed_memory
from fewshot.training.state import ProgressCallback, ProgressEvent
from fewshot.training.trainer import run_job

_STEP_EVENT_INTERVAL_SECONDS = 0.25


class _Trainer(compat.CallbackTrainer, TorchTrainer):
    pass


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        compat.send_event(ProgressEvent("note", text=record.getMessage()))


def _get_storage(location: Location) -> tuple[str, PyFileSystem]:
    """Return the path and the file system through which Ray Train sees `location`."""
    scheme, separator, path = str(location).rpartition("://")
    return path, PyFileSystem(FSSpecHandler(compat.CheckpointFileSystem(scheme + separator)))


def _report_validation(job: TrainingJob, event: ProgressEvent) -> None:
    def wait_for_upload(checkpoint: Checkpoint, _: str) -> Checkpoint:
        assert event.checkpoint_write
        event.checkpoint_write.result()
        return checkpoint

    ray.train.report(
        {"step": event.step, "accuracy": event.value, "is_best": int(event.is_best)},
        Checkpoint(*_get_storage(get_checkpoint_location(job.run, event.step))) if event.checkpoint_write else None,
        checkpoint_upload_mode=ray.train.CheckpointUploadMode.ASYNC,
        checkpoint_upload_fn=wait_for_upload,
        delete_local_checkpoint_after_upload=False,
    )


def train_loop_per_worker(job: TrainingJob, workers: WorkerSpec) -> None:
    """Run `job` as one rank of `workers`."""
    retain_freed_memory()
    import_method(job.config.model.method)
    device = get_device() if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    elif workers.gpus:
        raise UserError("Ray gave a worker a GPU that PyTorch cannot see. Install a CUDA build on the GPU nodes.")
    logging.getLogger("fewshot").addHandler(_NoteHandler())
    logging.getLogger("fewshot").setLevel(logging.INFO)
    next_step_event_time = 0.0

    def report_event(event: ProgressEvent) -> bool:
        nonlocal next_step_event_time
        if event.kind == "validation":
            _report_validation(job, event)
        elif distributed.get_rank() == 0 and (event.kind != "step" or time.monotonic() > next_step_event_time):
            compat.send_event(event)
            next_step_event_time = time.monotonic() + _STEP_EVENT_INTERVAL_SECONDS
        return False

    run_job(job, device, report_event)


def launch_job(job: TrainingJob, workers: WorkerSpec, callback: ProgressCallback, name: str | None = None) -> Result:
    """Run `job` on `workers` and pass its events to `callback`, which can abort the run by returning True.

    `name` identifies the run in Ray's dashboard. It is a suffix of the run's path, by default the last component.
    """
    config, name = job.config, name or job.run.name
    os.environ["RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S"] = str(60 * config.wait_minutes)  # Ray would retry for ever
    logging.getLogger("ray.train").setLevel(logging.ERROR)
    path, file_system = _get_storage(job.run)
    backend_config = compat.SingleNodeConfig if workers.is_local or workers.count == 1 else TorchConfig
    trainer = _Trainer(
        partial(train_loop_per_worker, job, workers),
        torch_config=backend_config("nccl" if workers.gpus else "gloo"),
        scaling_config=ScalingConfig(
            num_workers=workers.count,
            use_gpu=bool(workers.gpus),
            resources_per_worker={"CPU": workers.cpus} | ({"GPU": workers.gpus} if workers.gpus else {}),
        ),
        run_config=RunConfig(
            name=name,
            storage_path=path.removesuffix(name),
            storage_filesystem=file_system,
            failure_config=FailureConfig(config.max_failures, controller_failure_limit=config.max_failures),
            checkpoint_config=CheckpointConfig(num_to_keep=1, checkpoint_score_attribute="is_best"),  # and the latest
        ),
    )

    def handle_event(event: ProgressEvent) -> bool:
        job.run.raise_if_lock_lost()
        return callback(event)

    trainer.callback = handle_event
    try:
        return trainer.fit()
    except ray.train.TrainingFailedError as error:
        if compat.is_startup_timeout(error):
            raise workers.create_timeout_error(config.wait_minutes) from None
        failure = RunFailed(f"{error}\nThe run failed. The same command resumes from its last checkpoint.")
        raise compat.get_user_error(error) or failure from None
