"""A method in a single file in the user's working directory."""

import json
import shutil

from tests.cluster.servers import ROOT, run_fewshot, run_python
from tests.runs import SMALL_RUN, format_flags

METHOD = "margin_method:MarginProto"
SERVING_SCRIPT = """
import pytest
from fewshot import Classifier

with pytest.raises(ValueError, match="imports no code"):
    Classifier("run/model", steps=0).fit(["a late refund", "my card is lost"], ["refund", "card"])

import margin_method

texts = ["a late refund", "refund my money", "my card is lost", "a stolen card"]
Classifier("run/model", steps=2).fit(texts, ["refund", "refund", "card", "card"]).save("classifier")
classifier = Classifier.load("classifier")
assert type(classifier.get_state().model.method) is margin_method.MarginProto
assert classifier.predict(texts[::2]).tolist() == ["refund", "card"]
"""


def test_external_method_trains_on_two_local_workers_and_serves(fork_server, tmp_path, topics, tiny_bert):
    shutil.copy(ROOT / "docs" / "examples" / "margin_method.py", tmp_path)
    settings = SMALL_RUN | {
        "method": METHOD,
        "margin": 1.5,
        "workers": 2,
        "data": topics.location,
        "encoder": tiny_bert,
    }
    process = run_fewshot("train", "--out", "run", *format_flags(settings), env=fork_server.env, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert json.loads((tmp_path / "run" / "result.json").read_text())["workers"] == 2
    assert json.loads((tmp_path / "run" / "config.json").read_text())["margin"] == 1.5
    (tmp_path / "driver.py").write_text(SERVING_SCRIPT)
    process = run_python(tmp_path / "driver.py", cwd=tmp_path, env=fork_server.env)
    assert process.returncode == 0, process.stderr


def test_external_method_reaches_the_trials_of_a_submitted_sweep(cluster, checkout, tmp_path, topics, tiny_bert):
    shutil.copy(ROOT / "docs" / "examples" / "margin_method.py", checkout)
    (checkout / "space.yaml").write_text(f"method: {METHOD}\nmargin: [0.5]\n")
    settings = SMALL_RUN | {"space": "space.yaml", "out": tmp_path, "data": topics.location, "encoder": tiny_bert}
    process = cluster.submit_job("tune", *format_flags(settings | {"concurrent": 1}), cwd=checkout)
    assert process.returncode == 0, process.stdout + process.stderr
    trials = json.loads((tmp_path / "trials.json").read_text())["trials"]
    assert [(trial["settings"]["margin"], trial["status"]) for trial in trials] == [(2, "finished"), (0.5, "finished")]
