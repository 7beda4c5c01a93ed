"""What commit c48595a stored still opens, with that commit's outputs. tests/cluster resumes its sweep."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from fewshot import Classifier
from fewshot.classifier import serialization
from fewshot.cli import main
from fewshot.config.loading import resolve_config
from fewshot.data.dataset import Dataset
from fewshot.data.staging import stage_dataset
from fewshot.errors import UserError
from fewshot.methods.registry import get_method_spec
from fewshot.model import Model
from fewshot.model_format import SETTINGS_SERIALIZERS
from fewshot.storage import parse_uri
from fewshot.training.job import TrainingJob
from fewshot.training.run import prepare_run
from fewshot.training.trainer import run_job
from tests.classifier.tasks import read_labelled_rows
from tests.runs import assert_released_result

MODEL_NAMES = ["selp", "pgca", "electra"]


def test_dataset_has_its_rows_and_staging_gives_the_same_fingerprint(released):
    dataset, (texts, labels) = Dataset(parse_uri("dataset")), read_labelled_rows("rows.jsonl")
    assert dataset.get_texts(range(len(texts))) == texts
    assert all(
        {labels[row] for row in dataset.get_class_rows(index)} == {label} for index, label in enumerate(dataset.labels)
    )
    restaged = stage_dataset(["rows.jsonl"], "restaged")
    assert (restaged.fingerprint, restaged.partitions) == (dataset.fingerprint, dataset.partitions)


def test_stored_encoder_gives_its_vectors(released):
    texts, labels = read_labelled_rows("rows.jsonl")
    classifier = Classifier.load("encoder").fit(texts[:24], labels[:24], steps=0)
    np.testing.assert_allclose(classifier.get_state().encoded.vectors, released["encoder"], atol=1e-5)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_model_gives_its_scores_before_and_after_migration(released, capsys, name):
    Model.load(f"{name}_model").save(parse_uri("migrated"))
    for model in (f"{name}_model", "migrated"):
        assert main(["evaluate", "--data", "dataset", "--episodes", "20", "--model", model, "--json"]) == 0
        assert json.loads(capsys.readouterr().out) == pytest.approx(released["models"][name], abs=3e-3)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_classifier_keeps_its_predictions_and_length_limit(released, name):
    expected, queries = released["classifiers"][name], released["queries"]
    Classifier.load(f"{name}_classifier").save("migrated")
    for directory in (f"{name}_classifier", "migrated"):
        classifier = Classifier.load(directory)
        assert classifier.classes_.tolist() == expected["classes"]
        np.testing.assert_allclose(classifier.predict_proba(queries), expected["probabilities"], atol=1e-4)
        assert classifier.in_scope(queries).tolist() == expected["in_scope"]
        assert (classifier.report_.accuracy, classifier.report_.examples) == (expected["accuracy"], 36)
    classifier.add_examples(["a late refund"], ["refund"]).remove_class(404).save(f"{name}_classifier")
    assert Classifier.load(f"{name}_classifier").predict(["a late refund"]).tolist() == ["refund"]


def test_interrupted_run_resumes_to_the_same_weights(released):
    words = released["resumed"]["run"]["command"].split()[1:]
    overrides = {flag[2:].replace("-", "_"): value for flag, value in zip(words[::2], words[1::2], strict=True)}
    run, dataset = parse_uri("run"), Dataset(parse_uri("dataset"))
    run_job(
        TrainingJob(prepare_run(run, resolve_config(overrides), dataset, 1), run, dataset),
        torch.device("cpu"),
    )
    assert (run / "result.json").read_json()["resumed_from_step"] > 0
    assert_released_result(run, released["resumed"]["run"])


@pytest.mark.parametrize("path", ["", "settings", "encoder", "encoder.special_ids", "encoder.architecture.packed"])
def test_unknown_manifest_key_is_refused(released, path):
    manifest_path = Path("selp_model/manifest.json")
    manifest = entry = json.loads(manifest_path.read_text())
    for key in filter(None, path.split(".")):
        entry = entry[key]
    entry["renamed"] = 1
    manifest_path.write_text(json.dumps(manifest))
    with pytest.raises(UserError, match="unknown key 'renamed'"):
        Model.load("selp_model")


def test_serializers_cover_every_field():
    for method, serializer in SETTINGS_SERIALIZERS.items():
        config_class = get_method_spec(method).config_class
        stored_names = {name for name, _ in serializer.attributes.values()}
        assert stored_names | set(config_class.file_keys) == config_class.model_fields.keys()
    for serializer in (serialization._REPORT, serialization._ENCODED, serialization._ESTIMATE):
        field_names = {field.name for field in dataclasses.fields(serializer.factory)}
        assert {name for name, _ in serializer.attributes.values()} == field_names
