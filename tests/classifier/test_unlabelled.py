import random

import numpy as np
import pytest
import torch

from fewshot import Classifier
from fewshot.semi_supervised import label_propagation
from tests.classifier.tasks import read_labelled_rows, split_by_shots, write_rows
from tests.tiny import get_vocabulary_words, write_topics


@pytest.fixture(scope="module")
def pool_task(tmp_path_factory):
    """Three examples of twelve numbered classes, 80 more texts of each as a pool, and a test."""
    texts, labels = read_labelled_rows(
        write_topics(tmp_path_factory.mktemp("pool") / "rows.jsonl", classes=12, rows=110)
    )
    examples, remaining = split_by_shots(texts, np.unique(labels, return_inverse=True)[1].tolist(), 3)
    (pool, _), test = split_by_shots(*remaining, 80)
    return examples, pool, test


def test_label_propagation_converges_to_its_closed_form():
    torch.manual_seed(0)
    vectors, initial_scores = torch.nn.functional.normalize(torch.rand(40, 8), dim=-1), torch.rand(40, 3)
    cosines = (vectors @ vectors.T).fill_diagonal_(0)
    adjacency = cosines**3 * (cosines >= cosines.topk(10).values[:, -1:])
    adjacency = adjacency + adjacency.T
    adjacency = adjacency / (adjacency.sum(0) * adjacency.sum(1, keepdim=True)).sqrt()
    expected = torch.linalg.solve(torch.eye(40) - 0.9 * adjacency, 0.1 * initial_scores)
    torch.testing.assert_close(
        label_propagation._NeighbourGraph(vectors).propagate_scores(initial_scores), expected, atol=0.01, rtol=0
    )


def test_pool_improves_accuracy_survives_edits_and_is_not_stored(minilm_classifier, pool_task, tmp_path):
    examples, pool, test = pool_task
    baseline = minilm_classifier.fit(*examples).score(*test)
    assert minilm_classifier.report_.unlabelled is None
    pool_accuracy = minilm_classifier.fit(*examples, unlabelled=pool).score(*test)
    assert minilm_classifier.report_.unlabelled > 500 and pool_accuracy > baseline + 0.02
    minilm_classifier.save(tmp_path / "saved")
    stored = b"".join(file.read_bytes() for file in (tmp_path / "saved").iterdir() if file.name != "model.safetensors")
    assert not any(text.encode() in stored for text in pool)
    loaded = Classifier.load(tmp_path / "saved").remove_class(0).add_examples(examples[0][:3], examples[1][:3])
    assert loaded.score(*test) > baseline + 0.01


def test_pool_of_unrelated_texts_does_not_lower_accuracy(minilm_classifier, pool_task):
    examples, _, test = pool_task
    generator = random.Random(0)
    noise = [" ".join(generator.choices(get_vocabulary_words(), k=6)) for _ in range(400)]
    baseline = minilm_classifier.fit(*examples).score(*test)
    assert minilm_classifier.fit(*examples, unlabelled=noise).score(*test) >= baseline - 0.01


def test_pool_with_wrong_pseudo_labels_is_dropped(tiny_classifier, pool_task, monkeypatch):
    examples, pool, test = pool_task
    baseline = tiny_classifier.fit(*examples).predict_proba(test[0])
    assign_classes = label_propagation.PseudoLabeler._assign_classes
    monkeypatch.setattr(
        label_propagation.PseudoLabeler, "_assign_classes", lambda *arguments: assign_classes(*arguments)[::-1]
    )
    assert np.array_equal(tiny_classifier.fit(*examples, unlabelled=pool).predict_proba(test[0]), baseline)
    assert "left out" in str(tiny_classifier.report_)


def test_fit_command_fine_tunes_with_a_pool(run_command, minilm, pool_task, tmp_path):
    examples, pool, test = pool_task
    (tmp_path / "pool.txt").write_text("\n".join(pool[::3]))
    file = write_rows(tmp_path / "examples.jsonl", *examples)
    arguments = ["--examples", file, "--unlabelled", tmp_path / "pool.txt", "--steps", 2, "--out", tmp_path / "out"]
    status, output, _ = run_command("fit", *arguments)
    assert status == 0 and "fine-tuned for 2 steps" in output and "unlabelled texts were used" in output
    assert Classifier.load(tmp_path / "out").score(*test) > Classifier(minilm, steps=0).fit(*examples).score(*test)
