"""The trainer in one process."""

import json
import shutil

import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from fewshot.data.staging import stage_dataset
from fewshot.errors import UserError
from fewshot.evaluation.episodic import build_evaluation_sampler, evaluate_model
from fewshot.methods.pgca.config import PgcaConfig
from fewshot.methods.selp.config import SelpConfig
from fewshot.model import Model
from fewshot.model_format import serialize_tensor_names
from fewshot.training import step
from fewshot.training.state import TrainerState
from tests.runs import build_train_step, get_max_difference, load_weights, prepare_job, train_run
from tests.tiny import PADDED_FAMILIES, save_encoder, write_topics

PARTS = [("selp", part) for part in SelpConfig.parts] + [("pgca", part) for part in PgcaConfig.parts]
for_each_method = pytest.mark.parametrize("method", ["selp", "pgca", "proto"])


def read_result(run):
    return (run / "result.json").read_json()


def read_logged_steps(run):
    steps = {}
    for name in (run / "tensorboard").list_files():
        for event in LegacyEventFileLoader(str(run / "tensorboard" / name)).Load():
            for value in event.summary.value:
                steps.setdefault(value.tag, []).append(event.step)
    return steps


@for_each_method
def test_training_improves_accuracy_and_writes_every_output(tmp_path, topics, tiny_bert, method):
    overrides = {"method": method, "steps": 60, "eval_every": 20, "episodes": 100, "lr": 3e-3}
    overrides |= {"template": "[MASK] {text}"} if method == "pgca" else {}  # a random encoder mostly sees the position
    run = train_run(tmp_path, topics, tiny_bert, plots=True, **overrides)
    run_result = read_result(run)
    assert {name.partition("/")[0] for name in run.list_files()} == {
        *("config.json", "manifest.json", "result.json", "model", "last", "checkpoints", "tensorboard", "pictures")
    }
    checkpoint_names = {name.partition("/")[0] for name in (run / "checkpoints").list_files()} - {"progress.json"}
    assert checkpoint_names == {f"step-{index:07d}" for index in (0, run_result["best_step"], 60)}
    config = prepare_job(tmp_path, topics, tiny_bert, **overrides).config
    assert evaluate_model(Model.load(run), build_evaluation_sampler(topics, config, "test"), 100) == run_result["test"]
    train_sampler = build_evaluation_sampler(topics, config, "train")
    first, last = (Model.load(run / name) for name in ("checkpoints/step-0000000", "last"))
    assert (
        evaluate_model(last, train_sampler, 100, allow_seen=True)["accuracy"]
        > evaluate_model(first, train_sampler, 100)["accuracy"] + 0.1
    )
    steps = read_logged_steps(run)
    assert (
        steps["loss/total"] == steps["optimizer/learning_rate"] == steps["speed/episodes_per_second"] == [*range(1, 61)]
    )
    assert steps["accuracy/validation"] == [0, 20, 40, 60]
    assert "_hparams_/session_start_info" in steps


@pytest.mark.parametrize("method", ["selp", "pgca"])
def test_shuffled_labels_give_chance_accuracy(tmp_path, tiny_bert, method):
    dataset = stage_dataset([write_topics(tmp_path / "rows.jsonl", rows=200, shuffle_labels=True)], tmp_path / "data")
    run = train_run(tmp_path / "run", dataset, tiny_bert, method=method, steps=10, eval_every=10, episodes=400)
    assert read_result(run)["test"]["accuracy"] == pytest.approx(0.2, abs=0.025)


@pytest.mark.parametrize(("method", "part"), PARTS)
def test_ablation_changes_the_trained_encoder(tmp_path, topics, tiny_bert, method, part):
    baseline = load_weights(train_run(tmp_path / "whole", topics, tiny_bert, method=method) / "last")
    ablated = load_weights(train_run(tmp_path / "less", topics, tiny_bert, method=method, without=[part]) / "last")
    name = "encoder.layers.0.up.weight"
    assert (baseline[name] - ablated[name]).abs().max() > 1e-5


@pytest.mark.parametrize("recipe", ["fast", "paper"])
@pytest.mark.parametrize(("method", "part"), [("selp", None), ("pgca", None), ("proto", None), *PARTS])
def test_every_trainable_parameter_gets_a_gradient(tmp_path, topics, tiny_bert, method, part, recipe):
    train_step = build_train_step(
        tmp_path, topics, tiny_bert, method=method, recipe=recipe, shots=2, without=[part] if part else []
    )
    train_step(0, 0)
    unused = [
        name for name, weight in train_step.optimizer.parameters.items() if weight.grad is None or not weight.grad.any()
    ]
    assert not unused


@pytest.mark.parametrize("family", PADDED_FAMILIES)
@pytest.mark.parametrize("method", ["selp", "pgca"])
def test_padded_encoders_train_and_reload(tmp_path, topics, method, family):
    run = train_run(tmp_path / "run", topics, save_encoder(tmp_path / "encoder", family), method=method)
    shutil.rmtree(tmp_path / "encoder")
    loaded = serialize_tensor_names(Model.load(run / "last").method.state_dict())
    assert get_max_difference(loaded, load_weights(run / "last")) == 0
    assert get_max_difference(load_weights(run / "last"), load_weights(run / "checkpoints" / "step-0000000")) > 0


@for_each_method
def test_resumed_run_matches_an_uninterrupted_run(tmp_path, topics, tiny_bert, method):
    overrides = {"method": method, "steps": 8, "dropout": 0.1}
    uninterrupted = train_run(tmp_path / "unbroken", topics, tiny_bert, **overrides)
    interrupted = train_run(tmp_path / "broken", topics, tiny_bert, lambda event: event.step == 5, **overrides)
    assert not (interrupted / "result.json").is_file()
    train_run(interrupted, topics, tiny_bert, **overrides)
    assert read_result(interrupted)["resumed_from_step"] == 4
    assert get_max_difference(load_weights(uninterrupted / "last"), load_weights(interrupted / "last")) < 1e-6
    assert read_logged_steps(interrupted) == read_logged_steps(uninterrupted)


def test_resumed_run_ignores_a_newer_recipe_default(tmp_path, topics, tiny_bert):
    overrides, fixed_weight = {"method": "pgca", "shots": 3}, {"words_by_shots": False}
    uninterrupted = train_run(tmp_path / "unbroken", topics, tiny_bert, **overrides, **fixed_weight)
    stored = train_run(
        tmp_path / "stored", topics, tiny_bert, lambda event: event.step == 3, **overrides, **fixed_weight
    )
    for file in [tmp_path / "stored" / "config.json", *(tmp_path / "stored").rglob("manifest.json")]:
        without = json.loads(
            file.read_text(), object_hook=lambda entry: {key: entry[key] for key in entry.keys() - fixed_weight}
        )
        if without.get("format") == "fewshot.model":  # only version 1 may lack it
            without["version"] = 1
        file.write_text(json.dumps(without))
    train_run(stored, topics, tiny_bert, **overrides)
    assert read_result(stored)["resumed_from_step"] == 2 and not Model.load(stored).method.config.words_by_shots
    assert (stored / "config.json").read_json()["words_by_shots"] is False
    assert get_max_difference(load_weights(uninterrupted / "last"), load_weights(stored / "last")) < 1e-6


def test_zero_steps_evaluates_and_saves_the_untrained_model(tmp_path, topics, tiny_bert):
    run = train_run(tmp_path, topics, tiny_bert, steps=0)
    assert read_result(run)["test"] == read_result(run)["start"]
    assert Model.load(run).trained_classes == {}


def test_run_shorter_than_eval_every_writes_a_model(tmp_path, topics, tiny_bert):
    run = train_run(tmp_path, topics, tiny_bert, steps=3, eval_every=100)
    assert read_result(run)["last_step"] == 3
    assert len(Model.load(run / "last").trained_classes) == 8


def test_early_stopping_ends_the_run(tmp_path, topics, tiny_bert):
    run = train_run(tmp_path, topics, tiny_bert, steps=100, patience=2, lr=1e-12, head_lr=1e-12)
    assert (read_result(run)["ended"], read_result(run)["last_step"], read_result(run)["best_step"]) == (
        "patience",
        4,
        0,
    )


@pytest.mark.parametrize("divergent_step", [4, 5], ids=["seen in a loss", "seen in validation"])
def test_nan_stops_the_run_and_keeps_the_best_model(tmp_path, topics, tiny_bert, monkeypatch, divergent_step):
    monkeypatch.setattr(step, "get_lr_multiplier", lambda number, *_: float("inf") if number == divergent_step else 1.0)
    run = train_run(tmp_path, topics, tiny_bert, steps=20)
    assert (read_result(run)["ended"], read_result(run)["last_step"], TrainerState.read(run).end_reason) == (
        "diverged",
        4,
        "diverged",
    )
    assert all(
        value.isfinite().all() for directory in ("model", "last") for value in load_weights(run / directory).values()
    )


def test_each_text_is_tokenized_once_and_only_when_sampled(tmp_path, topics, tiny_bert, monkeypatch):
    train_step, texts = build_train_step(tmp_path, topics, tiny_bert, steps=30), []
    tokenize = train_step.objective.method.tokenize
    monkeypatch.setattr(train_step.objective.method, "tokenize", lambda new: texts.extend(new) or tokenize(new))
    train_step(0, 0)
    assert len(texts) <= 2 * 4 * (1 + train_step.objective.sampler.queries)
    for index in range(1, 30):
        train_step(index, 2 * index)
    assert len(texts) <= 8 * 12


@pytest.mark.parametrize("method", ["selp", "pgca"])
def test_out_of_memory_gives_the_same_gradient_from_smaller_passes(tmp_path, topics, tiny_bert, method):
    reference, limited = (
        build_train_step(tmp_path / name, topics, tiny_bert, method=method, episodes_per_step=4) for name in "ab"
    )
    forward = limited.objective.forward

    def forward_with_little_memory(batch):
        if len(batch) > 1 or not limited.objective.method.encoder.gradient_checkpointing:
            raise torch.OutOfMemoryError
        return forward(batch)

    limited.objective.forward = forward_with_little_memory
    torch.testing.assert_close(limited(0, 0), reference(0, 0), atol=1e-5, rtol=1e-4)
    for name, parameter in reference.optimizer.parameters.items():
        torch.testing.assert_close(limited.optimizer.parameters[name].grad, parameter.grad, atol=1e-5, rtol=1e-4)


def test_evaluation_on_training_classes_requires_allow_seen(tmp_path, topics, tiny_bert):
    model = Model.load(train_run(tmp_path, topics, tiny_bert) / "last")
    config = prepare_job(tmp_path, topics, tiny_bert).config
    train_sampler = build_evaluation_sampler(topics, config, "train")
    with pytest.raises(UserError, match="was trained on 8 of these classes"):
        evaluate_model(model, train_sampler, 10)
    assert evaluate_model(model, train_sampler, 10, allow_seen=True)["seen_classes"] == 8


def test_result_reports_reduced_query_counts(tmp_path, topics, tiny_bert):
    test = read_result(train_run(tmp_path, topics, tiny_bert, steps=0, shots=5, queries=25))["test"]
    assert (test["queries"], test["fewest_queries"], test["mean_queries"]) == (25, 7, 7)


def test_truncated_weights_file_is_rejected(tmp_path, topics, tiny_bert):
    file = tmp_path / "model" / "model.safetensors"
    train_run(tmp_path, topics, tiny_bert, steps=0)
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UserError, match="corrupt"):
        Model.load(tmp_path / "model")
