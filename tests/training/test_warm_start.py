"""--encoder takes a trained model."""

import numpy as np
import pytest

import fewshot
from fewshot.errors import UserError
from fewshot.model import Model
from tests.classifier.tasks import BANKING_ROWS
from tests.runs import get_max_difference, load_weights, train_run


@pytest.mark.parametrize("method", ["selp", "pgca"])
def test_run_starts_from_every_trained_weight_and_remembers_the_seen_classes(tmp_path, topics, tiny_bert, method):
    first = train_run(tmp_path / "first", topics, tiny_bert, method=method)
    second = train_run(tmp_path / "second", topics, str(first / "last"), method=method, split="02", seed=1)
    assert get_max_difference(load_weights(first / "last"), load_weights(second / "checkpoints" / "step-0000000")) == 0
    trained_ids = {*topics.get_partition("01").train, *topics.get_partition("02").train}
    assert set(Model.load(second / "last").trained_classes.values()) == {
        topics.names[class_id] for class_id in trained_ids
    }
    seen_count = len(trained_ids & set(topics.get_partition("02").test))
    assert (second / "result.json").read_json()["test"]["seen_classes"] == seen_count > 0


def test_classifier_is_a_start_for_another_method_and_keeps_its_pooling(tmp_path, topics, tiny_bert):
    first = train_run(tmp_path / "first", topics, tiny_bert, pooling="first")
    classifier = fewshot.Classifier(first / "last", steps=1).fit(*BANKING_ROWS)
    classifier.save(tmp_path / "classifier")
    second = train_run(tmp_path / "second", topics, str(tmp_path / "classifier"), method="proto", steps=0)
    assert np.allclose(fewshot.Classifier(second).transform(["my card"]), classifier.transform(["my card"]), atol=1e-6)
    with pytest.raises(UserError, match="Start from a PGCA model"):
        train_run(tmp_path / "third", topics, str(first), method="pgca")
