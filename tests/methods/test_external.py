"""The extension guide's method, from a user's own file. tests/cluster trains it on Ray."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy, one_hot

from fewshot.cli import main
from fewshot.errors import UserError
from fewshot.model import Model
from tests.methods.episodes import make_episodes
from tests.runs import get_max_difference, load_weights, train_run

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "margin_method.py"
METHOD = "margin_method:MarginProto"


@pytest.fixture(autouse=True)
def _user_directory(tmp_path, monkeypatch):
    shutil.copy(EXAMPLE, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    sys.modules.pop("margin_method", None)


def test_guide_shows_the_example_file():
    assert EXAMPLE.read_text().partition("\n\n")[2] in (EXAMPLE.parents[1] / "extending.md").read_text()


def test_custom_loss_matches_torch(make_method):
    method, episodes = make_method(METHOD, margin=3), make_episodes(count=1, unit=True)
    logits = method.score(method.build_class_state(episodes.support_set), episodes.queries)[0]
    expected = cross_entropy(logits - 3 * one_hot(episodes.labels[0]), episodes.labels[0])
    torch.testing.assert_close(method.compute_losses(episodes)["loss/total"], expected)


def test_custom_settings_become_flags_and_ablations(capsys):
    Path("config.yaml").write_text(f"method: {METHOD}")
    for arguments in (["--method", METHOD], [f"--method={METHOD}"], ["--config", "config.yaml"]):
        assert main(["train", "--margin", "0.5", *arguments, "--dry-run"]) == 0
        assert json.loads(capsys.readouterr().out)["margin"] == 0.5
    arguments = ["--out=out", "--benchmark=hwu64", "--split=01", "--seed=0", "--margin=1", "--ablations", "--dry-run"]
    assert main(["reproduce", "--method", METHOD, *arguments]) == 0
    assert [line.partition(": ")[2] for line in capsys.readouterr().out.splitlines()] == [
        "whole, seed 0",
        "without margin, seed 0",
    ]


def test_stored_model_imports_only_the_method_that_the_user_names(capsys, topics, tiny_bert):
    run = train_run("run", topics, tiny_bert, method=METHOD, margin=5)
    baseline = train_run("baseline", topics, tiny_bert, method="proto")
    assert get_max_difference(load_weights(run / "last"), load_weights(baseline / "last")) > 1e-4
    del sys.modules["margin_method"]
    with pytest.raises(UserError, match=f"pass --method {METHOD}"):
        Model.load(run)
    assert "margin_method" not in sys.modules
    arguments = [f"--model={run}", f"--data={topics.location}", "--episodes=20", "--json"]
    assert main(["evaluate", "--method", METHOD, *arguments]) == 0
    assert json.loads(capsys.readouterr().out) == (run / "result.json").read_json()["test"]
    assert Model.load(run).method.config.margin == 5


@pytest.mark.parametrize(
    ("method", "message"), [("missing:Method", "Cannot import"), ("margin_method:torch", "no subclass of Method")]
)
def test_invalid_method_is_named_in_the_error(capsys, method, message):
    assert main(["train", "--method", method, "--dry-run"]) == 2
    assert message in capsys.readouterr().err
