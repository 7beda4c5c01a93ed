"""PGCA's trainable layers. Equation numbers are the paper's."""

import re
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, normalize, softplus

from fewshot.encoders.backbone import Backbone
from fewshot.methods.base import EpisodeBatch

_LAYER_COUNT = 3
_HIDDEN_WIDTHS = (256, 128)


class Template(nn.Module):
    """Eq. 1: the cloze template around a text. Its words are soft tokens, and are learnt."""

    def __init__(self, pattern: str, backbone: Backbone, max_length: int) -> None:
        super().__init__()
        self.tokenizer = backbone.tokenizer
        special = self.tokenizer.special_ids
        assert special.mask is not None
        ids: list[int] = []
        words: list[int] = []
        for part in re.split(r"(\{text\}|\[MASK\]|\[SEP\])", pattern):
            if part == "{text}":
                text_index = len(ids)
            elif part == "[MASK]":
                mask_index = len(ids)
                ids.append(special.mask)
            elif part == "[SEP]":
                ids += special.suffix
            else:
                for token_id in self.tokenizer.encode_tokens([part.rstrip()], max_length)[0][0]:
                    words.append(token_id)
                    ids.append(-len(words))
        self.before, self.after = ids[:text_index], ids[text_index:]
        # Negative if the mask follows the text.
        self.mask_offset = (
            len(special.prefix) + mask_index if mask_index < text_index else mask_index - len(ids) - len(special.suffix)
        )
        self.words = nn.Parameter(backbone.encoder.embed_tokens(torch.tensor(words)).detach()) if words else None

    def get_mask_positions(self, sequences: Sequence[np.ndarray]) -> np.ndarray:
        """Return the index of the mask token in each of `sequences`."""
        return np.array([self.mask_offset % len(ids) for ids in sequences])


class Gcn(nn.Module):
    """Eq. 4: the three-layer GCN. Supports pass messages to each other; a query only receives them."""

    def __init__(self, width: int, self_weight: float, dropout_rate: float) -> None:
        super().__init__()
        self.self_weight = self_weight
        self.dropout_rate = dropout_rate
        # Near the identity, so that the pretrained signal survives the first steps.
        self.weights = nn.Parameter(torch.eye(width) + torch.randn(_LAYER_COUNT, width, width) * 0.01 / width**0.5)
        self.activations = nn.ModuleList(nn.PReLU(init=0.9) for _ in range(_LAYER_COUNT))
        self.log_inverse_temperature = nn.Parameter(torch.tensor(10.0).log())
        self.same_class_bias = nn.Parameter(torch.tensor(3.0))

    def _compute_affinity(self, nodes: Tensor, supports: Tensor) -> Tensor:
        return self.log_inverse_temperature.exp() * normalize(nodes, dim=-1) @ normalize(supports, dim=-1).mT

    def _apply_layer(self, index: int, nodes: Tensor, adjacency: Tensor, supports: Tensor) -> Tensor:
        mixed = dropout(torch.lerp(adjacency @ supports, nodes, self.self_weight), self.dropout_rate, self.training)
        return self.activations[index](mixed @ self.weights[index])

    def propagate(self, supports: Tensor, labels: Tensor) -> list[Tensor]:
        """Return the states of `supports` [E, S, D] before each layer and after the last."""
        affinity = self._compute_affinity(supports, supports) + self.same_class_bias * (
            labels[:, :, None] == labels[:, None]
        )
        diagonal = torch.eye(supports.shape[1], dtype=torch.bool, device=supports.device)
        adjacency = affinity.masked_fill(diagonal, -1e4).softmax(-1)  # [E, S, S]
        states = [supports]
        for index in range(_LAYER_COUNT):
            states.append(self._apply_layer(index, states[-1], adjacency, states[-1]))
        return states

    def forward(self, queries: Tensor, supports: list[Tensor]) -> Tensor:
        """Return the final states of `queries` [E, Q, D]. `supports` is the result of `propagate`."""
        adjacency = self._compute_affinity(queries, supports[0]).softmax(-1)  # [E, Q, S]
        for index in range(_LAYER_COUNT):
            queries = self._apply_layer(index, queries, adjacency, supports[index])
        return queries


class Discriminator(nn.Module):
    """Eq. 3 and 11: the domain discriminator, which distinguishes an episode's queries from texts of other classes."""

    def __init__(self, width: int, adversarial_weight: float, dropout: float) -> None:
        super().__init__()
        self.adversarial_weight = adversarial_weight
        self.network = nn.Sequential(
            nn.Linear(width, _HIDDEN_WIDTHS[0]),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(*_HIDDEN_WIDTHS),
            nn.ReLU(),
            nn.Linear(_HIDDEN_WIDTHS[1], 1),
        )

    def forward(self, episodes: EpisodeBatch, queries: Tensor, sources: Tensor) -> dict[str, Tensor]:
        """Return the domain loss and accuracy. Gradient reversal makes the encoder maximize that loss."""
        vectors = torch.stack([queries, sources])  # [2, E, Q, D]
        reversed_gradient = vectors.detach() - self.adversarial_weight * (vectors - vectors.detach())
        query_logits, source_logits = self.network(reversed_gradient)[..., 0]  # the logit of "source"
        loss = episodes.average_queries(softplus(query_logits) + softplus(-source_logits)) / 2
        accuracy = (episodes.average_queries(query_logits < 0) + episodes.average_queries(source_logits >= 0)) / 2
        return {"loss/domain": loss, "accuracy/discriminator": accuracy}
