"""Training on a mixture of datasets, with whole datasets held out."""

import json
import pickle
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fewshot.cli import main
from fewshot.config.loading import resolve_config
from fewshot.data import mixture as mixture_module
from fewshot.data.mixture_sampling import MixtureSampler
from fewshot.data.staging import stage_dataset
from fewshot.storage import parse_uri
from fewshot.training import inputs
from fewshot.training.planning import open_training_data
from fewshot.training.run import ensure_shared_dataset
from tests.mixtures import OVERRIDES, write_mixture, write_rows
from tests.runs import build_train_step, get_max_difference, load_weights, train_run


@pytest.fixture(autouse=True)
def _mixture_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_mixture(Path())


def open_data(**overrides):
    return open_training_data(resolve_config(OVERRIDES | overrides))


@pytest.mark.parametrize("method", ["selp", "pgca", "proto"])
def test_episodes_stay_in_one_dataset_and_vary_in_ways_and_shots(method):
    config = resolve_config(OVERRIDES | {"method": method, "train_ways": 6, "train_queries": 2})
    with open_data() as mixture:
        episodes = MixtureSampler(mixture, config).sample_episodes(range(200))
        for view in (view for views in episodes for view in views):
            task_names = {mixture.labels[class_id].partition("/")[0] for class_id in view.classes.ravel()}
            assert len(task_names) == 1 and not task_names & {"held_out", "small"}
            rows = np.concatenate([view.supports, view.queries], 2)
            for way, class_id in enumerate(view.classes[0]):
                assert set(rows[:, way].ravel()) <= set(mixture.get_class_rows(class_id))
            assert all(len(set(episode.ravel())) == episode.size for episode in rows)
            assert view.sources.size == view.queries.size * (method == "pgca")
            assert not set(view.sources.ravel()) & set(rows.ravel())
    assert {views[0].classes.shape[1] for views in episodes} == {2, 4, 6}
    shots = {view.supports.shape[2] for views in episodes for view in views}
    assert shots == set(range(method == "proto", 9))


def test_unnamed_classes_get_no_zero_shot_view():
    write_rows(Path("codes.jsonl"), [(f"text {index}", str(index % 3)) for index in range(30)])
    with open_data(data="codes.jsonl") as mixture:
        assert set(map(len, MixtureSampler(mixture, resolve_config(OVERRIDES)).sample_episodes(range(20)))) == {1}


def test_weights_set_the_sampling_probabilities_and_relabellings_merge_classes():
    with open_data() as mixture:
        labels = [task_class.label for task_class in mixture.train_tasks[0].classes]
        assert [task.weight for task in mixture.train_tasks] == pytest.approx([2, 2**0.5, 8**0.5])
    entry = {"weight": 6, "relabel": [{"first": labels[:2], "second": labels[2:3]}]}
    Path("mixture.yaml").write_text(json.dumps({"medium": entry, "pair": 3, "wide": {"weight": 1}}))
    with open_data(mixture="mixture.yaml") as mixture:
        episodes = MixtureSampler(mixture, resolve_config(OVERRIDES)).sample_episodes(range(1000))
        counts = Counter(mixture.dataset_indices[views[0].classes[0, 0]] for views in episodes)
        assert [counts[index] / 1000 for index in range(4)] == pytest.approx([0.3, 0.3, 0.3, 0.1], abs=0.05)
        merged = mixture.get_class_rows(mixture.names.index("first"))
        assert sorted(merged) == sorted([*mixture.get_class_rows(0), *mixture.get_class_rows(1)])


def test_validation_texts_are_excluded_from_training_and_counted(tiny_bert, caplog):
    leaked = [json.loads(line)["text"] for line in Path("valid/held_out.jsonl").read_text().splitlines()[:3]]
    rows = [(f"text {index}", "ab"[index % 2]) for index in range(8)] + [(f" {text.upper()}", "a") for text in leaked]
    write_rows(Path("leaky.jsonl"), rows)
    with caplog.at_level("INFO"), open_data(data="leaky.jsonl") as mixture:
        texts = mixture.get_texts(np.concatenate([mixture.get_class_rows(0), mixture.get_class_rows(1)]))
        assert sorted(texts) == [f"text {index}" for index in range(8)] and "Excluding 3 training" in caplog.text
        result = (train_run("run", mixture, tiny_bert, **OVERRIDES) / "result.json").read_json()
    assert result["excluded_texts"] == 3


@pytest.mark.parametrize("method", ["selp", "pgca", "proto"])
def test_run_resumes_to_the_same_weights_and_logs_each_dataset(tiny_bert, method):
    overrides = OVERRIDES | {"method": method, "steps": 6, "dropout": 0.1}
    with open_data() as mixture:
        uninterrupted = train_run("uninterrupted", mixture, tiny_bert, **overrides)
        train_run("resumed", mixture, tiny_bert, lambda event: event.step == 3, **overrides)
    with open_data() as mixture:
        resumed = train_run("resumed", mixture, tiny_bert, **overrides)
    assert get_max_difference(load_weights(uninterrupted / "last"), load_weights(resumed / "last")) < 1e-6
    assert (
        get_max_difference(load_weights(resumed / "last"), load_weights(resumed / "checkpoints" / "step-0000000")) > 0
    )
    result, events = (resumed / "result.json").read_json(), EventAccumulator("resumed/tensorboard").Reload()
    names = [f"{name}/{shots}-shot" for name in ("held_out", "small") for shots in (2, 0)[: 1 + (method != "proto")]]
    assert list(result["datasets"]) == names and "test" not in result and result["resumed_from_step"] == 2
    for name in names:
        accuracies = {event.step: event.value for event in events.Scalars(f"validation/{name}")}
        assert accuracies[result["best_step"]] == pytest.approx(result["datasets"][name])


def test_staged_datasets_are_read_in_place_and_caches_are_bounded(bucket, tiny_bert, monkeypatch):
    monkeypatch.setattr(mixture_module, "_MAX_OPEN_DATASETS", 2)
    monkeypatch.setattr(inputs, "_MAX_CACHED_TEXTS", 20)
    for name in ("medium", "wide"):
        stage_dataset([f"train/{name}.jsonl"], f"{bucket}/sets/{name}")
    config = resolve_config(OVERRIDES | {"data": [f"{bucket}/sets", "train/pair.jsonl"]})
    with open_training_data(config) as mixture:
        shared = pickle.dumps(ensure_shared_dataset(mixture, config, parse_uri("out"), on_cluster=False))
    mixture = pickle.loads(shared)
    assert [str(member.location) for member in mixture.members[2:4]] == [f"{bucket}/sets/medium", f"{bucket}/sets/wide"]
    assert len(list(Path("out/data").iterdir())) == 3
    step = build_train_step("run", mixture, tiny_bert, **OVERRIDES, steps=30)
    for index in range(30):
        assert torch.isfinite(step(index, 2 * index)["loss/total"])
        assert len(step.objective.inputs._tokens) <= 20 + 2 * 12 and mixture._open_member.cache_info().currsize <= 2


@pytest.mark.parametrize(
    ("files", "arguments", "message"),
    [
        ({"train/broken.csv": "title,kind\na,b\n"}, [], "broken.csv"),
        ({"train/single.csv": "text,label\na,x\nb,x\nc,y\n"}, [], "'single' is too small"),
        ({"valid/short.csv": "text,label\na,x\nb,x\nc,y\nd,y\n"}, [], "'short' is too small"),
        ({}, ["--data", "valid/held_out.jsonl"], "'held_out' is too small"),
        ({}, ["--data", "missing"], "no dataset at or below"),
        ({"mixture.yaml": "pairr: 2"}, ["--mixture", "mixture.yaml"], "Did you mean 'pair'"),
        ({"mixture.yaml": "pair: -1"}, ["--mixture", "mixture.yaml"], "pair.weight is not valid"),
        ({"mixture.yaml": "pair: {relabel: [{a: [b]}]}"}, ["--mixture", "mixture.yaml"], "pair has no label 'b'"),
        ({}, ["--unlabelled", "pool.txt"], "cannot be combined"),
    ],
)
def test_invalid_dataset_is_named_before_training(capsys, tiny_bert, files, arguments, message):
    for name, content in files.items():
        Path(name).write_text(content)
    command = ["train", "--recipe=general", "--data=train", "--valid-data=valid", "--shots=2", "--out=run"]
    assert main([*command, "--encoder", tiny_bert, *arguments]) == 2
    assert message in capsys.readouterr().err and not Path("run").exists()


def test_general_recipe_requires_validation_datasets(capsys):
    assert main(["train", "--recipe=general", "--data=train", "--out=run"]) == 2
    assert "need --valid-data" in capsys.readouterr().err
