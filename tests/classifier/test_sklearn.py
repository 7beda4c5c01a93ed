"""scikit-learn's estimator conventions, and labels in the types and spellings that data frames give."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import accuracy_score
from sklearn.model_selection import cross_val_predict

import fewshot
from fewshot.errors import UserError
from tests.classifier.tasks import BANKING_ROWS


@pytest.mark.parametrize("container", [list, lambda names: dict(zip(names, names, strict=True)), np.array])
def test_class_names_survive_cross_val_predict(tiny_classifier, task, container):
    texts, labels = map(np.array, task[0])
    names, folds = (
        sorted(set(task[0][1])),
        [(np.arange(0, 30, 2), np.arange(1, 30, 2)), (np.arange(1, 30, 2), np.arange(0, 30, 2))],
    )
    probabilities = cross_val_predict(
        clone(tiny_classifier).set_params(class_names=container(names)), texts, labels, cv=folds, method="predict_proba"
    )
    assert np.allclose(
        probabilities[1::2], tiny_classifier.fit(texts[::2], labels[::2]).predict_proba(texts[1::2]), atol=1e-5
    )


def test_fit_without_class_names_warns(tiny_classifier, caplog):
    assert (
        "No class has a name" in str(tiny_classifier.fit(["late", "lost"], [0, 1]).report_)
        and "class_names" in caplog.text
    )
    with pytest.raises(UserError, match="no name for the labels 2"):
        tiny_classifier.set_params(class_names=["late", "lost"]).fit(["late", "lost"], [0, 2])


def test_keywords_data_frames_and_not_fitted_error(tiny_classifier, task):
    frame = pd.DataFrame({"text": task[0][0], "label": task[0][1]})
    with pytest.raises(NotFittedError):
        tiny_classifier.predict(["a text"])
    expected = clone(tiny_classifier).fit(*task[0]).predict_proba(task[0][0])
    assert np.array_equal(
        tiny_classifier.fit(X=frame[["text"]], y=frame[["label"]]).predict_proba(X=frame[["text"]]), expected
    )
    with pytest.raises(UserError, match="one column"):
        tiny_classifier.fit(frame, frame.label)


def test_sample_weight_scales_and_zero_excludes(tiny_classifier, task):
    (texts, labels), (test_texts, test_labels) = task
    expected = tiny_classifier.fit(texts, labels).predict_proba(test_texts)
    assert np.allclose(tiny_classifier.fit(texts, labels, sample_weight=[3] * 30).predict_proba(test_texts), expected)
    assert np.allclose(
        tiny_classifier.fit([*texts, texts[0]], [*labels, labels[-1]], [1] * 30 + [0]).predict_proba(test_texts),
        expected,
    )
    conflict = [*texts, "my card", "my card"], [*labels, labels[0], labels[-1]]
    assert tiny_classifier.fit(*conflict, [1] * 30 + [20, 0.1]).predict(["my card"]) == labels[0]
    assert tiny_classifier.fit(*conflict, [1] * 30 + [0.1, 20]).predict(["my card"]) == labels[-1]
    weights, shifted_labels = np.arange(42), test_labels[3:] + test_labels[:3]
    expected_score = accuracy_score(shifted_labels, tiny_classifier.predict(test_texts), sample_weight=weights)
    assert tiny_classifier.score(test_texts, shifted_labels, sample_weight=weights) == pytest.approx(expected_score)
    for invalid_weights in ([1], [-1] * 30, [0] * 30, ["heavy"] * 30):
        with pytest.raises(UserError, match="sample_weight"):
            tiny_classifier.fit(texts, labels, invalid_weights)


@pytest.mark.parametrize(
    "spellings", [("Billing", "billing"), ("1", "1.0"), ("true", "TRUE"), ("a b", "a  b "), (7, "7"), ("late", "late.")]
)
def test_spellings_of_a_label_are_one_class(tiny_classifier, caplog, spellings):
    frequent, rare = spellings
    tiny_classifier.fit(BANKING_ROWS[0][:4], [rare, frequent, frequent, "007"]).add_examples(["one more"], [rare])
    assert set(tiny_classifier.classes_) == {frequent, "007"} and f"{rare!r} as {frequent!r}" in caplog.text
    assert tiny_classifier.score(BANKING_ROWS[0][:2], [rare, rare]) == 1


@pytest.mark.parametrize("dtype", [int, float, str])
def test_classifier_from_a_csv_scores_numeric_labels(run_command, tiny_bert, task, tmp_path, dtype):
    frame = pd.DataFrame({"text": task[0][0][:10], "label": [0] * 5 + [1] * 5})
    frame.to_csv(tmp_path / "rows.csv", index=False)
    run_command(
        "fit", "--examples", tmp_path / "rows.csv", "--model", tiny_bert, "--steps", 0, "--out", tmp_path / "out"
    )
    assert fewshot.Classifier.load(tmp_path / "out").score(frame.text, frame.label.astype(dtype)) == 1


def test_version_flag(run_command, capsys):
    with pytest.raises(SystemExit, match="0"):
        run_command("--version")
    assert capsys.readouterr().out == f"fewshot {fewshot.__version__}\n"


def test_cross_validating_a_fine_tuned_classifier_on_its_own_examples_is_refused(tiny_classifier, task, tmp_path):
    tiny_classifier.fit(*task[0], steps=2).save(tmp_path)
    loaded = fewshot.Classifier.load(tmp_path, steps=0)
    with pytest.raises(UserError, match="was fine-tuned on these texts"):
        cross_val_predict(loaded, *task[0], cv=2)
    assert len(cross_val_predict(loaded, *task[1], cv=2)) == len(task[1][0])
