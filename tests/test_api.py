"""The Python API gives what the command line does. tests/cluster runs `train` and `tune` on Ray."""

import json

import numpy as np
import pytest

import fewshot
from fewshot.cli import main
from fewshot.errors import UserError
from tests.classifier.tasks import BANKING_ROWS
from tests.tiny import write_topics


def test_functions_return_what_their_commands_print(tmp_path, tiny_bert, capsys):
    data, space = tmp_path / "data", tmp_path / "space.yaml"
    space.write_text("beta: [2, 4]")
    staged = fewshot.stage(write_topics(tmp_path / "rows.jsonl"), out=data)
    assert (staged["uri"], staged["rows"], len(staged["classes"])) == (str(data), 216, 18)
    results = {
        f"evaluate --model {tiny_bert} --episodes 5 --json": fewshot.evaluate(model=tiny_bert, data=data, episodes=5),
        "train --steps 7 --dry-run": fewshot.train(data=[data], steps=7, dry_run=True),
        f"tune --space {space} --encoder {tiny_bert} --dry-run": fewshot.tune(
            space=space, data=data, encoder=tiny_bert, dry_run=True
        ),
    }
    for command, result in results.items():
        assert main([*command.split(), "--data", str(data)]) == 0
        assert json.loads(capsys.readouterr().out) == result


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        ("train", {"out": "run", "stpes": 1}, "Did you mean 'steps'"),
        ("train", {}, "--out is missing"),
        ("tune", {"space": "space.yaml", "trials": 0}, "--trials 0 is not valid"),
        ("evaluate", {"model": "model", "shot": 1}, "Did you mean 'shots'"),
        ("stage", {"out": "data"}, "nothing to stage"),
    ],
)
def test_invalid_arguments_raise_user_error(function, arguments, message):
    with pytest.raises(UserError, match=message):
        getattr(fewshot, function)(**arguments)


def test_transform_gives_unit_vectors_of_the_fine_tuned_encoder(tiny_bert):
    classifier, texts = fewshot.Classifier(tiny_bert), [*BANKING_ROWS[0], "card lost. " * 200]
    before = classifier.transform(texts)
    after = classifier.fit(*BANKING_ROWS, steps=2).transform(texts)
    assert before.shape == (16, 32) and classifier.transform([]).shape == (0, 32)
    assert np.allclose(np.linalg.norm([before, after], axis=-1), 1, atol=1e-5) and not np.allclose(before, after)
    assert np.allclose(after[:15], classifier.get_state().encoded.vectors, atol=1e-5)
