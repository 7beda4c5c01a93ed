"""One interface for local paths and S3 URIs."""

import json
import os
import shutil
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar

from fewshot.errors import UserError

LOCK_FILE = ".lock"


class Location(ABC):
    """A file or directory. It holds no connection and no credentials, so it can be sent to workers.

    Every failure raises `UserError`. Every write is atomic: a reader sees the old file or the complete new one.
    """

    is_local: ClassVar[bool]

    @abstractmethod
    def __truediv__(self, name: str) -> Location: ...

    @property
    def name(self) -> str:
        return Path(str(self)).name

    @abstractmethod
    def is_file(self) -> bool: ...

    @abstractmethod
    def list_files(self) -> list[str]:
        """Return the sorted relative paths of all files below this directory."""

    @abstractmethod
    def open_for_reading(self) -> AbstractContextManager[Path]:
        """Yield a local path with this file's content, valid until the block ends."""

    @abstractmethod
    def open_for_writing(self) -> AbstractContextManager[Path]:
        """Yield a temporary local path of the same name, which replaces this file if the block raises no error."""

    @abstractmethod
    def remove(self) -> None:
        """Remove this file or directory tree, if it exists."""

    @abstractmethod
    def acquire_lock(self) -> AbstractContextManager[None]:
        """Lock this directory, or raise `UserError` if a live process holds the lock. A dead owner never blocks.

        A lock on S3 can be lost. Every later write below the directory then raises `UserError`, in this process and
        through any location that was pickled inside the block. The end of the block raises it too.
        """

    def raise_if_lock_lost(self) -> None:  # noqa: B027 (a file lock cannot be lost)
        """Raise `UserError` if a lock on this location or a parent was lost. Never blocks, so a wait can poll it."""

    def copy_from(self, source: Location) -> None:
        """Replace this file with a copy of `source`."""
        with source.open_for_reading() as source_path, self.open_for_writing() as target_path:
            shutil.copyfile(source_path, target_path)

    def read_bytes(self) -> bytes:
        with self.open_for_reading() as path:
            return path.read_bytes()

    def write_bytes(self, content: bytes) -> None:
        with self.open_for_writing() as path:
            path.write_bytes(content)

    def read_json(self) -> Any:
        try:
            return json.loads(self.read_bytes())
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise UserError(f"{self} is not valid JSON ({error}). Fix the file or copy it again.") from None

    def write_json(self, value: Any) -> None:
        self.write_bytes(json.dumps(value, indent=2, ensure_ascii=False).encode() + b"\n")


def create_lock_error(directory: Location) -> UserError:
    return UserError(f"Another live process is writing to {directory}. Wait for it, stop it, or choose another --out.")


Uri = str | os.PathLike[str] | Location


def parse_uri(uri: Uri) -> Location:
    """Return the location of `uri`. A relative path is made absolute, since workers run in other directories."""
    if isinstance(uri, Location):
        return uri
    scheme, separator, remainder = os.fspath(uri).partition("://")
    if not separator:
        from fewshot.storage.local import LocalLocation  # it imports this module

        path = Path(uri).expanduser()
        # A symlink to a file keeps its name: the suffix determines the format, and the target may have none.
        is_file_link = path.is_symlink() and path.is_file()
        return LocalLocation(path.parent.resolve() / path.name if is_file_link else path.resolve())
    if scheme.lower() != "s3":
        raise UserError(f"The URI scheme {scheme}:// is not supported. Pass a local path or an s3:// URI.")
    bucket, _, key = remainder.partition("/")
    if not bucket or ":" in bucket or "@" in bucket or "?" in key:
        # The message omits the URI, which may contain a secret.
        raise UserError("An S3 URI must be s3://BUCKET/KEY. Set credentials and endpoints in the AWS_* variables.")
    from fewshot.storage.s3 import S3Location  # boto3 is slow to import

    return S3Location(bucket, key.strip("/"))
