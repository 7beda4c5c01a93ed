"""A killed process leaves nothing that blocks its rerun, and the rerun removes its temporary files."""

import os
import subprocess
import sys

import pytest

from fewshot.storage import parse_uri
from fewshot.storage.temporary import create_temporary_directory

# With "kill", the process exits while its data is in temporary files, including those that a library created.
SCRIPT = """
import os, sys, tempfile
from fewshot.tables.output import write_records
from fewshot.storage import artifacts, parse_uri, s3
output, mode = sys.argv[1:]
if mode == "kill":
    import openpyxl
    os.fsync = s3.S3Location._upload_file = openpyxl.Workbook.save = lambda *_: os._exit(9)
if "." in parse_uri(output).name:
    write_records(output, [{"text": "private row"}] * 2000)
else:
    fsync, os.fsync = os.fsync, lambda _: None
    artifact_format = artifacts.ArtifactFormat("sample", 1)
    with parse_uri(output).acquire_lock(), artifacts.write_artifact(parse_uri(output), artifact_format) as writer:
        with writer.open_for_writing("weights") as path:
            path.write_text("private row")
            if mode == "kill":
                tempfile.mkstemp(dir=path.parent)
                os._exit(9)
"""


@pytest.mark.parametrize("name", ["artifact", "rows.csv", "rows.xlsx", "s3/rows.jsonl"])
def test_rerun_after_a_kill_works_and_removes_temporary_files(tmp_path, request, name):
    output = f"{request.getfixturevalue('bucket')}/{name}" if name.startswith("s3") else str(tmp_path / name)
    (tmp_path / "system").mkdir()

    def run_script(mode):
        environment = os.environ | {"TMPDIR": str(tmp_path / "system")}
        return subprocess.run([sys.executable, "-c", SCRIPT, output, mode], env=environment).returncode

    assert run_script("kill") == 9 and parse_uri(tmp_path).list_files()
    assert run_script("finish") == 0
    expected = {"artifact": ["artifact/manifest.json", "artifact/weights"], "s3/rows.jsonl": []}.get(name, [name])
    assert parse_uri(tmp_path).list_files() == expected


def test_directory_of_a_live_process_is_kept(tmp_path):
    with create_temporary_directory(tmp_path) as first, create_temporary_directory(tmp_path) as second:
        assert first.is_dir() and second.is_dir()
    assert not list(tmp_path.iterdir())


def test_replacing_a_file_keeps_its_permissions(tmp_path):
    (tmp_path / "private.csv").touch(0o600)
    parse_uri(tmp_path / "private.csv").write_bytes(b"rows")
    assert (tmp_path / "private.csv").stat().st_mode & 0o777 == 0o600
