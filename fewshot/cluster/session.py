"""The start-up sequence of `train`, `tune` and `reproduce`."""

import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import psutil
import ray

from fewshot.cluster.environment import has_cluster
from fewshot.cluster.resources import WorkerSpec, get_capacity, plan_workers
from fewshot.cluster.runtime import connect_ray
from fewshot.config.schema import RunConfig
from fewshot.errors import UserError
from fewshot.storage import Location
from fewshot.storage.local import translate_disk_errors

_SHARED_FILE_SYSTEMS = ("nfs", "lustre", "cifs", "smb", "ceph", "gpfs", "beegfs", "fuse", "weka")


def _is_visible_to_all_nodes(path: Path) -> bool:
    node_ids = {node["NodeID"] for node in ray.nodes() if node["Alive"]} - {ray.get_runtime_context().get_node_id()}
    exists = ray.remote(num_cpus=0)(lambda name: os.access(name, os.F_OK))
    directory = next(parent for parent in (path, *path.parents) if parent.is_dir())
    with translate_disk_errors("write", path), tempfile.NamedTemporaryFile(prefix=".partial-", dir=directory) as probe:
        tasks = [exists.options(label_selector={"ray.io/node-id": node_id}).remote(probe.name) for node_id in node_ids]
        return all(ray.get(tasks))


def _validate_shared_path(path: Path) -> None:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    is_shared = max(mounts, key=lambda mount: len(mount.mountpoint)).fstype.startswith(_SHARED_FILE_SYSTEMS)
    if not is_shared and (get_capacity().can_grow or not _is_visible_to_all_nodes(path)):
        raise UserError(
            f"--out {path} is on this node's local disk, which the cluster's other nodes cannot reach. "
            "Use an s3:// URI, or a path on a file system that all nodes mount."
        )


class Session(ExitStack):
    """Holds a command's Ray connection and the lock on its `output`, which is None for a dry run.

    A command calls `plan_workers`, validates its input and calls `start`, so invalid input never starts a local Ray.
    `methods` are those that the command uses besides the method of `config`.
    """

    def __init__(self, config: RunConfig, output: Location | None, methods: Sequence[str] = ()) -> None:
        super().__init__()
        self.config, self.output, self.methods = config, output, [config.model.method, *methods]

    def plan_workers(self, run_count: int = 1) -> WorkerSpec:
        """Check the output, join the cluster if there is one, and size workers for `run_count` concurrent runs."""
        if self.output:
            self.output.is_file()  # reports a wrong bucket or key before any large file is read
        if has_cluster():
            self.enter_context(connect_ray(self.methods))
            if self.output and self.output.is_local:
                _validate_shared_path(Path(str(self.output)))
        return plan_workers(self.config, run_count)

    def start[T](self, prepare: Callable[[], T]) -> T:
        """Lock the output, call `prepare`, and start a local Ray if there is no cluster. Return `prepare`'s result."""
        assert self.output
        self.enter_context(self.output.acquire_lock())  # Ray does not stop two drivers from using one run
        prepared = prepare()
        self.enter_context(connect_ray(self.methods))
        return prepared
