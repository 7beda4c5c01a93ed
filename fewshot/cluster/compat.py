"""Every use of Ray's private APIs, which is why pyproject.toml bounds Ray's version.

Ray Train's controller imports this module. Importing PyTorch here would add about 3 s to each start-up.
"""

import asyncio
import io
import os
import sys
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
import psutil
import ray
import yaml
from ray._private.utils import get_num_cpus
from ray.train import TrainingFailedError
from ray.train._internal.session import get_session
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal import constants
from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError
from ray.train.v2._internal.execution.callback import ReportCallback
from ray.train.v2._internal.execution.context import get_train_context
from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2._internal.execution.failure_handling import DefaultFailurePolicy, FailureDecision
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from fewshot.errors import UserError
from fewshot.storage import parse_uri
from fewshot.training.state import ProgressCallback, ProgressEvent

HEAD_RESOURCE = "node:__internal_head__"
MAX_NODES = 4096  # for an autoscaler without a limit
_IDLE_SECONDS = 30
_TRIAL_EXIT_TIMEOUT_SECONDS = 60


class NodeGroup(NamedTuple):
    cpus: int
    gpus: int
    size: int


def count_local_cpus() -> int:
    """Ray accounts for a container's quota, but not for the affinity that taskset or Slurm sets."""
    return min(int(get_num_cpus()), os.process_cpu_count() or 1)


def get_driver_node_selector() -> dict[str, str]:
    """Return a label selector that keeps a coordinating process on the driver's node, which is not preemptible."""
    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}


def _read_autoscaler_config(session_name: str) -> list[NodeGroup] | None:
    commands = ((process, process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"]))
    for process, arguments in commands:
        if any(word.endswith("/monitor.py") for word in arguments) and session_name in " ".join(arguments):
            path = dict(argument.partition("=")[::2] for argument in arguments).get("--autoscaling-config")
            if path is None:
                return []
            config = yaml.safe_load((Path(process.cwd()) / Path(path).expanduser()).read_text())
            max_nodes, groups = config.get("max_workers", MAX_NODES), []
            for name, node_type in config["available_node_types"].items():
                resources, size = node_type.get("resources", {}), node_type.get("max_workers", max_nodes)
                if size and name != config["head_node_type"]:
                    cpus, gpus = int(resources.get("CPU", 0)), int(resources.get("GPU", 0))
                    groups.append(NodeGroup(cpus, gpus, min(size, max_nodes)))
            return groups
    return None  # the autoscaler runs elsewhere, as under KubeRay


def get_autoscaler_nodes() -> list[NodeGroup] | None:
    """Return each worker node type at its maximum size: [] for a fixed cluster, and None if unknown.

    Ray has no API for this, so it is read from the config file of the autoscaler's process on the head.
    """
    context = ray.get_runtime_context()
    if any(HEAD_RESOURCE in node["Resources"] and node["NodeID"] == context.get_node_id() for node in ray.nodes()):
        return _read_autoscaler_config(context.get_session_name())
    task = ray.remote(num_cpus=0, resources={HEAD_RESOURCE: 0.001})(_read_autoscaler_config)
    return ray.get(task.remote(context.get_session_name()))


class CheckpointFileSystem(fsspec.AbstractFileSystem):
    """Gives Ray Train read-only access to a run's checkpoints. `scheme` is "s3://", or "" for a local run.

    Ray's own writes fail a run during a brief S3 outage, and its file system objects hold credentials that expire. So
    the trainer writes, prunes and resumes checkpoints, and Ray's bookkeeping files and deletions are discarded.
    """

    def __init__(self, scheme: str) -> None:
        super().__init__()
        self.scheme = scheme

    def __eq__(self, other: object) -> bool:  # fsspec's equality also compares the creating thread
        return isinstance(other, CheckpointFileSystem) and self.scheme == other.scheme

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        if path.endswith(constants.CHECKPOINT_MANAGER_SNAPSHOT_FILENAME):
            raise FileNotFoundError(path)
        return {"name": path, "type": "directory" if Path(path).parent.name == "checkpoints" else "file", "size": 0}

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[dict[str, Any]]:
        return [self.info(f"{path}/{name}") for name in parse_uri(self.scheme + path).list_files()]

    def _open(self, path: str, mode: str = "rb", **_: Any) -> io.BytesIO:
        return io.BytesIO(parse_uri(self.scheme + path).read_bytes() if mode == "rb" else b"")

    def rm(self, *_: Any, **__: Any) -> None:
        pass


def _init_process_group(store_path: str, backend: str) -> None:
    from torch.distributed import init_process_group

    context = ray.train.get_context()
    init_process_group(
        backend, f"file://{store_path}", rank=context.get_world_rank(), world_size=context.get_world_size()
    )


class _SingleNodeBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, config: SingleNodeConfig) -> None:
        if len(worker_group) > 1:
            store_path = f"{tempfile.gettempdir()}/fewshot-ranks-{uuid.uuid4().hex}"
            worker_group.execute(_init_process_group, store_path, config.backend)


class SingleNodeConfig(BackendConfig):
    """Replaces `TorchConfig`, whose TCP store listens on every interface, with a rendezvous through a file."""

    backend_cls = _SingleNodeBackend

    def __init__(self, backend: str) -> None:
        self.backend = backend


def get_user_error(error: TrainingFailedError) -> UserError | None:
    """Return the `UserError` of the first worker that raised one."""
    failures = getattr(error, "worker_failures", {}).values()
    return next((failure for failure in failures if isinstance(failure, UserError)), None)


def is_startup_timeout(error: TrainingFailedError) -> bool:
    return isinstance(getattr(error, "controller_failure", None), WorkerGroupStartupTimeoutError)


class FailurePolicy(DefaultFailurePolicy):
    """Ray retries every exception, and never resets its count of start-up timeouts. This policy retries neither a
    `UserError` nor a timeout, so each wait for nodes lasts exactly one timeout."""

    def make_decision(self, training_failed_error: TrainingFailedError) -> FailureDecision:
        if is_startup_timeout(training_failed_error) or get_user_error(training_failed_error):
            return FailureDecision.RAISE
        return super().make_decision(training_failed_error)


class _ScalingPolicy(FixedScalingPolicy):
    """Omits the actor that divides a cluster between Train and Data. The placement group drives the autoscaler."""

    def after_controller_start(self, train_run_context: Any) -> None:
        pass

    def _maybe_send_resource_request(self) -> None:
        pass


class RunController(TrainController, ReportCallback):
    """Queues events for the caller of `fit`. A `UserCallback` runs here, and would need another actor to reach it."""

    def __init__(self, callbacks: list[Any], **arguments: Any) -> None:
        self._events: asyncio.Queue[ProgressEvent | None] = asyncio.Queue()
        super().__init__(callbacks=[*callbacks, self], **arguments)

    def __repr__(self) -> str:  # shown in the dashboard's table of actors
        return self._run_config.name

    def after_report(self, training_report: Any, metrics: list[dict[str, Any]]) -> None:
        self._events.put_nowait(ProgressEvent("validation", metrics[0]["step"], metrics[0]["accuracy"]))

    @ray.method(enable_task_events=False)
    async def put_event(self, event: ProgressEvent) -> None:
        self._events.put_nowait(event)

    @ray.method(enable_task_events=False)
    async def get_event(self) -> ProgressEvent | None:
        return await self._events.get()

    async def run(self) -> None:
        try:
            await super().run()
        finally:
            self._events.put_nowait(None)


def send_event(event: ProgressEvent) -> None:
    """Send `event` from a worker without blocking. `ray.train.report` is a barrier, and too slow for every step."""
    get_train_context().controller_actor.put_event.remote(event)


class CallbackTrainer(DataParallelTrainer):
    """Passes the run's events to `callback` during `fit`, and aborts the run if that raises or returns True."""

    callback: ProgressCallback

    def _create_default_callbacks(self) -> list[object]:
        # Each of these starts a process. There is no Ray dataset, and an abort releases the placement group.
        excluded = ("DatasetsCallback", "PlacementGroupCleanerCallback")
        return [callback for callback in super()._create_default_callbacks() if type(callback).__name__ not in excluded]

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        variables = {"RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0"} | constants.get_env_vars_to_propagate()
        options = {"num_cpus": 0, "label_selector": get_driver_node_selector(), "runtime_env": {"env_vars": variables}}
        arguments["failure_policy"] = FailurePolicy(self.run_config.failure_config)
        arguments["scaling_policy"] = _ScalingPolicy(self.scaling_config)
        controller = ray.remote(**options)(RunController).remote(**arguments)
        completion = controller.run.options(name=f"train {self.run_config.name}").remote()
        try:
            pending = controller.get_event.remote()
            while True:
                event = ProgressEvent("idle")
                if ray.wait([pending], timeout=_IDLE_SECONDS)[0]:
                    event, pending = ray.get(pending), None
                if event is None:
                    ray.get(completion)
                    return ray.get(controller.get_result.remote())
                if self.callback(event):
                    return ray.train.Result(metrics=None, checkpoint=None, error=None, path="")
                pending = pending or controller.get_event.remote()
        finally:
            # This does nothing after a finished run. A controller that is waiting for nodes responds only afterwards.
            ray.wait([controller.abort.remote()], timeout=1 if isinstance(sys.exception(), KeyboardInterrupt) else None)


def wrap_trial_function(function: Callable[..., None], name: str) -> type:
    """Return a trainable that lets `function` exit when Tune stops its trial. `name` is shown in the dashboard.

    Tune otherwise kills the actor at once, which leaks the trial's workers unless the dashboard's State API answers.
    """
    from ray.tune.trainable.function_trainable import wrap_function

    class TrialRunner(wrap_function(function, name)):  # type: ignore[misc]
        __qualname__ = "TrialRunner"

        def reset_config(self, new_config: dict[str, Any]) -> bool:
            get_session().finish(_TRIAL_EXIT_TIMEOUT_SECONDS)
            return super().reset_config(new_config)

        def cleanup(self) -> None:
            get_session().finish(_TRIAL_EXIT_TIMEOUT_SECONDS)
            super().cleanup()

    return TrialRunner
