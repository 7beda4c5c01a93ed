"""Artifacts (datasets, models, checkpoints): checksummed files, committed by a manifest that is written last."""

import hashlib
import os
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path, PurePosixPath
from typing import Any

from filelock import FileLock

from fewshot.errors import UserError
from fewshot.storage import LOCK_FILE, Location, parse_uri
from fewshot.storage.local import translate_disk_errors
from fewshot.storage.serializer import FormatError, validate_keys
from fewshot.storage.temporary import PARTIAL_PREFIX

MANIFEST_FILE = "manifest.json"
_MAX_READ_ATTEMPTS = 100
_JOURNAL_FILE = ".unfinished"  # lists the files that a killed write may leave, so that the next removes only those
_PARTIAL_PATH = re.compile(f"(.*/)?{re.escape(PARTIAL_PREFIX)}[^/]*")  # a temporary file or directory


@dataclass(frozen=True)
class ArtifactFormat:
    """An artifact type. `version` is the one that is written, and the newest that can be read."""

    name: str
    version: int

    @property
    def header(self) -> dict[str, Any]:
        return {"format": f"fewshot.{self.name}", "version": self.version}


def _compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_artifact_format(location: Location) -> str | None:
    """Return the format name of the artifact at `location`, or None if there is none."""
    manifest = (location / MANIFEST_FILE).read_json() if (location / MANIFEST_FILE).is_file() else None
    name = manifest.get("format") if isinstance(manifest, dict) else None
    return name.removeprefix("fewshot.") if isinstance(name, str) and name.startswith("fewshot.") else None


def read_manifest(location: Location, expected: ArtifactFormat) -> dict[str, Any]:
    """Return the manifest at `location`. Raise `UserError` unless its format and version match `expected`."""
    format_name = get_artifact_format(location)
    if format_name is None:
        raise UserError(
            f"{location} is not a valid {expected.name}: it has no fewshot {MANIFEST_FILE}. "
            "Check the path, or write or copy the directory again."
        )
    if format_name != expected.name:
        raise UserError(f"{location} holds a {format_name}, not a {expected.name}. Choose another directory.")
    manifest = (location / MANIFEST_FILE).read_json()
    if manifest.get("version") not in range(1, expected.version + 1):
        raise UserError(
            f"{location} has {expected.name} format version {manifest.get('version')}, and this release reads "
            f"up to version {expected.version}. Upgrade fewshot."
        )
    return manifest


class ArtifactReader:
    """Reads an artifact, and verifies each file against the manifest's checksum."""

    def __init__(self, location: Location, expected: ArtifactFormat) -> None:
        self.location = location
        self.manifest = read_manifest(location, expected)
        self.files: dict[str, dict[str, Any]] = self.manifest.get("files", {})
        if not (self.files and isinstance(self.files, dict) and all(starmap(_is_valid_entry, self.files.items()))):
            raise self._create_corruption_error(MANIFEST_FILE)

    def validate_manifest(self, *keys: str) -> None:
        """Raise `FormatError` unless the manifest has exactly `keys`, besides its header and its file list."""
        validate_keys(self.manifest, ("format", "version", "files", *keys))

    def _create_corruption_error(self, name: str) -> UserError:
        return UserError(f"{self.location / name} is missing or corrupt (checksum). Write or copy the directory again.")

    @contextmanager
    def open_for_reading(self, name: str) -> Iterator[Path]:
        """Yield a local path with the content of the file `name`, valid until the block ends."""
        entry = self.files.get(name)
        if entry is None or not (self.location / entry["path"]).is_file():
            raise self._create_corruption_error(name)
        with (self.location / entry["path"]).open_for_reading() as path:
            if _compute_sha256(path) != entry["sha256"]:
                raise self._create_corruption_error(entry["path"])
            yield path

    def read_bytes(self, name: str) -> bytes:
        with self.open_for_reading(name) as path:
            return path.read_bytes()

    def get_cached_path(self, name: str) -> Path:
        """Return a permanent local path for the file `name`. A remote file is downloaded once per machine."""
        if self.location.is_local or name not in self.files:
            with self.open_for_reading(name) as path:
                return path
        checksum = self.files[name]["sha256"]
        default_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fewshot")
        cached_path = Path(os.environ.get("FEWSHOT_CACHE") or default_cache, "files", checksum)
        with translate_disk_errors("write", cached_path), FileLock(f"{cached_path}.lock"):  # creates the directory
            if not (cached_path.exists() and _compute_sha256(cached_path) == checksum):
                with self.open_for_reading(name) as path:
                    parse_uri(cached_path).copy_from(parse_uri(path))
        return cached_path


def read_artifact[T](location: Location, expected: ArtifactFormat, read: Callable[[ArtifactReader], T]) -> T:
    """Return `read` of the artifact at `location`. Retry if a writer replaces the artifact in the meantime."""
    for _ in range(_MAX_READ_ATTEMPTS):
        reader = ArtifactReader(location, expected)
        try:
            return read(reader)
        except UserError, OSError, RuntimeError:
            if read_manifest(location, expected) == reader.manifest:
                raise
    raise UserError(f"{location} was replaced {_MAX_READ_ATTEMPTS} times while loading. Save it less often.")


@contextmanager
def translate_format_errors(file: Location) -> Iterator[None]:
    """Raise `UserError` for content of `file` that does not match its format. Other errors propagate."""
    try:
        yield
    except (FormatError, KeyError, TypeError) as error:
        reason = " ".join(str(error).split())[:120]
        raise UserError(f"{file} is damaged ({reason}). Copy the directory again.") from None


def _is_valid_entry(name: str, entry: Any) -> bool:
    """Return whether the manifest's `entry` for `name` has a checksum, and a path inside the artifact."""
    if not isinstance(entry, dict) or not re.fullmatch("[0-9a-f]{64}", str(entry.get("sha256"))):
        return False
    paths = [PurePosixPath(name), PurePosixPath(str(entry.get("path", "..")))]
    return not any(path.is_absolute() or ".." in path.parts for path in paths)


class ArtifactWriter:
    """Adds files to an artifact. The keys that the caller adds to `manifest` are stored too."""

    def __init__(self, location: Location, journal: set[str], is_replacement: bool) -> None:
        self.location = location
        self.manifest: dict[str, Any] = {}
        self.files: dict[str, dict[str, Any]] = {}
        self._journal = journal
        self._is_replacement = is_replacement

    @contextmanager
    def open_for_writing(self, name: str) -> Iterator[Path]:
        """Yield a temporary local path, which is stored as the file `name` when the block ends."""
        # A replacement never reuses a path, so a concurrent reader cannot mix the files of two versions.
        unique_name = str(Path(name).with_suffix(f".{uuid.uuid4().hex[:8]}{Path(name).suffix}"))
        stored_name = unique_name if self._is_replacement else name
        self._journal.add(stored_name)
        (self.location / _JOURNAL_FILE).write_json(sorted(self._journal))
        with (self.location / stored_name).open_for_writing() as path:
            yield path
            self.files[name] = {"path": stored_name, "bytes": path.stat().st_size, "sha256": _compute_sha256(path)}

    def write_bytes(self, name: str, content: bytes) -> None:
        with self.open_for_writing(name) as path:
            path.write_bytes(content)

    def _remove_stale_files(self, keep: set[str]) -> None:
        for name in self.location.list_files():
            if name in self._journal and name not in keep:
                (self.location / name).remove()
            elif match := _PARTIAL_PATH.match(name):
                (self.location / match[0]).remove()
        (self.location / _JOURNAL_FILE).remove()


def list_foreign_files(location: Location, expected_names: set[str]) -> list[str]:
    """List the files at `location`, except `expected_names` and what a killed write or a file browser leaves."""
    if location.is_file():
        raise UserError(f"{location} is a file. Choose a new or empty directory.")
    ignored_names = expected_names | {LOCK_FILE, ".DS_Store", _JOURNAL_FILE}
    return [name for name in location.list_files() if name not in ignored_names and not _PARTIAL_PATH.match(name)]


@contextmanager
def write_artifact(location: Location, new: ArtifactFormat, *, replace: bool = False) -> Iterator[ArtifactWriter]:
    """Atomically write an artifact of format `new` to `location`. With `replace`, overwrite one of that format."""
    old_format = get_artifact_format(location)
    if old_format and not (replace and old_format == new.name):
        raise UserError(f"{location} already holds a {old_format}. Choose another directory, or remove this one.")
    old_files = {entry["path"] for entry in ArtifactReader(location, new).files.values()} if old_format else set()
    journal = set((location / _JOURNAL_FILE).read_json()) if (location / _JOURNAL_FILE).is_file() else set()
    if not old_format and list_foreign_files(location, journal):
        raise UserError(f"{location} holds other files. Choose a new or empty directory.")
    is_new_directory = not old_format and not (location.is_local and Path(str(location)).exists())
    writer = ArtifactWriter(location, journal | old_files, is_replacement=bool(old_files))
    try:
        yield writer
    except BaseException:
        with suppress(UserError):
            writer._remove_stale_files(keep=old_files)
            if is_new_directory and not location.list_files():
                location.remove()
        raise
    (location / MANIFEST_FILE).write_json(new.header | writer.manifest | {"files": writer.files})
    writer._remove_stale_files(keep={entry["path"] for entry in writer.files.values()})
