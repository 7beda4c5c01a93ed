"""Output files have the unchanged input rows and the added columns, as read by other libraries."""

import csv
import datetime
import decimal
import gzip
import io
import json

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fewshot.errors import UserError
from fewshot.storage import parse_uri
from fewshot.tables import batches, writers
from fewshot.tables.batches import batch_lines
from fewshot.tables.output import create_json_lines_writer, open_table_writer
from tests.tables.readers import read_batches, read_texts

SUFFIXES = [".csv", ".tsv", ".csv.gz", ".jsonl", ".jsonl.gz", ".json", ".parquet", ".xlsx"]


def write_predictions(source, output):
    """Copy `source` to `output`, with each row's upper-case text as its prediction."""
    with open_table_writer(output) as writer:
        for batch in read_batches(source):
            writer.write(batch, {"prediction": [text.upper() or None for text in batch.texts]})
    return output


def write_json_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_with_library(path, delimiter=","):
    """Read the rows of `path` without fewshot."""
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    if path.suffix == ".xlsx":
        header, *rows = openpyxl.load_workbook(path).active.values
        return [dict(zip(header, row, strict=True)) for row in rows]
    text = (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()).decode()
    if ".jsonl" in path.suffixes:
        return [json.loads(line) for line in text.split("\n")[:-1]]
    if path.suffix == ".json":
        return json.loads(text)
    return list(csv.DictReader(io.StringIO(text, newline=""), delimiter="\t" if path.suffix == ".tsv" else delimiter))


def drop_empty_cells(rows):
    return [[(name, value) for name, value in row.items() if value] for row in rows]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_output_keeps_row_and_column_order(tmp_path, suffix, monkeypatch):
    monkeypatch.setattr(batches, "MAX_BATCH_ROWS", 2)
    (tmp_path / "in.csv").write_text('id;Text;note\n007;"a;\n""b""";NA\n7;;1.50\n;;\n8; né ;None\n')
    assert drop_empty_cells(
        read_with_library(write_predictions(tmp_path / "in.csv", tmp_path / f"output{suffix}"), ";")
    ) == [
        [("id", "007"), ("Text", 'a;\n"b"'), ("note", "NA"), ("prediction", 'A;\n"B"')],
        [("id", "7"), ("note", "1.50")],
        [],
        [("id", "8"), ("Text", " né "), ("note", "None"), ("prediction", " NÉ ")],
    ]


@pytest.mark.parametrize("suffix", SUFFIXES)
@settings(max_examples=20, deadline=None, derandomize=True)
@given(texts=st.lists(st.text('ab,;\t"\n é\x0b猫', max_size=6).map("x{}".format), min_size=1, max_size=5))
def test_texts_survive_round_trip(tmp_path_factory, suffix, texts):
    directory = tmp_path_factory.mktemp("round-trip")
    output = write_predictions(
        write_json_lines(directory / "in.jsonl", [{"text": text} for text in texts]), directory / f"output{suffix}"
    )
    assert read_texts(output) == texts


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_column_added_by_a_later_batch_is_kept(tmp_path, suffix, monkeypatch):
    monkeypatch.setattr(batches, "MAX_BATCH_ROWS", 10)
    source = write_json_lines(tmp_path / "in.jsonl", [{"text": "a"}] * 80 + [{"text": "b", "late": "x"}])
    rows = read_with_library(write_predictions(source, tmp_path / f"output{suffix}"))
    assert drop_empty_cells(rows[-1:]) == [[("text", "b"), ("late", "x"), ("prediction", "B")]]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_header_only_input_gives_no_rows(tmp_path, suffix):
    (tmp_path / "in.csv").write_text("id,text\n")
    assert read_with_library(write_predictions(tmp_path / "in.csv", tmp_path / f"output{suffix}")) == []


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_edge_case_json_values_are_written_in_every_format(tmp_path, suffix):
    row = {"text": "cut \ud83d", "nan": float("nan"), "empty": {}, "huge": 10**30, "nested": {"a": [1, "b"]}}
    (written,) = read_with_library(
        write_predictions(write_json_lines(tmp_path / "in.jsonl", [row]), tmp_path / f"output{suffix}")
    )
    assert (written["prediction"], str(written["huge"])) == ("CUT ?", str(10**30))
    assert written["nested"] in (row["nested"], json.dumps(row["nested"]))


def test_parquet_keeps_its_types(tmp_path):
    table = pa.table(
        {
            "text": pa.array(["a", None]).dictionary_encode(),
            "small": pa.array([1, None], pa.int8()),
            "when": pa.array([1_000_000_001, None], pa.timestamp("ns", "UTC")),
            "price": [decimal.Decimal("1.50"), None],
            "tags": [["x"], []],
            "blob": [b"\xff", None],
        }
    )
    pq.write_table(table, tmp_path / "in.parquet")
    written = pq.read_table(write_predictions(tmp_path / "in.parquet", tmp_path / "output.parquet"))
    assert written.drop_columns("prediction").equals(pq.read_table(tmp_path / "in.parquet"))
    row = read_with_library(write_predictions(tmp_path / "in.parquet", tmp_path / "output.jsonl"))[0]
    assert (row["small"], row["price"], row["tags"]) == (1, "1.50", ["x"])
    assert "01.000000001" in row["when"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([None, 1], [None, 1]),
        ([1, 2.5], [1.0, 2.5]),
        ([1, "a"], ["1", "a"]),
        ([2**60 + 1, 0.5], [f"{2**60 + 1}", "0.5"]),
    ],
)
@pytest.mark.parametrize("batch_rows", [1, 2])
def test_parquet_column_type_represents_every_value(tmp_path, values, expected, batch_rows, monkeypatch):
    monkeypatch.setattr(batches, "MAX_BATCH_ROWS", batch_rows)
    source = write_json_lines(tmp_path / "in.jsonl", [{"text": "a", "value": value} for value in values])
    assert pq.read_table(write_predictions(source, tmp_path / "output.parquet"))["value"].to_pylist() == expected


def test_workbook_keeps_numbers_and_dates(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["text", "count", "day"])
    workbook.active.append([42, 1.5, datetime.datetime(2024, 2, 1)])
    workbook.save(tmp_path / "in.xlsx")
    assert read_with_library(write_predictions(tmp_path / "in.xlsx", tmp_path / "output.xlsx")) == [
        {"text": 42, "count": 1.5, "day": datetime.datetime(2024, 2, 1), "prediction": "42"}
    ]


FORMULAS = ["=1+1", "+a", "-2+3", "@sum(1)", "\t=1", " =1"]
PLAIN = ["-5", "+1.5e3", "-1,5", "a=b", "#N/A"]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx"])
def test_formula_like_text_is_escaped(tmp_path, suffix):
    source = write_json_lines(tmp_path / "in.jsonl", [{"text": text, "=head": 1} for text in FORMULAS + PLAIN])
    rows = read_with_library(write_predictions(source, tmp_path / f"output{suffix}"))
    prefix = "" if suffix == ".xlsx" else "'"
    assert [row["text"] for row in rows] == [prefix + text for text in FORMULAS] + PLAIN
    assert rows[0]["prediction"] == f"{prefix}=1+1"
    assert f"{prefix}=head" in rows[0]
    if suffix == ".xlsx":
        sheet = openpyxl.load_workbook(tmp_path / "output.xlsx").active  # the last row's text, #N/A, has no prediction
        assert {cell.data_type for cell in sheet["A"] + sheet["C"][:-1] + sheet[1]} == {"s"}


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_conflicting_input_column_is_renamed(tmp_path, suffix, caplog):
    (tmp_path / "in.csv").write_text("text,prediction,input_prediction\na,old,older\n")
    assert read_with_library(write_predictions(tmp_path / "in.csv", tmp_path / f"output{suffix}")) == [
        {"text": "a", "input_prediction_2": "old", "input_prediction": "older", "prediction": "A"}
    ]
    assert "input_prediction_2" in caplog.text


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_interrupted_write_keeps_previous_output(tmp_path, suffix):
    output = tmp_path / f"output{suffix}"
    output.write_text("previous")
    with pytest.raises(KeyboardInterrupt), open_table_writer(output) as writer:
        writer.write(next(batch_lines(["a"], "lines")), {})
        raise KeyboardInterrupt
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(output.name, "previous")]


def test_output_over_xlsx_limits_is_rejected(tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"row 2: 'text' exceeds the xlsx limit of 32,767"):
        write_predictions(
            write_json_lines(tmp_path / "in.jsonl", [{"text": "a"}, {"text": "a" * 40_000}]), tmp_path / "output.xlsx"
        )
    monkeypatch.setattr(writers, "MAX_SHEET_ROWS", 3)
    with pytest.raises(UserError, match="limit of 2 rows"):
        write_predictions(write_json_lines(tmp_path / "in.jsonl", [{"text": "a"}] * 3), tmp_path / "output.xlsx")


@pytest.mark.parametrize("name", ["output", "output.xls", "output.parquet.gz"])
def test_unknown_suffix_is_rejected_on_entry(tmp_path, name):
    with pytest.raises(UserError, match="names no format"):
        open_table_writer(tmp_path / name).__enter__()


def test_json_lines_writer_accepts_numpy_values():
    stream = io.StringIO()
    writer = create_json_lines_writer(stream)
    writer.write(
        next(batch_lines(["a\r\n", "\n"], "lines")), {"confidence": np.array([0.5, np.nan]), "ok": [np.True_, None]}
    )
    assert writer.rows == 2
    assert list(map(json.loads, stream.getvalue().splitlines())) == [
        {"text": "a", "confidence": 0.5, "ok": True},
        {"text": "", "confidence": None, "ok": None},
    ]


def test_s3_prefix_is_read_and_written(bucket):
    parse_uri(f"{bucket}/in/1.csv").write_bytes(b"text,id\na,1\n")
    parse_uri(f"{bucket}/in/2.jsonl").write_bytes(b'{"text": "b"}\n')
    output = parse_uri(write_predictions(f"{bucket}/in/", f"{bucket}/output.csv"))
    assert output.read_bytes() == b"text,id,prediction\na,1,A\nb,,B\n"
