"""`evaluate` on a directory of datasets."""

import json
from pathlib import Path

import numpy as np
import pytest

import fewshot
from fewshot.cli import main
from fewshot.data.staging import stage_dataset
from fewshot.errors import UserError
from fewshot.evaluation.suite import split_rows
from tests.mixtures import write_mixture, write_rows


@pytest.fixture(autouse=True)
def _mixture_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_mixture(Path())
    Path("train").rename("sets")


def test_scores_equal_those_of_a_fitted_classifier(tiny_bert):
    result = fewshot.evaluate(model=tiny_bert, data="sets", draws=2)
    assert [(name, row["shots"]) for name, row in result["datasets"].items()] == [
        ("medium", 8),
        ("pair", 8),
        ("wide", 5),
    ]
    dataset = stage_dataset(["sets/wide.jsonl"], "wide")
    shots, candidates, test_rows = split_rows("wide", dataset)
    assert all(not set(candidates[class_id]) & set(rows) for class_id, rows in test_rows.items())
    test = [(text, dataset.labels[index]) for index, rows in test_rows.items() for text in dataset.get_texts(rows)]
    classifier, accuracies = fewshot.Classifier(tiny_bert, steps=0), []
    for seed in range(2):
        generator = np.random.default_rng(seed)
        rows = np.concatenate([generator.permutation(rows)[:shots] for rows in candidates.values()])
        classifier.fit(dataset.get_texts(rows), np.repeat(dataset.labels, shots))
        accuracies.append(classifier.score(*zip(*test, strict=True)))
    names_only = classifier.fit([], [], descriptions=dict.fromkeys(dataset.labels)).score(*zip(*test, strict=True))
    row = result["datasets"]["wide"]
    assert [row["few_shot"], row["names_only"]] == pytest.approx([np.mean(accuracies), names_only])
    assert result["accuracy"] == pytest.approx(np.mean([row["few_shot"] for row in result["datasets"].values()]))


def test_table_has_no_names_only_score_for_unnamed_classes(tiny_bert, capsys):
    write_rows(Path("codes.jsonl"), [(f"card {index}", str(index % 2)) for index in range(30)])
    assert (
        main(["evaluate", "--model", tiny_bert, "--data", "codes.jsonl", "sets/pair.jsonl", "--draws=1", "--fine-tune"])
        == 0
    )
    header, codes, pair, means = capsys.readouterr().out.splitlines()
    assert header.split()[-1] == "Fine-tuned" and [line.count("%") for line in (codes, pair, means)] == [3, 4, 4]


def test_parts_of_one_dataset_are_still_scored_in_episodes(tiny_bert):
    rows = [(row["text"], row["label"]) for row in map(json.loads, Path("topics.jsonl").read_text().splitlines())]
    for index in range(2):
        write_rows(Path(f"parts/part-{index}.jsonl"), rows[index::5])
        stage_dataset([f"sets/{('pair', 'wide')[index]}.jsonl"], f"staged/{index}")
    assert "ci95" in fewshot.evaluate(model=tiny_bert, data="parts")
    assert "ci95" in fewshot.evaluate(model=tiny_bert, data="sets", episodes=5)
    assert list(fewshot.evaluate(model=tiny_bert, data="staged")["datasets"]) == ["0", "1"]


def test_small_dataset_is_named(tiny_bert):
    Path("sets/tiny.csv").write_text("text,label\na,x\nb,y\n")
    with pytest.raises(UserError, match="'tiny' is too small"):
        fewshot.evaluate(model=tiny_bert, data="sets")
