"""The encoder interface that the methods use."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fewshot.encoders.packing import Packing


@dataclass(frozen=True)
class PromptInsertion:
    """Prompt vectors to insert after the first token of the last `sequence_count` sequences, before the last layer."""

    sequence_count: int
    build_prompts: Callable[[Tensor], Tensor]  # pooled states [sequence_count, H] -> [sequence_count, length, H]

    def insert_prompts(
        self, states: Tensor, packing: Packing, pooling_indices: np.ndarray | None
    ) -> tuple[Tensor, Packing, np.ndarray]:
        """Return `states` [tokens, H] with the prompts inserted, their packing, and each original token's new index."""
        first = len(packing.lengths) - self.sequence_count
        prompted = Packing(packing.lengths[first:], packing.device)
        indices = None if pooling_indices is None else pooling_indices[first:]
        prompts = self.build_prompts(prompted.pool_states(states[packing.starts[first] :], indices))
        prompt_lengths = np.where(np.arange(len(packing.lengths)) >= first, prompts.shape[1], 0)
        extended = Packing(packing.lengths + prompt_lengths, packing.device)
        is_prompt = (extended.positions >= 1) & (extended.positions <= prompt_lengths[extended.sequence_ids])
        order = np.where(is_prompt, len(states) + is_prompt.cumsum(), (~is_prompt).cumsum()) - 1
        states = torch.cat([states, prompts.flatten(0, 1).to(states.dtype)]).index_select(0, packing.to_device(order))
        return states, extended, np.flatnonzero(~is_prompt)


class Encoder(nn.Module, ABC):
    width: int  # the hidden size, H
    depth: int  # the layer count
    max_positions: int
    bf16 = False
    gradient_checkpointing = False  # save only each layer's input for the backward pass, where supported

    @property
    @abstractmethod
    def word_embeddings(self) -> Tensor:
        """The input embeddings, [vocabulary, E]."""

    @property
    def device(self) -> torch.device:
        return self.word_embeddings.device

    def embed_tokens(self, ids: Tensor) -> Tensor:
        """Return the input embeddings of the token `ids`: [...] -> [..., E]."""
        return nn.functional.embedding(ids, self.word_embeddings)

    @abstractmethod
    def set_dropout(self, rate: float) -> None: ...

    @abstractmethod
    def freeze(self, embeddings: bool, layer_count: int) -> None:
        """Disable gradients for the lowest `layer_count` layers and, if `embeddings`, for the embeddings."""

    def set_cuda_graphs(self, enabled: bool) -> bool:
        """Set whether training uses CUDA graphs, where supported, and return the previous state.

        While they are `enabled`, the parameters' storage and `requires_grad` must not change.
        """
        return False

    @abstractmethod
    def _encode(
        self,
        inputs: Tensor,
        packing: Packing,
        pooling_indices: np.ndarray | None,
        prompt_insertion: PromptInsertion | None,
    ) -> Tensor:
        """[tokens, E] -> the states at `pooling_indices` [sequences, H], or else all states [tokens, H]."""

    def forward(
        self,
        sequences: Sequence[np.ndarray],
        pooling_indices: np.ndarray | None = None,
        soft_tokens: Tensor | None = None,
        prompt_insertion: PromptInsertion | None = None,
        head: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Return [sequences, H]: each sequence's state at `pooling_indices`, or its mean without the inserted prompt.

        Token id -1 - i selects row i of `soft_tokens`. `head(padded_states, lengths)` replaces the mean.
        """
        packing = Packing(np.array([len(ids) for ids in sequences]), self.device)
        ids = np.concatenate(sequences).astype(np.int64)
        embeddings = self.embed_tokens(packing.to_device(ids.clip(min=0)))
        if soft_tokens is not None:
            soft_indices = np.flatnonzero(ids < 0)
            soft_embeddings = soft_tokens[packing.to_device(-1 - ids[soft_indices])]
            embeddings = embeddings.index_copy(0, packing.to_device(soft_indices), soft_embeddings)
        with torch.autocast(self.device.type, torch.bfloat16) if self.bf16 else nullcontext():
            states = self._encode(embeddings, packing, pooling_indices, prompt_insertion).float()
        if pooling_indices is not None:
            return states
        if head:
            return head(packing.pad_states(states), packing.to_device(packing.lengths))
        return packing.pool_states(states)
