"""The owner of a lost S3 lease stops, and neither it nor its workers modify the new owner's files."""

import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from botocore.exceptions import EndpointConnectionError

from fewshot.errors import UserError
from fewshot.storage import parse_uri, s3
from fewshot.storage.artifacts import ArtifactFormat, write_artifact

WORKER_SCRIPT = """
import pickle, sys
directory = pickle.loads(bytes.fromhex(input()))
for line in sys.stdin:
    (directory / "checkpoints" / line.strip()).write_bytes(b"worker")
    print("written", flush=True)
"""


@pytest.fixture
def directory(bucket, monkeypatch):
    """A directory whose lease sends no heartbeat during the test, like that of a suspended process."""
    monkeypatch.setattr(s3, "HEARTBEAT_SECONDS", 600)
    return parse_uri(bucket) / "run"


def put_as_new_owner(file, content):
    s3._get_client().put_object(Bucket=file.bucket, Key=file.key, Body=content)


def take_over_lease(directory):
    put_as_new_owner(directory / ".lock", b"other 0")


def read_files(directory):
    return {name: (directory / name).read_bytes() for name in directory.list_files()}


def expect_lost_lock():
    return pytest.raises(UserError, match=r"Lost the lock on s3://.*/run: another process")


@pytest.mark.parametrize(
    "modify",
    [
        lambda file: file.write_bytes(b"stale"),
        lambda file: file.copy_from(parse_uri(__file__)),
        lambda file: file.remove(),
    ],
)
def test_lost_lease_rejects_modifications_from_any_thread(directory, modify):
    with expect_lost_lock(), directory.acquire_lock(), ThreadPoolExecutor(1) as pool:
        take_over_lease(directory)
        put_as_new_owner(directory / "file", b"new")
        pool.submit(modify, parse_uri(f"{directory}/file")).result()
    assert read_files(directory) == {".lock": b"other 0", "file": b"new"}


def test_lost_lease_rejects_writes_from_a_worker_process(directory):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-c", WORKER_SCRIPT]
    with expect_lost_lock(), directory.acquire_lock(), subprocess.Popen(command, text=True, **pipes) as worker:
        print(pickle.dumps(directory).hex(), "before", sep="\n", file=worker.stdin, flush=True)
        assert worker.stdout.readline() == "written\n"
        take_over_lease(directory)
        assert "Lost the lock" in worker.communicate("after\n")[1]
    assert directory.list_files() == [".lock", "checkpoints/before"]


def test_worker_cannot_write_after_its_driver_released_the_lease(directory):
    with directory.acquire_lock():
        worker_file = pickle.loads(pickle.dumps(directory / "file"))
        driver_file = directory / "file"
    driver_file.write_bytes(b"driver")
    with expect_lost_lock():
        worker_file.write_bytes(b"worker")
    assert worker_file == driver_file and worker_file.read_bytes() == b"driver"


def test_waiting_driver_detects_lost_lease_by_polling(directory, monkeypatch):
    monkeypatch.setattr(s3, "HEARTBEAT_SECONDS", 0.05)
    deadline = time.monotonic() + 60
    with expect_lost_lock(), directory.acquire_lock():
        directory.raise_if_lock_lost()
        take_over_lease(directory)
        while time.monotonic() < deadline:
            (directory / "trials/0").raise_if_lock_lost()
            time.sleep(0.01)
    assert time.monotonic() < deadline
    assert read_files(directory) == {".lock": b"other 0"}


def test_lease_stays_lost_after_the_new_owner_releases_it(directory):
    with expect_lost_lock(), directory.acquire_lock():
        s3._get_client().delete_object(Bucket=directory.bucket, Key="run/.lock")
        (directory / "file").write_bytes(b"stale")
    assert directory.list_files() == []


def test_lease_lost_during_an_outage_cancels_the_retry(directory):
    def fail_and_take_over(**_):
        events.unregister("before-send.s3.PutObject", fail_and_take_over)
        take_over_lease(directory)
        raise EndpointConnectionError(endpoint_url="http://127.0.0.1")

    events = s3._get_client().meta.events
    with expect_lost_lock(), directory.acquire_lock():
        events.register("before-send.s3.PutObject", fail_and_take_over)
        (directory / "file").write_bytes(b"stale")
    assert directory.list_files() == [".lock"]


def test_aborted_artifact_write_keeps_the_new_owners_files(directory):
    with expect_lost_lock(), directory.acquire_lock(), write_artifact(directory, ArtifactFormat("sample", 1)) as writer:
        writer.write_bytes("first", b"stale")
        take_over_lease(directory)
        put_as_new_owner(directory / "first", b"new")
        writer.write_bytes("second", b"stale")
    assert directory.list_files() == [".lock", ".unfinished", "first"]
    assert (directory / "first").read_bytes() == b"new"


def test_lost_lease_does_not_affect_sibling_directories(directory):
    with expect_lost_lock(), directory.acquire_lock():
        take_over_lease(directory)
        parse_uri(f"{directory}-2/file").write_bytes(b"sibling")
    assert parse_uri(f"{directory}-2").list_files() == ["file"]
