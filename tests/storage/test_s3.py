"""Transient S3 errors are retried, and permanent ones are reported with their cause."""

import io
import os
import time
from types import SimpleNamespace

import pytest
from botocore.awsrequest import AWSResponse
from botocore.exceptions import EndpointConnectionError
from botocore.httpsession import URLLib3Session

from fewshot import Classifier
from fewshot.errors import UserError
from fewshot.storage import parse_uri, s3
from tests.classifier.tasks import BANKING_ROWS


@pytest.fixture
def intercept_requests(bucket, monkeypatch):
    """Return a function that installs a mock responder, and returns a fake clock that only `sleep` advances."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(s3, "time", clock)
    send = URLLib3Session.send

    def install(respond):
        monkeypatch.setattr(URLLib3Session, "send", lambda self, request: respond(request) or send(self, request))
        return clock

    return install


def create_error_response(status, code):
    body = io.BytesIO(f"<Error><Code>{code}</Code></Error>".encode())
    return AWSResponse("", status, {}, SimpleNamespace(stream=lambda: [body.read()], read=body.read))


def drop_connection():
    raise EndpointConnectionError(endpoint_url="http://127.0.0.1")


@pytest.mark.parametrize(
    "operation",
    [
        lambda location: location.read_bytes(),
        lambda location: location.write_bytes(b""),
        lambda location: location.list_files(),
    ],
)
def test_error_names_missing_bucket(bucket, operation):
    with pytest.raises(UserError, match="no bucket 'test-absent'"):
        operation(parse_uri("s3://test-absent/key"))


def test_unreachable_endpoint_times_out_quickly(bucket, intercept_requests, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    clock = intercept_requests(lambda request: None)
    with pytest.raises(UserError, match=r"Cannot reach http://127\.0\.0\.1:9"):
        parse_uri(bucket).list_files()
    assert clock.now < 60


@pytest.mark.parametrize(
    "fail_request",
    [
        drop_connection,
        lambda: create_error_response(503, "ServiceUnavailable"),
        lambda: create_error_response(429, "TooManyRequests"),
        lambda: create_error_response(409, "ConditionalRequestConflict"),
    ],
)
def test_transient_errors_are_retried(bucket, intercept_requests, fail_request):
    file = parse_uri(f"{bucket}/file")
    file.write_bytes(b"one")
    clock = intercept_requests(lambda request: fail_request() if clock.now < outage_end else None)
    outage_end = 30
    file.write_bytes(b"two")
    outage_end = 60
    assert file.read_bytes() == b"two"
    assert clock.now >= 60


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (403, "InvalidAccessKeyId", "credentials"),
        (507, "StorageFull", "free space"),
        (400, "XAmzContentSHA256Mismatch", "AWS_REQUEST_CHECKSUM_CALCULATION=when_required"),
    ],
)
def test_permanent_error_is_reported_quickly(bucket, intercept_requests, caplog, status, code, message):
    file = parse_uri(f"{bucket}/file")
    file.write_bytes(b"one")
    clock = intercept_requests(lambda request: create_error_response(status, code) if request.method == "PUT" else None)
    with pytest.raises(UserError, match=message) as error:
        file.write_bytes(b"two")
    assert clock.now < 60
    assert file.read_bytes() == b"one"
    assert os.environ["AWS_SECRET_ACCESS_KEY"] not in str(error.value) + caplog.text


def test_rotated_credentials_are_reloaded(bucket, intercept_requests, monkeypatch):
    file = parse_uri(f"{bucket}/file")
    file.write_bytes(b"one")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "renewed")
    intercept_requests(
        lambda request: (
            None if b"renewed" in request.headers["Authorization"] else create_error_response(400, "ExpiredToken")
        )
    )
    file.write_bytes(b"two")
    assert file.read_bytes() == b"two"


def test_reading_needs_no_list_permission(bucket, intercept_requests, tiny_bert):
    Classifier(tiny_bert, steps=0).fit(*BANKING_ROWS).save(f"{bucket}/model")

    def deny_listing(request):  # without s3:ListBucket, a missing key is denied too
        is_denied = "list-type" in request.url or "/model/" not in request.url
        return create_error_response(403, "AccessDenied") if is_denied else None

    intercept_requests(deny_listing)
    assert len(Classifier.load(f"{bucket}/model").classes_) == 3
    for operation in (parse_uri(bucket).list_files, parse_uri(f"{bucket}/absent").read_bytes):
        with pytest.raises(UserError, match="s3:ListBucket"):
            operation()


def test_error_names_missing_conditional_writes(bucket, intercept_requests):
    intercept_requests(
        lambda request: create_error_response(501, "NotImplemented") if "If-None-Match" in request.headers else None
    )
    with pytest.raises(UserError, match="conditional writes"), parse_uri(bucket).acquire_lock():
        pass


def test_checksum_setting_reaches_workers(monkeypatch):
    from fewshot.cluster import runtime

    calls = []
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
    monkeypatch.setattr(runtime.ray, "init", lambda **arguments: calls.append(arguments))
    runtime._join_cluster()
    assert calls[0]["runtime_env"]["env_vars"]["AWS_REQUEST_CHECKSUM_CALCULATION"] == "when_required"


def test_uncontended_lock_leaves_one_version(bucket, monkeypatch):
    monkeypatch.setattr(s3, "HEARTBEAT_SECONDS", 0.01)
    client, name, reads = s3._get_client(), bucket.removeprefix("s3://"), []
    client.put_bucket_versioning(Bucket=name, VersioningConfiguration={"Status": "Enabled"})
    client.meta.events.register("before-send.s3.GetObject", lambda **_: reads.append(1))
    with parse_uri(bucket).acquire_lock():
        while len(reads) < 10:
            time.sleep(0.01)
    assert len(client.list_object_versions(Bucket=name)["Versions"]) == 1
