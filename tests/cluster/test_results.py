"""Ray's result objects and its dashboard describe the runs and the trials."""

import json

import yaml

from fewshot.model import Model
from fewshot.storage import parse_uri
from fewshot.training.state import TrainerState
from tests.cluster.servers import run_driver
from tests.runs import SMALL_RUN


def test_results_hold_metrics_checkpoints_and_hyperparameters(cluster, cluster_bucket, topics, tiny_bert, tmp_path):
    (tmp_path / "space.yaml").write_text(yaml.safe_dump(SMALL_RUN | {"encoder": tiny_bert, "beta": [2]}))
    process = run_driver(
        "write_ray_results", "space.yaml", topics.location, cluster_bucket, env=cluster.env, cwd=tmp_path
    )
    assert process.returncode == 0, process.stderr
    results = json.loads((tmp_path / "results.json").read_text())

    state = TrainerState.read(parse_uri(f"{cluster_bucket}/run"))
    assert (results["metrics"]["step"], results["metrics"]["accuracy"]) == (4, state.validations[-1].accuracy)
    assert Model.load(tmp_path / "checkpoint").trained_classes
    assert Model.load(f"s3://{results['best_checkpoint']}").method.config.method == "selp"

    assert [trial["config"] for trial in results["trials"]] == [{"beta": 8}, {"beta": 2}]
    metrics = results["trials"][0]["metrics"]
    assert (metrics["step"], metrics["checkpoint_path"]) == (
        4,
        f"{cluster_bucket}/sweep/trials/000/checkpoints/step-0000004",
    )
    assert metrics["best_accuracy"] >= metrics["accuracy"] > 0.2

    expected_names = {"run", "sweep/trials/000", "sweep/trials/001"}
    assert expected_names <= {run["name"] for run in cluster.query_dashboard("api/train/v2/runs/v1")["train_runs"]}
    actors = cluster.query_dashboard("logical/actors")["data"]["actors"]
    assert expected_names <= {actor["reprName"] for actor in actors.values()}
