import os
import shutil
import uuid

import boto3
import pytest

from fewshot.storage import s3
from tests.cluster.servers import ROOT, Cluster, ForkServer, SeaweedFS


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    if not shutil.which("weed"):
        assert not os.environ.get("CI"), "CI must install SeaweedFS"
        yield None
        return
    server = SeaweedFS(tmp_path_factory.mktemp("seaweed"))
    server.start()
    yield server
    server.stop()


@pytest.fixture(scope="session")
def s3_endpoint(seaweed, request):
    """SeaweedFS where it is installed, else moto."""
    return seaweed.endpoint if seaweed else request.getfixturevalue("moto_endpoint")


@pytest.fixture
def cluster_bucket(s3_endpoint, monkeypatch):
    """The s3:// URI of a new bucket that the cluster can reach too."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_endpoint)
    s3._get_client.cache_clear()
    name = f"test-{uuid.uuid4().hex[:12]}"
    boto3.Session().client("s3").create_bucket(Bucket=name)
    yield f"s3://{name}"
    s3._get_client.cache_clear()


@pytest.fixture(scope="session")
def fork_server():
    server = ForkServer()
    yield server
    server.stop()


@pytest.fixture(scope="session")
def cluster_env(fork_server, s3_endpoint):
    return fork_server.env | {"AWS_ENDPOINT_URL": s3_endpoint}


@pytest.fixture
def checkout(tmp_path_factory):
    """A copy of the source files, with a user's secret beside them."""
    directory = tmp_path_factory.mktemp("checkout")
    for name in ("fewshot", "jobs", "tune_spaces"):
        shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in (".gitignore", ".rayignore"):
        shutil.copy(ROOT / name, directory)
    (directory / ".env").write_text(os.environ["AWS_SECRET_ACCESS_KEY"])
    return directory


@pytest.fixture(scope="session")
def cluster(cluster_env):
    """A real Ray head with two CPUs. Run commands with `env=cluster.env`, or through `cluster.submit_job`."""
    with Cluster("--num-cpus=2", env=cluster_env | {"RAY_TRAIN_ENABLE_STATE_TRACKING": "1"}) as head:
        yield head
