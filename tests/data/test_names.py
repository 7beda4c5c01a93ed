"""Readable class names, derived from labels or read from a names file."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fewshot.data.names import LabelNames, get_readable_name
from fewshot.errors import UserError
from fewshot.storage import parse_uri

EXPECTED_NAMES = {
    "card_arrival": "card arrival",
    "iot/hue_lightoff": "iot hue lightoff",
    "CardArrival": "card arrival",
    "FOOD & DRINK": "food and drink",
    "talk.politics.guns": "talk politics guns",
    "reverted_card_payment?": "reverted card payment",
    "ATMFee": "atm fee",
    "PCIssue": "pc issue",
    "CDs_and_ATMs": "cds and atms",
    "'can't_pay'": "can't pay",
    "error_404": "error 404",
    "Возврат_Денег": "возврат денег",
    "हिन्दी_समाचार": "हिन्दी समाचार",
    "猫": "猫",
}


@pytest.mark.parametrize("label", EXPECTED_NAMES)
def test_label_is_split_into_lower_case_words(label):
    assert get_readable_name(label) == EXPECTED_NAMES[label]


@pytest.mark.parametrize("label", ["7", "007", "404", "-1.5", "LABEL_3", "class12", "__label__2", "B2", "?", ""])
def test_number_or_code_has_an_empty_name(label):
    assert get_readable_name(label) == ""


@settings(derandomize=True)
@given(st.text("abAB_ /&'?1éЖ"))
def test_get_readable_name_is_idempotent(label):
    assert get_readable_name(get_readable_name(label)) == get_readable_name(label)


def create_label_names(directory, name, content):
    (directory / name).write_bytes(content.encode())
    return LabelNames(parse_uri(directory / name))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("names.json", '{"0": "cats", "1": "dogs"}'),
        ("names.json", '{"dogs": 1, "cats": 0}'),
        ("names.json", '\ufeff["cats", "dogs"]'),
        ("names.txt", "\ufeffcats\r\ndogs\r\n\r\n"),
    ],
)
def test_every_names_file_format_is_parsed(tmp_path, name, content):
    assert create_label_names(tmp_path, name, content).get_names(["0", "1"]) == {"0": "cats", "1": "dogs"}


def test_name_list_matches_one_based_labels(tmp_path):
    assert create_label_names(tmp_path, "names.txt", "cats\ndogs").get_names(["1", "2"]) == {"1": "cats", "2": "dogs"}


@pytest.mark.parametrize(
    ("content", "message"), [('["cats"]', "no name for the labels '5'"), ("[1]", "no label names"), ("[", "not valid")]
)
def test_invalid_or_incomplete_names_file_is_rejected(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        create_label_names(tmp_path, "names.json", content).get_names(["0", "5"])
