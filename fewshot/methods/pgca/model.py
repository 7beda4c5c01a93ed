"""PGCA's two branches and their fusion. Equation numbers are the paper's."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from fewshot.data.names import get_readable_name
from fewshot.encoders.backbone import Backbone
from fewshot.encoders.packing import copy_to_device
from fewshot.methods.base import ClassState, EpisodeBatch, Method, SupportSet
from fewshot.methods.heads import LinearHead, compute_class_means, count_by_class, run_inner_loop
from fewshot.methods.pgca.label_words import Vocabulary
from fewshot.methods.pgca.layers import Discriminator, Gcn, Template

if TYPE_CHECKING:
    from fewshot.methods.pgca.config import PgcaConfig

_MAX_NODES = 2048  # above this, class means replace the supports, since the adjacency matrix is quadratic


class Pgca(Method):
    config: PgcaConfig

    def __init__(self, config: PgcaConfig, backbone: Backbone) -> None:
        super().__init__(config, backbone)
        assert backbone.cloze is not None
        self.cloze = backbone.cloze
        self.template = Template(config.template, backbone, config.max_length)
        self.width = self.cloze.dense.out_features
        self.gcn = Gcn(self.width, config.self_share, config.dropout) if config.is_enabled("gcn") else None
        self.log_gcn_scale = nn.Parameter(torch.tensor(2.0).log()) if self.gcn else None
        self.discriminator = None
        if config.is_enabled("discriminator"):
            self.discriminator = Discriminator(self.width, config.adversarial_weight, config.dropout)
        self._vocabulary: Vocabulary | None = None

    def freeze(self, embeddings: bool, layers: int) -> None:
        super().freeze(embeddings, layers)
        self.encoder.word_embeddings.requires_grad_(False)  # the initial prototypes are cached from it

    @property
    def template_ids(self) -> tuple[list[int], list[int]]:
        return self.template.before, self.template.after

    @property
    def soft_tokens(self) -> Tensor | None:
        return self.template.words

    def pool_padded(self, states: Tensor, lengths: Tensor) -> Tensor:
        is_mask = torch.arange(states.shape[1]) == ((self.template.mask_offset + lengths) % lengths)[:, None]
        return self.cloze((states * is_mask[..., None]).sum(1))

    def prepare_names(self, names: Sequence[str]) -> list[np.ndarray]:
        self._vocabulary = self._vocabulary or Vocabulary(self.backbone)
        used_names = names if self.config.is_enabled("label-words") else [""] * len(names)
        # Training looks words up by label, and a classifier by readable name.
        label_words = {get_readable_name(label): words for label, words in self.label_words.items()} | self.label_words
        return self._vocabulary.compute_prototypes(used_names, label_words, self.config.label_word_count)

    def embed(self, texts: Sequence[np.ndarray], names: Sequence[np.ndarray] = ()) -> tuple[Tensor, Tensor]:
        prototypes = copy_to_device(np.array(names, dtype=np.float32).reshape(-1, self.width), self.encoder.device)
        if not texts:
            return prototypes[:0], prototypes
        states = self.encoder(texts, self.template.get_mask_positions(texts), self.template.words)
        return self.cloze(states), prototypes  # Eq. 2

    def _adapt_head(self, head: LinearHead, features: Tensor, labels: Tensor, lr: float) -> LinearHead:
        steps = self.config.inner_steps
        return run_inner_loop(head, features, labels, steps, lr) if self.config.is_enabled("inner-loop") else head

    def build_class_state(self, support_set: SupportSet) -> ClassState:
        config, labels, ways = self.config, support_set.labels, support_set.has_name.shape[1]
        means = compute_class_means(support_set.supports, labels, ways, support_set.sample_weights)
        has_supports = (count_by_class(labels, ways) > 0)[..., None]
        # Cloze vectors share one large component, which would dominate every cosine.
        centre = means.sum(1, keepdim=True) / has_supports.sum(1, keepdim=True).clamp(min=1)
        centred_means = (means - centre) * has_supports

        # Eq. 6. A class without label words starts from the direction of its supports.
        has_words = support_set.has_name & config.is_enabled("label-words")
        directions = normalize(centred_means, dim=-1)
        # One weight for all classes, to keep their logits comparable.
        words_weight = max(1, labels.shape[1] / ways) ** -0.5 if config.words_by_shots else 1
        head = LinearHead(
            torch.where(has_words[..., None], words_weight * support_set.names, directions),
            torch.where(has_words, 0, -(directions * centre).sum(-1)),
        )
        sentence_head = self._adapt_head(head, support_set.supports, labels, config.inner_lr)
        if self.gcn is None or self.log_gcn_scale is None or not labels.shape[1]:
            return ClassState(sentence_head)

        # Eq. 7, with a layer built from the class means of the GCN's output.
        if labels.shape[1] <= _MAX_NODES:
            *graph, outputs = self.gcn.propagate(support_set.supports - centre, labels)
        else:
            *graph, _ = self.gcn.propagate(centred_means, torch.arange(ways, device=labels.device)[None])
            outputs = self.gcn(support_set.supports - centre, graph)
        outputs = normalize(outputs, dim=-1)
        weights = self.log_gcn_scale.exp() * normalize(compute_class_means(outputs, labels, ways), dim=-1)
        lr = config.inner_lr if config.gcn_inner_lr == "tied" else config.gcn_inner_lr
        graph_head = self._adapt_head(LinearHead(weights, torch.zeros_like(head.bias)), outputs, labels, lr)
        # Eq. 9: the branches' logits are summed, so their heads are concatenated.
        fused = LinearHead(
            torch.cat([sentence_head.weights, graph_head.weights], -1), sentence_head.bias + graph_head.bias
        )
        return ClassState(fused, (centre, *graph))

    def extract_features(self, state: ClassState, vectors: Tensor) -> Tensor:
        if self.gcn is None or not state.context:
            return vectors
        centre, *graph = state.context
        return torch.cat([vectors, normalize(self.gcn(vectors - centre, graph), dim=-1)], -1)

    def compute_losses(self, episodes: EpisodeBatch) -> dict[str, Tensor]:
        state = self.build_class_state(episodes.support_set)
        query_count = episodes.queries.shape[1]
        # Sources get the same edges as queries, or the discriminator could identify them by their edges.
        features = self.extract_features(state, torch.cat([episodes.queries, episodes.sources], 1))
        logits = state.head(features[:, :query_count])
        loss = episodes.compute_cross_entropy(logits)  # Eq. 10
        metrics = {"loss/classification": loss, "accuracy/train": episodes.compute_accuracy(logits)}
        if self.discriminator:
            last_branch = features[..., -self.width :]
            metrics |= self.discriminator(episodes, last_branch[:, :query_count], last_branch[:, query_count:])
            loss = loss + metrics["loss/domain"]  # Eq. 11, by gradient reversal
        return metrics | {"loss/total": loss}
