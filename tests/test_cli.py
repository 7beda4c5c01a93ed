"""The command line, up to where Ray would start."""

import json
import subprocess
import sys

import pytest
import ray

from fewshot.cli import COMMANDS, main
from tests.runs import SMALL_RUN, format_flags, train_run
from tests.tiny import write_topics


@pytest.fixture(autouse=True)
def _forbid_ray_init(monkeypatch):
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def run_failing(capsys):
    def run_failing(*arguments):
        assert main(list(map(str, arguments))) == 2
        output = capsys.readouterr()
        assert not output.out
        assert output.err.count("fewshot: ") == 1
        return output.err

    return run_failing


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "missing.csv"], "missing.csv"),
        (["--data", "rows.jsonl", "--text-column", "body"], "body"),
        (["--data", "rows.jsonl", "--splits", "overlap.json"], "overlap"),
        (["--stpes", "3"], "Did you mean '--steps'"),
        (["--config", "typo.yaml"], "Did you mean 'alpha'"),
        (["--config", "twice.yaml"], "given twice"),
        (["--encoder", "no/such-encoder"], "no/such-encoder"),
        (["--ways", "50"], "need 50 test classes"),
        (["--shots", "12"], "need 13"),
        (["--split", "09"], "no partition"),
        (["--workers", "100000"], "Lower --workers"),
        (["--max-length", "500"], "162 tokens"),
        (["--frozen-layers", "2"], "none of 2 layers"),
        (["--method", "pgca", "--max-length", "5"], "template or prompt takes"),
        (["--method", "pgca", "--wordnet", "nowhere"], "index.noun"),
    ],
)
def test_invalid_input_is_rejected_before_any_write(run_failing, tmp_path, monkeypatch, tiny_bert, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_topics(tmp_path / "rows.jsonl")
    label = json.loads((tmp_path / "rows.jsonl").read_text().partition("\n")[0])["label"]
    (tmp_path / "overlap.json").write_text(json.dumps({"01": {role: [label] for role in ("train", "valid", "test")}}))
    (tmp_path / "typo.yaml").write_text("alpah: 0.5")
    (tmp_path / "twice.yaml").write_text("lr: 1\nlr: 2")
    assert message in run_failing("train", "--out", "runs/new", "--encoder", tiny_bert, *arguments)
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("command", ["train", "stage", "download"])
def test_output_directory_with_foreign_files_is_rejected(run_failing, tmp_path, tiny_bert, command):
    out = tmp_path / "mine"
    out.mkdir()
    (out / "config.json").write_text("precious")
    inputs = {"train": [], "stage": [write_topics(tmp_path / "rows.jsonl")], "download": [tiny_bert]}
    assert "holds other files" in run_failing(command, *inputs[command], "--out", out)
    assert read_files(out) == {out / "config.json": b"precious"}


def test_finished_run_is_not_modified(run_failing, capsys, tmp_path, topics, tiny_bert):
    run = train_run(tmp_path / "run", topics, tiny_bert)
    before = read_files(tmp_path / "run")
    arguments = ["train", "--out", str(run), "--encoder", tiny_bert, *format_flags(SMALL_RUN)]
    assert main([*arguments, "--data", str(topics.location)]) == 0
    assert "Test accuracy" in capsys.readouterr().out
    assert "--lr was 0.001 and is now 0.5" in run_failing(
        *arguments[:5], *format_flags(SMALL_RUN | {"lr": 0.5}), "--data", topics.location
    )
    assert "--data was" in run_failing(*arguments)
    assert "holds a run" in run_failing("stage", write_topics(tmp_path / "rows.jsonl"), "--out", run)
    assert "holds a dataset" in run_failing("train", "--out", topics.location)
    assert read_files(tmp_path / "run") == before


def test_concurrent_driver_is_rejected(run_failing, tmp_path, tiny_bert):
    from fewshot.storage import parse_uri

    with parse_uri(tmp_path).acquire_lock():
        assert "Another live process" in run_failing("train", "--out", tmp_path, "--encoder", tiny_bert)


def test_flags_override_config_file_and_recipe(capsys, tmp_path):
    (tmp_path / "settings.yaml").write_text("recipe: paper\nprompt-length: 16\nlr: 1e-4\nsplit: 02\nsteps: 7")
    arguments = ["--config", tmp_path / "settings.yaml", "--steps", 9, "--dry-run", "--out", tmp_path / "run"]
    assert main(["train", *map(str, arguments)]) == 0
    config = json.loads(capsys.readouterr().out)
    assert [config[name] for name in ("beta", "prompt_length", "lr", "split", "steps")] == [4, 16, 1e-4, "02", 9]
    assert not (tmp_path / "run").exists()


def test_evaluate_reproduces_the_test_result_and_accepts_other_protocols(
    run_failing, capsys, tmp_path, topics, tiny_bert
):
    run = train_run(tmp_path, topics, tiny_bert)
    evaluate = ["evaluate", "--data", str(topics.location), "--episodes", "20", "--json", "--model"]
    assert main([*evaluate, str(run / "model")]) == 0
    assert json.loads(capsys.readouterr().out) == (run / "result.json").read_json()["test"]
    assert main([*evaluate, str(run), "--ways", "2", "--shots", "7"]) == 0
    assert json.loads(capsys.readouterr().out)["shots"] == 7
    assert "was trained on" in run_failing(*evaluate, run / "last", "--split", "02")


@pytest.mark.parametrize("command", COMMANDS)
def test_help_imports_no_heavy_library(command):
    check = f"""
import sys, contextlib
from fewshot.cli import main
with contextlib.suppress(SystemExit):
    main([{command!r}, "--help"])
assert not {{"torch", "ray", "numpy", "pyarrow", "boto3", "transformers"}} & set(sys.modules)
"""
    assert "--out" in subprocess.check_output([sys.executable, "-c", check], text=True) or command == "evaluate"


def test_trainer_does_not_import_ray():
    check = "import sys, fewshot.training.trainer, fewshot.training.run; print('ray' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "False"
