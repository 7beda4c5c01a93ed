"""Eq. 5: a class's initial prototype, from the embeddings of its label words."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from fewshot.encoders.backbone import Backbone

_MAX_WORD_TOKENS = 32


class Vocabulary:
    """Word vectors from the encoder's input embeddings."""

    def __init__(self, backbone: Backbone) -> None:
        self.tokenizer = backbone.tokenizer
        self.embeddings = backbone.encoder.word_embeddings.detach().cpu()

    def embed_words(self, words: Sequence[str]) -> Tensor:
        """Return the mean token embedding of each of `words`."""
        token_ids = self.tokenizer.encode_tokens([" " + word for word in words], _MAX_WORD_TOKENS)[0]
        return torch.stack([self.embeddings[ids].sum(0) / max(len(ids), 1) for ids in token_ids])

    @cached_property
    def _candidates(self) -> tuple[list[str], Tensor, Tensor]:
        words = self.tokenizer.list_whole_words()
        vectors = self.embeddings[list(words.values())]
        centre = vectors.mean(0)  # rare words cluster here, and would otherwise be every name's neighbours
        return list(words), centre, normalize(vectors - centre, dim=-1)

    def expand_name(self, name: str, count: int) -> list[str]:
        """Return the words of `name`, followed by its nearest vocabulary words up to a total of `count`."""
        name_words = list(dict.fromkeys(name.split()))
        if len(name_words) >= count:
            return name_words
        words, centre, directions = self._candidates
        nearest = (directions @ (self.embed_words(name_words).mean(0) - centre)).topk(min(count, len(words))).indices
        return list(dict.fromkeys(name_words + [words[index] for index in nearest.tolist()]))[:count]

    def compute_prototypes(
        self, names: Sequence[str], label_words: Mapping[str, list[str]], count: int
    ) -> list[np.ndarray]:
        """Return a unit vector for each of `names`, from its `label_words` or its neighbours; zero if empty."""
        return [
            normalize(self.embed_words(label_words.get(name) or self.expand_name(name, count)).mean(0), dim=0).numpy()
            if name.strip()
            else np.zeros(self.embeddings.shape[1], dtype=np.float32)
            for name in names
        ]
