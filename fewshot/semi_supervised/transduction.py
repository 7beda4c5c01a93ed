"""Transductive scoring: an episode's queries, without their labels, move the prototypes by soft k-means."""

from torch import Tensor
from torch.nn.functional import normalize

from fewshot.methods.heads import LinearHead

_ITERATIONS = 8
_PROTOTYPE_WEIGHT = 2.0  # in queries
_SCALE = 16.0
_HEAD_WEIGHT = 0.2  # of the method's own logits in the result
_ASSIGNMENT_SCALE = 0.5


def compute_transductive_logits(head: LinearHead, features: Tensor, query_mask: Tensor) -> Tensor:
    """Map `features` [E, Q, F] to logits [E, Q, N]. `query_mask` is false for padding. No class balance is assumed."""
    weights = query_mask[..., None].to(features.dtype)
    queries = normalize(features - (weights * features).sum(1, keepdim=True) / weights.sum(1, keepdim=True), dim=-1)
    prototypes = normalize(head.weights - head.weights.mean(1, keepdim=True), dim=-1)
    logits = head_logits = head(features)
    for _ in range(_ITERATIONS):
        assignments = (_ASSIGNMENT_SCALE * logits).softmax(-1) * weights
        centres = normalize(assignments.mT @ queries + _PROTOTYPE_WEIGHT * prototypes, dim=-1)
        logits = (_SCALE * queries @ centres.mT).lerp(head_logits, _HEAD_WEIGHT)
    return logits
