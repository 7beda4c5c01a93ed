"""`export --format adapter`, and loading the result."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from fewshot import Classifier
from fewshot.cli import main
from fewshot.errors import UserError
from fewshot.model import Model
from tests.runs import get_max_difference, train_run


@pytest.fixture
def export_run(tmp_path, monkeypatch, topics, tiny_bert):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_bert, "base")

    def export_run(*arguments, **overrides):
        run = train_run("run", topics, "base", **overrides)
        assert main(["export", "--model=run/last", "--format=adapter", "--out=adapter", *arguments]) == 0
        return [
            Model.load(uri).method.state_dict()
            for uri in (run / "checkpoints" / "step-0000000", run / "last", "adapter")
        ]

    return export_run


@pytest.mark.parametrize("method", ["selp", "pgca"])
def test_full_rank_adapter_restores_the_model(export_run, method):
    initial, final, merged = export_run("--rank=64", method=method)
    assert get_max_difference(final, merged) < 1e-5 < 1e-3 < get_max_difference(final, initial)
    assert Model.load("adapter").trained_classes == Model.load("run/last").trained_classes
    vectors = [Classifier(uri).transform(["my card is lost"]) for uri in ("adapter", "run/last")]
    np.testing.assert_allclose(*vectors, atol=1e-4)


def test_difference_is_the_scaled_truncated_svd(export_run):
    name = "encoder.layers.0.up.weight"
    initial, final, merged = (weights[name].numpy() for weights in export_run("--rank=3", "--tuned-fraction=0.5"))
    left, values, right = np.linalg.svd(final - initial, full_matrices=False)
    np.testing.assert_allclose(merged - initial, 0.5 * (left[:, :3] * values[:3]) @ right[:3], atol=1e-5)
    sizes = [Path(path).stat().st_size for path in ("adapter/adapter.safetensors", "run/last/model.safetensors")]
    assert sizes[0] < sizes[1] / 4


def test_another_base_is_rejected(export_run):
    export_run()
    tensors = load_file("base/model.safetensors")
    name = next(name for name in tensors if name.endswith("intermediate.dense.bias"))
    save_file(tensors | {name: tensors[name] + torch.tensor(1e-3)}, "base/model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match="adapts the encoder 'base' with checksum"):
        Classifier.load("adapter")


def test_classifier_and_warm_started_model_are_rejected(export_run, topics, capsys):
    export_run()
    Classifier("adapter", steps=0).fit(["my card", "a refund"], ["card", "refund"]).save("classifier")
    train_run("warm", topics, "adapter", steps=0)
    for model, message in {"classifier": "is a classifier", "warm": "started from adapter"}.items():
        assert main(["export", "--model", model, "--format=adapter", "--out=other"]) == 2
        assert message in capsys.readouterr().err and not Path("other").exists()
