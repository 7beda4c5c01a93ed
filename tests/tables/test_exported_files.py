"""Files as Excel, Windows and Hugging Face `datasets` write them."""

import csv
import json
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fewshot.data.staging import stage_dataset
from fewshot.errors import UserError
from fewshot.tables.columns import ColumnSpec
from fewshot.tables.reading import read_labelled_rows, read_source_rows
from fewshot.tables.sources import find_sources
from fewshot.tables.text_files import open_text_file

WESTERN_TEXTS = [
    "café",
    "I can\u2019t log in",
    "£5 – twice…",
    "Rückerstattung für Größe",
    "¿Dónde está mi envío?",
    "“É já às três”",
]


def read_pairs(path, encoding=None):
    rows = read_source_rows(find_sources(path), ColumnSpec.for_examples(None, None, encoding))
    return [(row.text, row.label) for _, row in rows]


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("title", [[], [["Export\nof May"], []]])
def test_header_cell_may_span_lines(tmp_path, delimiter, title):
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        rows = [*title, ["id", "Ticket\nnumber", "text", "label", "note"], [1, 2, "hello", "x", ""]]
        csv.writer(file, delimiter=delimiter).writerows(rows)
    assert [(row.text, row.label, row.row) for row in read_labelled_rows(tmp_path / "rows.csv")] == [
        ("hello", "x", len(rows))
    ]


@pytest.mark.parametrize("ascii_row_count", [0, 40_000])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-8", "utf-8-sig"])
def test_common_encodings_are_detected(tmp_path, encoding, ascii_row_count):
    for text in WESTERN_TEXTS[: 1 if ascii_row_count else None]:
        content = "text\tlabel\r\n" + "plain\tx\r\n" * ascii_row_count + f"{text}\tx\r\n"
        (tmp_path / "rows.txt").write_bytes(content.encode(encoding))
        assert read_pairs(tmp_path / "rows.txt") == [("plain", "x")] * ascii_row_count + [(text, "x")]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\ufeff"), max_size=40))
def test_valid_utf_8_is_never_misread(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "utf_8.txt"
    path.write_bytes(f"text\n{text}".encode())
    with open_text_file(path, str(path)) as stream:
        assert stream.read() == f"text\n{text}"


@pytest.mark.parametrize(
    ("encoding", "text"), [("cp1251", "Где моя посылка? Я жду уже неделю"), ("shift_jis", "荷物はどこですか")]
)
def test_other_encodings_require_explicit_encoding(tmp_path, encoding, text):
    (tmp_path / "rows.csv").write_bytes(f"text,label\n{text},x\n".encode(encoding))
    with pytest.raises(UserError, match="--encoding"):
        read_pairs(tmp_path / "rows.csv")
    assert read_pairs(tmp_path / "rows.csv", encoding) == [(text, "x")]
    with pytest.raises(UserError, match="'rot13' is not a text encoding"):
        read_pairs(tmp_path / "rows.csv", "rot13")


def test_utf_8_with_a_stray_byte_is_not_read_as_cp1252(tmp_path):
    (tmp_path / "rows.csv").write_bytes("text,label\ncafé crème,x\n".encode() + b"caf\xe9,x\n")
    with pytest.raises(UserError, match="not UTF-8"):
        read_pairs(tmp_path / "rows.csv")


def test_parquet_class_label_gives_names_and_skips_unlabelled_rows(tmp_path, caplog):
    features = {
        "text": {"dtype": "string", "_type": "Value"},
        "label": {"names": ["neg", "pos"], "_type": "ClassLabel"},
    }
    table = pa.table({"text": ["good", "unknown", "bad"], "label": [1, -1, 0]})
    pq.write_table(
        table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})}),
        tmp_path / "named.parquet",
    )
    pq.write_table(table, tmp_path / "plain.parquet")
    assert read_pairs(tmp_path / "named.parquet") == [("good", "pos"), ("bad", "neg")]
    assert "1 unlabelled row" in caplog.text
    assert [label for _, label in read_pairs(tmp_path / "plain.parquet")] == ["1", "-1", "0"]


def save_workbook(path, rows):
    workbook = openpyxl.Workbook()
    for row in [["text", "label"], *rows]:
        workbook.active.append(row)
    workbook.save(path)
    return path


def test_spreadsheet_errors_are_empty_cells(tmp_path):
    assert read_pairs(save_workbook(tmp_path / "a.xlsx", [["#REF!", "x"], ["fine", "x"], ["#N/A", "#N/A"]])) == [
        ("fine", "x")
    ]
    (tmp_path / "b.csv").write_text("text,label\nhello,#N/A\n")
    for path in (save_workbook(tmp_path / "b.xlsx", [["hello", "#N/A"]]), tmp_path / "b.csv"):
        with pytest.raises(UserError, match="row 2, has a text and no label"):
            read_pairs(path)


def test_strict_open_xml_is_rejected(tmp_path):
    source = zipfile.ZipFile(save_workbook(tmp_path / "plain.xlsx", [["hello", "x"]]))
    with source, zipfile.ZipFile(tmp_path / "strict.xlsx", "w") as target:
        for name in source.namelist():
            content = source.read(name).replace(
                b"schemas.openxmlformats.org/officeDocument/2006", b"purl.oclc.org/ooxml/officeDocument"
            )
            target.writestr(
                name,
                content.replace(b"schemas.openxmlformats.org/spreadsheetml/2006", b"purl.oclc.org/ooxml/spreadsheetml"),
            )
    with pytest.raises(UserError, match="Strict Open XML"):
        read_pairs(tmp_path / "strict.xlsx")


def test_staging_merges_spellings_before_it_splits_classes(tmp_path, caplog):
    labels = ["billing", "Billing", "Billing", "1.0", "1", "1", "007", "7"]
    (tmp_path / "rows.csv").write_text(
        "text,label\n" + "".join(f"row {index},{label}\n" for index, label in enumerate(labels))
    )
    (tmp_path / "splits.json").write_text('{"train": ["BILLING", 1], "valid": ["007"], "test": [7]}')
    dataset = stage_dataset([tmp_path / "rows.csv"], tmp_path / "out", splits=tmp_path / "splits.json")
    assert dict(zip(dataset.labels, dataset.row_counts, strict=True)) == {"007": 1, "1": 3, "7": 1, "Billing": 3}
    assert (
        dataset.get_texts(dataset.get_class_rows(3)) == ["row 0", "row 1", "row 2"]
        and "'billing' as 'Billing'" in caplog.text
    )
