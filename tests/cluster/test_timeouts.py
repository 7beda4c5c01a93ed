"""--wait-minutes bounds each wait for nodes, and only transient failures are retried."""

from ray.train import ControllerError, FailureConfig, WorkerGroupError
from ray.train.v2._internal.exceptions import WorkerGroupStartupFailedError, WorkerGroupStartupTimeoutError
from ray.train.v2._internal.execution.failure_handling import FailureDecision

from fewshot import Classifier
from fewshot.cluster.compat import FailurePolicy
from fewshot.errors import UserError
from tests.classifier.tasks import BANKING_ROWS, write_rows
from tests.cluster.servers import Cluster, run_driver


def test_startup_timeout_ends_the_run_and_a_failed_startup_is_retried():
    policy = FailurePolicy(FailureConfig(controller_failure_limit=1))
    assert policy.make_decision(ControllerError(WorkerGroupStartupTimeoutError(1))) == FailureDecision.RAISE
    assert policy.make_decision(ControllerError(WorkerGroupStartupFailedError("lost node"))) == FailureDecision.RETRY


def test_user_error_ends_the_run_and_another_exception_is_retried():
    policy = FailurePolicy(FailureConfig(max_failures=5))
    assert policy.make_decision(WorkerGroupError("", {0: OSError(), 1: UserError()})) == FailureDecision.RAISE
    assert policy.make_decision(WorkerGroupError("", {0: OSError()})) == FailureDecision.RETRY


def test_train_and_predict_time_out_on_a_head_without_workers(cluster_env, cluster_bucket, tiny_bert, topics, tmp_path):
    Classifier(tiny_bert, steps=0).fit(*BANKING_ROWS).save(tmp_path / "model")
    commands = [
        ["predict", "--model", tmp_path / "model", "--input", write_rows(tmp_path / "rows.jsonl", *BANKING_ROWS)],
        ["train", "--data", topics.location, "--encoder", tiny_bert, "--out", f"{cluster_bucket}/run"],
    ]
    with Cluster("--num-cpus=0", "--include-dashboard=false", env=cluster_env) as cluster:
        for command in commands:
            arguments = [*command, "--workers", 1, "--wait-minutes", 0.05]
            process = run_driver("run_with_external_autoscaler", *arguments, env=cluster.env)
            assert process.returncode == 2 and "within 0.05 minutes" in process.stderr, process.stderr
