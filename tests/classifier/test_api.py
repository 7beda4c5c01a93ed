import copy
import pickle
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone, is_classifier
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.utils.validation import check_is_fitted
from torch.utils.flop_counter import FlopCounterMode

from fewshot import Classifier
from fewshot.classifier import examples
from fewshot.errors import UserError
from tests.classifier.tasks import flatten_weights, save_model
from tests.tiny import get_vocabulary_words

TEXTS = ["money back please", "charged twice", "cannot log in"]


@pytest.mark.parametrize(
    "labels", [["refund", "billing", "access"], [404, 1, 7], ["007", "7", 70], ["NA", "None", "nan"], [2.5, 1, "é"]]
)
def test_labels_keep_their_values_and_types_after_saving(tiny_classifier, tmp_path, labels):
    tiny_classifier.fit(TEXTS, labels).save(tmp_path)
    for classifier in (tiny_classifier, Classifier.load(tmp_path)):
        predicted = classifier.predict(TEXTS).tolist()
        assert [(label, type(label)) for label in predicted] == [(label, type(label)) for label in labels]
        assert classifier.classes_[classifier.predict_proba(TEXTS).argmax(1)].tolist() == labels
        assert np.array_equal(classifier.predict_proba(TEXTS), tiny_classifier.predict_proba(TEXTS))


def test_numeric_labels_are_not_encoded_as_names(tiny_classifier):
    first = tiny_classifier.fit(TEXTS, [1, 7, 404]).predict_proba(["my money"])
    assert np.array_equal(first, tiny_classifier.fit(TEXTS, ["11", "12", "13"]).predict_proba(["my money"]))


def test_labels_are_converted_to_readable_names(tiny_classifier):
    labels = ["card_arrival", "iot/hue_lightoff", "CardLost", "FOOD & DRINK"]
    tiny_classifier.fit([], [], descriptions=dict.fromkeys(labels))
    assert (
        tiny_classifier.predict(["card arrival", "iot hue lightoff", "card lost", "food and drink"]).tolist() == labels
    )
    assert np.allclose(
        [prediction.confidence for prediction in tiny_classifier.classify(["card lost", "CARD  LOST"])],
        tiny_classifier.predict_proba(["card lost"]).max(),
    )


@pytest.mark.parametrize(
    ("method", "overrides"),
    [("selp", {}), ("selp", {"distance": "euclidean", "pooling": "first"}), ("pgca", {}), ("proto", {})],
)
def test_every_method_can_initialize_a_classifier(tiny_bert, tmp_path, task, method, overrides):
    model = save_model(tmp_path / "model", tiny_bert, method, **overrides)
    classifier = Classifier.load(model).fit(*task[0], steps=4)
    assert classifier.score(*task[0]) > 0.75
    classifier.add_class("lost parcel").save(tmp_path / "classifier")
    loaded = Classifier.load(tmp_path / "classifier")
    assert np.allclose(loaded.predict_proba(task[1][0]), classifier.predict_proba(task[1][0]))
    assert loaded.predict(["lost parcel"]) == "lost parcel"


def test_zero_steps_keep_the_encoder_and_every_fit_starts_from_the_loaded_weights(fitted_classifier, task):
    original = flatten_weights(fitted_classifier)
    tuned = flatten_weights(fitted_classifier.fit(*task[0], steps=4))
    assert not torch.equal(tuned, original)
    assert torch.equal(flatten_weights(fitted_classifier.fit(*task[0], steps=4)), tuned)
    assert torch.equal(flatten_weights(fitted_classifier.add_class("new").add_examples(["a text"], ["newer"])), tuned)
    assert torch.equal(flatten_weights(fitted_classifier.fit(*task[0], steps=0)), original)


@pytest.mark.parametrize("seed", range(4))
def test_incremental_edits_match_a_full_fit(tiny_classifier, task, seed):
    generator, rows = random.Random(seed), list(zip(*task[0], strict=True))
    generator.shuffle(rows)
    split_index, removed_label = generator.randint(0, len(rows)), generator.choice(task[0][1])
    edited = copy.copy(tiny_classifier).add_class("lost parcel").add_class(9, "a late refund")
    for part in (rows[:split_index], rows[split_index:]):
        edited.add_examples([text for text, _ in part], [label for _, label in part])
    edited.remove_class(removed_label)
    kept = [row for row in sorted(rows) if row[1] != removed_label]
    tiny_classifier.fit(*zip(*kept, strict=True), descriptions={"lost parcel": None, 9: "a late refund"})
    assert edited.classes_.tolist() == tiny_classifier.classes_.tolist()
    logits = [
        classifier.get_state().scorer(classifier.get_state().model.method, tiny_classifier.get_state().encoded.vectors)[
            0
        ]
        for classifier in (edited, tiny_classifier)
    ]
    assert torch.allclose(logits[0].softmax(1), logits[1].softmax(1), atol=0.02)
    assert edited.get_state().calibration.estimate.accuracy > 0.5


def test_only_new_texts_are_encoded_and_prediction_takes_one_pass(fitted_classifier):
    sequences = []
    with fitted_classifier.get_state().model.method.encoder.register_forward_pre_hook(
        lambda _, arguments: sequences.append(len(arguments[0]))
    ):
        fitted_classifier.remove_class(fitted_classifier.classes_[0])
        assert not sequences
        fitted_classifier.add_examples(["one more"], fitted_classifier.classes_[:1])
        fitted_classifier.classify(TEXTS, top_k=2, nearest=2)
    assert sequences == [1, 3]


def test_scikit_learn_model_selection_accepts_the_estimator(tiny_classifier, task):
    texts, labels = (np.array(first + second) for first, second in zip(*task, strict=True))
    assert is_classifier(tiny_classifier) and not hasattr(tiny_classifier, "classes_")
    expected_score = clone(tiny_classifier).fit(texts[:30], labels[:30]).score(texts[30:], labels[30:])
    assert (
        cross_val_score(tiny_classifier, texts, labels, cv=[np.split(np.arange(72), [30])], scoring="accuracy")
        == expected_score
        > 0.7
    )
    assert (
        cross_val_score(tiny_classifier, pd.Series(texts), pd.Series(labels), cv=2, scoring="neg_log_loss").mean() > -1
    )
    search = GridSearchCV(tiny_classifier, {"steps": [0, 1]}, cv=2, scoring="f1_macro").fit(texts, labels)
    check_is_fitted(search.best_estimator_)
    assert not hasattr(clone(search.best_estimator_), "classes_")
    assert (pickle.loads(pickle.dumps(search)).predict(texts) == search.predict(texts)).all()


def test_predicting_imports_neither_ray_nor_other_slow_libraries(saved_path):
    script = (
        "import sys; from fewshot import Classifier;"
        f"Classifier.load({str(saved_path)!r}).add_class('new').predict(['a']);"
        "print(*{'ray', 'sklearn', 'transformers', 'torch._dynamo'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "\n"


def test_empty_texts_are_skipped_by_fit_and_kept_by_predict(tiny_classifier, caplog):
    tiny_classifier.fit([*TEXTS, None, float("nan"), " ", pd.NA, 42], ["a", "b", "c", "a", "a", None, "a", "d"])
    assert tiny_classifier.get_state().examples.texts == [*TEXTS, "42"]
    assert "Skipped 4 empty" in caplog.text
    assert tiny_classifier.predict([42, None, "", float("nan")]).tolist() == ["d", "", "", ""]
    assert tiny_classifier.classify([""])[0][:3] == (None, None, False)
    assert tiny_classifier.predict([]).shape == (0,) and tiny_classifier.predict_proba([]).shape == (0, 4)


def test_huge_text_is_truncated_with_a_warning_and_does_not_affect_its_batch(fitted_classifier, caplog):
    batch_probabilities = fitted_classifier.predict_proba(["card lost", "[MASK] word [SEP] " * 30_000])
    assert np.allclose(batch_probabilities[0], fitted_classifier.predict_proba(["card lost"])[0], atol=1e-5)
    assert "1 text(s) were truncated" in caplog.text


def test_nearest_examples_and_ranking(fitted_classifier, task):
    texts, labels = task[0]
    (prediction,) = fitted_classifier.classify([texts[7]], top_k=99, nearest=3)
    assert prediction.nearest[0] == (texts[7], labels[7], pytest.approx(1))
    assert sorted(prediction.nearest, key=lambda neighbour: -neighbour.similarity) == prediction.nearest
    expected = sorted(
        zip(fitted_classifier.classes_, fitted_classifier.predict_proba([texts[7]])[0], strict=True),
        key=lambda entry: -entry[1],
    )
    assert prediction.ranking == expected and prediction.ranking[0] == (prediction.label, prediction.confidence)


def test_fit_flops_are_linear_in_the_row_count(tiny_classifier):
    def count_flops(rows):
        generator = random.Random(0)
        texts = [" ".join(generator.choices(get_vocabulary_words(), k=3)) for _ in range(rows)]
        with FlopCounterMode(display=False) as counter:
            tiny_classifier.fit(texts, [generator.randrange(4) for _ in texts])
        return counter.get_total_flops()

    assert count_flops(2400) < 12 * count_flops(300)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda classifier: classifier.fit([], []), "no examples"),
        (lambda classifier: classifier.fit(["", None], ["a", "b"]), "no examples"),
        (lambda classifier: classifier.fit(TEXTS, ["a"] * 3), "only one class, 'a'"),
        (lambda classifier: classifier.fit(TEXTS, ["a", None, "b"]), r"labels\[1\] is empty"),
        (lambda classifier: classifier.fit(TEXTS, [1, 2, np.nan]), r"labels\[2\] is empty"),
        (lambda classifier: classifier.fit(TEXTS, ["a", "b"]), "3 texts and 2 labels"),
        (lambda classifier: classifier.fit(TEXTS, [["a", "b"], ["a"], ["b"]]), "several values"),
        (lambda classifier: classifier.fit(TEXTS, ["a", "b", "c" * 1001]), "limit of 1,000"),
        (lambda classifier: classifier.fit(TEXTS, [1, 2, 3], steps=-1), "steps -1 is not valid"),
        (lambda classifier: classifier.fit(["a"] * 10_001, range(10_001)), f"limit of {examples.MAX_CLASSES:,}"),
        (lambda classifier: classifier.predict("one text"), "must be a list"),
        (lambda classifier: classifier.predict(pd.DataFrame({"text": TEXTS, "note": TEXTS})), "one column"),
        (lambda classifier: classifier.predict(["a" * 10_000_001]), "limit of 10,000,000"),
        (lambda classifier: classifier.add_class(404), "no readable name"),
        (lambda classifier: classifier.add_class(" "), "is empty"),
        (lambda classifier: classifier.add_class(["a", "b"]), "one class at a time"),
        (lambda classifier: classifier.remove_class("nothing"), "no class 'nothing'"),
        (lambda classifier: classifier.classify(TEXTS, top_k=0), "top_k=0"),
        (lambda classifier: classifier.set_params(step=0), "Did you mean 'steps'"),
        (lambda classifier: clone(classifier).set_params(in_scope_rate=90).fit(TEXTS, [1, 2, 3]), "in-scope-rate 90"),
        (lambda classifier: clone(classifier).predict(TEXTS), "no classes yet"),
        (lambda classifier: clone(classifier).add_class("alone").predict(TEXTS), "only one class"),
    ],
)
def test_invalid_input_raises_user_error_and_keeps_the_state(fitted_classifier, call, message):
    state = fitted_classifier.get_state()
    with pytest.raises(UserError, match=message):
        call(fitted_classifier)
    assert fitted_classifier.get_state() is state


def test_documented_python_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs" / "classifier.md").read_text()
    namespace = {}
    exec(re.search("```python\n(.*?)```", page, re.S)[1], namespace)
    parcel, pasta = Classifier.load("tickets").classify(namespace["texts"])
    assert (parcel.label, parcel.in_scope, pasta.in_scope) == ("lost parcel", True, False)
