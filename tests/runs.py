"""Runs of the real loop with no Ray: in this process, or on several gloo ranks."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from fewshot.config.loading import resolve_config
from fewshot.storage import parse_uri
from fewshot.training.checkpoint import load_checkpoint
from fewshot.training.inputs import EpisodeEncoder
from fewshot.training.job import TrainingJob, build_training_sampler
from fewshot.training.objectives import build_episode_step
from fewshot.training.run import prepare_run
from fewshot.training.trainer import run_job

SMALL_RUN = {"steps": 4, "eval_every": 2, "episodes": 20, "lr": 1e-3, "train_ways": 4, "episodes_per_step": 2}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def prepare_job(out, dataset, encoder, workers=1, **overrides):
    run, overrides = parse_uri(out), SMALL_RUN | {"encoder": encoder} | overrides
    return TrainingJob(prepare_run(run, resolve_config(overrides), dataset, workers), run, dataset)


def skip_plots():
    """Plots take longer than a tiny run."""
    return mock.patch("fewshot.training.finalization.write_plots")


def train_run(out, dataset, encoder, callback=lambda _: False, plots=False, **overrides):
    job = prepare_job(out, dataset, encoder, **overrides)
    with nullcontext() if plots else skip_plots():
        run_job(job, torch.device("cpu"), callback)
    return job.run


def load_weights(directory):
    with (parse_uri(directory) / "model.safetensors").open_for_reading() as path:
        return load_file(path)


def get_max_difference(first, second):
    assert first.keys() == second.keys()
    return max((first[name] - second[name]).abs().max().item() for name in first)


def assert_released_result(run, expected):
    """Compare a resumed run with the uninterrupted one of the released code."""
    norms = {name: tensor.norm().item() for name, tensor in load_weights(run / "last").items()}
    assert norms == pytest.approx(expected["weight_norms"], rel=1e-3, abs=1e-3)
    assert (run / "result.json").read_json()["test"]["accuracy"] == pytest.approx(expected["test_accuracy"], abs=0.01)


def format_flags(overrides):
    return [word for name, value in overrides.items() for word in ("--" + name.replace("_", "-"), str(value))]


def build_train_step(out, dataset, encoder, device="cpu", **overrides):
    job = prepare_job(out, dataset, encoder, **overrides)
    method = load_checkpoint(job.run, 0, torch.device(device), job.config.precision).method
    return build_episode_step(EpisodeEncoder(method, dataset), build_training_sampler(job.config, dataset), job.config)
