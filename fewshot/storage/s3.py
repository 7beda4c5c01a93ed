"""Storage on S3 and S3-compatible servers, through the standard AWS credential chain."""

import logging
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import boto3
import botocore.exceptions as aws
from boto3.exceptions import RetriesExceededError, S3UploadFailedError
from botocore.config import Config

from fewshot.errors import UserError
from fewshot.storage import LOCK_FILE, Location, create_lock_error
from fewshot.storage.local import translate_disk_errors
from fewshot.storage.temporary import create_temporary_directory

log = logging.getLogger(__name__)

# An endpoint that has never responded is probably misconfigured, so it gets the shorter timeout.
CONNECT_TIMEOUT_SECONDS = 10.0
OUTAGE_TIMEOUT_SECONDS = 300.0
HEARTBEAT_SECONDS = 2.0
MAX_MISSED_HEARTBEATS = 5

_ACCESS_DENIED_CODES = {"AccessDenied", "403"}
_CREDENTIAL_CODES = {"ExpiredToken", "InvalidToken", "InvalidAccessKeyId", "SignatureDoesNotMatch", "400", "403"}
_CHECKSUM_CODES = {"XAmzContentSHA256Mismatch", "MissingContentLength", "BadDigest", "InvalidChunkSizeError"}
_CHECKSUM_MESSAGE = re.compile("checksum|trailer|chunked|x-amz-content-sha256", re.IGNORECASE)
_RETRYABLE_CODES = {"SlowDown", "RequestTimeout"}
# 409 is a collision of concurrent requests and 429 is throttling. 501 and 507 are permanent.
_RETRYABLE_STATUSES = {408, 409, 429, *range(500, 600)} - {501, 507}
_NETWORK_ERRORS = (aws.ConnectionError, aws.HTTPClientError, aws.IncompleteReadError, RetriesExceededError)

_reached_buckets: set[str] = set()
_held_leases: list[_Lease] = []


@cache
def _get_client() -> Any:
    return boto3.Session().client("s3", config=Config(connect_timeout=5, read_timeout=20, retries={"max_attempts": 0}))


class _NotFoundError(UserError):
    """The key does not exist."""


class _AccessDeniedError(UserError):
    """The credentials are valid and lack a permission."""


class _PreconditionError(UserError):
    """A conditional write found another writer's object."""


@dataclass(frozen=True)
class S3Location(Location):
    """A key or prefix. If it is pickled while its directory is locked, the copy can write only under that lease."""

    bucket: str
    key: str
    inherited_leases: tuple[_Lease, ...] = field(default=(), compare=False, repr=False)
    is_local = False

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}".rstrip("/")

    def __truediv__(self, name: str) -> S3Location:
        return S3Location(self.bucket, self._prefix + name, self.inherited_leases)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"inherited_leases": self._get_leases()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        _reached_buckets.add(self.bucket)  # a worker gets only locations that its driver has reached

    @property
    def _prefix(self) -> str:
        return f"{self.key}/" if self.key else ""

    def _retry_request[T](self, request: Callable[[Any], T]) -> T:
        """Return `request(client)`, retrying through an outage or a rotation of credentials."""
        was_reached = self.bucket in _reached_buckets
        deadline = time.monotonic() + (OUTAGE_TIMEOUT_SECONDS if was_reached else CONNECT_TIMEOUT_SECONDS)
        remaining_refreshes = 3 if was_reached else 0
        backoff_seconds = 0.25
        while True:
            try:
                result = request(_get_client())
            except (aws.ClientError, S3UploadFailedError) as error:
                response = getattr(error, "response", None) or error.__context__.response
                code, status = response["Error"].get("Code", ""), response["ResponseMetadata"]["HTTPStatusCode"]
                last_error = self._translate_error(code, response["Error"].get("Message") or "")
                if code in _CREDENTIAL_CODES and remaining_refreshes:
                    remaining_refreshes -= 1
                    _get_client.cache_clear()  # boto3 refreshes a role's credentials, but reads a file only once
                elif code not in _RETRYABLE_CODES and status not in _RETRYABLE_STATUSES:
                    raise last_error from None
            except _NETWORK_ERRORS:
                endpoint = _get_client().meta.endpoint_url.rpartition("@")[2]
                last_error = UserError(f"Cannot reach {endpoint} for {self}. Check AWS_ENDPOINT_URL and the network.")
            except aws.BotoCoreError as error:
                raise UserError(f"Cannot access {self}: {error}. Check the URI and your AWS credentials.") from None
            else:
                _reached_buckets.add(self.bucket)
                return result
            if time.monotonic() > deadline:
                raise last_error
            if backoff_seconds == 2:
                log.warning("S3 is not responding for %s; retrying.", self)
            time.sleep(backoff_seconds)
            backoff_seconds = min(backoff_seconds * 2, 3)

    def _translate_error(self, code: str, message: str) -> UserError:
        if code in ("404", "NoSuchKey"):
            return _NotFoundError(f"There is no file {self}. Check the URI.")
        if code == "PreconditionFailed":
            return _PreconditionError(f"Another process wrote {self} first.")
        if code == "NoSuchBucket":
            return UserError(f"There is no bucket {self.bucket!r}. Create it, or check the URI and AWS_ENDPOINT_URL.")
        if code in _CREDENTIAL_CODES | _ACCESS_DENIED_CODES:
            return (_AccessDeniedError if code in _ACCESS_DENIED_CODES else UserError)(
                f"S3 denied access to {self} ({code}). Check your AWS credentials and permissions: reading a file "
                "needs s3:GetObject, and listing or writing a directory also needs s3:ListBucket."
            )
        if code in _CHECKSUM_CODES or _CHECKSUM_MESSAGE.search(message):
            return UserError(
                f"The S3 server rejected the checksum of the request for {self} ({code}). If it lacks trailing "
                "checksums, set AWS_REQUEST_CHECKSUM_CALCULATION=when_required."
            )
        if code == "NotImplemented" and self.name == LOCK_FILE:
            return UserError(
                f"The S3 server of {self} does not implement conditional writes (If-None-Match, If-Match), which "
                "the lock needs. Upgrade the server, or write to a local path and copy the result."
            )
        if re.search("Full|Quota|Insufficient|507", code):
            return UserError(f"S3 failed on {self} ({code}). Check the server's free space and your quota.")
        return UserError(f"S3 failed on {self} ({code}{message and ': '}{message[:160]}). Check the server.")

    def _get_leases(self) -> tuple[_Lease, ...]:
        """Return the leases on this location and its parent directories."""
        held = [lease for lease in _held_leases.copy() if f"{self}/".startswith(f"{lease.directory}/")]
        return (*self.inherited_leases, *held)

    def _send_write(self, request: Callable[[Any], object]) -> None:
        """Send a write or a delete. Each attempt checks the leases, since one can be lost during an outage."""

        def send_if_owner(client: Any) -> None:
            for lease in self._get_leases():
                lease.check_owner()
            request(client)

        self._retry_request(send_if_owner)

    def _probe_object(self) -> None:
        self._retry_request(lambda s3: s3.get_object(Bucket=self.bucket, Key=self.key or "/")["Body"].close())

    def is_file(self) -> bool:
        # Unlike HEAD, a listing returns an error code that tells a missing bucket or credential from a missing key.
        try:
            page = self._retry_request(lambda s3: s3.list_objects_v2(Bucket=self.bucket, Prefix=self.key, MaxKeys=1))
        except _AccessDeniedError:
            with suppress(_NotFoundError, _AccessDeniedError):  # without s3:ListBucket, a missing key is denied too
                self._probe_object()
                return bool(self.key)
            return False
        return any(entry["Key"] == self.key for entry in page.get("Contents", []))

    def list_files(self) -> list[str]:
        pages = self._retry_request(
            lambda s3: list(s3.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=self._prefix))
        )
        keys = (entry["Key"] for page in pages for entry in page.get("Contents", []))
        return sorted(key.removeprefix(self._prefix) for key in keys if not key.endswith("/"))

    @contextmanager
    def open_for_reading(self) -> Iterator[Path]:
        if not self.is_file():
            self._probe_object()  # raises the specific error
        with create_temporary_directory() as directory:
            path = directory / self.name
            with translate_disk_errors("write", path):
                self._retry_request(lambda s3: s3.download_file(self.bucket, self.key, str(path)))
            yield path

    @contextmanager
    def open_for_writing(self) -> Iterator[Path]:
        with create_temporary_directory() as directory:
            with translate_disk_errors("write", directory / self.name):
                yield directory / self.name
            self._upload_file(directory / self.name)

    def _upload_file(self, path: Path) -> None:
        self._send_write(lambda s3: s3.upload_file(str(path), self.bucket, self.key))

    def copy_from(self, source: Location) -> None:
        with source.open_for_reading() as path:  # without a second copy on the local disk
            self._upload_file(path)

    def remove(self) -> None:
        for file in [*(self / name for name in self.list_files()), *([self] if self.is_file() else [])]:
            file._delete_object()

    def _delete_object(self) -> None:
        self._send_write(lambda s3: s3.delete_object(Bucket=self.bucket, Key=self.key))

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        lease, released = _Lease(self), threading.Event()
        if not lease.try_acquire():
            raise create_lock_error(self)
        heartbeat = threading.Thread(target=lease.send_heartbeats, args=[released], daemon=True)
        heartbeat.start()
        _held_leases.append(lease)
        try:
            yield
        finally:
            released.set()
            _held_leases.remove(lease)
            heartbeat.join(HEARTBEAT_SECONDS)
            if not heartbeat.is_alive():  # during an outage, the lease is left to expire
                with suppress(UserError):
                    S3Location(self.bucket, lease.file.key, (lease,))._delete_object()
        lease.raise_if_lost()

    def raise_if_lock_lost(self) -> None:
        for lease in self._get_leases():
            lease.raise_if_lost()


class _Lease:
    """A lock object that its owner polls. A contender rewrites it, and acquires it unless the owner rewrites it again.

    This needs no synchronized clocks, and an uncontended lock leaves one version in a versioned bucket. A deleted
    object counts as a lost lease, since another process may have acquired and released it in the meantime.
    """

    def __init__(self, directory: S3Location) -> None:
        self.directory = directory
        self.file = directory / LOCK_FILE
        self._owner = uuid.uuid4().hex
        self._written_etag = ""
        self._is_lost = False

    def _read_state(self) -> tuple[str, str] | None:
        """Return the lock object's owner and ETag, or None if it does not exist."""

        def get_state(client: Any) -> tuple[str, str]:
            response = client.get_object(Bucket=self.file.bucket, Key=self.file.key)
            return response["Body"].read().decode().partition(" ")[0], response["ETag"]

        with suppress(_NotFoundError):
            return self.file._retry_request(get_state)
        return None

    def _compare_and_swap(self, expected: tuple[str, str] | None, owner: str) -> bool:
        condition = {"IfMatch": expected[1]} if expected else {"IfNoneMatch": "*"}
        body = f"{owner} {uuid.uuid4().hex}".encode()
        try:
            self._written_etag = self.file._retry_request(
                lambda s3: s3.put_object(Bucket=self.file.bucket, Key=self.file.key, Body=body, **condition)
            )["ETag"]
        except _PreconditionError, _NotFoundError:
            state = self._read_state()  # a write whose response was lost is retried, and conflicts with itself
            return state is not None and state[0] == self._owner
        return True

    def try_acquire(self) -> bool:
        """Acquire the lease and return True, unless its owner is alive."""
        if expected := self._read_state():
            log.info("%s exists; checking whether its owner is alive.", self.file)
            if not self._compare_and_swap(expected, owner=expected[0]):
                return self._compare_and_swap(None, self._owner)  # succeeds only if the owner has just released it
            expected = expected[0], self._written_etag
            for _ in range(MAX_MISSED_HEARTBEATS):
                time.sleep(HEARTBEAT_SECONDS)
                if (state := self._read_state()) != expected:
                    return state is None and self._compare_and_swap(None, self._owner)
        return self._compare_and_swap(expected, self._owner)

    def send_heartbeats(self, released: threading.Event) -> None:
        """Respond to contenders until `released` is set or the lease is lost."""
        while not self._is_lost and not released.wait(HEARTBEAT_SECONDS):
            with suppress(UserError):  # the job's own requests report a lasting outage
                state = self.check_owner()
                if state != (self._owner, self._written_etag):
                    self._compare_and_swap(state, self._owner)

    def check_owner(self) -> tuple[str, str] | None:
        """Return the lock object's state. Raise `UserError` if the lease is lost."""
        state = None if self._is_lost else self._read_state()
        if state is None or state[0] != self._owner:
            self._is_lost = True
        self.raise_if_lost()
        return state

    def raise_if_lost(self) -> None:
        if self._is_lost:
            raise UserError(
                f"Lost the lock on {self.directory}: another process acquired it, or {LOCK_FILE} was deleted. "
                "Wait for that process and rerun the command, or choose another --out."
            )
