"""Text normalization and deduplication, and reading of unlabelled texts."""

import re
import zlib
from collections.abc import Iterable, Sequence

from fewshot.data.limits import MAX_UNLABELLED_TEXTS
from fewshot.errors import UserError
from fewshot.storage import Uri
from fewshot.tables.columns import ColumnSpec, TextColumns
from fewshot.tables.sources import find_sources


def normalize_text(text: str) -> str:
    """Return a comparison key for `text` that ignores case and whitespace differences."""
    return re.sub(r"\s+", " ", text.strip().casefold())


def hash_text(text: str) -> int:
    """Return the CRC-32 of the normalized `text`, which is stable across processes."""
    return zlib.crc32(normalize_text(text).encode())


def deduplicate_texts(texts: Iterable[str], excluded: Iterable[str] = ()) -> list[str]:
    """Return the first occurrence of each of `texts` that is neither blank nor in `excluded`."""
    seen_keys, unique_texts = {"", *map(normalize_text, excluded)}, []
    for count, text in enumerate(texts, 1):
        if count > MAX_UNLABELLED_TEXTS:
            raise UserError(f"The unlabelled texts exceed the limit of {MAX_UNLABELLED_TEXTS:,}. Use a sample of them.")
        if (key := normalize_text(text)) not in seen_keys:
            seen_keys.add(key)
            unique_texts.append(text)
    return unique_texts


def read_unlabelled(
    inputs: Uri | Sequence[Uri], text_columns: TextColumns = None, encoding: str | None = None
) -> list[str]:
    """Read the distinct texts of `inputs` from `text_columns`, or else a default column. Labels are ignored."""
    if not inputs:
        return []
    column_spec = ColumnSpec.for_texts(text_columns, encoding, optional=True)
    batches = (batch for source in find_sources(inputs, "train") for batch in source.read_batches(column_spec))
    texts = deduplicate_texts(text for batch in batches for text in batch.texts)
    if not texts:
        raise UserError("--unlabelled: the input has no unlabelled texts. Add texts, or omit the flag.")
    return texts
