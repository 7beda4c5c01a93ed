"""Local and S3 locations have the same behaviour."""

import errno
import pickle
import subprocess
import sys

import pytest

from fewshot.errors import UserError
from fewshot.storage import parse_uri, s3


def test_files_are_written_listed_copied_and_removed(location):
    (location / "a/b é.json").write_json({"name": "é"})
    (location / "ab").copy_from(location / "a/b é.json")
    assert location.list_files() == ["a/b é.json", "ab"]
    assert pickle.loads(pickle.dumps(location / "ab")).read_json() == {"name": "é"}
    assert ((location / "a").is_file(), (location / "ab").is_file()) == (False, True)
    (location / "a").remove()
    (location / "absent").remove()
    assert location.list_files() == ["ab"]


def test_write_is_invisible_until_block_ends(location):
    file = location / "file"
    file.write_bytes(b"old")
    with file.open_for_writing() as path:
        path.write_bytes(b"new")
        assert file.read_bytes() == b"old"
    assert file.read_bytes() == b"new"


def test_full_disk_keeps_previous_file(location):
    (location / "file").write_bytes(b"old")
    with pytest.raises(UserError, match="the disk is full"), (location / "file").open_for_writing() as path:
        path.write_bytes(b"ne")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert (location.list_files(), (location / "file").read_bytes()) == (["file"], b"old")


def test_error_names_missing_or_invalid_file(location):
    with pytest.raises(UserError, match=r"no file .*location/a\.json"):
        (location / "a.json").read_json()
    (location / "a.json").write_bytes(b"{")
    with pytest.raises(UserError, match=r"a\.json is not valid JSON"):
        (location / "a.json").read_json()


def test_relative_path_becomes_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert str(parse_uri("a/../b")) == str(tmp_path.resolve() / "b")


def test_writing_to_symlink_replaces_its_target(tmp_path):
    (tmp_path / "target").write_text("old")
    (tmp_path / "link").symlink_to(tmp_path / "target")
    parse_uri(tmp_path / "link").write_bytes(b"new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "target").read_text() == "new"


@pytest.mark.parametrize("uri", ["gs://bucket/key", "s3://", "s3://id:secret@bucket/key", "s3://bucket/key?secret"])
def test_invalid_uri_is_rejected_without_leaking_secret(uri):
    with pytest.raises(UserError, match="s3://") as error:
        parse_uri(uri)
    assert "secret" not in str(error.value)


def test_lock_blocks_only_while_owner_is_alive(location, monkeypatch):
    monkeypatch.setattr(s3, "HEARTBEAT_SECONDS", 0.05)
    script = (
        "import sys\nfrom fewshot.storage import parse_uri, s3\ns3.HEARTBEAT_SECONDS = 0.05\n"
        "with parse_uri(sys.argv[1]).acquire_lock(): print('held', flush=True); input()"
    )
    command = [sys.executable, "-c", script, str(location)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as owner:
        try:
            assert owner.stdout.readline() == "held\n"
            with monkeypatch.context() as patch, pytest.raises(UserError, match="Another live process"):
                patch.setattr(s3, "MAX_MISSED_HEARTBEATS", 1000)  # a slow owner must not be considered dead
                location.acquire_lock().__enter__()
        finally:
            owner.kill()
    with location.acquire_lock():
        assert location.list_files() == [".lock"]


def test_releasing_lock_removes_lock_file(location):
    with location.acquire_lock():
        assert location.list_files() == [".lock"]
    assert location.list_files() == []


def test_list_files_follows_directory_symlinks(tmp_path):
    parse_uri(tmp_path / "elsewhere" / "first.txt").write_bytes(b"text")
    (tmp_path / "classes").mkdir()
    (tmp_path / "classes" / "refund").symlink_to(tmp_path / "elsewhere")
    assert parse_uri(tmp_path / "classes").list_files() == ["refund/first.txt"]
