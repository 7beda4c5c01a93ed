"""Calibration, folds, scope and the report."""

import random
from collections import Counter

import numpy as np
import pytest
import torch

from fewshot import Classifier
from fewshot.classifier.calibration import fit_inverse_temperature
from fewshot.classifier.cross_validation import OutOfFoldPredictions, build_folds
from fewshot.classifier.examples import Examples
from fewshot.data.texts import hash_text, normalize_text
from fewshot.training import step
from tests.classifier.tasks import BANKING_ROWS, read_labelled_rows, split_by_shots
from tests.tiny import get_vocabulary_words, write_topics


@pytest.mark.parametrize("expected_scale", [0.2, 1, 5])
def test_inverse_temperature_recovers_the_scale_of_the_logits(expected_scale):
    torch.manual_seed(0)
    logits = 3 * torch.randn(4000, 10) / expected_scale
    targets = torch.multinomial((expected_scale * logits).softmax(1), 1)[:, 0]
    assert fit_inverse_temperature(OutOfFoldPredictions(targets, targets, logits, targets)) == pytest.approx(
        expected_scale, rel=0.08
    )


@pytest.mark.parametrize("seed", range(20))
def test_folds_are_disjoint_and_never_empty_a_class(seed):
    generator = random.Random(seed)
    texts = [generator.choice([str.upper, str.lower])(f"text {generator.randrange(25)}") for _ in range(30)]
    labels = [generator.choice([*range(12), "named", "also named"]) for _ in texts]
    examples = Examples().extend(texts, labels, {})
    group_ids = np.unique(list(map(normalize_text, texts)), return_inverse=True)[1]
    folds = [fold.excluded_indices.tolist() for fold in build_folds(examples, group_ids, {hash_text(texts[0])}, seed)]
    held_out = [index for indices in folds for index in indices]
    assert len(set(held_out)) == len(held_out) > 5
    assert normalize_text(texts[0]) not in {normalize_text(texts[index]) for index in held_out}
    for indices in folds:
        assert not {normalize_text(texts[index]) for index in indices} & {
            normalize_text(texts[index]) for index in held_out if index not in indices
        }
        assert {label for index, label in enumerate(labels) if index not in indices} | {"named", "also named"} >= set(
            labels
        )


def test_confidence_and_scope_are_calibrated_for_50_classes(tiny_classifier, tmp_path):
    (texts, labels), test = split_by_shots(
        *read_labelled_rows(write_topics(tmp_path / "rows.jsonl", classes=50, rows=25)), 5
    )
    tiny_classifier.fit(texts, labels)
    assert tiny_classifier.predict_proba(test[0]).max(1).mean() == pytest.approx(tiny_classifier.score(*test), abs=0.08)
    assert tiny_classifier.report_.accuracy == pytest.approx(tiny_classifier.score(*test), abs=0.1)
    assert tiny_classifier.predict_proba(texts).max(1).mean() == pytest.approx(
        tiny_classifier.score(texts, labels), abs=0.15
    )
    for rate in (0.5, 0.9, 1):
        assert tiny_classifier.set_params(in_scope_rate=rate).in_scope(test[0]).mean() == pytest.approx(rate, abs=0.1)


def test_memorized_random_labels_give_a_low_accuracy_estimate(tiny_classifier, tmp_path):
    generator = random.Random(0)
    texts = [" ".join(generator.choices(get_vocabulary_words(), k=6)) for _ in range(500)]
    labels = [generator.randrange(4) for _ in texts]
    tiny_classifier.fit(texts[:100], labels[:100], steps=60).save(tmp_path)
    assert tiny_classifier.score(texts[:100], labels[:100]) > 0.6
    refitted = Classifier.load(tmp_path).fit(texts[:100], labels[:100], steps=0)
    for classifier in (tiny_classifier, refitted):
        assert classifier.report_.accuracy < 0.4
        assert classifier.predict_proba(texts[100:]).max(1).mean() < 0.4


def test_diverged_fine_tune_is_dropped(tiny_classifier, task, monkeypatch, caplog):
    untuned = tiny_classifier.fit(*task[0]).predict_proba(task[1][0])
    monkeypatch.setattr(step, "get_lr_multiplier", lambda *_: float("nan"))
    assert np.array_equal(tiny_classifier.fit(*task[0], steps=2).predict_proba(task[1][0]), untuned)
    assert tiny_classifier.report_.steps == 0 and "left as it was" in caplog.text


def test_default_fit_learns_labels_that_depend_on_one_word(minilm_classifier):
    generator, texts, labels = random.Random(0), [], []
    for label, term in [*enumerate(["and", "or", "but"])] * 50:
        first, second = (generator.choice(get_vocabulary_words()) for _ in range(2))
        texts.append(f"{first} {term} {second} {generator.choice(get_vocabulary_words())}")
        labels.append(label)
    train, test = split_by_shots(texts, labels, 4)
    frozen = minilm_classifier.fit(*train).score(*test)
    assert minilm_classifier.set_params(steps=None).fit(*train).score(*test) > frozen + 0.2


def test_unrelated_text_is_out_of_scope_and_still_ranked(minilm_classifier):
    pasta, pin = minilm_classifier.fit(*BANKING_ROWS).classify(
        ["how long should I boil pasta", "I lost my PIN"], top_k=3
    )
    assert (pasta.in_scope, len(pasta.ranking)) == (False, 3)
    assert (pin.in_scope, pin.label) == (True, "forgotten_pin")


def test_class_with_only_a_name_or_description_is_predicted(minilm_classifier):
    minilm_classifier.fit(*BANKING_ROWS).add_class("stolen card").add_class(7, "closing the account for good")
    texts = ["a thief took my card", "I want to close my account", "my card is not here yet"]
    assert minilm_classifier.predict(texts).tolist() == ["stolen card", 7, "card_arrival"]
    assert minilm_classifier.in_scope(texts[:2]).all()


def test_class_of_one_example_is_predicted_beside_one_of_500(minilm_classifier):
    billing = [
        f"{ask} my {what} {n}" for ask in ("explain", "resend") for what in ("bill", "invoice") for n in range(125)
    ]
    minilm_classifier.fit([*billing, "someone stole my card and bought things"], ["billing"] * 500 + ["fraud"])
    assert minilm_classifier.predict(["a stranger used my card", "a question on my invoice"]).tolist() == [
        "fraud",
        "billing",
    ]


def test_report_lists_a_mislabelled_example_and_a_duplicate(minilm_classifier):
    texts, labels = BANKING_ROWS
    report = minilm_classifier.fit(
        ["", *texts, "What rate do you use to convert pounds?", "i forgot my  pin"],
        [None, *labels, "card_arrival", "forgotten_pin"],
    ).report_
    assert [(suspect.example.position, suspect.likelier) for suspect in report.suspects] == [(16, "exchange_rate")]
    assert [[example.position for example in group] for group in report.duplicates] == [[11, 17]]
    assert Counter(report.confusions[0][:2]) == Counter(["card_arrival", "exchange_rate"])
    assert "texts[16]" in str(report) and "Estimated accuracy" in str(report)
