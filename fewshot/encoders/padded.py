"""The fallback path: any other encoder or decoder, run by transformers on padded batches."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fewshot.encoders.base import Encoder, PromptInsertion
from fewshot.encoders.packing import Packing


class PaddedEncoder(Encoder):
    """Wraps `model`. Without `use_embedding_module`, the embedding matrix is indexed directly, as in version 1."""

    def __init__(self, model: Any, max_positions: int, use_embedding_module: bool = True) -> None:
        super().__init__()
        self.use_embedding_module = use_embedding_module
        if getattr(model.config, "use_cache", False):
            model.config.use_cache = False
        if getattr(model, "pooler", None) is not None:
            model.pooler = None  # it would receive no gradient
        self.model = model
        self.width, self.depth = model.config.hidden_size, model.config.num_hidden_layers
        self.max_positions = max_positions

    @classmethod
    def from_architecture(cls, config: dict[str, Any], max_positions: int, use_embedding_module: bool) -> PaddedEncoder:
        """Build an encoder with random weights from the stored transformers `config`."""
        from transformers import AutoConfig, AutoModel

        # These keys could name remote code to download and execute.
        config = {key: value for key, value in config.items() if key != "auto_map" and "_implementation" not in key}
        model = AutoModel.from_config(AutoConfig.for_model(**config), trust_remote_code=False)
        return cls(model, max_positions, use_embedding_module)

    @property
    def word_embeddings(self) -> Tensor:
        return self.model.get_input_embeddings().weight

    @property
    def layers(self) -> list[nn.Module]:
        """The transformer layers. There are fewer than `depth` if weights are shared, as in ALBERT."""
        stacks = [module for module in self.model.modules() if isinstance(module, nn.ModuleList)]
        return [layer for stack in stacks for layer in stack if type(layer).__name__.endswith(("Layer", "Block"))]

    @property
    def config(self) -> dict[str, Any]:
        return self.model.config.to_dict() | {"_name_or_path": ""}

    def embed_tokens(self, ids: Tensor) -> Tensor:
        """The embedding module may do more than a lookup: Gemma's scales its output."""
        return self.model.get_input_embeddings()(ids) if self.use_embedding_module else super().embed_tokens(ids)

    def set_dropout(self, rate: float) -> None:
        for module in self.model.modules():
            if isinstance(module, nn.Dropout):
                module.p = rate

    def freeze(self, embeddings: bool, layer_count: int) -> None:
        self.requires_grad_(True)
        self.word_embeddings.requires_grad_(not embeddings)
        if hasattr(self.model, "embeddings"):
            self.model.embeddings.requires_grad_(not embeddings)
        for layer in self.layers[: layer_count * len(self.layers) // self.depth]:
            layer.requires_grad_(False)

    def _run_model(self, inputs: Tensor, packing: Packing, hook: Callable[[Tensor], Tensor | None] | None) -> Tensor:
        """[tokens, E] -> [tokens, H]. `hook` receives the last layer's input [tokens, H], and may replace it."""
        call_count, thread_id = 0, threading.get_ident()

        def intercept_input(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
            nonlocal call_count
            if hook is None or threading.get_ident() != thread_id:  # threads share the layers and their hooks
                return None
            call_count += 1
            states = hook(packing.unpad_states(arguments[0])) if call_count == self.depth else None
            return None if states is None else (packing.pad_states(states), *arguments[1:])

        use_checkpointing = self.gradient_checkpointing and torch.is_grad_enabled()
        with ExitStack() as stack:
            for layer in self.layers if hook or use_checkpointing else []:
                stack.enter_context(layer.register_forward_pre_hook(intercept_input))
                if use_checkpointing:  # transformers' checkpointing requires training mode, and would rerun the hooks
                    vars(layer)["forward"] = partial(checkpoint, layer.forward, use_reentrant=False)
                    stack.callback(vars(layer).pop, "forward")
            attention_mask = packing.to_device(packing.attention_mask.astype(np.int64))
            output = self.model(inputs_embeds=packing.pad_states(inputs), attention_mask=attention_mask)
        return packing.unpad_states(output.last_hidden_state)

    def _encode(
        self,
        inputs: Tensor,
        packing: Packing,
        pooling_indices: np.ndarray | None,
        prompt_insertion: PromptInsertion | None,
    ) -> Tensor:
        last_layer_inputs: list[Tensor] = []
        states = self._run_model(inputs, packing, last_layer_inputs.append if prompt_insertion else None)
        if prompt_insertion:
            first = len(packing.lengths) - prompt_insertion.sequence_count
            start, prompted = packing.starts[first], Packing(packing.lengths[first:], packing.device)
            indices = None if pooling_indices is None else pooling_indices[first:]
            hidden, extended, new_indices = prompt_insertion.insert_prompts(
                last_layer_inputs[0][start:], prompted, indices
            )
            # A second pass, over zeros of the extended lengths, makes the model build their masks and position ids.
            outputs = self._run_model(inputs.new_zeros(len(hidden), inputs.shape[1]), extended, lambda _: hidden)
            output_indices = packing.to_device(np.arange(start, len(states)))
            states = states.index_copy(0, output_indices, outputs[packing.to_device(new_indices)])
        return states if pooling_indices is None else packing.pool_states(states, pooling_indices)
