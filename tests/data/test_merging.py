import json
import random
from dataclasses import replace

import pytest

from fewshot.config.schema import EvaluationConfig
from fewshot.data.merging import merge_datasets
from fewshot.data.sampling import EpisodeSampler
from fewshot.data.staging import stage_dataset
from fewshot.evaluation.episodic import build_evaluation_sampler, find_seen_classes
from fewshot.model import Model
from fewshot.storage import parse_uri
from tests.classifier.tasks import read_labelled_rows, write_rows
from tests.runs import train_run
from tests.tiny import write_topics

ROLES = ("train", "valid", "test")


def stage_partition(directory, rows_by_role):
    directory.mkdir()
    rows = [row for role in ROLES for row in rows_by_role[role]]
    splits = {role: sorted({label for _, label in rows_by_role[role]}) for role in ROLES}
    (directory / "splits.json").write_text(json.dumps(splits))
    source = write_rows(directory / "rows.jsonl", *zip(*rows, strict=True))
    return stage_dataset([source], directory / "dataset", splits=directory / "splits.json")


def get_names_and_texts(dataset, role):
    class_ids = getattr(dataset.get_partition("01"), role)
    rows = [row for class_id in class_ids for row in dataset.get_class_rows(class_id)]
    return {dataset.names[class_id] for class_id in class_ids}, {text.lower() for text in dataset.get_texts(rows)}


@pytest.mark.parametrize("seed", range(5))
def test_held_out_classes_and_texts_do_not_leak_between_datasets(tmp_path, seed):
    generator, datasets = random.Random(seed), []
    for index, set_case in enumerate((str.lower, str.upper, str.title)):
        labels = generator.sample([f"topic {letter}{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"], 12)
        rows = {
            role: [
                (set_case(f"text {generator.randrange(600)}"), set_case(label))
                for label in labels[offset::3]
                for _ in range(8)
            ]
            for offset, role in enumerate(ROLES)
        }
        datasets.append(stage_partition(tmp_path / str(index), rows))
    merged = merge_datasets(datasets, "01", 2, parse_uri(tmp_path / "merged"))
    for role, held_out_role in (("train", "valid"), ("train", "test"), ("valid", "test")):
        names, texts = get_names_and_texts(merged, role)
        assert names and texts
        for dataset in datasets:
            held_out_names, held_out_texts = get_names_and_texts(dataset, held_out_role)
            assert not names & held_out_names and not texts & held_out_texts
    test_names, test_texts = zip(*(get_names_and_texts(dataset, "test") for dataset in datasets), strict=True)
    assert get_names_and_texts(merged, "test") == (set().union(*test_names), set().union(*test_texts))


def test_numeric_labels_are_not_merged_and_each_episode_uses_one_dataset(tmp_path):
    datasets = []
    for shift, name in enumerate("ab"):  # one dataset's training labels are the other's test labels
        labels = {role: range((offset + shift) % 3, 12, 3) for offset, role in enumerate(ROLES)}
        rows = {
            role: [(f"{name} {label} {row}", str(label)) for label in labels[role] for row in range(4)]
            for role in ROLES
        }
        datasets.append(stage_partition(tmp_path / name, rows))
    merged = merge_datasets(datasets, "01", 2, parse_uri(tmp_path / "merged"))
    assert len(merged.labels) == 24 and len(merged) == 96 and not any(merged.names)
    episodes = EpisodeSampler(merged, merged.get_partition("01").train, "train", 4, 1, 2).sample_episodes(range(20))
    episode_texts = [merged.get_texts(episodes[index : index + 1].get_unique_rows()) for index in range(20)]
    dataset_names = [{text[0] for text in texts} for texts in episode_texts]
    assert all(len(names) == 1 for names in dataset_names) and set().union(*dataset_names) == {"a", "b"}


def test_seen_classes_with_numeric_labels_are_detected_by_text(tmp_path, tiny_bert):
    texts = read_labelled_rows(write_topics(tmp_path / "rows.jsonl"))[0]

    def stage_numeric_labels(name, texts, first_label):
        labels = [first_label + index // 12 for index in range(len(texts))]
        return stage_dataset([write_rows(tmp_path / f"{name}.jsonl", texts, labels)], tmp_path / name)

    def find_seen_labels(dataset):
        sampler = build_evaluation_sampler(dataset, EvaluationConfig(), "test")
        return find_seen_classes(model, replace(sampler, classes=range(18)))

    model = Model.load(train_run(tmp_path / "run", stage_numeric_labels("training", texts, 0), tiny_bert) / "last")
    assert find_seen_labels(stage_numeric_labels("unrelated", [f"other {text}" for text in texts], 0)) == []
    renamed = stage_dataset(
        [write_rows(tmp_path / "renamed.jsonl", *read_labelled_rows(tmp_path / "rows.jsonl"))], tmp_path / "renamed"
    )
    assert len(find_seen_labels(renamed)) == len(model.trained_classes)
    renumbered = find_seen_labels(stage_numeric_labels("renumbered", texts, 100))
    assert {str(int(label) - 100) for label in renumbered} == model.trained_classes.keys() != set()
