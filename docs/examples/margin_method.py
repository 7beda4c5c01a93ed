"""A custom method: the prototypical network with an additive margin in its loss."""

import torch
from pydantic import Field
from torch import Tensor

from fewshot.methods.base import EpisodeBatch
from fewshot.methods.proto.config import ProtoConfig
from fewshot.methods.proto.model import Proto


class MarginConfig(ProtoConfig):
    parts = ("margin",)

    margin: float = Field(2.0, ge=0)
    """Subtracted from the true class's logit during training."""


class MarginProto(Proto):
    config_class = MarginConfig
    config: MarginConfig

    def compute_losses(self, episodes: EpisodeBatch) -> dict[str, Tensor]:
        logits = self.score(self.build_class_state(episodes.support_set), episodes.queries)  # [E, Q, N]
        is_true_class = episodes.labels[..., None] == torch.arange(logits.shape[-1], device=logits.device)
        margin = self.config.margin if self.config.is_enabled("margin") else 0.0
        return {
            "loss/total": episodes.compute_cross_entropy(logits - margin * is_true_class),
            "accuracy/train": episodes.compute_accuracy(logits),
        }
