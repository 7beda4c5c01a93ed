"""The capacity of a machine or cluster, and the workers that a job requests from it."""

import time
from collections import Counter
from dataclasses import dataclass, field

import ray
import torch

from fewshot.cluster.compat import HEAD_RESOURCE, MAX_NODES, NodeGroup, count_local_cpus, get_autoscaler_nodes
from fewshot.cluster.environment import has_cluster
from fewshot.config.schema import RuntimeConfig
from fewshot.errors import UserError

_NODE_JOIN_TIMEOUT_SECONDS = 20  # for nodes that were started together with the job
_MAX_CPUS_PER_GPU = 4


@dataclass(frozen=True)
class Capacity:
    running: list[NodeGroup]
    possible: list[NodeGroup]  # after the autoscaler has started every node that it may

    @property
    def can_grow(self) -> bool:
        return sum(nodes.size for nodes in self.possible) > len(self.running)


@dataclass(frozen=True)
class WorkerSpec:
    count: int
    cpus: int
    gpus: float
    max_runs: int  # the number of such worker groups that fit concurrently
    is_local: bool = field(default_factory=lambda: not has_cluster())

    def __str__(self) -> str:
        resources = f"{self.gpus:g} GPU" if self.gpus else f"{self.cpus} CPU core(s)"
        return f"{self.count} worker(s) with {resources} each"

    def create_timeout_error(self, wait_minutes: float) -> UserError:
        return UserError(
            f"The cluster did not provide {self} within {wait_minutes:g} minutes. "
            "Check `ray status` and your quota, or raise --wait-minutes, then repeat the command."
        )


def get_capacity(use_gpus: bool = False) -> Capacity:
    """Return the capacity of the connected cluster, or else of this machine, for which Ray need not be running."""
    if not has_cluster():
        machine = [NodeGroup(count_local_cpus(), torch.cuda.device_count(), 1)]
        return Capacity(machine, machine)
    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    resources.sort(key=lambda node: HEAD_RESOURCE not in node)
    running = [NodeGroup(int(node.get("CPU", 0)), int(node.get("GPU", 0)), 1) for node in resources]
    return estimate_capacity(running, get_autoscaler_nodes(), use_gpus)


def estimate_capacity(running: list[NodeGroup], startable: list[NodeGroup] | None, use_gpus: bool = False) -> Capacity:
    """Combine the `running` nodes, head first, with the node types that the autoscaler can start.

    If `startable` is None, the autoscaler is assumed to start more of the running worker types. It is assumed to have
    a GPU type too if no worker runs yet, or if `use_gpus` is set.
    """
    head, *workers = running
    node_counts = Counter((node.cpus, node.gpus) for node in workers)
    if startable is None:
        startable = [NodeGroup(cpus, gpus, MAX_NODES) for cpus, gpus in node_counts]
        if (use_gpus or not workers) and not any(node.gpus for node in workers):
            startable.append(NodeGroup(1, 1, MAX_NODES))
    node_limits = Counter[tuple[int, int]]()
    for nodes in startable:
        node_limits[nodes.cpus, nodes.gpus] += nodes.size
    return Capacity(running, [head, *(NodeGroup(*shape, size) for shape, size in (node_counts | node_limits).items())])


def _plan_gpu_workers(config: RuntimeConfig, capacity: Capacity) -> WorkerSpec:
    gpu_nodes, share = [nodes for nodes in capacity.possible if nodes.gpus], config.gpu_share
    max_gpus = sum(nodes.gpus * nodes.size for nodes in gpu_nodes)
    count = config.workers or (1 if share < 1 else max(1, sum(nodes.gpus for nodes in capacity.running)))
    if count > max_gpus:
        raise UserError(f"{count} GPU worker(s) were requested, and there are at most {max_gpus} GPUs")
    cpus = min(_MAX_CPUS_PER_GPU, *(nodes.cpus // nodes.gpus for nodes in gpu_nodes))
    return WorkerSpec(count, int(cpus * share), share, max_gpus * int(1 / share) // count)


def _plan_cpu_workers(config: RuntimeConfig, capacity: Capacity, run_count: int) -> WorkerSpec:
    def count_slots(cpus: int) -> int:
        return sum(nodes.cpus // cpus * nodes.size for nodes in capacity.possible)

    count, max_cpus = config.workers or 1, max(nodes.cpus for nodes in capacity.possible)
    if count_slots(1) < count:
        raise UserError(f"{count} CPU worker(s) were requested, and there are at most {count_slots(1)} cores")
    cpus = next((cpus for cpus in range(max_cpus, 0, -1) if count_slots(cpus) >= count * run_count), 1)
    return WorkerSpec(count, cpus, 0, count_slots(cpus) // count)


def plan_workers(config: RuntimeConfig, run_count: int = 1) -> WorkerSpec:
    """Return the workers for one run of `config`, dividing the cores among `run_count` concurrent runs if possible."""
    deadline = time.monotonic() + _NODE_JOIN_TIMEOUT_SECONDS * has_cluster()
    while True:
        capacity = get_capacity(config.device == "gpu")
        has_gpus = any(nodes.gpus for nodes in capacity.possible)
        try:
            if config.device == "gpu" or (config.device == "auto" and has_gpus):
                return _plan_gpu_workers(config, capacity)
            return _plan_cpu_workers(config, capacity, run_count)
        except UserError as error:
            if time.monotonic() >= deadline:
                scope = "in this cluster" if has_cluster() else "on this machine"
                raise UserError(
                    f"{error} {scope}. Lower --workers, change --device, or use a larger cluster."
                ) from None
        time.sleep(1)
