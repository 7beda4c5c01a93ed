"""The fine-tune on the shared training step: its settings, out-of-memory recovery and the GPU path."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize, one_hot

from fewshot import Classifier
from fewshot.classifier.finetuning import ContrastiveObjective, compute_contrastive_loss
from fewshot.config.classifier import ClassifierConfig
from fewshot.encoders import packed
from fewshot.encoders.packed import PackedEncoder
from fewshot.errors import UserError
from tests.classifier.tasks import flatten_weights, save_model, write_rows
from tests.runs import needs_gpu


def test_contrastive_loss_matches_its_definition():
    torch.manual_seed(0)
    vectors, targets = normalize(torch.randn(8, 5), dim=1), torch.tensor([1, 1, 1, 3, 3, 0, 0, 2])
    losses = []
    for index in range(7):  # the last vector is alone in its class
        is_other = torch.arange(8) != index
        means = torch.stack([vectors[is_other & (targets == target)].mean(0) for target in range(4)])
        logits = 10 * torch.cosine_similarity(vectors[index], means)
        losses.append(logits.logsumexp(0) - logits[targets[index]])
    loss = compute_contrastive_loss(vectors, one_hot(targets).float(), scale=10)
    assert loss.item() == pytest.approx(sum(losses).item() / 7, abs=1e-5)


def raise_gpu_out_of_memory():
    raise torch.OutOfMemoryError


def raise_cpu_out_of_memory():
    torch.empty(1 << 60, dtype=torch.uint8)


@pytest.mark.parametrize("raise_error", [raise_gpu_out_of_memory, raise_cpu_out_of_memory])
def test_fit_recovers_from_out_of_memory_with_the_same_weights(tiny_classifier, task, monkeypatch, caplog, raise_error):
    expected, forward = flatten_weights(tiny_classifier.fit(*task[0], steps=4)), ContrastiveObjective.forward

    def forward_with_little_memory(objective, batch):
        metrics = forward(objective, batch)
        if not objective.method.encoder.gradient_checkpointing:
            metrics["loss/total"].backward()  # leaves partial gradients, which the retry must discard
            raise_error()
        return metrics

    monkeypatch.setattr(ContrastiveObjective, "forward", forward_with_little_memory)
    torch.testing.assert_close(flatten_weights(tiny_classifier.fit(*task[0], steps=4)), expected)
    assert tiny_classifier.report_.steps == 4 and "continuing with gradient checkpointing" in caplog.text
    assert not tiny_classifier.get_state().model.method.encoder.gradient_checkpointing


def test_unrecoverable_out_of_memory_names_the_settings_and_keeps_the_state(fitted_classifier, task, monkeypatch):
    state = fitted_classifier.get_state()
    monkeypatch.setattr(ContrastiveObjective, "forward", lambda *_: raise_gpu_out_of_memory())
    with pytest.raises(UserError, match=r"Out of memory with \d+ tokens.*--examples-per-step"):
        fitted_classifier.fit(*task[0], steps=2)
    assert fitted_classifier.get_state() is state


def test_fine_tune_has_no_dropout_and_leaves_the_global_generator_untouched(tmp_path, tiny_bert, task):
    first, second = (Classifier.load(save_model(tmp_path, tiny_bert, "selp", dropout=rate)) for rate in (0, 0.5))
    rng_state = torch.get_rng_state()
    assert torch.equal(flatten_weights(first.fit(*task[0], steps=2)), flatten_weights(second.fit(*task[0], steps=2)))
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert not any(module.training for module in second.get_state().model.method.modules())


@pytest.mark.parametrize(
    "parameters",
    [
        {"lr": 1e-4},
        {"warmup": 0.9},
        {"weight_decay": 0.5},
        {"clip": 1e-4},
        {"train_embeddings": True},
        {"frozen_layers": 1},
        {"train_ways": 3},
        {"examples_per_step": 2},
        {"scale": 3},
        {"word_dropout": 0},
        {"sampling_temperature": 1e-4},
        {"tuned_fraction": 1},
    ],
    ids=lambda parameters: next(iter(parameters)),
)
def test_each_setting_changes_the_fine_tuned_weights(tiny_classifier, task, parameters):
    tiny_classifier.set_params(steps=2, train_ways=4)
    default_weights = flatten_weights(tiny_classifier.fit(*task[0]))
    changed_weights = flatten_weights(tiny_classifier.set_params(**parameters).fit(*task[0]))
    assert tiny_classifier.report_.steps == 2 and (changed_weights - default_weights).abs().max() > 1e-5


def test_freezing_every_layer_is_refused(tiny_classifier, task):
    with pytest.raises(UserError, match="--frozen-layers 2 must be below the encoder's depth, 2"):
        tiny_classifier.set_params(frozen_layers=2).fit(*task[0], steps=1)


def test_fit_takes_fine_tune_settings_from_flags_over_a_config_file(
    run_command, tiny_classifier, tiny_bert, task, tmp_path
):
    (tmp_path / "fit.yaml").write_text("steps: 2\nlr: 0.1\nword-dropout: 0.5")
    flags = ["--examples", write_rows(tmp_path / "rows.jsonl", *task[0]), "--config", tmp_path / "fit.yaml"]
    assert run_command("fit", *flags, "--model", tiny_bert, "--lr", "1e-4", "--out", tmp_path / "out")[0] == 0
    expected = flatten_weights(tiny_classifier.set_params(steps=2, lr=1e-4, word_dropout=0.5).fit(*task[0]))
    assert torch.equal(flatten_weights(Classifier.load(tmp_path / "out")), expected)
    (tmp_path / "fit.yaml").write_text("warm-up: 0.5")
    status, _, log = run_command("fit", *flags, "--out", tmp_path / "other")
    assert status == 2 and "Did you mean 'warmup'" in log


def test_constructor_has_the_parameters_and_defaults_of_the_schema():
    assert Classifier().get_params() == ClassifierConfig().model_dump() | {"model": None, "class_names": None}
    assert all(f" {name}: " in Classifier.__doc__ for name in Classifier().get_params())


def test_fine_tune_uses_the_row_layout_of_cuda_graphs_and_then_releases_it(tiny_classifier, task, monkeypatch):
    expected, set_cuda_graphs, calls = (
        copy.copy(tiny_classifier).fit(*task[0], steps=4),
        PackedEncoder.set_cuda_graphs,
        [],
    )
    monkeypatch.setattr(packed, "CudaGraphs", lambda module: lambda *inputs: calls.append(1) or module(*inputs))
    # The first call on each copy of the encoder is the step's, which enables graphs only on a GPU.
    monkeypatch.setattr(PackedEncoder, "set_cuda_graphs", lambda self, _: set_cuda_graphs(self, self._graphs is None))
    torch.testing.assert_close(
        flatten_weights(tiny_classifier.fit(*task[0], steps=4)), flatten_weights(expected), atol=1e-4, rtol=0
    )
    assert len(calls) >= 4 and not set_cuda_graphs(tiny_classifier.get_state().model.method.encoder, False)


@needs_gpu
def test_fit_with_cuda_graphs_matches_the_cpu_and_can_be_pickled(tiny_bert, task):
    on_cpu, on_gpu = (
        Classifier(tiny_bert, steps=8, device=device, precision="fp32").fit(*task[0]) for device in ("cpu", "gpu")
    )
    assert on_gpu.report_.steps == 8
    probabilities = pickle.loads(pickle.dumps(on_gpu)).predict_proba(task[1][0])
    assert np.allclose(probabilities, on_cpu.predict_proba(task[1][0]), atol=0.02)
