"""Fused AdamW with warm-up, linear decay and clipping. Its state is a flat mapping of named tensors."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from fewshot.methods.base import Method

PRETRAINED_PREFIXES = ("encoder.", "cloze.", "sentence_head.")
_STATE_KEYS = ("exp_avg", "exp_avg_sq", "step")
# BERT's ε. At 1e-8, rounding noise in a gradient that should be zero moves its weight.
_ADAM_OPTIONS: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-6, "amsgrad": False, "maximize": False}


def get_lr_multiplier(step: int, steps: int, warmup: float) -> float:
    """Return the fraction of the peak learning rate after `step` of `steps`, whose first `warmup` fraction rises."""
    warmup_steps = round(warmup * steps)
    return (step + 1) / warmup_steps if step < warmup_steps else (steps - step) / (steps - warmup_steps)


def _get_contiguous_view(tensor: Tensor) -> Tensor:
    """The norm and the fused kernel would each copy a transposed matrix."""
    return tensor.T if tensor.ndim == 2 and not tensor.is_contiguous() else tensor


class Optimizer:
    """PyTorch's functional AdamW. Its class imports the compiler, which adds 1.2 s to each fit and worker start."""

    def __init__(self, method: Method, lr: float, head_lr: float, weight_decay: float, clip: float) -> None:
        self.clip = clip
        self.parameters = {name: value for name, value in method.named_parameters() if value.requires_grad}
        self._groups: dict[tuple[float, float], list[str]] = defaultdict(list)
        self._state: dict[str, Tensor] = {}
        self._operands: dict[str, list[Tensor]] = {}
        for name, parameter in self.parameters.items():
            peak_lr = lr if name.startswith(PRETRAINED_PREFIXES) else head_lr
            self._groups[peak_lr, weight_decay if parameter.ndim > 1 else 0.0].append(name)
            # The fused kernel requires the moments to have their parameter's strides.
            state = torch.zeros_like(parameter), torch.zeros_like(parameter), torch.zeros((), device=parameter.device)
            self._state |= {f"{name}/{key}": tensor for key, tensor in zip(_STATE_KEYS, state, strict=True)}
            self._operands[name] = list(map(_get_contiguous_view, (parameter.detach(), *state)))

    def zero_grad(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    @torch.no_grad()
    def step(self, lr_multiplier: float) -> Tensor:
        """Update the weights at `lr_multiplier` times the peak rates. Return the gradient's norm before clipping."""
        parameters = self.parameters.items()
        gradients = {name: _get_contiguous_view(value.grad) for name, value in parameters if value.grad is not None}
        norm = torch.nn.utils.get_total_norm(gradients.values(), foreach=True)
        grad_scale = (norm / self.clip).clamp(min=1)  # the kernel divides by it, which saves a pass over the gradients
        for (peak_lr, decay), group in self._groups.items():
            names = [name for name in group if name in gradients]
            weights, means, squares, steps = ([self._operands[name][index] for name in names] for index in range(4))
            options: dict[str, Any] = _ADAM_OPTIONS | {"lr": peak_lr * lr_multiplier, "weight_decay": decay}
            grads = [gradients[name] for name in names]
            adamw(weights, grads, means, squares, [], steps, fused=True, grad_scale=grad_scale, **options)
        return norm

    def state_dict(self) -> dict[str, Tensor]:
        return self._state

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, value in state.items():
            self._state[name].copy_(value)
