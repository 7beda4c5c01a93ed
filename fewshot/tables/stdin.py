"""Reads texts from standard input, one per line."""

import codecs
from collections.abc import Iterator
from io import BufferedIOBase

from fewshot.data.limits import MAX_ROW_CHARACTERS
from fewshot.errors import UserError
from fewshot.tables.batches import Batch, batch_lines
from fewshot.tables.text_files import create_length_error, resolve_encoding


def read_stdin_batches(stream: BufferedIOBase, encoding: str | None = None) -> Iterator[Batch]:
    """Yield the lines of `stream` as they arrive, so that a terminal or a pipe gets output before it closes."""
    encoding = resolve_encoding(encoding or "utf-8-sig")
    decoder, partial_line, line_count, is_open = codecs.getincrementaldecoder(encoding)(), "", 0, True
    while is_open:
        chunk = stream.read1(1 << 16)
        is_open = bool(chunk)
        try:
            *lines, partial_line = (partial_line + decoder.decode(chunk, final=not is_open)).split("\n")
        except UnicodeError:
            name = encoding.removesuffix("-sig").upper()
            raise UserError(f"The standard input is not {name} text. Pass --encoding, or a file as --input.") from None
        if len(partial_line) > MAX_ROW_CHARACTERS:
            raise create_length_error(f"The standard input, line {line_count + len(lines) + 1},")
        if partial_line and not is_open:
            lines.append(partial_line)
        if lines or not (is_open or line_count):
            yield from batch_lines(lines, "standard input", line_count + 1)
            line_count += len(lines)
