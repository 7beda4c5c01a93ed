"""A classifier's examples and class names as vectors. Shapes: N classes, S examples, D the vector width."""

import logging
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from fewshot.classifier.examples import Examples
from fewshot.classifier.windows import EncodedTexts, Windows, encode_texts, get_readable_mask, warn_truncated
from fewshot.encoders.names import MULTILINGUAL_MINILM
from fewshot.errors import UserError
from fewshot.methods.base import Method

log = logging.getLogger(__name__)

_MAX_UNREADABLE_FRACTION = 0.25


@dataclass(frozen=True)
class EncodedExamples:
    vectors: Tensor  # [S, D]
    targets: Tensor  # [S]
    sample_weights: Tensor  # [S]
    windows: Windows
    boilerplate: Tensor  # [B, D], the sentences that long examples of several classes share
    names: Tensor  # [N, D], as the method encodes names
    names_as_texts: Tensor  # [N, D], so that a name can serve as an example
    has_name: Tensor  # [N]
    centroids: Tensor  # [C, D], of pseudo-labelled texts
    centroid_targets: Tensor  # [C]

    def select(self, indices: np.ndarray) -> EncodedExamples:
        """Keep only the examples at `indices`."""
        return replace(
            self,
            vectors=self.vectors[indices],
            targets=self.targets[indices],
            sample_weights=self.sample_weights[indices],
            windows=self.windows.select(indices, len(self.vectors)),
        )

    def exclude(self, indices: np.ndarray) -> EncodedExamples:
        """Drop the examples at `indices`."""
        all_indices = np.arange(len(self.targets))
        return self.select(np.delete(all_indices, indices))

    def append_names(self) -> tuple[Tensor, Tensor]:
        """Return the vectors and targets of the examples, followed by those of the class names."""
        name_targets = self.has_name.nonzero()[:, 0]
        return torch.cat([self.vectors, self.names_as_texts[name_targets]]), torch.cat([self.targets, name_targets])


def _validate_new_texts(method: Method, examples: Examples, texts: list[str], encoded: EncodedTexts) -> None:
    """Warn of truncation. Raise `UserError` if the vocabulary lacks much of `texts`, or else of the class names."""
    warn_truncated(encoded.truncated_count, method)
    is_readable = encoded.is_readable
    if not examples.texts:
        texts = list(filter(None, examples.names.values()))
        is_readable = get_readable_mask(method, method.tokenize(texts)[0])
    if unreadable := list(compress(texts, ~is_readable)):
        message = (
            f"The vocabulary of {method.backbone.origin.name} lacks most characters of {len(unreadable)} of "
            f"{len(texts)} texts, such as {unreadable[0][:40]!r}. Use a multilingual encoder: --model "
        ) + MULTILINGUAL_MINILM
        if len(unreadable) > _MAX_UNREADABLE_FRACTION * len(texts):
            raise UserError(message)
        log.warning("%s", message)


def encode_examples(
    method: Method, examples: Examples, cache: tuple[Examples, EncodedExamples] | None = None, *, validate: bool = True
) -> EncodedExamples:
    """Encode `examples`, with no centroids. Texts and names in `cache`, an earlier call's result, are reused."""
    cached_examples, cached = cache or (Examples(), None)
    is_kept = np.isin(cached_examples.positions, examples.positions)
    kept_indices: np.ndarray = np.flatnonzero(is_kept)
    new_texts = examples.texts[len(kept_indices) :]  # they follow the kept ones
    encoded = encode_texts(method, new_texts)
    if validate:
        _validate_new_texts(method, examples, new_texts, encoded)
    vectors, windows = encoded.vectors, encoded.windows
    name_indices = {name: index for index, name in enumerate(cached_examples.names.values())}
    new_names = [name for name in dict.fromkeys(examples.names.values()) if name not in name_indices]
    name_indices |= {name: index for index, name in enumerate(new_names, len(cached_examples.names))}
    names_as_texts = encode_texts(method, new_names).vectors
    names = method.encode_names(new_names) if new_names else names_as_texts
    if cached:
        kept = cached.select(kept_indices)
        vectors = torch.cat([kept.vectors, vectors])
        windows = Windows.concatenate([kept.windows, windows], [len(kept_indices), len(new_texts)])
        names, names_as_texts = torch.cat([cached.names, names]), torch.cat([cached.names_as_texts, names_as_texts])
    order = [name_indices[name] for name in examples.names.values()]
    targets = torch.from_numpy(examples.targets).to(vectors.device)
    boilerplate = windows.encode_boilerplate(targets)
    return EncodedExamples(
        windows.pool(vectors, boilerplate),
        targets,
        vectors.new_tensor(examples.weights),
        windows,
        boilerplate,
        names[order],
        names_as_texts[order],
        has_name=torch.tensor(list(map(bool, examples.names.values())), device=vectors.device),
        centroids=vectors.new_zeros(0, vectors.shape[1]),
        centroid_targets=targets[:0],
    )
