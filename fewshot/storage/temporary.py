"""Temporary directories that the next run removes if their process was killed, since they may hold users' texts."""

import fcntl
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

PARTIAL_PREFIX = ".partial-"
_SYSTEM_PREFIX = "fewshot-temporary-"
_OWNER_LOCK_FILE = ".owner"


def try_lock_file(path: Path) -> IO[str] | None:
    """Open and lock `path`, or return None if a live process holds it. Closing the file releases the lock."""
    file = path.open("a")
    with suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The previous owner may have unlinked the file between the open and the lock.
        if os.path.samestat(os.fstat(file.fileno()), path.stat()):
            return file
    file.close()
    return None


def _remove_abandoned_directories(parent: Path, prefix: str) -> None:
    for directory in parent.glob(f"{prefix}{'[0-9a-f]' * 32}"):
        with suppress(OSError):  # it belongs to another user, or its owner has just removed it
            if not directory.is_symlink() and (lock := try_lock_file(directory / _OWNER_LOCK_FILE)):
                with lock:
                    shutil.rmtree(directory)


@contextmanager
def create_temporary_directory(parent: Path | None = None) -> Iterator[Path]:
    """Yield an empty private directory under `parent`, by default the system's temporary directory."""
    parent, prefix = (parent, PARTIAL_PREFIX) if parent else (Path(tempfile.gettempdir()), _SYSTEM_PREFIX)
    _remove_abandoned_directories(parent, prefix)
    lock = None
    while lock is None:  # another process can remove a new directory before it is locked
        directory = parent / f"{prefix}{uuid.uuid4().hex}"
        directory.mkdir(mode=0o700)
        with suppress(FileNotFoundError):
            lock = try_lock_file(directory / _OWNER_LOCK_FILE)
    try:
        with lock:
            (directory / "files").mkdir()
            yield directory / "files"
    finally:
        shutil.rmtree(directory, ignore_errors=True)
