"""`ray job submit` against a real head and a real S3 server."""

import csv
import io
import os
import subprocess

import pytest

from fewshot.cli import main
from fewshot.data.staging import copy_dataset
from fewshot.storage import parse_uri
from tests.cluster.servers import run_fewshot, start_fewshot, wait_for_process, wait_until
from tests.runs import SMALL_RUN, assert_released_result, format_flags, get_max_difference, load_weights, train_run


@pytest.fixture
def input_flags(cluster_bucket, topics, tiny_bert):
    copy_dataset(topics, parse_uri(f"{cluster_bucket}/data"))
    assert main(["download", tiny_bert, "--out", f"{cluster_bucket}/encoder"]) == 0
    return ["--data", f"{cluster_bucket}/data", "--encoder", f"{cluster_bucket}/encoder"]


def read_trial_table(sweep):
    return list(csv.DictReader(io.StringIO((sweep / "trials.csv").read_bytes().decode("utf-8-sig"))))


def test_submitted_sweep_stops_a_poor_trial_and_leaks_no_secret(
    cluster, fork_server, cluster_bucket, checkout, input_flags
):
    """At this seed the third trial, which waits for a free core, is the worst. So it is stopped in any order."""
    sweep = parse_uri(f"{cluster_bucket}/sweep")
    size_flags = format_flags(
        {"steps": 200, "eval_every": 25, "patience": 9, "episodes": 50, "train_ways": 4, "trials": 3}
    )
    process = cluster.submit_job(
        "tune", "--space", "tune_spaces/selp.yaml", "--out", sweep, "--seed", 1, *input_flags, *size_flags, cwd=checkout
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert "\r" not in process.stdout and "Test accuracy" in process.stdout
    table = read_trial_table(sweep)
    default = next(row for row in table if row["trial"] == "0")
    assert (len(table), default["status"]) == (3, "finished")
    assert any(row["status"] == "stopped early" and int(row["steps_run"]) < 200 for row in table), process.stdout
    best = (sweep / "best" / "result.json").read_json()
    assert (
        best["valid"]["accuracy"] >= float(table[0]["valid_accuracy"]) - 1e-3 >= float(default["valid_accuracy"]) - 1e-3
    )
    files = sweep.list_files()
    assert [name for name in files if name.endswith("result.json")] == ["best/result.json"]
    assert all(any(name.startswith(f"trials/00{index}/tensorboard/") for name in files) for index in range(3))
    wait_until(lambda: not fork_server.list_workers())

    secret = os.environ["AWS_SECRET_ACCESS_KEY"]
    assert not [name for name in files if secret.encode() in (sweep / name).read_bytes()]
    assert subprocess.run(["grep", "-rl", secret, cluster.directory], capture_output=True, text=True).stdout == ""


def test_job_rejects_an_output_in_its_temporary_working_directory(cluster, checkout):
    process = cluster.submit_job("train", "--out", "runs/lost", cwd=checkout)
    assert process.returncode != 0 and "would vanish" in process.stdout


def test_interrupted_sweep_resumes(cluster, tmp_path, topics, tiny_bert):
    (tmp_path / "space.yaml").write_text("method: pgca\nlr: [1.0e-2]\n")
    sweep = parse_uri(tmp_path / "sweep")
    size_flags = format_flags({"eval_every": 20, "episodes": 50, "concurrent": 1})
    command = ["tune", "--space", tmp_path / "space.yaml", "--out", sweep, "--data", topics.location, *size_flags]
    command += ["--encoder", os.path.relpath(tiny_bert)]  # trials run in another directory
    driver = start_fewshot(*command, "--steps", 60, env=cluster.env)
    wait_for_process(driver, (sweep / "trials/001/checkpoints/progress.json").is_file)
    driver.kill()
    driver.communicate()
    modified_time = (tmp_path / "sweep/trials/000/checkpoints/progress.json").stat().st_mtime_ns
    mismatch = run_fewshot(*command, "--steps", 61, env=cluster.env)
    assert mismatch.returncode == 2 and "--steps was 60" in mismatch.stderr
    process = run_fewshot(*command, "--steps", 60, env=cluster.env)
    assert process.returncode == 0, process.stderr
    assert (tmp_path / "sweep/trials/000/checkpoints/progress.json").stat().st_mtime_ns == modified_time
    assert sorted(float(row["lr"]) for row in read_trial_table(sweep)) == [3e-5, 1e-2]


def test_version_1_sweep_resumes_to_the_same_best_run(cluster, released):
    expected = released["resumed"]["sweep"]
    result = run_fewshot(*expected["command"].split(), env=cluster.env)
    assert result.returncode == 0, result.stderr
    assert sorted(float(row["beta"]) for row in read_trial_table(parse_uri("sweep"))) == [2, 8]
    assert_released_result(parse_uri("sweep/best"), expected)


@pytest.mark.slow
def test_sweep_without_time_equals_a_plain_run(cluster, tmp_path, topics, tiny_bert):
    (tmp_path / "space.yaml").write_text("alpha: {range: [0, 1]}\n")
    arguments = ["--space", tmp_path / "space.yaml", "--out", tmp_path / "sweep", "--time-budget", 0.001]
    process = run_fewshot(
        "tune", *arguments, "--data", topics.location, "--encoder", tiny_bert, *format_flags(SMALL_RUN), env=cluster.env
    )
    assert process.returncode == 0, process.stderr
    best, plain = parse_uri(tmp_path / "sweep/best"), train_run(tmp_path / "plain", topics, tiny_bert)
    assert len(read_trial_table(parse_uri(tmp_path / "sweep"))) == 1
    assert get_max_difference(load_weights(best / "model"), load_weights(plain / "model")) < 1e-5
    for name, ignored in (("config.json", {"out": 0, "data": 0}), ("model/manifest.json", {"files": 0})):
        assert (best / name).read_json() | ignored == (plain / name).read_json() | ignored
