"""Nothing loses classes, examples or files without an explicit request, and threads see consistent states."""

import copy
import csv
import json
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch

from fewshot import Classifier
from fewshot.errors import UserError
from tests.classifier.tasks import save_model, write_rows
from tests.tiny import get_vocabulary_words, save_encoder


@pytest.mark.parametrize("kept_rows", [slice(0, 10), slice(1, None)])
def test_replacing_a_larger_classifier_needs_overwrite(
    run_command, saved_path, tiny_classifier, task, tmp_path, kept_rows
):
    texts, labels = (column[kept_rows] for column in task[0])
    flags = [
        "--model",
        saved_path,
        "--examples",
        write_rows(tmp_path / "fixes.jsonl", texts, labels),
        "--out",
        saved_path,
    ]
    status, _, log = run_command("fit", *flags, "--steps", 0)
    assert status == 2 and f"{30 - len(texts)} example(s)" in log and "--overwrite" in log
    with pytest.raises(UserError, match="overwrite=True"):
        tiny_classifier.fit(texts, labels).save(saved_path)
    assert Classifier.load(saved_path).report_.examples == 30
    assert run_command("fit", *flags, "--steps", 0, "--overwrite")[0] == 0
    assert Classifier.load(saved_path).report_.examples == len(texts)


def test_explicit_edits_are_saved_without_overwrite(saved_path, task):
    texts, labels = task[0]
    Classifier.load(saved_path).remove_class(labels[0]).add_examples([texts[-1].upper()], [labels[5]]).save(saved_path)
    examples = Classifier.load(saved_path).get_state().examples
    assert len(examples.names) == 5 and len(examples.texts) == 25
    assert [
        label for text, label in zip(examples.texts, examples.labels, strict=True) if text.lower() == texts[-1]
    ] == [labels[5]]


@pytest.mark.parametrize("out", ["inbox/rows.xlsx", "link.xlsx", "inbox/sorted.csv", "book.xlsx"])
def test_predict_refuses_an_output_that_destroys_or_feeds_its_input(
    run_command, saved_path, tmp_path, monkeypatch, out
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "inbox").mkdir()
    workbook = openpyxl.Workbook()
    workbook.active.append(["text"])
    workbook.save("inbox/rows.xlsx")
    workbook.create_sheet("notes")
    workbook.save("book.xlsx")
    (tmp_path / "link.xlsx").symlink_to("inbox/rows.xlsx")
    contents = {path: path.read_bytes() for path in tmp_path.rglob("*.xlsx")}
    status, _, log = run_command(
        "predict", "--model", saved_path, "--input", "inbox/rows.xlsx" if out == "link.xlsx" else "inbox", "--out", out
    )
    assert status == 2 and "--out" in log
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.xlsx")} == contents


def test_repeated_flags_lose_no_value_and_text_columns_are_remembered(
    run_command, tiny_bert, task, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    texts, labels = task[0]
    frame = pd.DataFrame(
        {"subject": [text.split()[0] for text in texts], "body": [text.partition(" ")[2] for text in texts]}
    )
    frame.assign(label=labels).to_csv("a.csv", index=False)
    frame.assign(text="unrelated").to_csv("b.csv", index=False)
    pd.DataFrame({"text": texts}).to_csv("c.csv", index=False)
    columns = ["--text-column", "subject", "--text-column", "body"]
    assert (
        run_command("fit", "--examples", "a.csv", *columns, "--model", tiny_bert, "--steps", 0, "--out", "model")[0]
        == 0
    )
    classifier = Classifier.load("model")
    assert [text.split() for text in classifier.get_state().examples.texts] == [text.split() for text in texts]
    output = run_command("predict", "--model", "model", "--input", "a.csv", "--input", "b.csv", "--input", "c.csv")[1]
    expected = classifier.predict_proba(texts).max(1).tolist()
    assert [json.loads(line)["confidence"] for line in output.splitlines()] == pytest.approx(expected * 3, abs=1e-4)
    assert classifier.predict_proba(frame).max(1).tolist() == pytest.approx(expected, abs=1e-4)
    assert run_command("evaluate", "--model", "model", "--data", "a.csv")[0] == 0
    assert run_command("stage", *columns, "a.csv", "--out", "dataset")[0] == 0
    frame[["body"]].to_csv("d.csv", index=False)
    assert "'subject'" in run_command("predict", "--model", "model", "--input", "d.csv")[2]
    status, _, log = run_command("fit", "--label-column", "a", "--label-column", "b")
    assert status == 2 and "--label-column takes one value; got 'a' and 'b'" in log


@pytest.mark.parametrize(
    ("encoding", "separator"), [("utf-8-sig", ";"), ("cp1252", ";"), ("utf-16", "\t"), ("utf-8", ",")]
)
def test_predict_writes_the_input_dialect(run_command, saved_path, tmp_path, encoding, separator):
    (tmp_path / "in.csv").write_text(f"id{separator}text\r\n1{separator}où est le café\r\n", encoding, newline="")
    assert (
        run_command("predict", "--model", saved_path, "--input", tmp_path / "in.csv", "--out", tmp_path / "out.csv")[0]
        == 0
    )
    assert (tmp_path / "out.csv").read_bytes().startswith(f"id{separator}text{separator}".encode(encoding))
    rows = list(csv.reader((tmp_path / "out.csv").read_text(encoding).splitlines(), delimiter=separator))
    assert rows[1][:2] == ["1", "où est le café"] and len(rows[1]) == 5


def test_fit_reads_the_train_split_of_a_directory_and_evaluate_the_test_split(run_command, tiny_bert, task, tmp_path):
    for name, (texts, labels) in zip(("train", "test"), task, strict=True):
        pd.DataFrame({"text": texts, "label": labels}).to_parquet(tmp_path / f"{name}-00000-of-00001.parquet")
    flags = ["--model", tiny_bert, "--steps", 0, "--out", tmp_path / "model"]
    for _ in range(2):  # the second run finds the first one's output in the directory
        _, output, log = run_command("fit", "--examples", tmp_path, *flags)
        assert "30 examples" in output and "not 'test-00000-of-00001.parquet'" in log
    assert "(42 rows)" in run_command("evaluate", "--model", tmp_path / "model", "--data", tmp_path)[1]
    assert "marks a test split" in run_command("fit", "--examples", *tmp_path.glob("*.parquet"), *flags)[2]


@pytest.mark.parametrize("steps", [0, 2])
def test_report_is_current_after_every_change_and_is_stored(tiny_classifier, task, tmp_path, steps):
    texts, labels = task[0]
    secret = "a secret text of the class that is removed"
    tiny_classifier.fit([*texts, secret, secret], [*labels, labels[0], labels[0]], steps=steps).save(tmp_path)
    assert Classifier.load(tmp_path).report_ == tiny_classifier.report_ and secret in str(tiny_classifier.report_)
    assert secret.encode() not in pickle.dumps(tiny_classifier.remove_class(labels[0]))
    tiny_classifier.add_examples([f"{texts[-1]}!"], labels[-1:]).save(tmp_path)
    assert secret.encode() not in b"".join(path.read_bytes() for path in tmp_path.iterdir())
    for report in (tiny_classifier.report_, Classifier.load(tmp_path).report_):
        assert (report.classes, report.examples, report.steps) == (5, 26, steps) and report.held_out <= 25
        assert labels[0] not in str(report) and f"{texts[-1]}!" in [
            example.text for group in report.duplicates for example in group
        ]


def test_out_of_memory_while_loading_raises_user_error(saved_path, monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "load_state_dict", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(UserError, match="Out of memory while loading"):
        Classifier.load(saved_path)


@pytest.fixture
def frequent_thread_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def read_during_writes(read, write):
    """Return the results of `read`, called repeatedly while another thread runs `write`."""
    with ThreadPoolExecutor(1) as executor:
        writer, results = executor.submit(write), [read()]
        while not writer.done():
            results.append(read())
        writer.result()
    return results


@pytest.mark.parametrize("family", ["bert", "electra"])
def test_predict_is_consistent_while_classes_change(tmp_path, task, frequent_thread_switches, family):
    model = save_model(tmp_path / "model", save_encoder(tmp_path / "encoder", family), "selp")
    classifier, texts = Classifier(model, steps=0).fit(*task[0]), task[0][0] * 5
    expected = [copy.copy(classifier).add_class("aaa zzz").predict(texts).tolist(), classifier.predict(texts).tolist()]

    def change_classes():  # the new class sorts first, so it shifts every index
        for _ in range(15):
            classifier.add_class("aaa zzz").remove_class("aaa zzz")

    assert all(
        labels in expected for labels in read_during_writes(lambda: classifier.predict(texts).tolist(), change_classes)
    )


def test_concurrent_additions_are_all_kept(fitted_classifier, frequent_thread_switches):
    barrier = threading.Barrier(4)

    def add_examples(thread_index):
        barrier.wait()
        for word in get_vocabulary_words()[thread_index:20:4]:
            fitted_classifier.add_examples([word], [f"class {thread_index}"])

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(add_examples, range(4)))
    assert sorted(fitted_classifier.get_state().examples.texts[30:]) == get_vocabulary_words()[:20]


def test_load_during_save_gives_the_old_or_the_new_classifier(fitted_classifier, saved_path, task):
    versions = [fitted_classifier, copy.copy(fitted_classifier).fit(*task[1], steps=1)]
    expected = [version.predict_proba(["my card"]) for version in versions]

    def save_alternately():
        for version in versions * 20:
            version.save(saved_path, overwrite=True)

    for probabilities in read_during_writes(
        lambda: Classifier.load(saved_path).predict_proba(["my card"]), save_alternately
    ):
        assert any(np.allclose(probabilities, version) for version in expected)
