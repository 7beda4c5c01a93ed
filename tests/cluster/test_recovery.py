"""Workers, drivers, nodes and the S3 server die mid-run."""

import json
import signal
import time

import pytest
import yaml

from fewshot.data.staging import copy_dataset
from fewshot.storage import parse_uri
from fewshot.training.state import TrainerState
from tests.cluster.servers import (
    TIMEOUT_SECONDS,
    Cluster,
    kill_process_tree,
    run_fewshot,
    start_fewshot,
    wait_for_process,
    wait_until,
)
from tests.conftest import find_free_port
from tests.runs import SMALL_RUN, format_flags, get_max_difference, load_weights, train_run

LONG_RUN = SMALL_RUN | {"steps": 300, "eval_every": 20, "patience": 100, "dropout": 0.1, "lr": 1e-4}


def wait_for_step(driver, run, step):
    return wait_for_process(driver, lambda: (state := TrainerState.read(run)) and state.step >= step and state.step)


def wait_for_success(driver):
    output = driver.communicate(timeout=TIMEOUT_SECONDS)[0]
    assert driver.returncode == 0, output
    return output


@pytest.fixture
def start_training(topics, tiny_bert):
    def start_training(cluster, run, data=topics.location, **settings):
        arguments = ["--out", run, "--data", data, "--encoder", tiny_bert, *format_flags(LONG_RUN | settings)]
        drivers.append(start_fewshot("train", *arguments, env=cluster.env))
        return drivers[-1]

    drivers = []
    yield start_training
    for driver in drivers:
        if driver.poll() is None:
            kill_process_tree(driver)


@pytest.fixture(scope="module")
def expected_weights(tmp_path_factory, topics, tiny_bert):
    return load_weights(train_run(tmp_path_factory.mktemp("expected_weights"), topics, tiny_bert, **LONG_RUN) / "last")


def test_run_resumes_after_a_killed_worker_and_a_killed_driver(
    cluster, fork_server, cluster_bucket, start_training, expected_weights
):
    run = parse_uri(f"{cluster_bucket}/run")
    driver = start_training(cluster, run)
    wait_for_step(driver, run, 20)
    fork_server.list_workers()[0].kill()
    step = wait_for_step(driver, run, wait_for_step(driver, run, 20) + 40)
    driver.kill()
    assert "Resuming from the checkpoint" in driver.communicate()[0]
    wait_for_success(start_training(cluster, run))
    assert step <= (run / "result.json").read_json()["resumed_from_step"] < LONG_RUN["steps"]
    assert get_max_difference(load_weights(run / "last"), expected_weights) < 1e-5


def test_second_driver_is_rejected_and_ctrl_c_releases_the_workers(cluster, fork_server, start_training, tmp_path):
    run, settings = parse_uri(tmp_path / "run"), {"steps": 100_000, "patience": 100_000}
    driver = start_training(cluster, run, **settings)
    wait_for_step(driver, run, 20)
    second_driver = start_training(cluster, run, **settings)
    assert "Another live process" in second_driver.communicate(timeout=TIMEOUT_SECONDS)[0]
    driver.send_signal(signal.SIGINT)
    output = driver.communicate(timeout=TIMEOUT_SECONDS)[0]
    assert (driver.returncode, second_driver.returncode) == (130, 2) and "Traceback" not in output, output
    wait_until(lambda: not fork_server.list_workers())


@pytest.mark.slow
def test_run_survives_a_30_second_s3_outage(cluster, cluster_bucket, seaweed, start_training, expected_weights):
    if not seaweed:
        pytest.skip("needs SeaweedFS")
    run = parse_uri(f"{cluster_bucket}/run")
    driver = start_training(cluster, run)
    wait_for_step(driver, run, 20)
    seaweed.stop()
    time.sleep(30)
    assert driver.poll() is None
    seaweed.start()
    wait_for_success(driver)
    assert get_max_difference(load_weights(run / "last"), expected_weights) < 1e-5


def test_wrong_key_is_reported_without_its_value(seaweed, cluster, cluster_bucket):
    if not seaweed:
        pytest.skip("needs SeaweedFS")
    process = run_fewshot(
        "train", "--out", f"{cluster_bucket}/run", env=cluster.env | {"AWS_SECRET_ACCESS_KEY": "mistyped"}
    )
    assert process.returncode == 2 and "credentials" in process.stderr and "mistyped" not in process.stderr


@pytest.mark.slow
def test_corrupt_shard_is_reported_and_not_retried(cluster, cluster_bucket, start_training, topics):
    data = copy_dataset(topics, parse_uri(f"{cluster_bucket}/data"))
    (data.location / "shard-00000.arrow").write_bytes(b"half")
    for cached in parse_uri(cluster.env["FEWSHOT_CACHE"]).list_files():
        (parse_uri(cluster.env["FEWSHOT_CACHE"]) / cached).remove()
    driver = start_training(cluster, f"{cluster_bucket}/run", workers=2, data=data.location)
    output = driver.communicate(timeout=TIMEOUT_SECONDS)[0]
    assert driver.returncode == 2 and "shard-00000.arrow is missing or corrupt" in output and "Traceback" not in output


def test_run_resumes_after_one_of_two_nodes_is_replaced(cluster_env, cluster_bucket, start_training, tmp_path):
    with Cluster("--num-cpus=0", "--include-dashboard=false", env=cluster_env) as cluster:

        def add_node(name):
            return cluster.add_node("--num-cpus=1", env={"FEWSHOT_CACHE": str(tmp_path / name)})

        first_node, _ = add_node("first"), add_node("second")
        run = parse_uri(f"{cluster_bucket}/run")
        driver = start_training(cluster, run, workers=2)
        step = wait_for_step(driver, run, 20)
        kill_process_tree(first_node)
        add_node("third")
        wait_for_success(driver)
    result = (run / "result.json").read_json()
    assert (result["last_step"], result["workers"]) == (LONG_RUN["steps"], 2) and result["resumed_from_step"] >= step
    assert all(len(list((tmp_path / name).glob("files/*[!k]"))) == 1 for name in ("first", "second", "third"))


@pytest.mark.slow
def test_default_job_makes_the_autoscaler_start_a_gpu_node(cluster_env, cluster_bucket, start_training, tmp_path):
    def build_node_type(resources, max_workers):
        return {"resources": resources, "node_config": {}, "min_workers": 0, "max_workers": max_workers}

    head = "fffffffffffffffffffffffffffffffffffffffffffffffffff00000"  # the fake provider's name for it
    # Named by its class, since Ray's wheel lacks the file of defaults that `type: fake_multinode` reads.
    provider = {
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
    }
    provider |= dict.fromkeys(["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"], True)
    port = find_free_port()
    config = {
        "cluster_name": "fake",
        "max_workers": 2,
        "provider": provider | {"launch_multiple": True, "head_node_id": head, "gcs_address": f"127.0.0.1:{port}"},
        "available_node_types": {
            "ray.head.default": build_node_type({"CPU": 2}, 0),
            "gpu": build_node_type({"CPU": 2, "GPU": 1}, 2),
        },
        "head_node_type": "ray.head.default",
        "auth": {},
        "docker": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        "idle_timeout_minutes": 5,
        "upscaling_speed": 1,
    }
    for kind in ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"):
        config[f"{kind}_commands"] = []
    (tmp_path / "fake.yaml").write_text(yaml.safe_dump(config))
    env = cluster_env | {"RAY_FAKE_CLUSTER": "1", "RAY_OVERRIDE_NODE_ID_FOR_TESTING": head}
    env |= {"RAY_enable_autoscaler_v2": "1", "RAY_CLOUD_INSTANCE_ID": head, "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    env |= {"RAY_NODE_TYPE_NAME": "ray.head.default"}
    flags = ["--num-cpus=2", "--include-dashboard=false", f"--autoscaling-config={tmp_path / 'fake.yaml'}"]
    with Cluster(*flags, env=env, port=port) as cluster:
        local = start_training(cluster, tmp_path / "run").communicate(timeout=TIMEOUT_SECONDS)[0]
        too_many = start_training(cluster, f"{cluster_bucket}/large", workers=3).communicate(timeout=TIMEOUT_SECONDS)[0]
        output = start_training(cluster, f"{cluster_bucket}/run").communicate(timeout=TIMEOUT_SECONDS)[0]
    assert "other nodes cannot reach" in local
    assert "at most 2 GPUs" in too_many
    # The node is real and its GPU is fake, so the worker's error shows that it ran there, and not on the head.
    assert "1 GPU each" in output and "a GPU that PyTorch cannot see" in output
    assert json.loads(parse_uri(f"{cluster_bucket}/run/checkpoints/progress.json").read_bytes())["step"] == 0


def test_unreachable_cluster_is_reported(fork_server, tmp_path):
    process = run_fewshot(
        "train", "--out", tmp_path, env=fork_server.env | {"RAY_ADDRESS": f"127.0.0.1:{find_free_port()}"}
    )
    assert process.returncode == 2 and "Cannot join the Ray cluster" in process.stderr
