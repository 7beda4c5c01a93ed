"""Encodes texts. A text longer than the model's `max_length` is encoded in windows, so that all of it counts.

Its windows are its first `max_length` tokens, and then each of its sentences.

Shapes: T texts, W windows of the long texts, D the vector width.
"""

import copy
import logging
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from fewshot.methods.base import Method

log = logging.getLogger(__name__)

DEFAULT_MAX_TOKENS = 8192
TEXT_BATCH_SIZE = 2048
_MAX_BATCH_CHARACTERS = 1 << 20
_MAX_SENTENCE_TOKENS = 62
MIN_SENTENCE_END_GAP = 3  # tokens, so that "e.g." and "..." end one sentence
_MAX_BOILERPLATE_WINDOWS = 256
# 1 - cosine, as a fraction of its mean among windows. A sentence then matches with another date or name in it.
_MAX_BOILERPLATE_DISTANCE = 0.12
_MAX_BOILERPLATE_FRACTION = 0.25  # of a text's tokens; above it, its first window counts as boilerplate too
_BOILERPLATE_LOG_WEIGHT = -100.0


def warn_truncated(count: int, method: Method) -> None:
    if count:
        limit = method.max_tokens
        log.warning("%d text(s) were truncated to the limit of %d tokens; --max-length raises it.", count, limit)


def apply_length_limit(method: Method, max_length: int) -> Method:
    """Return a view of `method` that reads `max_length` tokens, in one pass if its encoder can."""
    view = copy.copy(method)
    view.max_tokens = max_length
    if max_length <= method.encoder.max_positions:
        view.config = method.config.model_copy(update={"max_length": max_length})
    view.validate_max_length()
    return view


def get_window_stride(method: Method) -> int:
    """Return the number of tokens after which a sentence continues in another window."""
    return min(method.config.max_length - sum(method.affix_lengths), _MAX_SENTENCE_TOKENS)


def split_sentences(method: Method, body: np.ndarray) -> list[np.ndarray]:
    """Split the `body` from `split_affixes` into sentences of at most `get_window_stride` tokens."""
    is_end = method.backbone.tokenizer.sentence_end_mask.take(body)
    ends = [-MIN_SENTENCE_END_GAP - 1, *is_end.nonzero()[0].tolist()]
    bounds = [0, *(end + 1 for previous, end in pairwise(ends) if end - previous > MIN_SENTENCE_END_GAP), len(body)]
    stride = get_window_stride(method)
    return [
        body[start : min(start + stride, end)] for first, end in pairwise(bounds) for start in range(first, end, stride)
    ]


def split_affixes(method: Method, sequence: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Split a tokenized text into its prefix, its body and its suffix."""
    prefix_length, suffix_length = method.affix_lengths
    end = len(sequence) - suffix_length
    return sequence[:prefix_length], sequence[prefix_length:end], sequence[end:]


def split_windows(method: Method, sequence: np.ndarray) -> list[np.ndarray]:
    """Split a tokenized text. Each window repeats the special tokens, the prompt and the template."""
    if (excess := len(sequence) - method.config.max_length) <= 0:
        return [sequence]
    prefix, body, suffix = split_affixes(method, sequence)
    return [np.concatenate([prefix, part, suffix]) for part in (body[:-excess], *split_sentences(method, body))]


def hash_window(window: np.ndarray) -> int:
    return zlib.crc32(window.tobytes())


def get_readable_mask(method: Method, sequences: Sequence[np.ndarray]) -> np.ndarray:
    """Return [T], false for the tokenized texts of whose characters the vocabulary lacks most."""
    tokenizer = method.backbone.tokenizer
    return np.array([tokenizer.is_readable(split_affixes(method, ids)[1]) for ids in sequences], dtype=bool)


def _average_vectors(vectors: Tensor, log_weights: Tensor, text_indices: Tensor, text_count: int) -> Tensor:
    """Return each text's weighted mean of `vectors` [W, D], at their mean norm. Zero for a text with no window."""
    maxima = log_weights.new_full((text_count,), -1e30).scatter_reduce(0, text_indices, log_weights, "amax")
    weights = (log_weights - maxima[text_indices]).exp()[:, None]
    terms = weights * torch.cat([vectors, vectors.norm(dim=-1, keepdim=True), torch.ones_like(weights)], 1)
    sums = terms.new_zeros(text_count, terms.shape[1]).scatter_add(0, text_indices[:, None].expand_as(terms), terms)
    return normalize(sums[:, :-2], dim=-1) * sums[:, -2:-1] / sums[:, -1:].clamp(min=1e-12)


@dataclass(frozen=True)
class Windows:
    """The windows of the texts that have several, sorted by text."""

    vectors: Tensor  # [W, D]
    token_counts: Tensor  # [W]
    hashes: Tensor  # [W], of the tokens
    text_indices: Tensor  # [W]

    @classmethod
    def create_empty(cls, like: Tensor) -> Windows:
        indices = like.new_zeros(0, dtype=torch.int64)
        return cls(like[:0], like.new_zeros(0), indices, indices)

    def select(self, indices: np.ndarray, text_count: int) -> Windows:
        """Return the windows of the texts at the distinct `indices`, renumbered in that order."""
        new_indices = self.text_indices.new_full((text_count,), -1)
        new_indices[indices] = torch.arange(len(indices), device=new_indices.device)
        new_indices = new_indices[self.text_indices]
        order = new_indices.argsort(stable=True)
        kept = order[new_indices[order] >= 0]
        return Windows(self.vectors[kept], self.token_counts[kept], self.hashes[kept], new_indices[kept])

    @classmethod
    def concatenate(cls, parts: Sequence[Windows], text_counts: Sequence[int]) -> Windows:
        """Join the `parts` of consecutive batches of `text_counts` texts."""
        offsets = np.cumsum([0, *text_counts[:-1]]).tolist()
        return cls(
            torch.cat([part.vectors for part in parts]),
            torch.cat([part.token_counts for part in parts]),
            torch.cat([part.hashes for part in parts]),
            torch.cat([part.text_indices + offset for part, offset in zip(parts, offsets, strict=True)]),
        )

    def find_boilerplate(self, targets: Tensor) -> Tensor:
        """Return the index of one copy of each window that occurs in several classes. `targets` are by text."""
        hashes, hash_ids, counts = self.hashes.unique(return_inverse=True, return_counts=True)
        indices = torch.arange(len(hash_ids)).to(hashes)
        first_indices = torch.zeros_like(hashes).scatter_reduce(0, hash_ids, indices, "amin", include_self=False)
        window_targets = targets[self.text_indices]
        shared_ids = hash_ids[window_targets != window_targets[first_indices][hash_ids]].unique()
        order = counts[shared_ids].argsort(descending=True, stable=True)
        return first_indices[shared_ids[order[:_MAX_BOILERPLATE_WINDOWS]]]

    def encode_boilerplate(self, targets: Tensor) -> Tensor:
        """Return [B, D]: vectors whose product with a window's direction exceeds 1 if that is boilerplate."""
        directions = normalize(self.vectors, dim=-1)
        mean_distance = 1 - directions.mean(0).square().sum()
        return directions[self.find_boilerplate(targets)] / (1 - _MAX_BOILERPLATE_DISTANCE * mean_distance)

    def average(self, text_count: int, boilerplate: Tensor, attention: Tensor | None = None) -> Tensor:
        """Return [text_count, D]: each text's mean window by token count, or zeros for a text with none.

        Windows that match `boilerplate` [B, D], from `encode_boilerplate`, count only if the text has no others.
        A window's largest product with `attention` [N, D] adds to its log weight.
        """
        directions, indices = normalize(self.vectors, dim=-1), self.text_indices
        log_weights = self.token_counts.log()
        if attention is not None:
            log_weights = log_weights + (directions @ attention.T).amax(1)
        if len(boilerplate):
            is_boilerplate = (directions @ boilerplate.T).amax(1) > 1
            window_counts = indices.new_zeros(text_count).scatter_add(0, indices, torch.ones_like(indices))
            first_indices = window_counts.cumsum(0) - window_counts
            is_first = torch.arange(indices.shape[0], device=indices.device) == first_indices[indices]
            excess = self.token_counts * ~is_first * (is_boilerplate.float() - _MAX_BOILERPLATE_FRACTION)
            has_excess = excess.new_zeros(text_count).scatter_add(0, indices, excess)[indices] > 0
            log_weights = log_weights + _BOILERPLATE_LOG_WEIGHT * (is_boilerplate | (is_first & has_excess))
        return _average_vectors(self.vectors, log_weights, indices, text_count)

    def pool(self, vectors: Tensor, boilerplate: Tensor, attention: Tensor | None = None) -> Tensor:
        """Return `vectors` [T, D], with each long text's replaced by the `average` of its windows."""
        if not len(self.vectors):
            return vectors
        long_indices = self.text_indices.unique()
        return vectors.index_copy(0, long_indices, self.average(len(vectors), boilerplate, attention)[long_indices])


@dataclass(frozen=True)
class EncodedTexts:
    vectors: Tensor  # [T, D]; of a long text, its windows' mean by token count
    windows: Windows
    is_readable: np.ndarray  # [T]
    truncated_count: int

    def remove_boilerplate(self, boilerplate: Tensor) -> Tensor:
        """Return `vectors`, with the windows that match `boilerplate` left out of each long text."""
        return self.windows.pool(self.vectors, boilerplate)


def iterate_batches(texts: Sequence[str]) -> Iterator[Sequence[str]]:
    """Yield consecutive slices of bounded count and size. No texts give one empty slice."""
    start = character_count = 0
    for index, text in enumerate(texts):
        if index - start == TEXT_BATCH_SIZE or character_count > _MAX_BATCH_CHARACTERS:
            yield texts[start:index]
            start, character_count = index, 0
        character_count += len(text)
    yield texts[start:]


def _encode_batch(method: Method, texts: Sequence[str]) -> EncodedTexts:
    sequences, truncated_count = method.tokenize(texts, method.max_tokens)
    is_readable, affix_length = get_readable_mask(method, sequences), sum(method.affix_lengths)
    windows_by_text = [split_windows(method, sequence) for sequence in sequences]
    windows = [window for text_windows in windows_by_text for window in text_windows]
    if len(windows) == len(texts):
        vectors = method.encode_sequences(windows) if windows else method.embed([])[0].detach()
        return EncodedTexts(vectors, Windows.create_empty(vectors), is_readable, truncated_count)
    distinct_windows = {window.tobytes(): window for window in windows}  # boilerplate is encoded once
    distinct_indices = {key: index for index, key in enumerate(distinct_windows)}
    distinct_vectors = method.encode_sequences(list(distinct_windows.values()))
    vectors = distinct_vectors[[distinct_indices[window.tobytes()] for window in windows]]
    window_counts = torch.tensor(list(map(len, windows_by_text)), device=vectors.device)
    text_indices = torch.repeat_interleave(window_counts)
    token_counts = vectors.new_tensor([len(window) - affix_length for window in windows])
    hashes, is_long = text_indices.new_tensor(list(map(hash_window, windows))), window_counts[text_indices] > 1
    long_windows = Windows(vectors[is_long], token_counts[is_long], hashes[is_long], text_indices[is_long])
    means = long_windows.pool(vectors[window_counts.cumsum(0) - window_counts], boilerplate=vectors[:0])
    return EncodedTexts(means, long_windows, is_readable, truncated_count)


def encode_texts(method: Method, texts: Sequence[str]) -> EncodedTexts:
    """Encode the first `method.max_tokens` tokens of each text."""
    parts = [_encode_batch(method, batch) for batch in iterate_batches(texts)]
    if len(parts) == 1:
        return parts[0]
    return EncodedTexts(
        torch.cat([part.vectors for part in parts]),
        Windows.concatenate([part.windows for part in parts], [len(part.vectors) for part in parts]),
        np.concatenate([part.is_readable for part in parts]),
        sum(part.truncated_count for part in parts),
    )
