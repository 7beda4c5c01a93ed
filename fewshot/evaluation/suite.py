"""Scores a model as a `Classifier` on many datasets, with all classes at once: from names, one example and a few."""

import logging
from collections.abc import Mapping
from statistics import mean
from typing import Any

import numpy as np
import torch

from fewshot.classifier.estimator import Classifier
from fewshot.classifier.windows import EncodedTexts, encode_texts
from fewshot.data.dataset import Dataset
from fewshot.errors import UserError

log = logging.getLogger(__name__)

_TEST_ROWS = 300
_MAX_SMALL_TASK_CLASSES, _SMALL_TASK_SHOTS, _LARGE_TASK_SHOTS = 6, 8, 5
_COLUMNS = {"names_only": "Names only", "one_shot": "1-shot", "few_shot": "Few-shot", "fine_tuned": "Fine-tuned"}


type RowSplit = tuple[int, dict[int, np.ndarray], dict[int, np.ndarray]]


def split_rows(name: str, dataset: Dataset) -> RowSplit:
    """Return the number of shots, and the disjoint example candidates and test rows of each class, for any model."""
    shots = _SMALL_TASK_SHOTS if len(dataset.labels) <= _MAX_SMALL_TASK_CLASSES else _LARGE_TASK_SHOTS
    generator, candidates, test_rows = np.random.default_rng(0), {}, {}
    test_count = -(-_TEST_ROWS // len(dataset.labels))
    for class_id, row_count in enumerate(dataset.row_counts):
        if row_count > shots:
            rows = generator.permutation(dataset.get_class_rows(class_id))
            boundary = min(test_count, row_count - shots, max(1, row_count // 2))
            test_rows[class_id], candidates[class_id] = rows[:boundary], rows[boundary:]
    if len(candidates) < 2:
        raise UserError(f"The dataset {name!r} is too small: it needs 2 classes with {shots + 1} rows each.")
    return shots, candidates, test_rows


@torch.inference_mode()
def _score_encoded(classifier: Classifier, encoded: EncodedTexts, labels: list[int]) -> float:
    """As `Classifier.score`, on texts that its unchanged encoder has already encoded."""
    state = classifier.get_state()
    logits, _ = state.scorer(state.model.method, state.scorer.pool_windows(encoded.vectors, encoded.windows))
    return float(np.mean(state.examples.class_array.take(logits.argmax(1).cpu().numpy()) == labels))


def _evaluate_dataset(
    classifier: Classifier, name: str, dataset: Dataset, split: RowSplit, seeds: range, fine_tune: bool
) -> dict[str, Any]:
    shots, candidates, test_rows = split
    test_texts = dataset.get_texts(np.concatenate(list(test_rows.values())))
    test_labels = [class_id for class_id, rows in test_rows.items() for _ in rows]
    names = {class_id: dataset.names[class_id] for class_id in candidates if dataset.names[class_id]}
    encoded, accuracies = None, dict[str, list[float]]()
    fits = [("names_only", 0, 0)] if len(names) == len(candidates) else []
    fits += [(column, count, seed) for seed in seeds for column, count in (("one_shot", 1), ("few_shot", shots))]
    for column, count, seed in fits:
        generator = np.random.default_rng(seed)
        rows = np.concatenate([generator.permutation(class_rows)[:count] for class_rows in candidates.values()])
        examples = dataset.get_texts(rows), np.repeat(list(candidates), count).tolist()
        classifier.fit(*examples, steps=0, descriptions=names)
        encoded = encoded or encode_texts(classifier.get_state().model.method, test_texts)
        accuracies.setdefault(column, []).append(_score_encoded(classifier, encoded, test_labels))
        if fine_tune and column == "few_shot":
            accuracy = classifier.fit(*examples, descriptions=names).score(test_texts, test_labels)
            accuracies.setdefault("fine_tuned", []).append(accuracy)
    result = {"classes": len(candidates), "shots": shots, "test_rows": len(test_labels)}
    log.info("Scored %s.", name)
    return result | {column: mean(values) for column, values in accuracies.items()}


def evaluate_suite(
    classifier: Classifier, datasets: Mapping[str, Dataset], seeds: range, fine_tune: bool
) -> dict[str, Any]:
    """Return each dataset's mean accuracies over the example draws of `seeds`, and the means over datasets.

    The encoder is frozen. `fine_tune` also scores the default fit of the few-shot examples.
    """
    splits = {name: split_rows(name, dataset) for name, dataset in datasets.items()}  # raises before any encoding
    results = {
        name: _evaluate_dataset(classifier, name, dataset, splits[name], seeds, fine_tune)
        for name, dataset in datasets.items()
    }
    columns = {column: [result[column] for result in results.values() if column in result] for column in _COLUMNS}
    means = {column: mean(values) for column, values in columns.items() if values}
    return {"accuracy": means["few_shot"], "draws": len(seeds), "mean": means, "datasets": results}


def format_suite_report(result: Mapping[str, Any]) -> str:
    """Return the result of `evaluate_suite` as a table."""
    rows = [*result["datasets"].items(), (f"Mean, {result['draws']} draws", result["mean"])]
    width, columns = max(len(name) for name, _ in rows), result["mean"]
    lines = [" " * width + "".join(f"{title:>12}" for title in ("Classes", "Shots", *map(_COLUMNS.get, columns)))]
    for name, row in rows:
        cells = [
            row.get("classes", ""),
            row.get("shots", ""),
            *(f"{row[key]:.1%}" if key in row else "" for key in columns),
        ]
        lines.append(name.ljust(width) + "".join(f"{cell:>12}" for cell in cells))
    return "\n".join(lines)
