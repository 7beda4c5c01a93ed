"""Tokenization. The content of a text never produces a special token."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers

_MAX_CHARACTERS_PER_TOKEN = 16  # above any real text's; a huge text is truncated before tokenization
_CHUNK_CHARACTERS = 1 << 16  # the tokenizer allocates about 200 bytes per character of a call
_UNKNOWN_TOKEN_PENALTY = 3
_SENTENCE_ENDS = (".", "!", "?", "。", "।", "\n", "Ċ")  # the last is a line break in a byte-level vocabulary


@dataclass(frozen=True)
class SpecialIds:
    prefix: list[int]  # before every sequence, such as [CLS]
    suffix: list[int]  # after every sequence, such as [SEP]
    mask: int | None
    unknown: int | None


def prepend_normalizer(definition: str, normalizer: Any) -> str:
    """Return the tokenizer `definition` with `normalizer` applied before its existing normalizer."""
    backend = tokenizers.Tokenizer.from_str(definition)
    existing = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = tokenizers.normalizers.Sequence([normalizer, *existing])
    return backend.to_str()


class Tokenizer:
    """Wraps the `tokenizers` JSON `definition`. `encode_sequences` prepends `prompt` to every text."""

    def __init__(self, definition: str, special: SpecialIds, prompt: str = "") -> None:
        self.definition, self.special_ids, self.prompt = definition, special, prompt
        self._backend = tokenizers.Tokenizer.from_str(definition)
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.encode_special_tokens = True
        added_tokens = self._backend.get_added_tokens_decoder()
        self.reserved_ids = {token_id for token_id, token in added_tokens.items() if token.special} - {special.unknown}
        # A trailing space belongs to the text's first token.
        self.prompt_length = len(self._encode([prompt.rstrip()])[0])

    def __reduce__(self) -> tuple[type, tuple[str, SpecialIds, str]]:
        # Pickling the backend would lose `encode_special_tokens`.
        return Tokenizer, (self.definition, self.special_ids, self.prompt)

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if len(texts) == 1:  # waking the thread pool costs more than one text
            encodings = [self._backend.encode(texts[0], add_special_tokens=False)]
        else:
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def _encode_in_chunks(self, text: str, min_count: int) -> list[int]:
        """Encode `text` until it yields more than `min_count` ids, in bounded memory."""
        ids: list[int] = []
        start = 0
        while start < len(text) and len(ids) <= min_count:
            end = start + _CHUNK_CHARACTERS
            if end < len(text) and (space_index := text.rfind(" ", start + _CHUNK_CHARACTERS // 2, end)) > 0:
                end = space_index
            ids += self._encode([text[start:end]])[0]
            start = end
        return ids

    def encode_tokens(self, texts: Sequence[str], max_count: int) -> tuple[list[list[int]], int]:
        """Return the first `max_count` ids of each text, without special tokens, and the number of truncated texts."""
        max_characters = min(max(max_count, 16) * _MAX_CHARACTERS_PER_TOKEN, _CHUNK_CHARACTERS)
        id_lists, truncated_count = [], 0
        for text, ids in zip(texts, self._encode([text[:max_characters] for text in texts]), strict=True):
            if len(text) > max_characters and len(ids) < 2 * max_count:
                ids = self._encode_in_chunks(text, max_count)
            if not self.reserved_ids.isdisjoint(ids):  # a Unigram vocabulary also has "<mask>" as an ordinary token
                ids = [token_id for token_id in ids if token_id not in self.reserved_ids]
            truncated_count += len(ids) > max_count
            id_lists.append(ids[:max_count])
        return id_lists, truncated_count

    def encode_sequences(
        self, texts: Sequence[str], max_length: int, before: Sequence[int] = (), after: Sequence[int] = ()
    ) -> tuple[list[np.ndarray], int]:
        """Encode `texts` between `before`, `after` and special tokens. Also count those truncated to `max_length`."""
        start, end = [*self.special_ids.prefix, *before], [*after, *self.special_ids.suffix]
        prompted_texts = [self.prompt + text for text in texts] if self.prompt else texts
        id_lists, truncated_count = self.encode_tokens(prompted_texts, max_length - len(start) - len(end))
        # A decoder's tokenizer may add no special token, and the encoder needs at least one.
        return [np.array(start + ids + end or [0], dtype=np.int32) for ids in id_lists], truncated_count

    @cached_property
    def readability_weights(self) -> np.ndarray:
        """By token id: its number of letters, negative for the unknown token. A readable text sums to >= 0."""
        vocabulary = self._backend.get_vocab()
        weights = np.zeros(max(vocabulary.values()) + 1, dtype=np.int32)
        weights[list(vocabulary.values())] = [sum(map(str.isalpha, token)) for token in vocabulary]
        if self.special_ids.unknown is not None:
            weights[self.special_ids.unknown] = -_UNKNOWN_TOKEN_PENALTY
        return weights

    @cached_property
    def sentence_end_mask(self) -> np.ndarray:
        """By token id: whether it ends a sentence or a line."""
        end_ids = [token_id for token, token_id in self._backend.get_vocab().items() if token.endswith(_SENTENCE_ENDS)]
        return np.isin(np.arange(len(self.readability_weights)), end_ids)

    def is_readable(self, ids: np.ndarray) -> bool:
        """Whether the vocabulary covers most of the text with the token `ids`."""
        return self.special_ids.unknown not in ids.tolist() or self.readability_weights[ids].sum() >= 0

    def list_whole_words(self) -> dict[str, int]:
        """Return the token id of each lower-case word that is a single token."""
        stems = {token.lstrip("Ġ▁") for token in self._backend.get_vocab()}
        words = sorted(word for word in stems if len(word) > 2 and word.isalpha() and word == word.lower())
        encoded = self._encode([" " + word for word in words])
        return {word: ids[0] for word, ids in zip(words, encoded, strict=True) if len(ids) == 1}
