"""Reads JSON Lines and JSON arrays of objects. The content determines the format, not the suffix."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from fewshot.data.limits import MAX_ROW_CHARACTERS
from fewshot.errors import UserError
from fewshot.tables.batches import Batch, Record, batch_records
from fewshot.tables.columns import HEADER_SEARCH_ROWS, ColumnSpec
from fewshot.tables.text_files import detect_encoding, open_text_file, read_lines

_CHUNK_CHARACTERS = 1 << 16
_FIRST_SEPARATOR, _COMMA, _ARRAY_END = re.compile(r"\s*"), re.compile(r"\s*,\s*"), re.compile(r"\s*]")
_DECODER = json.JSONDecoder(strict=False)  # allows a literal tab in a string
_BLANK_LINE = object()
_HINT = 'Write one object per line, or one array of objects, such as {"text": "...", "label": "..."}.'


def read_json(path: Path, file_name: str, spec: ColumnSpec) -> Iterator[Batch]:
    records = _read_records(path, file_name, detect_encoding(path, file_name, spec.encoding))
    if head := list(islice(records, HEADER_SEARCH_ROWS)):
        columns = list(dict.fromkeys(key for _, record in head for key in record))
        for batch in batch_records(chain(head, records), columns, spec, file_name):
            batch.columns = list(dict.fromkeys(chain.from_iterable(batch.to_records())))
            yield batch


def _read_records(path: Path, file_name: str, encoding: str) -> Iterator[tuple[int, Record]]:
    with open_text_file(path, file_name, encoding) as stream:
        head, lines, row_number = _skip_whitespace(stream), read_lines(path, file_name, encoding), 0
        values = _read_array(head[1:], stream) if head.startswith("[") else map(_decode_line, lines)
        try:
            for row_number, value in enumerate(values, 1):
                if isinstance(value, dict):
                    yield row_number, value
                elif value is not _BLANK_LINE:
                    raise UserError(f"{file_name}, row {row_number}, is not a JSON object. {_HINT}")
        except UserError, UnicodeError:  # subclasses of ValueError
            raise
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise UserError(f"{file_name}, row {row_number + 1}, is not valid JSON ({reason}). {_HINT}") from None


def _decode_line(line: str) -> Any:
    return _BLANK_LINE if line.isspace() else _DECODER.decode(line.lstrip("\ufeff"))  # concatenated files keep BOMs


def _read_array(buffer: str, stream: IO[str]) -> Iterator[Any]:
    """Decode the elements of an array incrementally. `buffer` has the characters already read after its bracket."""
    position, separator = 0, _FIRST_SEPARATOR
    while not (end := _ARRAY_END.match(buffer, position)):
        try:
            if not (match := separator.match(buffer, position)):
                raise json.JSONDecodeError("a comma or the closing ] is missing", "", 0)
            value, position = _DECODER.raw_decode(buffer, match.end())
        except json.JSONDecodeError as error:  # the buffer may end inside the element
            remainder = buffer[position:]
            if len(remainder) > MAX_ROW_CHARACTERS:
                raise ValueError(f"{error.msg}, or past the limit of {MAX_ROW_CHARACTERS:,} characters") from None
            if not (chunk := stream.read(max(_CHUNK_CHARACTERS, len(remainder)))):
                raise
            buffer, position = remainder + chunk, 0
        else:
            separator = _COMMA
            yield value
    if buffer[end.end() :].strip() or _skip_whitespace(stream):
        raise ValueError("there is more after the closing ]")


def _skip_whitespace(stream: IO[str]) -> str:
    """Return the next chunk of `stream` that starts with another character, or "" at its end."""
    return next(filter(None, map(str.lstrip, iter(lambda: stream.read(_CHUNK_CHARACTERS), ""))), "")
