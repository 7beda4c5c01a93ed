"""Linear heads over an episode's classes, and the inner loop that adapts them."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class LinearHead:
    weights: Tensor  # [E, N, F]
    bias: Tensor  # [E, N]

    def __call__(self, features: Tensor) -> Tensor:
        """[E, Q, F] -> logits [E, Q, N]."""
        return torch.baddbmm(self.bias[:, None], features, self.weights.mT)


def count_by_class(labels: Tensor, ways: int) -> Tensor:
    """Return the number of `labels` [E, S] of each class, [E, N]."""
    ones = torch.ones(labels.shape, device=labels.device)
    return ones.new_zeros(len(labels), ways).scatter_add(1, labels, ones)


def compute_class_means(vectors: Tensor, labels: Tensor, ways: int, weights: Tensor | None = None) -> Tensor:
    """Average `vectors` [E, S, D] by class, with `weights` [E, S]. Returns [E, N, D], zero for an empty class."""
    if weights is not None:
        mean_weights = compute_class_means(weights[..., None], labels, ways)[..., 0]
        vectors = vectors * (weights / mean_weights.gather(1, labels))[..., None]
    sums = vectors.new_zeros(len(vectors), ways, vectors.shape[2])
    sums = sums.scatter_add(1, labels[..., None].expand_as(vectors), vectors)
    return sums / count_by_class(labels, ways).clamp(min=1)[..., None]


def compute_loss_gradient(head: LinearHead, features: Tensor, labels: Tensor, sample_weights: Tensor) -> LinearHead:
    """Return the gradient of the cross-entropy with respect to `head`, with `sample_weights` [E, S]."""
    errors = head(features).softmax(-1)
    errors.scatter_add_(-1, labels[..., None], torch.full_like(errors[..., :1], -1)).mul_(sample_weights[..., None])
    return LinearHead(errors.mT @ features, errors.sum(1))


def run_inner_loop(initial_head: LinearHead, features: Tensor, labels: Tensor, steps: int, lr: float) -> LinearHead:
    """PGCA's Eq. 8: gradient descent on the supports, with equal weight for each class.

    It is first order: outer gradients reach `initial_head` without passing through the `steps`.
    """
    with torch.no_grad():
        counts = count_by_class(labels, initial_head.bias.shape[1])
        sample_weights = 1 / (counts.gather(1, labels) * (counts > 0).sum(1, keepdim=True))
        head = initial_head
        for _ in range(steps):
            gradient = compute_loss_gradient(head, features, labels, sample_weights)
            head = LinearHead(head.weights.sub(gradient.weights, alpha=lr), head.bias.sub(gradient.bias, alpha=lr))
        weight_delta, bias_delta = head.weights - initial_head.weights, head.bias - initial_head.bias
    return LinearHead(initial_head.weights + weight_delta, initial_head.bias + bias_delta)
