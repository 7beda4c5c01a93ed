import csv
import io
import json
import os
import sys

import openpyxl
import pyarrow.parquet as pq
import pytest
from sklearn import metrics

from fewshot import Classifier
from fewshot.storage import parse_uri
from fewshot.tables.stdin import read_stdin_batches
from tests.classifier.tasks import save_model, write_rows


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_fit_reports_by_file_row_and_takes_classes_without_examples(run_command, tiny_bert, tmp_path):
    rows = "Tickets\n\nTEXT;Label\nmoney back;007\n;007\n42;NA\nMoney back;7\n;lost_parcel\n;99\n"
    (tmp_path / "rows.csv").write_text(rows, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "more.csv").write_text("label,description\nX1,a broken screen\n")
    (tmp_path / "fit.yaml").write_text(f"model: {tiny_bert}\nsteps: 9\nin-scope-rate: 0.8")
    files = ["--examples", tmp_path / "rows.csv", "--descriptions", tmp_path / "more.csv", "--out", tmp_path / "out"]
    status, out, log = run_command("fit", *files, "--config", tmp_path / "fit.yaml", "--steps", 0)
    assert status == 0 and "5 classes, 3 examples, the encoder left" in out
    assert "rows.csv, row 4 (007); rows.csv, row 7 (7)" in out
    assert "Skipped 3 row(s)" in log and "Left out '99'" in log
    classifier = Classifier.load(tmp_path / "out")
    assert classifier.predict(["42", "lost parcel", "a broken screen"]).tolist() == ["NA", "lost_parcel", "X1"]
    assert classifier.in_scope_rate == 0.8


@pytest.mark.parametrize("labels", [[404, 7], ["404", "7"]])
def test_labels_keep_their_json_type(run_command, tiny_bert, tmp_path, labels):
    rows, model = write_rows(tmp_path / "rows.jsonl", ["not found", "lucky"], labels), tmp_path / "out"
    run_command("fit", "--examples", rows, "--model", tiny_bert, "--steps", 0, "--out", model)
    assert [
        row["prediction"] for row in parse_json_lines(run_command("predict", "--model", model, "--input", rows)[1])
    ] == labels
    assert json.loads(run_command("evaluate", "--model", model, "--data", rows, "--json")[1])["accuracy"] == 1


def test_predict_keeps_every_row_and_column_and_writes_no_formula(run_command, fitted_classifier, saved_path, tmp_path):
    texts = ["=SUM(A1)", "", "42", "a, b\nc", "word " * 5000]
    with (tmp_path / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["id", "Text"], *([f"00{index}", text] for index, text in enumerate(texts))])
    for suffix in ("csv", "xlsx", "parquet"):
        flags = ["--input", tmp_path / "in.csv", "--out", tmp_path / f"out.{suffix}", "--top-k", 2, "--nearest", 1]
        status, _, log = run_command("predict", "--model", saved_path, *flags)
        assert status == 0 and "1 text(s) were truncated" in log and "5 rows" in log
    table = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert (
        " ".join(table) == "id Text prediction confidence in_scope prediction_2 confidence_2 nearest_1 nearest_1_label"
    )
    expected = fitted_classifier.classify(texts)
    assert table["Text"] == texts and table["id"] == ["000", "001", "002", "003", "004"]
    assert table["prediction"] == [prediction.label for prediction in expected] and table["prediction"][1] is None
    assert table["confidence"] == pytest.approx([prediction.confidence for prediction in expected], abs=1e-5)
    assert table["in_scope"] == [prediction.in_scope for prediction in expected]
    assert (tmp_path / "out.csv").read_text().splitlines()[1].startswith("000,'=SUM(A1),")
    cell = openpyxl.load_workbook(tmp_path / "out.xlsx").active["B2"]
    assert (cell.value, cell.data_type) == ("=SUM(A1)", "s")


def test_predict_streams_an_s3_prefix_in_order(run_command, saved_path, bucket):
    for file_index in range(2):
        parse_uri(f"{bucket}/in/{file_index}.csv").write_bytes(
            b"text\n" + b"".join(b"%d %d\n" % (file_index, index) for index in range(2100))
        )
    assert (
        run_command("predict", "--model", saved_path, "--input", f"{bucket}/in", "--out", f"{bucket}/out.jsonl")[0] == 0
    )
    texts = [row["text"] for row in parse_json_lines(parse_uri(f"{bucket}/out.jsonl").read_bytes().decode())]
    assert texts == [f"{file_index} {index}" for file_index in range(2) for index in range(2100)]


def test_predict_takes_lines_on_standard_input(run_command, fitted_classifier, saved_path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\ufeffcafé, late\r\n\nlast".encode())))
    rows = parse_json_lines(run_command("predict", "--model", saved_path)[1])
    texts = ["café, late", "", "last"]
    assert [(row["text"], row["prediction"] or "") for row in rows] == list(
        zip(texts, fitted_classifier.predict(texts), strict=True)
    )


def test_stdin_yields_a_line_before_the_next_arrives():
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb") as stream:
        batches = read_stdin_batches(stream)
        os.write(writer, b"first\ncaf\xc3")
        assert next(batches).texts == ["first"]
        os.write(writer, b"\xa9")
        os.close(writer)
        assert [batch.texts for batch in batches] == [["café"]]


def test_failed_predict_keeps_the_previous_output(run_command, saved_path, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"text": "fine"}\n' * 2500 + "{broken\n")
    (tmp_path / "out.jsonl").write_text("earlier")
    status, _, log = run_command(
        "predict", "--model", saved_path, "--input", tmp_path / "in.jsonl", "--out", tmp_path / "out.jsonl"
    )
    assert status == 2 and "2501" in log
    assert (tmp_path / "out.jsonl").read_text() == "earlier" and not list(tmp_path.glob(".partial*"))


def test_evaluate_agrees_with_scikit_learn(run_command, fitted_classifier, saved_path, task, tmp_path):
    texts, labels = task[1][0], ["unheard of", *task[1][1][:-1]]
    rows = write_rows(tmp_path / "test.jsonl", texts, labels)
    _, out, log = run_command("evaluate", "--model", saved_path, "--data", rows, "--json")
    result, predictions = json.loads(out), fitted_classifier.predict(texts)
    assert "no class for 'unheard of'" in log
    assert result["accuracy"] == metrics.accuracy_score(labels, predictions)
    assert result["macro_f1"] == pytest.approx(metrics.f1_score(labels, predictions, average="macro"))
    reference = metrics.classification_report(labels, predictions, output_dict=True, zero_division=0)
    for label, scores in result["classes"].items():
        assert list(scores.values()) == pytest.approx(list(reference[label].values()))
    confidences, is_correct = fitted_classifier.predict_proba(texts).max(1), predictions == labels
    gaps = [(confidences - is_correct)[(confidences * 15).astype(int) == bin_index].sum() for bin_index in range(15)]
    assert result["ece"] == pytest.approx(sum(map(abs, gaps)) / len(texts))
    table = run_command("evaluate", "--model", saved_path, "--data", rows)[1].splitlines()
    assert len(table) == 9 and table[-1].startswith(f"Accuracy: {result['accuracy']:.1%}")


@pytest.mark.parametrize(
    ("command_line", "rows", "message"),
    [
        ("fit --examples rows.csv --out new", "", "no examples in"),
        ("fit --examples rows.csv --out new", "a,x\nb,x", "rows.csv has only one class, 'x'"),
        ("fit --examples rows.csv --out new", "a,x\nb,", "rows.csv, row 3, has a text and no label"),
        ("fit --examples rows.csv --out new --steps few", "a,x\nb,y", "--steps 'few' is not valid"),
        ("fit --examples rows.csv --out new --model rows.csv", "a,x\nb,y", "is a file"),
        ("fit --examples rows.csv --out new --model no/such", "a,x\nb,y", "Cannot find the encoder"),
        ("fit --examples rows.csv --out meta", "a,x\nb,y", "already holds a model"),
        ("fit --examples rows.csv --out .", "a,x\nb,y", "holds other files"),
        ("fit --out new", "", "--examples is missing"),
        ("predict --model meta --input rows.csv", "", "no classes yet"),
        ("predict --model new --input rows.csv", "", "not a valid classifier"),
        ("predict --model saved --input absent.csv", "", "no file"),
        ("predict --model saved --input rows.csv --out new", "", "names no format"),
        ("predict --model saved --input rows.csv --in-scope-rate 0", "", "--in-scope-rate '0' is not valid"),
        ("evaluate --model saved --data rows.csv --ways 3", "a,x", "Leave out --ways"),
        ("evaluate --model saved --data rows.csv", "a,x", "knows none of the labels"),
        ("export --model meta --out new", "", "no classes yet"),
    ],
)
def test_invalid_arguments_give_one_error_message(
    run_command, saved_path, tiny_bert, tmp_path, monkeypatch, command_line, rows, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text(f"text,label\n{rows}\n")
    if "meta" in command_line:
        save_model(tmp_path / "meta", tiny_bert, "proto")
    status, out, log = run_command(*command_line.split())
    assert (status, out) == (2, "") and message in log and log.count("\n") == 1
    assert not (tmp_path / "new").exists()
