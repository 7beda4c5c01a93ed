"""Every variant of a file yields the same rows, or an error that names the cause."""

import csv
import gzip
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fewshot.data.limits import MAX_ROW_CHARACTERS
from fewshot.errors import UserError
from fewshot.tables import json_reader, reading
from fewshot.tables.columns import ColumnSpec
from fewshot.tables.reading import read_labelled_rows, read_source_rows
from fewshot.tables.sources import find_sources
from tests.tables.readers import read_batches, read_texts

EXPECTED_PAIRS = [("card lost", "007"), ("42", "7"), ("café", "NA"), ("nan", "None")]
CSV = "text,label\n" + "".join(f"{text},{label}\n" for text, label in EXPECTED_PAIRS)
OBJECTS = [{"text": text, "label": label} for text, label in EXPECTED_PAIRS]
JSON_LINES = "".join(json.dumps(row) + "\n" for row in OBJECTS)


@pytest.fixture
def save_file(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def read_pairs(source, *columns):
    return [(row.text, row.label) for row in read_labelled_rows(source, *columns)]


def save_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


EQUIVALENT_FILES = {
    "plain.csv": CSV,
    "UPPER.CSV": CSV.replace("text,label", " TEXT , Label "),
    "windows.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "semicolon.csv": "sep=;\n" + CSV.replace(",", ";"),
    "tabs.csv": CSV.replace(",", "\t"),
    "tabs.tsv": CSV.replace(",", "\t"),
    "tabs.txt": CSV.replace(",", "\t"),
    "spaced.csv": CSV.replace(",", ", "),
    "title.csv": 'Tickets; "March, 2024\nBy,Ana\n\n' + CSV,
    "gaps.csv": CSV.replace("\n", "\n\n,\n  \n"),
    "trailing.csv": CSV.replace("\n", ",,\n"),
    "concatenated.csv": CSV.replace("42,", "text,label\n42,"),
    "compressed.csv.gz": gzip.compress(CSV.encode()),
    "plain.jsonl": JSON_LINES,
    "lines.json": "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n"),
    "compressed.jsonl.gz": gzip.compress(JSON_LINES.encode()),
    "array.json": json.dumps(OBJECTS, indent=1),
    "padded.json": " " * 100_000 + json.dumps(OBJECTS) + "\n" * 100_000,
    "sentence.jsonl": JSON_LINES.replace('"text"', '"Sentence"'),
    "respelt.jsonl": JSON_LINES.replace('"text"', '"Text"', 1),
    "tokens.jsonl": JSON_LINES.replace('"text"', '"raw"').replace('"card lost"', '["card", "lost"]'),
    "numbers.jsonl": JSON_LINES.replace('"42"', "42").replace('"7"', "7"),
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_file_variant_yields_expected_rows(save_file, name):
    assert read_pairs(save_file(name, EQUIVALENT_FILES[name])) == EXPECTED_PAIRS


INVALID_FILES = {
    "unlabelled.csv": ("text,label\na,x\nb, \n", "row 3, has a text and no label"),
    "unlabelled.jsonl": (JSON_LINES + '\n{"text": "b"}', "row 6, has a text and no label"),
    "no-label.csv": ("Title\ntext,team\na,x\n", "no label column.*'text', 'team'.*--label-column"),
    "no-text.csv": ("body,label\na,x\n", "no text column.*--text-column"),
    "twice.csv": ("text,label,label\na,x,y\n", "two columns named 'label'"),
    "comma.csv": ("text,label\nhi, there,x\n", "row 2, has 3 cells"),
    "open-quote.csv": ('text,label\na,x\n"b,y\nc,z\n', "row 3: a quote"),
    "header.csv": ("text,label\n", "no examples"),
    "nothing.csv": ("", "no examples"),
    "truncated.jsonl.gz": (gzip.compress(JSON_LINES.encode())[:-20], "not a valid gzip"),
    "truncated.jsonl": (JSON_LINES[:-5], "row 4, is not valid JSON"),
    "truncated.json": (json.dumps(OBJECTS)[:-1], "closing ] is missing"),
    "no-comma.json": (json.dumps(OBJECTS).replace("}, {", "} {"), "row 2, .*a comma"),
    "extra-comma.json": (json.dumps(OBJECTS).replace("]", ",]"), "row 5, is not valid JSON"),
    "two.json": (json.dumps(OBJECTS) * 2, "more after the closing"),
    "deep.jsonl": ('{"text": ' + "[" * 100_000, "row 1, is not valid JSON"),
    "strings.json": ('["a", "b"]', "row 1, is not a JSON object"),
    "multi.jsonl": ('{"text": "a", "label": ["x", "y"]}', "row 1: the label has several values"),
    "long-label.csv": ("text,label\na," + "x" * 1001, "row 2: the label is over the limit"),
    "mislabelled.xlsx": (CSV, "not a readable workbook"),
    "mislabelled.parquet": (CSV, "not a valid Parquet"),
    "old.xls": (CSV, "no known format"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_file_is_rejected_with_name_and_cause(save_file, name):
    content, message = INVALID_FILES[name]
    with pytest.raises(UserError, match=message) as error:
        read_pairs(save_file(name, content))
    assert name in str(error.value)


@pytest.mark.parametrize(
    ("name", "start"), [("a.csv", "text,label\n"), ("a.jsonl", '{"text": "'), ("a.json", '[{"text": "'), ("a/b/c", "")]
)
def test_row_over_length_limit_is_rejected(save_file, tmp_path, name, start):
    save_file(name, start + "x" * (MAX_ROW_CHARACTERS + 1))
    with pytest.raises(UserError, match="limit of 10,000,000"):
        read_pairs(tmp_path)


def test_long_text_within_limit_is_read(save_file):
    assert read_pairs(save_file("a.csv", f"text,label\n{'x' * 500_000},y\n")) == [("x" * 500_000, "y")]


def test_too_many_classes_are_rejected(save_file, monkeypatch):
    monkeypatch.setattr(reading, "MAX_CLASSES", 3)
    with pytest.raises(UserError, match="row 5: there are more classes"):
        read_pairs(save_file("a.csv", CSV))


def test_missing_input_is_rejected_before_reading(save_file, tmp_path):
    with pytest.raises(UserError, match=r"no file at or below .*gone\.csv"):
        read_labelled_rows([save_file("a.csv", CSV), tmp_path / "gone.csv"])


def test_column_names_ignore_case_and_spacing(save_file):
    source = save_file("a.csv", "text,Ticket Body,Team\nno,yes,x\n")
    assert read_pairs(source, "ticket_body", "team") == [("yes", "x")]


def test_empty_text_is_skipped_with_warning_but_kept_for_prediction(save_file, caplog):
    source = save_file(
        "a.jsonl", "".join(f'{{"text": {value}, "label": "x"}}\n' for value in ['"a"', "null", "NaN", '" "'])
    )
    assert read_pairs(source) == [("a", "x")]
    assert f"Skipped 3 row(s) with an empty text; the first is {source}, row 2" in caplog.text
    rows = read_source_rows(find_sources(source), ColumnSpec.for_examples(None, None), keep_empty=True)
    assert read_texts(source) == [row.text for _, row in rows] == ["a", "", "", ""]


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", 'text\na, b\n\n""\n"c"\n'), ("a.txt", "a, b\n\n \nc\n"), ("a.csv", 'id,text\n1,"a, b"\n\n,\n3\n4,c\n')],
)
def test_empty_rows_keep_their_index(save_file, name, content):
    assert read_texts(save_file(name, content)) == ["a, b", "", "", "c"]


def test_data_cell_equal_to_text_is_not_detected_as_header(save_file):
    with pytest.raises(UserError, match=r"no text column.*'body', 'channel'"):
        read_texts(save_file("a.csv", "body,channel\nhello,phone\nhi,text\nbye,phone\n"))


def test_duplicate_and_unnamed_columns_are_kept(save_file):
    (batch,) = read_batches(save_file("a.csv", ",text,n,n\n0,a,1,2\n"))
    assert batch.to_records() == [{"": "0", "text": "a", "n": "1", "n_2": "2"}]


@pytest.mark.parametrize("texts", [['"one', "two", 'three"'], ['"one" more', "two", "three"], ["one", "two", '"three']])
def test_stray_quote_in_tsv_does_not_merge_rows(save_file, texts):
    source = save_file("a.tsv", "text\tlabel\n" + "".join(f"{text}\tx\n" for text in texts))
    assert read_texts(source) == texts


def test_quoted_tsv_cell_with_tabs_and_newlines_logs_warning(save_file, caplog):
    assert read_texts(save_file("a.tsv", 'text\tlabel\n"one\ntwo\tx\nthree"\tx\n')) == ["one\ntwo\tx\nthree"]
    assert "row 2: a quoted cell" in caplog.text


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    cells=st.lists(st.tuples(*[st.text("ab ,;|\"'\r\né\u2028", max_size=6)] * 2), min_size=1, max_size=4),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_delimited_cells_match_pyarrow(tmp_path_factory, cells, delimiter, quoting):
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter, quoting=quoting).writerows([("note", "text"), *cells])
    path = tmp_path_factory.getbasetemp() / "generated.csv"
    path.write_bytes(stream.getvalue().encode())
    expected = pyarrow.csv.read_csv(
        path,
        parse_options=pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
        convert_options=pyarrow.csv.ConvertOptions(column_types={"note": pa.string(), "text": pa.string()}),
    )
    assert [row for batch in read_batches(path) for row in batch.to_records()] == expected.to_pylist()


@settings(max_examples=50, deadline=None, derandomize=True)
@given(rows=st.lists(st.fixed_dictionaries({"text": st.text(), "n": st.integers()})), chunk_size=st.integers(1, 40))
def test_json_array_is_independent_of_chunk_size(tmp_path_factory, rows, chunk_size):
    path = tmp_path_factory.getbasetemp() / "generated.json"
    path.write_text(json.dumps(rows, indent=chunk_size % 3 or None))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_reader, "_CHUNK_CHARACTERS", chunk_size)
        assert [row for batch in read_batches(path) for row in batch.to_records()] == rows


def test_parquet_cells_are_converted_to_text(tmp_path):
    pq.write_table(pa.table({"Text": [["a", "b"], None, ["c"]], "label": [1, 2, None]}), tmp_path / "a.parquet")
    assert read_texts(tmp_path / "a.parquet") == ["a b", "", "c"]
    rows = read_labelled_rows(tmp_path / "a.parquet")
    assert next(rows)[:2] == ("a b", "1")
    with pytest.raises(UserError, match="row 3, has a text and no label"):
        next(rows)


def test_workbook_is_read_from_first_sheet_with_header(tmp_path, caplog):
    table = [["Tickets"], [], [None, "Text", "LABEL"], [None, "a", "007"], [], [None, 42, 7], [None, None, None]]
    source = save_workbook(tmp_path / "a.xlsx", notes=[["Read me"]], march=table, april=table)
    assert [(row.text, row.label, row.row) for row in read_labelled_rows(source)] == [("a", "007", 4), ("42", "7", 6)]
    assert read_texts(source) == ["a", "", "42"]
    assert "'march' only, and not 'april'" in caplog.text


def test_number_format_keeps_leading_zeros(tmp_path):
    workbook = openpyxl.load_workbook(save_workbook(tmp_path / "a.xlsx", rows=[["text", "label"], ["a", 7]]))
    workbook["rows"]["B2"].number_format = "000"
    workbook.save(tmp_path / "a.xlsx")
    assert read_pairs(tmp_path / "a.xlsx") == [("a", "007")]


def test_subdirectory_names_are_labels(save_file, tmp_path):
    for name, content in {"b/1": "one\n", "a/2.txt": "two\nlines", "a/.DS_Store": b"\xff", "README.md": "no"}.items():
        save_file(name, content)
    assert read_pairs(tmp_path) == [("two\nlines", "a"), ("one", "b")]


def test_directory_of_tables_is_concatenated(save_file, tmp_path):
    for name, content in {"1.csv": CSV, "more/2.jsonl": JSON_LINES, "_SUCCESS": "", "~$open.xlsx": ""}.items():
        save_file(name, content)
    assert read_pairs(tmp_path) == EXPECTED_PAIRS * 2


def test_symlink_name_determines_format(save_file, tmp_path):
    (tmp_path / "rows.csv").symlink_to(save_file("blob", CSV))
    assert read_pairs(tmp_path / "rows.csv") == EXPECTED_PAIRS
