"""The prototypical network (Snell et al. 2017): a query belongs to the nearest class mean."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from fewshot.encoders.backbone import Backbone
from fewshot.encoders.base import PromptInsertion
from fewshot.encoders.sentence_head import pool_states
from fewshot.methods.base import ClassState, EpisodeBatch, Method, SupportSet
from fewshot.methods.heads import LinearHead, compute_class_means

if TYPE_CHECKING:
    from fewshot.methods.proto.config import ProtoConfig


class Proto(Method):
    config: ProtoConfig

    def __init__(self, config: ProtoConfig, backbone: Backbone) -> None:
        super().__init__(config, backbone)
        # The encoder's layers after pooling expect its own pooling.
        self.sentence_head = backbone.sentence_head if config.pooling == "auto" else None

    @property
    def pooling(self) -> Literal["mean", "first"]:
        return self.backbone.origin.pooling if self.config.pooling == "auto" else self.config.pooling

    def get_trained_backbone(self) -> Backbone:
        origin = replace(self.backbone.origin, pooling=self.pooling)
        return replace(self.backbone, origin=origin, sentence_head=self.sentence_head)

    def _encode(self, sequences: Sequence[np.ndarray], prompt_insertion: PromptInsertion | None = None) -> Tensor:
        head = self.sentence_head
        if not sequences:
            return self.encoder.word_embeddings.new_zeros(0, head.output_width if head else self.encoder.width)
        pooling_indices = np.zeros(len(sequences), dtype=np.int64) if self.pooling == "first" and not head else None
        vectors = self.encoder(sequences, pooling_indices, prompt_insertion=prompt_insertion, head=head)
        return normalize(vectors, dim=-1) if self.config.distance == "cosine" else vectors

    def pool_padded(self, states: Tensor, lengths: Tensor) -> Tensor:
        if self.sentence_head:
            vectors = self.sentence_head(states, lengths)
        else:
            mask = torch.arange(states.shape[1]) < lengths[:, None]
            vectors = pool_states(states, mask, "cls" if self.pooling == "first" else "mean")
        return normalize(vectors, dim=-1) if self.config.distance == "cosine" else vectors

    def embed(self, texts: Sequence[np.ndarray], names: Sequence[np.ndarray] = ()) -> tuple[Tensor, Tensor]:
        vectors = self._encode(texts)
        return vectors, vectors.new_zeros(len(names), vectors.shape[1])

    def compute_prototypes(self, support_set: SupportSet) -> Tensor:
        """Return the prototypes of `support_set`, [E, N, D]."""
        return compute_class_means(
            support_set.supports, support_set.labels, support_set.has_name.shape[1], support_set.sample_weights
        )

    def build_head(self, prototypes: Tensor) -> LinearHead:
        """Return the head whose logits are the similarities to `prototypes`."""
        if self.config.distance == "cosine":
            weights = self.config.scale * normalize(prototypes, dim=-1)
            return LinearHead(weights, weights.new_zeros(weights.shape[:2]))
        # −|x − p|² = 2 x·p − |p|² − |x|², and the last term is the same for every class.
        return LinearHead(2 * prototypes, -prototypes.square().sum(-1))

    def build_class_state(self, support_set: SupportSet) -> ClassState:
        return ClassState(self.build_head(self.compute_prototypes(support_set)))

    def compute_losses(self, episodes: EpisodeBatch) -> dict[str, Tensor]:
        logits = self.score(self.build_class_state(episodes.support_set), episodes.queries)
        return {
            "loss/total": episodes.compute_cross_entropy(logits),
            "accuracy/train": episodes.compute_accuracy(logits),
        }
