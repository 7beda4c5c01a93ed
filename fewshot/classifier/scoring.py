"""Maps vectors to class logits, and to a scope score: the similarity to the nearest class."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fewshot.classifier.encoding import EncodedExamples
from fewshot.classifier.logistic_head import fit_logistic_head
from fewshot.classifier.windows import Windows
from fewshot.methods.base import ClassState, Method, SupportSet
from fewshot.methods.heads import LinearHead, compute_class_means, count_by_class

_NAME_WEIGHT = 2.0  # in examples
_CENTROID_WEIGHT = 14.0  # in examples, for all of a class's centroids together
# A text is less similar to one name or example than to the mean of many, so a class of n supports would seldom win.
# Its bias is this value ÷ n of the mean margin.
_SMALL_CLASS_BIAS = 0.25
# Inverse temperatures of the attention over a long text's windows, with long examples and with short ones.
_LONG_EXAMPLE_ATTENTION_SCALE, _SHORT_EXAMPLE_ATTENTION_SCALE = 4.0, 15.0

# The method's head, which meta-training and `evaluate` use, or that head after logistic regression.
HeadType = Literal["episodic", "refined"]


@dataclass(frozen=True)
class Scorer:
    state: ClassState  # the method's, with its head refined or not
    scope_head: LinearHead  # over unit vectors: the cosine to each class's mean
    boilerplate: Tensor  # [B, D]
    window_attention: Tensor  # [N, D]

    @classmethod
    @torch.no_grad()
    def fit(cls, method: Method, encoded: EncodedExamples, head_type: HeadType) -> Scorer:
        """Fit on the examples, class names and centroids in `encoded`."""
        ways, has_name, centroid_targets = len(encoded.has_name), encoded.has_name, encoded.centroid_targets
        # The episodic head reads names separately, so only a class with no example needs its name as a support.
        has_examples = count_by_class(encoded.targets[None], ways)[0] > 0
        name_targets = (has_name if head_type == "refined" else has_name & ~has_examples).nonzero()[:, 0]
        vectors = torch.cat([encoded.vectors, encoded.names_as_texts[name_targets], encoded.centroids])[None]
        targets = torch.cat([encoded.targets, name_targets, centroid_targets])[None]
        weights = torch.cat([encoded.sample_weights, vectors.new_ones(len(name_targets) + len(centroid_targets))])[None]
        state = method.build_class_state(SupportSet(encoded.names[None], has_name[None], vectors, targets, weights))
        features = torch.cat([method.extract_features(state, batch) for batch in vectors.split(4096, 1)], 1)

        head = state.head
        if head_type == "refined":
            centroid_weights = _CENTROID_WEIGHT / count_by_class(centroid_targets[None], ways)[0, centroid_targets]
            name_weights = vectors.new_full((len(name_targets),), _NAME_WEIGHT)
            balanced = torch.cat([torch.ones_like(encoded.sample_weights), name_weights, centroid_weights])[None]
            class_totals = balanced.new_zeros(1, ways).scatter_add(1, targets, balanced)
            balanced *= class_totals.mean() / class_totals.gather(1, targets)
            head = fit_logistic_head(head, features, targets, balanced * weights)

        bias_factors = _SMALL_CLASS_BIAS / count_by_class(targets, ways)
        logit_margin = _compute_margin(state.head.weights, compute_class_means(features, targets, ways))
        means = compute_class_means(normalize(vectors, dim=-1), targets, ways, weights)
        directions = normalize(means, dim=-1)
        return cls(
            ClassState(LinearHead(head.weights, head.bias + bias_factors * logit_margin), state.context),
            LinearHead(directions, bias_factors * _compute_margin(directions, means)),
            encoded.boilerplate,
            _build_window_attention(directions, encoded),
        )

    def __call__(self, method: Method, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """[Q, D] -> logits [Q, N] and scope scores [Q]."""
        return method.score(self.state, vectors[None])[0], self.compute_class_scope_scores(vectors).amax(-1)

    def compute_class_scope_scores(self, vectors: Tensor) -> Tensor:
        """[Q, D] -> [Q, N]."""
        return self.scope_head(normalize(vectors, dim=-1)[None])[0]

    def add_biases(self, logit_biases: Tensor, scope_biases: Tensor) -> Scorer:
        """Return a copy with `logit_biases` [N] and `scope_biases` [N] added to its heads."""
        head, scope_head = self.state.head, self.scope_head
        state = replace(self.state, head=LinearHead(head.weights, head.bias + logit_biases.to(head.bias)))
        scope_head = LinearHead(scope_head.weights, scope_head.bias + scope_biases.to(head.bias))
        return replace(self, state=state, scope_head=scope_head)

    def pool_windows(self, vectors: Tensor, windows: Windows) -> Tensor:
        """Return the vectors to score: `vectors` [Q, D], with each long text's made from its relevant `windows`."""
        return windows.pool(vectors, self.boilerplate, self.window_attention)


def _build_window_attention(directions: Tensor, encoded: EncodedExamples) -> Tensor:
    """[1, N, D] -> [N, D]. Short examples favour the closest sentence, and long ones a broad mean."""
    scaled = directions[0] / _compute_margin(directions, directions).clamp(min=1e-6)  # for any range of cosines
    if 2 * len(encoded.windows.text_indices.unique()) > len(encoded.vectors):
        return _LONG_EXAMPLE_ATTENTION_SCALE * (scaled - scaled.mean(0))
    return _SHORT_EXAMPLE_ATTENTION_SCALE * scaled


def _compute_margin(weights: Tensor, means: Tensor) -> Tensor:
    """Return how much higher a class's mean scores with its `weights` than with the average weights. [1, N, F] each."""
    return ((weights - weights.mean(1)) * means).sum(-1).mean()
