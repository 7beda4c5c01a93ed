"""SELP (Liang et al. 2024): prompted label names calibrate the class prototypes. Equation numbers are the paper's."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from fewshot.encoders.backbone import Backbone
from fewshot.encoders.base import PromptInsertion
from fewshot.encoders.padded import PaddedEncoder
from fewshot.errors import UserError
from fewshot.methods.base import EpisodeBatch, SupportSet
from fewshot.methods.heads import count_by_class
from fewshot.methods.proto.model import Proto

if TYPE_CHECKING:
    from fewshot.methods.selp.config import SelpConfig


class PromptPool(nn.Module):
    def __init__(self, prompts: int, length: int, width: int) -> None:
        super().__init__()
        self.values = nn.Parameter(0.02 * torch.randn(prompts, length, width))  # Eq. 1
        self.keys = nn.Parameter(0.02 * torch.randn(prompts, width))  # Eq. 2

    def forward(self, names: Tensor) -> Tensor:
        """Eq. 3 and 4, with a softmax of cosines: [N, H] -> [N, L, H]."""
        weights = (normalize(names, dim=-1) @ normalize(self.keys, dim=-1).T).softmax(-1)
        return torch.einsum("nt,tlh->nlh", weights, self.values)


class Selp(Proto):
    config: SelpConfig

    def __init__(self, config: SelpConfig, backbone: Backbone) -> None:
        super().__init__(config, backbone)
        self.pool = None
        if config.is_enabled("labels") and config.is_enabled("prompt-pool"):
            if isinstance(self.encoder, PaddedEncoder) and not self.encoder.layers:
                raise UserError(f"Cannot find the last layer of {backbone.origin.name}. Pass --without prompt-pool.")
            self.pool = PromptPool(config.prompts, config.prompt_length, self.encoder.width)
        # Eq. 8's W and b, as the one scale that does not depend on the order of the classes.
        scale = config.scale if config.distance == "cosine" else self.encoder.width**-0.5
        has_distribution = config.is_enabled("label-distribution")
        self.log_name_scale = nn.Parameter(torch.tensor(scale).log()) if has_distribution else None
        is_learnt = config.is_enabled("center-loss") and config.center_weight == "learnt"
        self.log_sigmas = nn.Parameter(torch.zeros(2)) if is_learnt else None

    def prepare_names(self, names: Sequence[str]) -> list[np.ndarray]:
        max_length = self.encoder.max_positions - self.config.prompt_length
        return self.backbone.tokenizer.encode_sequences(names, min(self.config.max_length, max_length))[0]

    def embed(self, texts: Sequence[np.ndarray], names: Sequence[np.ndarray] = ()) -> tuple[Tensor, Tensor]:
        if not (names and self.config.is_enabled("labels")):
            return super().embed(texts, names)
        vectors = self._encode([*texts, *names], PromptInsertion(len(names), self.pool) if self.pool else None)
        return vectors[: len(texts)], vectors[len(texts) :]

    def compute_prototypes(self, support_set: SupportSet) -> Tensor:
        means = super().compute_prototypes(support_set)  # Eq. 5
        if not self.config.is_enabled("labels"):
            return means
        counts = count_by_class(support_set.labels, means.shape[1])
        alpha = self.config.alpha
        # With alpha_by_shots, the name counts as (1 − α) / α examples.
        example_weight = alpha * (counts.clamp(min=1) if self.config.alpha_by_shots else torch.ones_like(counts))
        mean_weight = torch.where(
            support_set.has_name, example_weight / (example_weight + 1 - alpha) * (counts > 0), 1
        )[..., None]
        return mean_weight * means + (1 - mean_weight) * support_set.names  # Eq. 6

    def _compute_label_distribution_loss(
        self, episodes: EpisodeBatch, prototypes: Tensor, logits: Tensor, scale: Tensor
    ) -> Tensor:
        has_name = episodes.support_set.has_name[..., None] & self.config.is_enabled("labels")
        names = torch.where(has_name, episodes.support_set.names, prototypes)
        similarity = (scale * episodes.queries @ names.mT).softmax(-1)  # Eq. 8, [E, Q, N]
        one_hot = episodes.labels[..., None] == torch.arange(logits.shape[-1], device=logits.device)
        simulated = (self.config.beta * one_hot + similarity).log_softmax(-1)  # Eq. 9
        return episodes.average_queries((simulated.exp() * (simulated - logits.log_softmax(-1))).sum(-1))  # Eq. 12

    def compute_losses(self, episodes: EpisodeBatch) -> dict[str, Tensor]:
        prototypes = self.compute_prototypes(episodes.support_set)
        logits = self.build_head(prototypes)(episodes.queries)  # Eq. 10
        metrics = {"accuracy/train": episodes.compute_accuracy(logits)}
        if self.log_name_scale is None:
            total = metrics["loss/cross_entropy"] = episodes.compute_cross_entropy(logits)
        else:
            total = self._compute_label_distribution_loss(episodes, prototypes, logits, self.log_name_scale.exp())
            metrics["loss/label_distribution"] = total
        if self.config.is_enabled("center-loss"):
            true_prototypes = prototypes.take_along_dim(episodes.labels.clamp(min=0)[..., None], 1)
            center = metrics["loss/center"] = (
                episodes.average_queries((episodes.queries - true_prototypes).norm(dim=-1)) / 2
            )  # Eq. 7
            if self.log_sigmas is None:
                total = total + float(self.config.center_weight) * center
            else:  # Eq. 13
                total = (torch.stack([center, total]) * (-2 * self.log_sigmas).exp() / 2 + self.log_sigmas).sum()
        return metrics | {"loss/total": total}
