"""Keeps every test on this machine, and holds the fixtures that several directories share."""

import json
import os
import signal
import socket
import tarfile
import uuid
from pathlib import Path

import pytest

# Ray, boto3 and pyarrow contact metadata addresses unless told otherwise, and read these as they are imported.
for name in [name for name in os.environ if name.startswith("AWS_") or name == "RAY_ADDRESS"]:
    del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="test-key",
    AWS_SECRET_ACCESS_KEY="test-secret-never-logged",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",  # tiny models gain nothing from more, and Ray's processes need the other core
)
# A script's background job ignores SIGINT, and so would the servers that tests start and stop with it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One xdist worker runs all the tests on Ray, from the start, and the other takes whole files.

    Ray gives a node 30 seconds to start, which two concurrent instances on two slow cores exceed. The shared cluster
    starts last, since it costs CPU while idle.
    """

    def uses_ray(item):
        return item.path.parent.name == "cluster"

    items.sort(key=lambda item: (not uses_ray(item), "cluster" in item.fixturenames))
    for item in items:
        item.add_marker(pytest.mark.xdist_group("ray" if uses_ray(item) else item.location[0]))


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["FEWSHOT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def moto_endpoint():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def bucket(moto_endpoint, monkeypatch):
    """The s3:// URI of a new bucket on moto's server."""
    import boto3

    from fewshot.storage import s3

    monkeypatch.setenv("AWS_ENDPOINT_URL", moto_endpoint)
    s3._get_client.cache_clear()
    name = f"test-{uuid.uuid4().hex[:12]}"
    boto3.Session().client("s3").create_bucket(Bucket=name)
    yield f"s3://{name}"
    s3._get_client.cache_clear()


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    """The directory of a tiny random BERT with a language-model head."""
    from tests.tiny import save_encoder

    return save_encoder(tmp_path_factory.mktemp("tiny-bert"))


@pytest.fixture(scope="session")
def minilm():
    """The default encoder's name. `./run test` caches it first."""
    from fewshot.encoders.names import MINILM

    return MINILM


@pytest.fixture(scope="session")
def topics(tmp_path_factory):
    """A staged dataset of 18 easy classes."""
    from fewshot.data.staging import stage_dataset
    from tests.tiny import write_topics

    directory = tmp_path_factory.mktemp("topics")
    return stage_dataset([write_topics(directory / "topics.jsonl")], directory / "staged")


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Unpacks the artifacts of commit c48595a into the working directory, and returns that commit's outputs."""
    with tarfile.open(Path(__file__).parent / "released" / "version_1.tar.xz") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads((tmp_path / "expected.json").read_text())
