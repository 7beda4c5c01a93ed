"""A model of an external method loads only where the user names that method."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from fewshot import Classifier
from fewshot.errors import UserError
from fewshot.methods.registry import import_method
from tests.classifier.tasks import save_model, write_rows

MODULE = "classifier_margin_method"
METHOD = f"{MODULE}:MarginProto"


@pytest.fixture
def external_model(tmp_path, tiny_bert, monkeypatch):
    """The directory of a `METHOD` model. Its module is importable, and not imported."""
    shutil.copy(Path(__file__).parents[2] / "docs" / "examples" / "margin_method.py", tmp_path / f"{MODULE}.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    import_method(METHOD)
    directory = save_model(tmp_path / "model", tiny_bert, METHOD, margin=1.5)
    del sys.modules[MODULE]
    yield directory
    sys.modules.pop(MODULE, None)


def test_classifier_imports_an_external_method_only_when_named(external_model, task):
    with pytest.raises(UserError, match=f"--method {METHOD}"):
        Classifier(external_model).fit(*task[0])
    assert MODULE not in sys.modules
    classifier = Classifier(external_model, method=METHOD, steps=2).fit(*task[0])
    classifier.save("saved")
    del sys.modules[MODULE]
    with pytest.raises(UserError, match=f"--method {METHOD}"):
        Classifier.load("saved")
    loaded = Classifier.load("saved", method=METHOD)
    assert loaded.get_state().model.method.config.margin == 1.5
    assert loaded.classify(task[1][0]) == classifier.classify(task[1][0])


def test_commands_import_an_external_method_only_when_named(run_command, external_model, task, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", *task[0])
    outputs = []
    for arguments in (
        ["fit", "--model", external_model, "--examples", rows, "--steps", 0, "--out", "saved"],
        ["predict", "--model", "saved", "--input", rows],
        ["export", "--model", "saved", "--out", "onnx"],
        ["export", "--model", "saved", "--out", "encoder", "--format", "sentence-transformers"],
    ):
        status, _, log = run_command(*arguments)
        assert status == 2 and f"--method {METHOD}" in log and MODULE not in sys.modules
        status, output, log = run_command(*arguments, "--method", METHOD)
        assert status == 0, log
        outputs.append(output)
        del sys.modules[MODULE]
    expected = Classifier.load("saved", method=METHOD).predict(task[0][0]).tolist()
    assert [json.loads(line)["prediction"] for line in outputs[1].splitlines()] == expected


@pytest.mark.parametrize("method", ["pgca", METHOD])
def test_method_that_the_model_does_not_use_is_refused(external_model, saved_path, method):
    with pytest.raises(UserError, match=r"differs from the method of .*, 'selp'"):
        Classifier.load(saved_path, method=method)
