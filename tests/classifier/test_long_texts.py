"""The whole text counts, up to the length limit."""

import numpy as np
import pytest

from fewshot import Classifier
from fewshot.classifier.windows import split_windows
from fewshot.data.staging import SAMPLE_PATH
from fewshot.encoders.tokenizer import Tokenizer
from tests.classifier.tasks import BANKING, BANKING_ROWS, read_labelled_rows, save_model, split_by_shots

DISCLAIMER = (
    "This message and any attachments are confidential and intended solely for the addressee. Any unauthorised "
    "disclosure or copying is strictly prohibited. The views expressed are those of the author, and no liability is "
    "accepted for damage caused by viruses. Please consider the environment before printing it. "
) * 4


@pytest.mark.parametrize("pattern", [DISCLAIMER + "{}", DISCLAIMER + "{}. " + DISCLAIMER, "{}. " + DISCLAIMER])
def test_boilerplate_that_the_examples_share_is_ignored(minilm_classifier, tmp_path, pattern):
    (texts, labels), (test_texts, test_labels) = split_by_shots(
        *(column[:72] for column in read_labelled_rows(SAMPLE_PATH)), 5
    )
    plain_accuracy = minilm_classifier.fit(texts, labels).score(test_texts, test_labels)
    minilm_classifier.fit(list(map(pattern.format, texts)), labels).save(tmp_path)
    accuracy = Classifier.load(tmp_path).score(list(map(pattern.format, test_texts)), test_labels)
    assert (
        accuracy >= plain_accuracy - 0.1 > 0.6
        and minilm_classifier.report_.interval[0] <= accuracy <= minilm_classifier.report_.interval[1]
    )


def test_sentence_after_an_unknown_disclaimer_is_classified(minilm_classifier):
    texts = ["My new card has still not arrived", "What rate applies to euros?", "I have forgotten my PIN"]
    predictions = minilm_classifier.fit(*BANKING_ROWS).classify([DISCLAIMER + text for text in texts])
    assert [(prediction.label, prediction.in_scope) for prediction in predictions] == [
        (label, True) for label in BANKING
    ]


def test_fine_tune_and_export_read_past_the_boilerplate(run_command, tiny_classifier, task, tmp_path):
    (texts, labels), (test_texts, test_labels) = ([[DISCLAIMER + text for text in part[0]], part[1]] for part in task)
    tiny_classifier.fit(texts, labels, steps=10).save(tmp_path / "saved")
    assert tiny_classifier.report_.steps == 10 and tiny_classifier.score(test_texts, test_labels) > 0.6
    assert run_command("export", "--model", tmp_path / "saved", "--out", tmp_path / "onnx")[0] == 0


@pytest.mark.parametrize("method_name", ["selp", "pgca"])
def test_windows_contain_every_token_once_within_the_template(tmp_path, tiny_bert, method_name):
    method = Classifier.load(save_model(tmp_path, tiny_bert, method_name))._get_initial_state().model.method
    prefix_length, suffix_length = method.affix_lengths
    for word_count in (0, 1, 30, 38, 39, 76, 77, 500):
        (sequence,), _ = method.tokenize([" ".join(DISCLAIMER.split()[:word_count])], method.max_tokens)
        windows = split_windows(method, sequence)
        bodies = [window[prefix_length:-suffix_length] for window in windows[1:] or windows]
        assert np.array_equal(np.concatenate(bodies), sequence[prefix_length:-suffix_length])
        assert all(
            len(window) <= 40 and np.array_equal(window[-suffix_length:], sequence[-suffix_length:])
            for window in windows
        )


def test_max_length_limits_the_tokens_read_also_after_fit_and_load(fitted_classifier, task, tmp_path):
    prefix, suffixes = "my card " * 100, [task[0][0][0] + " ", task[0][0][-1] + " "]
    texts = [prefix + suffix * 20 for suffix in suffixes]
    assert not np.allclose(*fitted_classifier.predict_proba(texts))
    for max_length in (32, 190):  # one pass, and windows
        fitted_classifier.set_params(max_length=max_length).save(tmp_path)
        assert np.allclose(*fitted_classifier.predict_proba(texts)) and np.allclose(
            *Classifier.load(tmp_path).predict_proba(texts)
        )
    assert not np.allclose(*Classifier.load(tmp_path, max_length=1000).predict_proba(texts))


@pytest.mark.parametrize("unit", ["บัตรของฉันหาย", " ", "card lost "])
def test_tokenizer_input_is_bounded_for_a_huge_text(fitted_classifier, monkeypatch, unit):
    encode, sizes = Tokenizer._encode, []
    monkeypatch.setattr(
        Tokenizer, "_encode", lambda self, texts: sizes.append(max(map(len, texts))) or encode(self, texts)
    )
    fitted_classifier.predict([unit * (1_000_000 // len(unit)) + "refund"])
    assert max(sizes) <= 1 << 16
