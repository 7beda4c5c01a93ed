"""Errors that are reported without a traceback, and helpers that format their messages."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class UserError(ValueError):
    """Invalid input or environment. The message names the cause and the fix."""


class RunFailed(RuntimeError):
    """Workers failed repeatedly, although the input is valid."""


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is a failed allocation. PyTorch and safetensors raise RuntimeError or OSError for one."""
    return isinstance(error, MemoryError) or bool(re.search("out of memory|allocate memory", str(error), re.IGNORECASE))


@contextmanager
def translate_memory_errors(source: object) -> Iterator[None]:
    """Raise `UserError` if loading `source` runs out of memory."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or not is_out_of_memory(error):
            raise
        raise UserError(
            f"Out of memory while loading {source}. Free some memory, or use a smaller encoder or another --device."
        ) from None


def format_suggestion(value: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `choices` to `value`, or else lists them."""
    choices = sorted(choices)
    matches = get_close_matches(value, choices, n=1)
    return f"Did you mean {matches[0]!r}?" if matches else f"Choose from {format_list(choices, 12)}."


def format_list(items: Iterable[object], max_count: int = 5, *, quote: bool = True) -> str:
    """Join the first `max_count` of `items`, and append the number of omitted ones."""
    strings = [repr(item) if quote else str(item) for item in items]
    suffix = f" and {len(strings) - max_count} more" if len(strings) > max_count else ""
    return ", ".join(strings[:max_count]) + suffix
