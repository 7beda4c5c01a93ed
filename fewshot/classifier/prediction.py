"""A classifier's predictions, from one pass through the encoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from fewshot.classifier.examples import Label
from fewshot.classifier.state import ClassifierState
from fewshot.classifier.windows import encode_texts
from fewshot.semi_supervised.neighbours import find_nearest_neighbours


class Neighbour(NamedTuple):
    text: str
    label: Label
    similarity: float  # a cosine


class Prediction(NamedTuple):
    label: Label | None  # None for an empty text
    confidence: float | None
    in_scope: bool
    ranking: list[tuple[Label, float]]  # the most probable classes, with their confidences
    nearest: list[Neighbour]


@dataclass(frozen=True)
class BatchPrediction:
    """An empty text has uniform probabilities. It is out of scope, as is an unreadable one."""

    state: ClassifierState
    probabilities: np.ndarray  # [texts, N]
    in_scope: np.ndarray
    is_empty: np.ndarray
    vectors: Tensor
    truncated_count: int

    def list_predictions(self, top_k: int, nearest: int) -> list[Prediction]:
        """Return each text's prediction, with its `top_k` classes and its `nearest` examples."""
        classes, probabilities = self.state.examples.classes, self.probabilities
        order = probabilities.argmax(1)[:, None] if top_k == 1 else np.argsort(-probabilities, kind="stable")[:, :top_k]
        rows = zip(order.tolist(), np.take_along_axis(probabilities, order, 1).tolist(), strict=True)
        rankings = [[(classes[target], confidence) for target, confidence in zip(*row, strict=True)] for row in rows]
        columns = self.is_empty, self.in_scope.tolist(), rankings, self._find_neighbours(nearest)
        return [
            Prediction(None, None, False, [], []) if is_empty else Prediction(*ranking[0], in_scope, ranking, examples)
            for is_empty, in_scope, ranking, examples in zip(*columns, strict=True)
        ]

    def _find_neighbours(self, count: int) -> list[list[Neighbour]]:
        texts, labels = self.state.examples.texts, self.state.examples.labels
        if not (count and texts):
            return [[] for _ in self.is_empty]
        cosines, indices = find_nearest_neighbours(self.vectors, normalize(self.state.encoded.vectors, dim=-1), count)
        return [
            [Neighbour(texts[index], labels[index], cosine) for index, cosine in zip(*row, strict=True)]
            for row in zip(indices.tolist(), cosines.tolist(), strict=True)
        ]


@torch.inference_mode()
def predict_batch(state: ClassifierState, texts: Sequence[str], threshold: float) -> BatchPrediction:
    """Classify `texts`. Those whose scope score is below `threshold` are out of scope."""
    encoded = encode_texts(state.model.method, texts)
    vectors = state.scorer.pool_windows(encoded.vectors, encoded.windows)
    logits, scope_scores = state.scorer(state.model.method, vectors)
    probabilities = (state.calibration.inverse_temperature * logits.cpu().double()).softmax(1).numpy()
    is_empty = np.array([not text for text in texts], dtype=bool)
    probabilities[is_empty] = 1 / probabilities.shape[1]
    in_scope = (scope_scores.cpu().numpy() >= threshold) & encoded.is_readable & ~is_empty
    return BatchPrediction(state, probabilities, in_scope, is_empty, vectors, encoded.truncated_count)
