"""Artifacts are written atomically and verified when read."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fewshot.errors import UserError
from fewshot.storage import parse_uri, s3
from fewshot.storage.artifacts import MANIFEST_FILE, ArtifactFormat, ArtifactReader, write_artifact

SAMPLE_FORMAT = ArtifactFormat("sample", 1)


def write_sample(location, content=b"one", artifact_format=SAMPLE_FORMAT, **options):
    with write_artifact(location, artifact_format, **options) as writer:
        writer.write_bytes("sub/a.bin", content)


def read_sample(location):
    return ArtifactReader(location, SAMPLE_FORMAT).read_bytes("sub/a.bin")


def test_artifact_is_readable_only_after_commit(location):
    with write_artifact(location, SAMPLE_FORMAT) as writer:
        writer.write_bytes("sub/a.bin", b"one")
        writer.manifest["step"] = 3
        with pytest.raises(UserError, match="not a valid sample"):
            read_sample(location)
    assert (read_sample(location), ArtifactReader(location, SAMPLE_FORMAT).manifest["step"]) == (b"one", 3)


def test_replace_removes_previous_files(location):
    for content in (b"one", b"two", b"three"):
        write_sample(location, content, replace=True)
        assert (read_sample(location), len(location.list_files())) == (content, 2)


@pytest.mark.parametrize("has_previous", [False, True])
def test_interrupted_write_changes_nothing(location, has_previous):
    if has_previous:
        write_sample(location)
    before = {name: (location / name).read_bytes() for name in location.list_files()}
    with pytest.raises(KeyboardInterrupt), write_artifact(location, SAMPLE_FORMAT, replace=True) as writer:
        writer.write_bytes("sub/a.bin", b"two")
        raise KeyboardInterrupt
    assert {name: (location / name).read_bytes() for name in location.list_files()} == before


@pytest.mark.parametrize("has_previous", [False, True])
def test_killed_write_keeps_previous_artifact_and_is_cleaned_up(location, has_previous):
    if has_previous:
        write_sample(location)
    script = (
        "import os, sys\nfrom fewshot.storage import artifacts, parse_uri\n"
        "artifact_format = artifacts.ArtifactFormat('sample', 1)\n"
        "with artifacts.write_artifact(parse_uri(sys.argv[1]), artifact_format, replace=True) as writer:\n"
        "    writer.write_bytes('sub/a.bin', b'two'); writer.write_bytes('b.bin', b'two'); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", script, str(location)]).returncode == 9
    assert not has_previous or read_sample(location) == b"one"
    write_sample(location, b"three", replace=True)
    assert (read_sample(location), len(location.list_files())) == (b"three", 2)


def test_existing_content_is_not_overwritten(location):
    write_sample(location / "artifact")
    (location / "unrelated/notes.txt").write_bytes(b"notes")
    with pytest.raises(UserError, match="already holds a sample"):
        write_sample(location / "artifact", b"two")
    with pytest.raises(UserError, match="already holds a sample"):
        write_sample(location / "artifact", b"two", ArtifactFormat("other", 1), replace=True)
    with pytest.raises(UserError, match="holds other files"):
        write_sample(location / "unrelated", replace=True)
    with pytest.raises(UserError, match="is a file"):
        write_sample(location / "unrelated/notes.txt", replace=True)
    assert (read_sample(location / "artifact"), (location / "unrelated").list_files()) == (b"one", ["notes.txt"])


@pytest.mark.parametrize("content", [b"on", b"One", None])
def test_truncated_modified_or_missing_file_is_rejected(location, content):
    write_sample(location, str(location).encode())  # not in the cache from another test
    (location / "sub/a.bin").remove()
    if content:
        (location / "sub/a.bin").write_bytes(content)
    for name in ("sub/a.bin", "unlisted.bin"):
        with pytest.raises(UserError, match=f"{name} is missing or corrupt"):
            ArtifactReader(location, SAMPLE_FORMAT).get_cached_path(name)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2.*Upgrade"),
        ({"format": "fewshot.model"}, "holds a model"),
        ({"files": {"a": {"path": "../a", "sha256": "0" * 64}}}, "corrupt"),
        ({"files": ["a"]}, "corrupt"),
    ],
)
def test_newer_or_invalid_manifest_is_rejected(tmp_path, change, message):
    location = parse_uri(tmp_path)
    write_sample(location)
    (location / MANIFEST_FILE).write_json((location / MANIFEST_FILE).read_json() | change)
    with pytest.raises(UserError, match=message):
        ArtifactReader(location, SAMPLE_FORMAT)


def test_remote_file_is_downloaded_once_unless_cache_is_corrupt(bucket):
    write_sample(parse_uri(bucket), bucket.encode())
    reader = ArtifactReader(parse_uri(bucket), SAMPLE_FORMAT)
    downloads = []
    s3._get_client().meta.events.register("before-send.s3.GetObject", lambda request, **_: downloads.append(request))
    with ThreadPoolExecutor(4) as pool:
        (cached_path,) = set(pool.map(reader.get_cached_path, ["sub/a.bin"] * 4))
    assert len(downloads) == 1
    cached_path.write_bytes(b"corrupt")
    assert reader.get_cached_path("sub/a.bin").read_text() == bucket
