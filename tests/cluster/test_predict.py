import json

import pytest

from fewshot import Classifier
from fewshot.cli import main
from fewshot.storage import parse_uri
from tests.classifier.tasks import BANKING_ROWS
from tests.cluster.servers import run_fewshot


@pytest.fixture(scope="module")
def model(tiny_bert, tmp_path_factory):
    directory = tmp_path_factory.mktemp("classifier")
    Classifier(tiny_bert, steps=0).fit(*BANKING_ROWS).save(directory)
    return directory


def read_rows(uri):
    return [json.loads(line) for line in parse_uri(uri).read_bytes().splitlines()]


def test_two_workers_give_the_rows_of_a_plain_run_in_order(cluster, cluster_bucket, model, tmp_path):
    texts = [*BANKING_ROWS[0], "", "word " * 200]
    for part, count in enumerate([5000, 1, 2500]):
        lines = (json.dumps({"n": n, "text": texts[n % len(texts)], f"only_{part}": [n]}) for n in range(count))
        parse_uri(f"{cluster_bucket}/in/{part}.jsonl").write_bytes("\n".join(lines).encode())
    flags = ["predict", "--model", str(model), "--input", f"{cluster_bucket}/in", "--top-k", "2", "--max-length", "128"]
    result = run_fewshot(*flags, "--out", f"{cluster_bucket}/out.jsonl", "--workers", 2, env=cluster.env)
    assert result.returncode == 0, result.stderr
    assert "Ray Data, with 2 worker(s)" in result.stderr and "441 text(s) were truncated" in result.stderr
    assert main([*flags, "--out", str(tmp_path / "plain.jsonl")]) == 0
    expected = read_rows(tmp_path / "plain.jsonl")
    assert len(expected) == 7501
    for row in expected:
        row.update({name: pytest.approx(row[name], abs=1e-4) for name in ("confidence", "confidence_2") if row[name]})
    assert read_rows(f"{cluster_bucket}/out.jsonl") == expected


def test_invalid_row_on_the_cluster_gives_one_message_and_no_output(cluster, cluster_bucket, model, tmp_path):
    parse_uri(f"{cluster_bucket}/in.jsonl").write_bytes(b'{"text": "fine"}\n' * 2500 + b"{broken\n")
    flags = ["--input", f"{cluster_bucket}/in.jsonl", "--out", tmp_path / "out.csv"]
    result = run_fewshot("predict", "--model", model, *flags, env=cluster.env)
    assert result.returncode == 2 and "Ray Data" in result.stderr
    assert "2501" in result.stderr.splitlines()[-1] and "Traceback" not in result.stderr
    assert not list(tmp_path.iterdir())


def test_small_local_file_does_not_import_ray_despite_a_cluster(cluster, model, tmp_path):
    (tmp_path / "in.csv").write_text("text\nI forgot my PIN\n")
    env = cluster.env | {"PYTHONPROFILEIMPORTTIME": "1"}
    del env["FORK_SERVER_SOCKET"]
    result = run_fewshot("predict", "--model", model, "--input", tmp_path / "in.csv", env=env)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert json.loads(result.stdout)["prediction"] == "forgotten_pin"
    assert "torch" in imported and "ray" not in imported
