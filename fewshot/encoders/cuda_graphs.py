"""A module's forward and backward passes as CUDA graphs. On short texts, kernel launches cost more than the kernels."""

from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call


@cache
def _get_capture_stream(device: int) -> torch.cuda.Stream:
    """All captures share one stream, since cuBLAS never frees a stream's workspace."""
    return torch.cuda.Stream(device)


class _Capture:
    """The graphs of both passes for one input shape, and the static tensors that they read and write."""

    def __init__(self, graphs: CudaGraphs, inputs: Sequence[Tensor]) -> None:
        self.inputs = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in inputs]
        # The real parameters' autograd nodes belong to the default stream, which a capture must not use.
        aliases = {name: parameter.detach().requires_grad_() for name, parameter in graphs.parameters.items()}
        leaves = [*aliases.values(), *(tensor for tensor in self.inputs if tensor.requires_grad)]

        def run_forward() -> Tensor:
            with torch.autocast("cuda", torch.bfloat16, torch.is_autocast_enabled("cuda"), cache_enabled=False):
                return functional_call(graphs.module, aliases, tuple(self.inputs))

        def run_backward(output: Tensor) -> list[Tensor | None]:
            with torch.autocast("cuda", enabled=False):
                gradients = torch.autograd.grad(output, leaves, self.output_gradient)
            torch._foreach_copy_(graphs.gradients, gradients[: len(aliases)])
            input_gradients = iter(gradients[len(aliases) :])
            return [next(input_gradients) if tensor.requires_grad else None for tensor in self.inputs]

        # Warm up, since lazy library initialization cannot be captured. This must not advance dropout's RNG state.
        graphs.stream.wait_stream(torch.cuda.current_stream())
        with torch.random.fork_rng([torch.cuda.current_device()]), torch.cuda.stream(graphs.stream):
            output = run_forward()
            self.output_gradient = torch.zeros_like(output)
            run_backward(output)
        torch.cuda.current_stream().wait_stream(graphs.stream)

        self.forward_graph, self.backward_graph = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        # NCCL's watchdog and the checkpoint writer call CUDA from other threads.
        with torch.cuda.graph(self.forward_graph, graphs.pool, graphs.stream, capture_error_mode="thread_local"):
            output = run_forward()
        with torch.cuda.graph(self.backward_graph, graphs.pool, graphs.stream, capture_error_mode="thread_local"):
            self.input_gradients = run_backward(output)
        self.output = output.detach()


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, graphs: CudaGraphs, capture: _Capture, *inputs_and_parameters: Tensor) -> Tensor:
        for static_input, tensor in zip(capture.inputs, inputs_and_parameters, strict=False):
            static_input.copy_(tensor)
        capture.forward_graph.replay()
        graphs.call_count += 1
        context.graphs, context.capture, context.call_count = graphs, capture, graphs.call_count
        return capture.output.detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        graphs, capture = context.graphs, context.capture
        assert context.call_count == graphs.call_count, "a later forward pass has overwritten the saved activations"
        capture.output_gradient.copy_(gradients[0])
        capture.backward_graph.replay()
        # Return copies, since autograd may store a returned tensor as a parameter's gradient.
        input_gradients = [None if gradient is None else gradient.clone() for gradient in capture.input_gradients]
        return None, None, *input_gradients, *torch._foreach_mul(graphs.gradients, 1)


class CudaGraphs:
    """Calls `module`, which must have trainable parameters. All input shapes share one memory pool, so a call's
    backward pass must run, and its output must be consumed, before the next call."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.parameters = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
        self.gradients = [torch.empty_like(parameter) for parameter in self.parameters.values()]
        self.pool, self.stream = torch.cuda.graph_pool_handle(), _get_capture_stream(torch.cuda.current_device())
        self.call_count = 0
        self._captures: dict[Hashable, _Capture] = {}

    def __call__(self, *inputs: Tensor) -> Tensor:
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes not in self._captures:
            self._captures[shapes] = _Capture(self, inputs)
        return _Replay.apply(self, self._captures[shapes], *inputs, *self.parameters.values())
