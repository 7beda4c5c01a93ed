import os

import pytest

from fewshot.cluster import resources
from fewshot.cluster.compat import NodeGroup
from fewshot.cluster.resources import Capacity, WorkerSpec, estimate_capacity, plan_workers
from fewshot.config.schema import RuntimeConfig
from fewshot.errors import UserError

LAPTOP = Capacity([NodeGroup(10, 0, 1)], [NodeGroup(10, 0, 1)])
GPU_SERVER = Capacity([NodeGroup(64, 4, 1)], [NodeGroup(64, 4, 1)])
FROM_ZERO = Capacity([NodeGroup(4, 0, 1)], [NodeGroup(4, 0, 1), NodeGroup(4, 1, 8)])
HEAD = NodeGroup(0, 0, 1)
CPU_PODS, GPU_PODS = ([HEAD, *[NodeGroup(32, gpu_count, 1)] * 2] for gpu_count in (0, 2))


@pytest.mark.parametrize(
    ("capacity", "settings", "run_count", "expected"),
    [
        (LAPTOP, {}, 1, WorkerSpec(1, 10, 0, 1)),
        (LAPTOP, {"workers": 3}, 1, WorkerSpec(3, 3, 0, 1)),
        (LAPTOP, {}, 4, WorkerSpec(1, 2, 0, 5)),
        (GPU_SERVER, {}, 1, WorkerSpec(4, 4, 1, 1)),
        (GPU_SERVER, {"device": "cpu"}, 1, WorkerSpec(1, 64, 0, 1)),
        (GPU_SERVER, {"gpu_share": 0.25}, 4, WorkerSpec(1, 1, 0.25, 16)),
        (FROM_ZERO, {}, 1, WorkerSpec(1, 4, 1, 8)),
        (estimate_capacity(CPU_PODS, None), {}, 1, WorkerSpec(1, 32, 0, 4096)),
        (estimate_capacity(CPU_PODS, None, use_gpus=True), {"device": "gpu"}, 1, WorkerSpec(1, 1, 1, 4096)),
        (estimate_capacity(GPU_PODS, None), {}, 1, WorkerSpec(4, 4, 1, 2048)),
        (estimate_capacity([HEAD], None), {}, 1, WorkerSpec(1, 1, 1, 4096)),
        (estimate_capacity(CPU_PODS, [NodeGroup(4, 0, 8)]), {"workers": 2}, 1, WorkerSpec(2, 32, 0, 1)),
    ],
)
def test_planned_workers_match_the_capacity(monkeypatch, capacity, settings, run_count, expected):
    monkeypatch.setattr(resources, "get_capacity", lambda _: capacity)
    assert plan_workers(RuntimeConfig(**settings), run_count) == expected


@pytest.mark.parametrize(("capacity", "settings"), [(LAPTOP, {"device": "gpu"}), (FROM_ZERO, {"workers": 9})])
def test_infeasible_request_is_rejected(monkeypatch, capacity, settings):
    monkeypatch.setattr(resources, "get_capacity", lambda _: capacity)
    with pytest.raises(UserError, match="there are at most"):
        plan_workers(RuntimeConfig(**settings))


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_planned_cpus_respect_the_process_affinity(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        assert plan_workers(RuntimeConfig(device="cpu")).cpus == 1
    finally:
        os.sched_setaffinity(0, cores)
