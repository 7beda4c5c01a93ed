"""The trainer on two real gloo ranks."""

import pytest
import torch

from fewshot.cluster.environment import LOOPBACK_ONLY
from fewshot.data.mixture_loading import open_mixture
from fewshot.methods.pgca.config import PgcaConfig
from fewshot.methods.selp.config import SelpConfig
from fewshot.model_format import serialize_tensor_names
from fewshot.training.state import TrainerState
from fewshot.training.trainer import Trainer, run_job
from tests.mixtures import write_mixture
from tests.runs import get_max_difference, load_weights, needs_gpu, prepare_job, skip_plots, train_run
from tests.tiny import save_encoder

CASES = {
    **{method: {"method": method} for method in ("selp", "pgca", "proto")},
    **{part: {"method": "selp", "without": [part]} for part in SelpConfig.parts},
    **{part: {"method": "pgca", "without": [part]} for part in PgcaConfig.parts},
    "selp-bare": {"method": "selp", "without": SelpConfig.parts},
    "pgca-bare": {"method": "pgca", "without": PgcaConfig.parts},
    "selp-paper": {"method": "selp", "recipe": "paper"},
    "pgca-paper": {"method": "pgca", "recipe": "paper"},
    "uneven": {"episodes_per_step": 5, "tokens_per_pass": 1},
    "plain": {},
}


def _run_rank(rank, directory, jobs, device="cpu"):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{directory}/rendezvous", rank=rank, world_size=2)
    for name, job in jobs.items():
        trainer = Trainer(job, TrainerState.read(job.run), torch.device(device), lambda _: False)
        trainer.run()
        torch.save(serialize_tensor_names(trainer.model.method.state_dict()), directory / f"{name}.{rank}")
        with skip_plots():
            run_job(job, torch.device(device))
    torch.distributed.destroy_process_group()


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    write_mixture(root := tmp_path_factory.mktemp("mixture"))
    with open_mixture([root / "train"], [root / "valid"], None, shots=1) as mixture:
        yield mixture


@pytest.fixture(scope="module")
def directory(tmp_path_factory, topics, mixture, tiny_bert):
    directory = tmp_path_factory.mktemp("ranks")
    electra = save_encoder(directory / "electra", "electra")
    jobs = {
        name: prepare_job(directory / name, topics, electra if name == "plain" else tiny_bert, workers=2, **overrides)
        for name, overrides in CASES.items()
    }
    train_run(directory / "resumed", topics, tiny_bert, lambda event: event.step == 3)
    jobs["resumed"] = prepare_job(directory / "resumed", topics, tiny_bert, workers=2)
    for method in ("selp", "pgca"):
        jobs[f"{method}-mixture"] = prepare_job(
            directory / f"{method}-mixture", mixture, tiny_bert, workers=2, method=method
        )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK_ONLY["GLOO_SOCKET_IFNAME"])
        torch.multiprocessing.spawn(_run_rank, (directory, jobs), nprocs=2)
    return directory


@pytest.mark.parametrize("name", CASES)
def test_both_ranks_end_with_identical_weights(directory, name):
    first, second = (torch.load(directory / f"{name}.{rank}") for rank in (0, 1))
    assert get_max_difference(first, second) == 0
    assert get_max_difference(first, load_weights(directory / name / "checkpoints" / "step-0000000")) > 0


@pytest.mark.parametrize("name", ["selp", "pgca", "proto", "uneven", "resumed"])
def test_two_workers_match_one_worker(directory, tmp_path, topics, tiny_bert, name):
    single_worker = train_run(tmp_path, topics, tiny_bert, **CASES.get(name, {}))
    assert get_max_difference(load_weights(single_worker / "last"), load_weights(directory / name / "last")) < 1e-5


@pytest.mark.parametrize("method", ["selp", "pgca"])
def test_two_workers_match_one_worker_on_a_mixture(directory, tmp_path, mixture, tiny_bert, method):
    single_worker = train_run(tmp_path, mixture, tiny_bert, method=method)
    assert (
        get_max_difference(load_weights(single_worker / "last"), load_weights(directory / f"{method}-mixture" / "last"))
        < 1e-5
    )


@needs_gpu
def test_two_workers_with_cuda_graphs_match_one_cpu_worker(tmp_path, topics, tiny_bert, monkeypatch):
    """Both share a GPU, which gloo allows and NCCL does not."""
    cases = {name: CASES[name] | {"precision": "fp32"} for name in ("selp", "pgca", "uneven")}
    jobs = {
        name: prepare_job(tmp_path / name, topics, tiny_bert, workers=2, **overrides)
        for name, overrides in cases.items()
    }
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK_ONLY["GLOO_SOCKET_IFNAME"])
    torch.multiprocessing.spawn(_run_rank, (tmp_path, jobs, "cuda"), nprocs=2)
    for name, overrides in cases.items():
        assert get_max_difference(*(torch.load(tmp_path / f"{name}.{rank}") for rank in (0, 1))) == 0
        single_worker = train_run(tmp_path / f"{name} alone", topics, tiny_bert, **overrides)
        assert get_max_difference(load_weights(single_worker / "last"), load_weights(tmp_path / name / "last")) < 2e-4
