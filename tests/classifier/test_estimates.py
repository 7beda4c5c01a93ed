"""Estimates, confidences and scope on examples that are repeated, uneven or unreadable. Texts are model-written."""

import json
import random
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from fewshot import Classifier
from fewshot.classifier.calibration import Estimate, calibrate
from fewshot.classifier.cross_validation import OutOfFoldPredictions
from fewshot.classifier.examples import Examples
from fewshot.classifier.near_duplicates import group_near_duplicates
from fewshot.config.schema import EvaluationConfig
from fewshot.data.staging import SAMPLE_PATH
from fewshot.errors import UserError
from fewshot.evaluation.episodic import build_evaluation_sampler
from tests.classifier.tasks import BANKING_ROWS, read_labelled_rows, save_model
from tests.tiny import get_vocabulary_words

OFF_TOPIC = [
    pattern.format(topic)
    for topic in [
        "jazz",
        "glaciers",
        "origami",
        "the moon",
        "tennis",
        "medieval castles",
        "sourdough",
        "octopuses",
        "algebra",
        "opera",
        "beekeeping",
        "earthquakes",
    ]
    for pattern in [
        "tell me a fact about {}",
        "i have been reading about {}",
        "who wrote a book on {}",
        "why do people love {}",
    ]
]
THAI_TEXTS = ["บัตรของฉันหาย", "ฉันลืมรหัสผ่าน 1234", "ขอคืนเงิน ได้ไหม?", "พัสดุยังไม่มาถึง"]
EDITS = {
    "full stop": lambda text: f"{text}.",
    "greeting": lambda text: f"Hi, {text} thanks",
    "ticket number": lambda text: f"RE: [#{len(text) * 7919}] {text.upper()}",
    "typo": lambda text: text[:5] + text[6:],
    "reordered": lambda text: " ".join(text.split()[3:] + text.split()[:3]),
}


@pytest.mark.parametrize("edit", EDITS)
def test_near_duplicates_share_a_fold_and_are_listed(tiny_classifier, edit):
    generator = random.Random(0)
    texts = [" ".join(generator.choices(get_vocabulary_words(), k=9)) for _ in range(50)]
    labels = [index % 10 for index in range(50)]  # unrelated to the texts, so the real accuracy is 10%
    report = tiny_classifier.fit(texts + list(map(EDITS[edit], texts)), labels * 2).report_
    groups = {example.position: index for index, group in enumerate(report.duplicates) for example in group}
    assert all(groups[position] == groups[position + 50] for position in range(50))
    assert 35 < report.held_out <= 50 and report.interval[0] <= 0.1 <= report.interval[1] < 0.4


def test_shared_boilerplate_does_not_make_near_duplicates():
    texts = [f"{' '.join(get_vocabulary_words()[:150])} {text}" for text in OFF_TOPIC[::5]]
    group_ids = group_near_duplicates(texts, torch.eye(len(texts)), np.zeros(len(texts), dtype=int))
    assert len(set(group_ids)) == len(texts)


def test_paraphrase_is_a_near_duplicate(minilm_classifier):
    texts = [*OFF_TOPIC[::5], "My car broke down on the highway", "My vehicle broke down on the motorway"]
    (group,) = minilm_classifier.fit(texts, [0] * 4 + [1] * 8).report_.duplicates
    assert [example.position for example in group] == [10, 11]


@pytest.mark.parametrize("sample_size", [5, 20, 100, 4000])
def test_interval_covers_a_binomial_rate_and_is_never_empty(sample_size):
    generator = np.random.default_rng(0)
    for rate in (0.3, 0.8, 0.98):
        estimates = [
            Estimate(count / sample_size, None, sample_size) for count in generator.binomial(sample_size, rate, 1000)
        ]
        assert np.mean([abs(estimate.accuracy - rate) <= estimate.margin for estimate in estimates]) > 0.93
    assert Estimate(1.0, None, sample_size).margin > 0


def test_report_gives_macro_and_per_class_figures_for_uneven_classes(tiny_classifier):
    generator = random.Random(0)
    texts = [" ".join(["refund"] * 4 + generator.choices(get_vocabulary_words(), k=2)) for _ in range(200)]
    texts += [" ".join(generator.choices(get_vocabulary_words(), k=6)) for _ in range(30)]
    report = tiny_classifier.fit(texts, [0] * 200 + [1 + index // 3 for index in range(30)]).report_
    assert report.accuracy > 0.7 > 0.4 > report.macro_accuracy
    assert [score.label for score in report.class_scores] == list(range(11)) and report.class_scores[0].recall > 0.9
    assert re.search(r"assumes the examples' distribution.*macro.*recall by class", str(report), re.S)


def test_rare_class_confidence_matches_its_precision():
    def sample_predictions(count):
        targets = (torch.arange(count) % 20 == 0).long()
        evidence = torch.randn(count) + 2.5 * (targets - 0.5)
        logits = torch.stack([torch.zeros(count), 2.5 * evidence], 1)  # calibrated for equally frequent classes
        return OutOfFoldPredictions(torch.arange(count), targets, logits, torch.ones(count))

    torch.manual_seed(0)
    validation, test = sample_predictions(1000), sample_predictions(40_000)
    examples = Examples().extend(["text"] * 1000, validation.targets.tolist(), {})
    calibration = calibrate(examples, validation)
    confidences, predictions = (
        (calibration.inverse_temperature * (test.logits + calibration.get_logit_biases(examples))).softmax(1).max(1)
    )
    assert test.targets[test.logits.argmax(1) == 1].float().mean() < 0.4
    assert confidences[predictions == 1].mean().item() == pytest.approx(
        test.targets[predictions == 1].float().mean().item(), abs=0.08
    )


def test_catch_all_class_does_not_lower_the_scope_threshold(minilm_classifier):
    texts, labels = BANKING_ROWS
    other_texts = [OFF_TOPIC[4 * index + index % 4] for index in range(12)]
    queries = [
        "my phone bill is too high",
        "I want to buy a house",
        "the train was late",
        "boil some pasta",
        "set an alarm",
        "it is raining",
    ]
    flagged_count, threshold = (
        (~minilm_classifier.fit(texts, labels).in_scope(queries)).sum(),
        minilm_classifier.threshold(),
    )
    minilm_classifier.fit(texts + other_texts, labels + ["other"] * 12)
    assert minilm_classifier.threshold() > threshold - 0.02 and minilm_classifier.in_scope(texts).all()
    assert (~minilm_classifier.in_scope(queries)).sum() >= flagged_count > 4


def test_names_alone_flag_unrelated_texts(minilm_classifier):
    texts, labels = read_labelled_rows(SAMPLE_PATH)
    minilm_classifier.fit([], [], descriptions=dict.fromkeys(labels))
    assert minilm_classifier.in_scope(texts).mean() > 0.85 and minilm_classifier.in_scope(OFF_TOPIC).mean() < 0.4


def test_pool_without_examples_is_reported_as_unchecked(minilm_classifier):
    report = str(
        minilm_classifier.fit([], [], descriptions=dict.fromkeys(BANKING_ROWS[1]), unlabelled=BANKING_ROWS[0]).report_
    )
    assert "cannot be checked without examples" in report and "did not help" not in report


@pytest.mark.parametrize(
    "texts", [THAI_TEXTS, ["我的卡丢了怎么办", "我忘记密码了", "请退款给我", "包裹还没到"], list("😀😡🎉🔥")]
)
def test_unreadable_texts_are_refused_by_fit_and_out_of_scope(minilm_classifier, texts):
    with pytest.raises(UserError, match="paraphrase-multilingual-MiniLM"):
        minilm_classifier.fit(texts, ["card", "card", "refund", "refund"])
    minilm_classifier.fit(*BANKING_ROWS).set_params(in_scope_rate=1)
    assert minilm_classifier.in_scope([*texts, "I forgot my PIN 😀"]).tolist() == [False] * 4 + [True]
    with pytest.raises(UserError, match="lacks most characters"):
        minilm_classifier.add_examples(texts, ["card"] * 4)


@pytest.mark.parametrize("shots", [1, 2])
@pytest.mark.parametrize("method", ["selp", "pgca", "proto", "encoder"])
def test_served_head_scores_as_evaluate_does(run_command, tmp_path, tiny_bert, topics, method, shots):
    model = tiny_bert if method == "encoder" else save_model(tmp_path / "model", tiny_bert, method)
    flags = ["--model", model, "--data", topics.location, "--episodes", 8, "--shots", shots, "--json"]
    expected = json.loads(run_command("evaluate", *flags)[1])["accuracy"]
    refined_accuracy = json.loads(run_command("evaluate", *flags, "--head", "refined")[1])["accuracy"]
    episodes = build_evaluation_sampler(topics, EvaluationConfig(shots=shots), "test").sample_episodes(range(8))
    classifier, accuracies, refined_accuracies = Classifier.load(model, steps=0), [], []
    refined_classifier = Classifier.load(model, steps=0)
    initial = replace(classifier._get_initial_state(), has_episodic_head=False)
    refined_classifier._initial_cache = refined_classifier._get_cache_key(), initial
    for classes, supports, queries in zip(episodes.classes, episodes.supports, episodes.queries, strict=True):
        labels = np.array(topics.labels)[classes]
        for estimator, scores in ((classifier, accuracies), (refined_classifier, refined_accuracies)):
            estimator.fit(topics.get_texts(supports.ravel()), labels.repeat(shots))
            scores.append(estimator.score(topics.get_texts(queries.ravel()), labels.repeat(5)))
    assert np.mean(accuracies) == pytest.approx(expected)
    assert np.mean(refined_accuracies) == pytest.approx(refined_accuracy)


def test_refined_head_replaces_an_episodic_head_that_is_clearly_worse(tmp_path, tiny_bert, task):
    """At alpha 0, SELP's episodic head reads only the names, and these are identical."""
    classifier = Classifier(save_model(tmp_path, tiny_bert, "selp", alpha=0), steps=0)
    texts, labels = task[0][0] + task[1][0], task[0][1] + task[1][1]
    classifier.fit(texts, labels, descriptions=dict.fromkeys(labels, "help"))
    assert classifier.report_.head == "refined" and classifier.score(texts, labels) > 0.6


def test_classifier_uses_pgca_label_words(tmp_path, tiny_bert):
    classifier = Classifier.load(save_model(tmp_path, tiny_bert, "pgca"))
    method = classifier._get_initial_state().model.method
    method.label_words = {"card_arrival": ["post", "delivery"]}
    names = classifier.fit(*BANKING_ROWS, steps=0).get_state().encoded.names
    expected = method._vocabulary.embed_words(["post", "delivery"]).mean(0)
    assert torch.cosine_similarity(names[0], expected, 0) == pytest.approx(1)
