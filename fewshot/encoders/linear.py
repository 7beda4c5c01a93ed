"""A linear layer that selects the fastest matrix multiplication kernel that PyTorch has for the device."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

# PyTorch dispatches fp32 matmuls to MKL, which does not use AVX-512 on AMD processors. oneDNN does.
_CPU_CAPABILITY = torch.backends.cpu.get_cpu_capability()
HAS_ONEDNN = torch.backends.mkldnn.is_available() and _CPU_CAPABILITY in ("AVX2", "AVX512")
_MAX_SMALL_BATCH_TOKENS = 48

# oneDNN compiles kernels for each token count. Its default cache of 1,024 retains 1 GB of fragmented heap.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
os.environ.setdefault("LRU_CACHE_CAPACITY", "128")

type _Kernel = Callable[[Tensor], Tensor]


def _matmul_onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """inputs @ weight.T + bias. `weight` may be a transposed view; transposed `inputs` are copied."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def matmul_transposed(inputs: Tensor, weight: Tensor) -> Tensor:
    """Return `inputs @ weight.T`, on any device. Not differentiable."""
    use_onednn = HAS_ONEDNN and _CPU_CAPABILITY == "AVX512" and inputs.is_cpu and inputs.dtype == torch.float32
    return _matmul_onednn(inputs, weight) if use_onednn else inputs @ weight.T


def _compute_weight_gradient(gradient: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
    """gradient.T @ inputs, in the memory layout of `weight`."""
    return _matmul_onednn(gradient.T, inputs.T) if weight.is_contiguous() else _matmul_onednn(inputs.T, gradient.T).T


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(inputs if weight.requires_grad else None, weight)
        return _matmul_onednn(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        gradient = gradients[0].contiguous()  # [tokens, outputs]
        needs_input_gradient, needs_weight_gradient, needs_bias_gradient = context.needs_input_grad
        return (
            _matmul_onednn(gradient, weight.T) if needs_input_gradient else None,
            _compute_weight_gradient(gradient, inputs, weight) if needs_weight_gradient else None,
            gradient.sum(0) if needs_bias_gradient else None,
        )


def _compute_absmax(matrix: Tensor) -> Tensor:
    """[rows, columns] -> [rows, 1]."""
    return torch.maximum(matrix.amax(1, keepdim=True), matrix.amin(1, keepdim=True).neg_()).clamp_(min=1e-12)


def _build_int8_kernel(weight: Tensor, bias: Tensor) -> _Kernel:
    """Scales are per token and per output channel, so a token's quantization is independent of the batch."""
    scales = _compute_absmax(weight) / 63  # 7 bits: without VNNI, the sum of two products must fit in 16 bits
    packed_weight = torch.ops.onednn.qlinear_prepack((weight / scales).round_().to(torch.int8).contiguous(), None)
    weight_scales, zero_points = scales[:, 0], torch.zeros(len(weight), dtype=torch.int64)
    offset = torch.tensor(128.5)  # the zero point, plus 0.5 so that the truncating cast rounds

    def run_kernel(inputs: Tensor) -> Tensor:
        input_scales = _compute_absmax(inputs).div_(127)  # [tokens, 1]
        quantized = torch.addcdiv(offset, inputs, input_scales).to(torch.uint8)
        outputs = torch.ops.onednn.qlinear_pointwise(
            quantized, 1.0, 128, packed_weight, weight_scales, zero_points, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return torch.addcmul(bias, outputs, input_scales, out=outputs)

    return run_kernel


def _build_small_batch_kernel(weight: Tensor, bias: Tensor) -> _Kernel:
    """Reorder `weight` into oneDNN's layout once. For a small batch, that costs as much as the matmul."""
    reordered_weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _MAX_SMALL_BATCH_TOKENS)
    return lambda inputs: _matmul_onednn(inputs, reordered_weight, bias)


class Linear(nn.Module):
    """[tokens, input_width] -> [tokens, output_width]. Parameters are uninitialized until a state dict is loaded."""

    int8 = False  # applies only while gradients are disabled
    _cached_kernel: tuple[tuple[Any, ...], _Kernel] | None = None

    def __init__(self, input_width: int, output_width: int) -> None:
        super().__init__()
        # The smaller dimension comes first in memory, so that the weight gradient copies only the narrow activations.
        weight = torch.empty(sorted([input_width, output_width]))
        self.weight = nn.Parameter(weight.T if input_width < output_width else weight)
        self.bias = nn.Parameter(torch.empty(output_width))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cached_kernel": None}  # oneDNN's packed weights cannot be copied or pickled

    def _get_inference_kernel(self) -> _Kernel:
        weight, build_kernel = self.weight, _build_int8_kernel if self.int8 else _build_small_batch_kernel
        cache_key = build_kernel, weight.data_ptr(), weight._version
        if self._cached_kernel is None or self._cached_kernel[0] != cache_key:
            self._cached_kernel = cache_key, build_kernel(weight, self.bias)
        return self._cached_kernel[1]

    def forward(self, inputs: Tensor) -> Tensor:
        is_grad_enabled = torch.is_grad_enabled()
        if is_grad_enabled and self._cached_kernel:
            self._cached_kernel = None  # the fused optimizer updates a weight without incrementing `_version`
        if HAS_ONEDNN and inputs.is_cpu and inputs.dtype == torch.float32 and not torch.is_autocast_enabled("cpu"):
            if not is_grad_enabled and (self.int8 or len(inputs) <= _MAX_SMALL_BATCH_TOKENS):
                return self._get_inference_kernel()(inputs)
            if _CPU_CAPABILITY == "AVX512":
                return (_OneDnnLinear.apply if is_grad_enabled else _matmul_onednn)(inputs, self.weight, self.bias)
        return nn.functional.linear(inputs, self.weight, self.bias)
