"""Staging preserves the input rows and is atomic."""

import json
import pickle
import random
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fewshot.data import staging
from fewshot.data.dataset import Dataset, Partition
from fewshot.data.splits import generate_splits
from fewshot.data.staging import SAMPLE_PATH, copy_dataset, open_dataset, stage_dataset
from fewshot.errors import UserError
from fewshot.storage import parse_uri

ROWS = [(f"text {index}", label) for index, label in enumerate(["refund", "billing", "access", "007", "7"] * 3)]


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in rows))
    return path


def write_json(path, content):
    path.write_text(json.dumps(content))
    return path


@pytest.fixture(autouse=True)
def _use_small_shards(monkeypatch):
    monkeypatch.setattr(staging, "MAX_SHARD_ROWS", 7)


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "rows.jsonl", ROWS)


@pytest.fixture
def dataset(source, tmp_path):
    return stage_dataset([source], tmp_path / "out")


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    rows=st.lists(st.tuples(st.text().map("x{}".format), st.text("aB07é", min_size=1, max_size=2)), min_size=1),
    generator=st.randoms(),
)
def test_rows_round_trip_by_index_and_by_class(tmp_path_factory, rows, generator):
    with open_dataset(write_jsonl(tmp_path_factory.getbasetemp() / "generated.jsonl", rows)) as dataset:
        assert dataset.labels == sorted({label for _, label in rows})
        for class_id, label in enumerate(dataset.labels):
            expected = [index for index, row in enumerate(rows) if row[1] == label]
            assert (dataset.get_class_rows(class_id).tolist(), dataset.row_counts[class_id]) == (
                expected,
                len(expected),
            )
        indices = generator.choices(range(len(rows)), k=generator.randrange(20))
        assert dataset.get_texts(indices) == [rows[index][0] for index in indices]


def test_metadata_is_available_without_shards(dataset, tmp_path):
    for shard in (tmp_path / "out").glob("*.arrow"):
        shard.unlink()
    unpickled = pickle.loads(pickle.dumps(dataset))
    assert unpickled.labels == ["007", "7", "access", "billing", "refund"]
    assert unpickled.names == ["", "", "access", "billing", "refund"]
    assert (unpickled.row_counts, len(unpickled)) == ([3] * 5, 15)
    assert unpickled.get_partition("1") == unpickled.get_partition("01") == dataset.get_partition(1)
    with pytest.raises(UserError, match=r"no partition 'bao'.*'01'"):
        unpickled.get_partition("bao")


def test_corrupt_shard_is_detected_lazily(dataset, tmp_path):
    (tmp_path / "out/shard-00002.arrow").write_bytes(b"half")
    assert dataset.get_texts([0]) == ["text 0"]
    with pytest.raises(UserError, match=r"shard-00002\.arrow is missing or corrupt"):
        dataset.verify()


@pytest.mark.parametrize("change", [{"classes": []}, {"shards": None}, {"partitions": {"01": {"train": ["?"]}}}])
def test_corrupt_manifest_is_rejected(dataset, change):
    (dataset.location / "manifest.json").write_json(dataset.artifact.manifest | change)
    with pytest.raises(UserError, match="is corrupt"):
        Dataset(dataset.location)


def test_fingerprint_depends_on_content_and_not_on_file_format_or_shard_size(dataset, source, tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "MAX_SHARD_ROWS", 100)
    (tmp_path / "rows.csv").write_text("label,text\n" + "".join(f"{label},{text}\n" for text, label in ROWS))
    assert stage_dataset([tmp_path / "rows.csv"], tmp_path / "same").fingerprint == dataset.fingerprint
    variants = [
        stage_dataset([source], tmp_path / "seed", seed=1),
        stage_dataset(
            [source], tmp_path / "names", label_names=write_json(tmp_path / "n.json", {"007": "spy", "7": "week"})
        ),
        stage_dataset([write_jsonl(tmp_path / "edited.jsonl", [("other", "refund"), *ROWS[1:]])], tmp_path / "text"),
    ]
    assert len({variant.fingerprint for variant in [dataset, *variants]}) == 4
    assert variants[1].names == ["spy", "week", "access", "billing", "refund"]


@pytest.mark.parametrize(("class_count", "held_out_count"), [(2, 0), (3, 1), (11, 3), (12, 5), (30, 6), (77, 15)])
def test_generated_partitions_cover_all_classes_and_ignore_label_order(class_count, held_out_count):
    labels = list(map(str, range(class_count)))
    splits = generate_splits(labels, 0)
    assert list(splits) == ["01", "02", "03", "04", "05"]
    assert splits == generate_splits(random.Random(0).sample(labels, class_count), 0)
    for partition in splits.values():
        assert len(partition["valid"]) == len(partition["test"]) == held_out_count
        assert sorted(partition["train"] + partition["valid"] + partition["test"]) == sorted(labels)
    assert class_count < 30 or len({frozenset(partition["test"]) for partition in splits.values()}) == 5


@pytest.mark.parametrize(
    "layout", ["{role}.jsonl", "intents_{role}-0001.json", "{role}/part.jsonl", "{role}/{label}/1"]
)
def test_inputs_with_disjoint_classes_define_partition_01(tmp_path, layout):
    for role, label in {"train": "c", "dev": "a", "test": "b"}.items():
        write_jsonl(tmp_path / "in" / layout.format(role=role, label=label), [("text", label)])
    assert stage_dataset([tmp_path / "in"], tmp_path / "out").partitions == {"01": Partition((2,), (0,), (1,))}


def test_training_classes_are_held_out_if_valid_input_is_missing(tmp_path):
    inputs = [write_jsonl(tmp_path / "train.jsonl", ROWS), write_jsonl(tmp_path / "test.jsonl", [("text", "zoo")])]
    partition = stage_dataset(inputs, tmp_path / "out").get_partition("01")
    assert (len(partition.train), len(partition.valid), partition.test) == (4, 1, (5,))


def test_inputs_with_overlapping_classes_are_pooled(tmp_path, caplog):
    pooled = stage_dataset(
        [write_jsonl(tmp_path / f"{role}.jsonl", ROWS) for role in ("train", "test")], tmp_path / "out"
    )
    assert (len(pooled), len(pooled.partitions)) == (30, 5)
    assert "share classes" in caplog.text


def test_splits_file_accepts_numeric_labels_and_class_names(source, tmp_path):
    splits = write_json(tmp_path / "splits.json", {"mine": {"train": [7, "spy"], "val": [], "test": ["refund"]}})
    names = write_json(tmp_path / "names.json", {"007": "spy", "7": "week"})
    with open_dataset(source, splits=splits, label_names=names) as dataset:
        assert dataset.partitions == {"mine": Partition((0, 1), (), (4,))}


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ({"01": {"train": ["7"], "valid": [], "test": ["7"]}}, "train and test overlap in '7'"),
        ({"train": ["7"], "valid": [], "test": ["refnud"]}, "unknown classes.*'refnud'"),
        ({"01": {"train": ["7"]}}, "Invalid splits file"),
        ({}, "Invalid splits file"),
        ([], "Invalid splits file"),
    ],
)
def test_invalid_splits_are_rejected_without_output(source, tmp_path, splits, message):
    with pytest.raises(UserError, match=message):
        stage_dataset([source], tmp_path / "out", splits=write_json(tmp_path / "splits.json", splits))
    assert not (tmp_path / "out").exists()


def test_existing_dataset_is_not_overwritten(dataset, source):
    with pytest.raises(UserError, match="already holds a dataset"):
        stage_dataset([source], dataset.location, seed=1)
    assert Dataset(dataset.location).fingerprint == dataset.fingerprint


def test_staging_on_s3_is_atomic_and_matches_local_staging(bucket, dataset, source, tmp_path):
    with pytest.raises(UserError, match="row 1, has a text and no label"):
        stage_dataset([source, write_jsonl(tmp_path / "bad.jsonl", [("text", "")])], f"{bucket}/out")
    assert parse_uri(bucket).list_files() == []
    parse_uri(f"{bucket}/in/rows.jsonl").copy_from(parse_uri(source))
    remote = stage_dataset([f"{bucket}/in"], f"{bucket}/out")
    assert remote.fingerprint == dataset.fingerprint
    assert remote.get_texts(remote.get_class_rows(4)) == ["text 0", "text 5", "text 10"]


def test_copy_dataset_is_complete_and_idempotent(bucket, dataset):
    copies = [copy_dataset(dataset, parse_uri(f"{bucket}/copy")) for _ in range(2)]
    assert copies[1].artifact.manifest == dataset.artifact.manifest
    assert copies[1].get_texts(range(15)) == [text for text, _ in ROWS]


def test_open_dataset_reuses_staged_data_and_rejects_options_or_partial_copy(dataset, tmp_path):
    with open_dataset(tmp_path / "out") as reopened:
        assert reopened.location == dataset.location
    with pytest.raises(UserError, match="already staged, so --text-column"):
        open_dataset(tmp_path / "out", text_column="body").__enter__()
    (tmp_path / "out/manifest.json").unlink()
    with pytest.raises(UserError, match="not a valid dataset"):
        open_dataset(tmp_path / "out").__enter__()


def test_sample_dataset_has_expected_size_and_origin_field(monkeypatch):
    monkeypatch.undo()
    with open_dataset(None) as sample:
        assert sample.row_counts == [12] * 30
        assert len(set(sample.get_texts(range(360)))) == 360
        assert len(sample.get_partition("01").test) == 6
    assert sample.location.list_files() == []
    assert {json.loads(line)["origin"] for line in SAMPLE_PATH.read_text().splitlines()} == {"model-written"}


def test_data_package_does_not_import_torch_ray_or_transformers():
    code = "import sys, fewshot.data.staging, fewshot.data.benchmarks, fewshot.tables.output; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "ray", "transformers"} & set(modules)
