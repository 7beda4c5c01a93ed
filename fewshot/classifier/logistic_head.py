"""Multinomial logistic regression that is regularized towards an initial head, not towards zero."""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from fewshot.methods.heads import LinearHead, compute_loss_gradient

L2_PENALTY = 0.012  # for examples of weight 1 and standardized features
_MAX_ITERATIONS = 100
_TOLERANCE = 3e-3  # relative to the first gradient's norm
_MAX_BATCH_LOGITS = 1 << 21
_HISTORY_SIZE = 6


def fit_logistic_head(initial: LinearHead, features: Tensor, targets: Tensor, sample_weights: Tensor) -> LinearHead:
    """Minimize Σ weight × cross-entropy + L2_PENALTY / 2 × |head − initial|² on `features` [1, S, F].

    The penalty applies to standardized features, so one value suits every method and encoder.
    """
    mean = (sample_weights[..., None] * features).sum(1, keepdim=True) / sample_weights.sum()
    std = ((sample_weights * (features - mean).square().sum(-1)).sum() / sample_weights.sum()).sqrt().clamp(min=1e-3)
    weights, bias = initial.weights * std, initial(mean)[:, 0]
    batch_size = max(1, _MAX_BATCH_LOGITS // bias.shape[1])
    columns = (column.split(batch_size, 1) for column in ((features - mean) / std, targets, sample_weights))
    batches = list(zip(*columns, strict=True))

    def build_head(delta: Tensor) -> LinearHead:
        return LinearHead(weights + delta[..., :-1], bias + delta[..., -1])

    def compute_gradient(delta: Tensor) -> Tensor:
        head, total = build_head(delta), L2_PENALTY * delta
        for batch in batches:
            gradient = compute_loss_gradient(head, *batch)
            total[..., :-1] += gradient.weights
            total[..., -1] += gradient.bias
        return total

    best = build_head(_minimize_lbfgs(compute_gradient, weights.new_zeros(*bias.shape, weights.shape[2] + 1)))
    return LinearHead(best.weights / std, best.bias - (best.weights * mean).sum(-1) / std)


def _minimize_lbfgs(compute_gradient: Callable[[Tensor], Tensor], point: Tensor) -> Tensor:
    """L-BFGS for a convex function, from its gradient alone.

    `add_class` on 150 classes takes 0.18 s, of which this is 0.14 s. SciPy's L-BFGS-B takes 0.25 s there, after an
    import of 0.3 s, and cannot use a GPU. Constructing `torch.optim.LBFGS` imports for 1.2 s.
    """
    history: deque[tuple[Tensor, Tensor, float]] = deque(maxlen=_HISTORY_SIZE)
    gradient = compute_gradient(point)
    squared_tolerance = max(_TOLERANCE**2 * _dot(gradient, gradient), 1e-12)
    for _ in range(_MAX_ITERATIONS):
        if _dot(gradient, gradient) <= squared_tolerance:
            break
        step = -_apply_inverse_hessian(gradient, history)
        for _ in range(20):  # backtrack until the step is not far past the minimum along its line
            next_gradient = compute_gradient(point + step)
            if _dot(next_gradient, step) <= -0.5 * _dot(gradient, step):
                break
            step = step / 2
        gradient_change = next_gradient - gradient
        if (curvature := _dot(step, gradient_change)) > 0:
            history.append((step, gradient_change, curvature))
        point, gradient = point + step, next_gradient
    return point


def _apply_inverse_hessian(gradient: Tensor, history: deque[tuple[Tensor, Tensor, float]]) -> Tensor:
    """The two-loop recursion."""
    direction, alphas = gradient.clone(), []
    for step, gradient_change, curvature in reversed(history):
        alphas.append(_dot(step, direction) / curvature)
        direction.sub_(gradient_change, alpha=alphas[-1])
    if history:
        _, gradient_change, curvature = history[-1]
        direction *= curvature / _dot(gradient_change, gradient_change)
    for (step, gradient_change, curvature), alpha in zip(history, reversed(alphas), strict=True):
        direction.add_(step, alpha=alpha - _dot(gradient_change, direction) / curvature)
    return direction


def _dot(first: Tensor, second: Tensor) -> float:
    return torch.dot(first.flatten(), second.flatten()).item()
