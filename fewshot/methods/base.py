"""The interface through which training, evaluation and serving use a method.

Shapes: E episodes, N classes, S supports, Q queries, D a vector's width, F the width of a head's features.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from fewshot.encoders.backbone import Backbone
from fewshot.errors import UserError
from fewshot.methods.heads import LinearHead

if TYPE_CHECKING:
    from fewshot.config.schema import MethodConfig

_GPU_TOKENS_PER_PASS = 32_768
_CPU_TOKENS_PER_PASS = 1024  # a layer's activations must fit in the cache
_NAME_BATCH_SIZE = 256


@dataclass(frozen=True)
class SupportSet:
    """The class names and labelled examples of each episode. A class may lack either."""

    names: Tensor  # [E, N, D]
    has_name: Tensor  # [E, N], false for a class without a readable name
    supports: Tensor  # [E, S, D]
    labels: Tensor  # [E, S]
    sample_weights: Tensor | None = None  # [E, S]


@dataclass(frozen=True)
class EpisodeBatch:
    """The input of `Method.compute_losses`."""

    support_set: SupportSet
    queries: Tensor  # [E, Q, D]
    labels: Tensor  # [E, Q], -1 for padding, where a class has too few rows
    sources: Tensor  # [E, Q, D] from classes outside the episode, or [E, 0, D]

    def average_queries(self, values: Tensor) -> Tensor:
        """Average `values` [E, Q] over each episode's queries, without padding, and then over episodes."""
        query_mask = self.labels >= 0
        return ((values * query_mask).sum(1) / query_mask.sum(1)).mean()

    def compute_cross_entropy(self, logits: Tensor) -> Tensor:
        """Return the mean cross-entropy of `logits` [E, Q, N]."""
        return self.average_queries(-logits.log_softmax(-1).gather(-1, self.labels.clamp(min=0)[..., None])[..., 0])

    def compute_accuracy(self, logits: Tensor) -> Tensor:
        """Return the mean accuracy of `logits` [E, Q, N]."""
        return self.average_queries(logits.argmax(-1) == self.labels)


@dataclass(frozen=True)
class ClassState:
    """A linear head over a method's features, and the `context` that `extract_features` needs."""

    head: LinearHead
    context: tuple[Tensor, ...] = ()


class Method(nn.Module, ABC):
    """A few-shot method. Subclasses implement `embed`, `build_class_state` and `compute_losses`.

    Args:
        config: an instance of `config_class`.
        backbone: the encoder and its tokenizer.
    """

    config_class: ClassVar[type[MethodConfig]]  # for an external method; by default that of its built-in base class

    def __init__(self, config: MethodConfig, backbone: Backbone) -> None:
        super().__init__()
        self.config = config
        self.backbone = backbone
        self.encoder = backbone.encoder
        self.encoder.set_dropout(config.dropout)
        self.label_words: dict[str, list[str]] = {}  # by label, from `config.load_label_words`
        self.max_tokens = config.max_length  # a classifier raises this, and encodes the excess in windows

    @property
    def affix_lengths(self) -> tuple[int, int]:
        """The number of tokens that `tokenize` puts before a text, and after it."""
        tokenizer, (before, after) = self.backbone.tokenizer, self.template_ids
        return len(tokenizer.special_ids.prefix + before) + tokenizer.prompt_length, len(
            after + tokenizer.special_ids.suffix
        )

    @property
    def template_ids(self) -> tuple[list[int], list[int]]:
        """The token ids that a template puts before a text and after it. -1 - i is row i of `soft_tokens`."""
        return [], []

    @property
    def soft_tokens(self) -> Tensor | None:
        """The learnt embeddings of a template's words."""
        return None

    def pool_padded(self, states: Tensor, lengths: Tensor) -> Tensor:
        """Return the vectors of `embed` from padded `states` [texts, L, H] of `lengths` [texts], for ONNX export."""
        raise NotImplementedError(f"{type(self).__name__} does not implement pool_padded")

    def get_trained_backbone(self) -> Backbone:
        """Return the backbone with this method's pooling, for a warm start or an export."""
        return self.backbone

    def validate_max_length(self) -> None:
        max_length, affix_length = self.config.max_length, sum(self.affix_lengths)
        if max_length > self.encoder.max_positions:
            raise UserError(
                f"--max-length {max_length} exceeds the {self.encoder.max_positions} tokens that "
                f"{self.backbone.origin.name} accepts. Lower it."
            )
        if affix_length >= max_length:
            raise UserError(
                f"The template or prompt takes {affix_length} tokens, which leaves no text within --max-length "
                f"{max_length}. Raise --max-length."
            )

    def tokenize(self, texts: Sequence[str], max_length: int | None = None) -> tuple[list[np.ndarray], int]:
        """Return the token ids of `texts` for `embed`, and the number of texts truncated to `max_length`."""
        return self.backbone.tokenizer.encode_sequences(texts, max_length or self.config.max_length, *self.template_ids)

    def prepare_names(self, names: Sequence[str]) -> list[np.ndarray]:
        """Return the input of `embed` for each of `names`. It is cached, so it must not depend on trained weights."""
        return [np.empty(0, dtype=np.int32) for _ in names]

    def freeze(self, embeddings: bool, layers: int) -> None:
        """Exclude the lowest `layers` from training, and the embeddings if `embeddings` is true."""
        self.encoder.freeze(embeddings, layers)

    @abstractmethod
    def embed(self, texts: Sequence[np.ndarray], names: Sequence[np.ndarray] = ()) -> tuple[Tensor, Tensor]:
        """Return the vectors of `texts` [texts, D] and of `names` [names, D], from one encoder pass."""

    @abstractmethod
    def build_class_state(self, support_set: SupportSet) -> ClassState:
        """Return the head that classifies among the classes of `support_set`."""

    def extract_features(self, state: ClassState, vectors: Tensor) -> Tensor:
        """Map `vectors` [E, Q, D] to the input of `state.head` [E, Q, F]. No query may affect another."""
        return vectors

    def score(self, state: ClassState, vectors: Tensor) -> Tensor:
        """Return the logits [E, Q, N] of `vectors` [E, Q, D] for the classes of `state`."""
        return state.head(self.extract_features(state, vectors))

    @abstractmethod
    def compute_losses(self, episodes: EpisodeBatch) -> dict[str, Tensor]:
        """Return scalar metrics of `episodes` by TensorBoard tag. Training minimizes `loss/total`."""

    @torch.no_grad()
    def encode_sequences(self, sequences: Sequence[np.ndarray]) -> Tensor:
        """Return the vectors of any number of token `sequences`, from length-sorted batches of bounded size."""
        if len(sequences) == 1:
            return self.embed(sequences)[0]
        lengths = np.array([len(ids) for ids in sequences])
        order = lengths.argsort(kind="stable")
        max_tokens = _CPU_TOKENS_PER_PASS if self.encoder.device.type == "cpu" else _GPU_TOKENS_PER_PASS
        batches = np.split(order, np.flatnonzero(np.diff(lengths[order].cumsum() // max_tokens)) + 1)
        vectors = torch.cat([self.embed([sequences[index] for index in batch.tolist()])[0] for batch in batches])
        return vectors[torch.from_numpy(order.argsort())]

    @torch.no_grad()
    def encode_names(self, names: Sequence[str]) -> Tensor:
        """Return the vectors of class `names`."""
        batches = batched(self.prepare_names(names), _NAME_BATCH_SIZE, strict=False)
        return torch.cat([self.embed([], batch)[1] for batch in batches])
