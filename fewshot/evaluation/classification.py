"""Scores a classifier on labelled rows: accuracy, macro F1, calibration and a table by class."""

import logging
from collections import Counter
from collections.abc import Iterable
from itertools import batched
from typing import Any

import numpy as np
from sklearn.metrics import accuracy_score, precision_recall_fscore_support

from fewshot.classifier.estimator import Classifier
from fewshot.data.labels import normalize_label
from fewshot.data.texts import normalize_text
from fewshot.errors import UserError, format_list
from fewshot.tables.batches import format_cell
from fewshot.tables.reading import LabelledRow

log = logging.getLogger(__name__)

_BIN_COUNT = 15
_ROW_BATCH_SIZE = 50_000


def evaluate_classifier(classifier: Classifier, rows: Iterable[LabelledRow]) -> dict[str, Any]:
    """Return the metrics on `rows`. `ece` is the expected calibration error, over 15 bins of equal width."""
    examples = classifier.get_state().examples
    example_texts = set(map(normalize_text, examples.texts))
    # A label matches its class in any spelling. A stored classifier may have two that only differ in spelling.
    classes = {format_cell(label).strip() for label in examples.classes}
    spellings = {normalize_label(label): label for label in sorted(classes)}
    confusion_counts = Counter[tuple[str, str]]()  # so that memory does not grow with the rows
    overconfidence, in_scope_count, overlap_count = np.zeros(_BIN_COUNT), 0, 0
    for batch in batched(rows, _ROW_BATCH_SIZE, strict=False):
        for row, prediction in zip(batch, classifier.classify([row.text for row in batch]), strict=True):
            predicted, confidence = format_cell(prediction.label).strip(), prediction.confidence or 0.0
            label = row.label if row.label in classes else spellings.get(normalize_label(row.label), row.label)
            confusion_counts[label, predicted] += 1
            overconfidence[min(int(confidence * _BIN_COUNT), _BIN_COUNT - 1)] += confidence - (predicted == label)
            in_scope_count += prediction.in_scope
            overlap_count += normalize_text(row.text) in example_texts

    y_true, y_pred = ([pair[side] for pair in confusion_counts] for side in (0, 1))
    if classes.isdisjoint(y_true):
        file_labels = format_list(dict.fromkeys(y_true))
        raise UserError(
            f"The classifier knows none of the labels {file_labels}; it has {format_list(sorted(classes))}."
        )
    if unknown_labels := sorted(set(y_true) - classes):
        log.warning("The classifier has no class for %s, so those rows count as errors.", format_list(unknown_labels))
    if overlap_count:
        log.warning("%d of these texts are among the classifier's examples, which inflates the result.", overlap_count)
    labels, counts, row_count = sorted({*y_true, *y_pred}), list(confusion_counts.values()), confusion_counts.total()
    scores = precision_recall_fscore_support(
        y_true, y_pred, labels=labels, average=None, sample_weight=counts, zero_division=0
    )
    return {
        "accuracy": float(accuracy_score(y_true, y_pred, sample_weight=counts)),
        "macro_f1": float(scores[2].mean()),
        "ece": float(abs(overconfidence).sum()) / row_count,
        "in_scope": in_scope_count / row_count,
        "rows": row_count,
        "classes": {
            label: {"precision": float(precision), "recall": float(recall), "f1": float(f1), "rows": round(support)}
            for label, precision, recall, f1, support in zip(labels, *scores, strict=True)
        },
    }


def format_classification_report(result: dict[str, Any]) -> str:
    """Format the `result` of `evaluate_classifier` as a table."""
    width = max(map(len, ["class", *result["classes"]]))
    row = "{label:{width}}  {precision:9.1%}  {recall:6.1%}  {f1:6.1%}  {rows:6}"
    rows = [row.format(label=label, width=width, **scores) for label, scores in result["classes"].items()]
    summary = (
        "Accuracy: {accuracy:.1%}, macro F1: {macro_f1:.1%}, calibration error: {ece:.3f}, in scope: {in_scope:.1%} "
        "({rows} rows)"
    )
    return "\n".join([f"{'class':{width}}  precision  recall      F1    rows", *rows, summary.format_map(result)])
