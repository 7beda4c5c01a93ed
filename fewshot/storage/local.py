"""Storage on a local or mounted disk."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from fewshot.errors import UserError
from fewshot.storage import LOCK_FILE, Location, create_lock_error
from fewshot.storage.temporary import create_temporary_directory, try_lock_file


@contextmanager
def translate_disk_errors(action: str, path: object) -> Iterator[None]:
    """Convert an `OSError` to a `UserError` that names the `action` and the `path`."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise UserError(f"Cannot {action} {path}: the disk is full. Free some space and run it again.") from None
        raise UserError(f"Cannot {action} {path}: {error.strerror or error}. Check the path and permissions.") from None


@dataclass(frozen=True)
class LocalLocation(Location):
    path: Path
    is_local = True

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> LocalLocation:
        return LocalLocation(self.path / name)

    def is_file(self) -> bool:
        with translate_disk_errors("read", self):
            return self.path.exists() and not self.path.is_dir()

    def list_files(self) -> list[str]:
        tree = os.walk(self.path, followlinks=True)  # a class's directory may be a symlink
        return sorted(str(Path(parent, name).relative_to(self.path)) for parent, _, names in tree for name in names)

    @contextmanager
    def open_for_reading(self) -> Iterator[Path]:
        if not self.is_file():
            raise UserError(f"There is no file {self}. Check the path.")
        if not os.access(self.path, os.R_OK):
            raise UserError(f"Cannot read {self}: permission denied. Check its permissions.")
        yield self.path

    @contextmanager
    def open_for_writing(self) -> Iterator[Path]:
        target = self.path.resolve()
        with translate_disk_errors("write", self):
            target.parent.mkdir(parents=True, exist_ok=True)
            # A directory, so that the temporary files that libraries create are removed too.
            with create_temporary_directory(target.parent) as directory:
                partial_path = directory / self.path.name
                yield partial_path
                with partial_path.open("rb") as file:
                    os.fsync(file)
                if target.is_file():
                    shutil.copymode(target, partial_path)
                partial_path.replace(target)

    def remove(self) -> None:
        with translate_disk_errors("remove", self):
            if self.path.is_dir():
                shutil.rmtree(self.path)
            else:
                self.path.unlink(missing_ok=True)

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        new_directories = [path for path in (self.path, *self.path.parents) if not path.exists()]
        with translate_disk_errors("write", self):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = try_lock_file(self.path / LOCK_FILE)
        if lock is None:
            raise create_lock_error(self)
        with lock:
            try:
                yield
            finally:
                (self.path / LOCK_FILE).unlink(missing_ok=True)
                with suppress(OSError):  # stops at the first that is not empty
                    for directory in new_directories:
                        directory.rmdir()
