"""Benchmarks are fetched from a local server and verified against their pinned blob ids."""

import functools
import re
import subprocess
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from fewshot.data.benchmarks import BENCHMARKS, Benchmark, stage_benchmark
from fewshot.data.dataset import Partition
from fewshot.errors import UserError

DATA_PATH = "owner/repo/commit/data"


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """The URL of a server with the benchmark `toy`, whose blob ids come from git."""

    def publish_file(name, content):
        path = tmp_path / DATA_PATH / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
        return subprocess.check_output(["git", "hash-object", "--no-filters", path], text=True).strip()

    roles = enumerate(["train", "valid", "test"])
    blob_ids = {role: publish_file(f"few_shot/01/labels.{role}.txt", f"{index}\n") for index, role in roles}
    rows = "".join(f'{{"sentence": "text {index}", "label": "{index}"}}\n' for index in range(3))
    toy = Benchmark(
        credit="these tests",
        repository="owner/repo",
        commit="commit",
        directory="data",
        rows={"full.jsonl": publish_file("full.jsonl", rows)},
        partitions={"01": blob_ids},
        classes=["TECH", "FOOD & DRINK", "ARTS"],
        bao={"train": [2], "valid": [0], "test": [1]},
    )
    monkeypatch.setitem(BENCHMARKS, "toy", toy)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("FEWSHOT_BENCHMARK_MIRROR", "http://127.0.0.1:9")
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_staged_benchmark_has_class_names_and_partitions(mirror, tmp_path):
    dataset = stage_benchmark("toy", tmp_path / "out", mirror=mirror)
    assert dataset.labels == ["ARTS", "FOOD & DRINK", "TECH"]
    assert dataset.get_texts(dataset.get_class_rows(0)) == ["text 2"]
    assert dataset.partitions == {"01": Partition((2,), (1,), (0,)), "bao": Partition((0,), (2,), (1,))}


@pytest.mark.parametrize("file", ["full.jsonl", "few_shot/01/labels.test.txt"])
def test_modified_or_missing_file_is_rejected(mirror, tmp_path, file):
    (tmp_path / DATA_PATH / file).write_text("1\n")
    with pytest.raises(UserError, match=f"Checksum mismatch for .*{file}"):
        stage_benchmark("toy", tmp_path / "out", mirror=mirror)
    (tmp_path / DATA_PATH / file).unlink()
    with pytest.raises(UserError, match=f"Cannot fetch .*{file}"):
        stage_benchmark("toy", tmp_path / "out", mirror=mirror)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "url", "message"),
    [
        ("toy", None, "Cannot fetch http://127.0.0.1:9/"),
        ("toy", "http://me:secret@127.0.0.1:9", "^Invalid benchmark mirror[^@]*$"),
        ("banking", None, "Did you mean 'banking77'"),
    ],
)
def test_invalid_name_or_mirror_is_rejected(mirror, tmp_path, name, url, message):
    with pytest.raises(UserError, match=message):
        stage_benchmark(name, tmp_path / "out", mirror=url)


def test_catalogue_pins_every_benchmark_file():
    assert " ".join(BENCHMARKS) == "banking77 hwu64 liu57 clinc150 huffpost amazon reuters 20news"
    for entry in BENCHMARKS.values():
        assert list(entry.partitions) == ["01", "02", "03", "04", "05"]
        partition_blob_ids = [blob_id for partition in entry.partitions.values() for blob_id in partition.values()]
        object_ids = [entry.commit, *entry.rows.values(), *partition_blob_ids]
        assert all(re.fullmatch("[0-9a-f]{40}", object_id) for object_id in object_ids)
        assert sorted(index for indices in entry.bao.values() for index in indices) == list(range(len(entry.classes)))
