"""Opens plain or gzipped text files, and detects their encoding."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from charset_normalizer import from_bytes

from fewshot.data.limits import MAX_ROW_CHARACTERS
from fewshot.errors import UserError

_UTF_16_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be"]
_INVALID_BYTE, _NON_ASCII = re.compile("[\udc80-\udcff]"), re.compile(r"[^\x00-\x7f]")
_SAMPLE_BYTES = 1 << 16


def get_table_suffix(name: str) -> str:
    """Return the suffix that determines the format of the file `name`: `.csv` for `Rows.CSV.gz`."""
    return Path(name.lower().removesuffix(".gz")).suffix


def resolve_encoding(name: str) -> str:
    """Return Python's name for the text encoding `name`."""
    try:
        b"a".decode(name, errors="ignore")
    except LookupError:
        raise UserError(f"--encoding {name!r} is not a text encoding. Pass one such as cp1251 or shift_jis.") from None
    return codecs.lookup(name).name


@contextmanager
def _open_binary(path: Path, file_name: str) -> Iterator[Any]:
    try:
        with (gzip.open if file_name.lower().endswith(".gz") else open)(path, "rb") as stream:
            yield stream
    except gzip.BadGzipFile, EOFError, zlib.error:
        raise UserError(f"{file_name} is not a valid gzip file. Copy or compress it again.") from None


def _create_decoding_error(file_name: str, encoding: str) -> UserError:
    return UserError(
        f"{file_name} is not {encoding} text. Name its encoding with --encoding, or save it as UTF-8 "
        "(in Excel: CSV UTF-8, or .xlsx)."
    )


def detect_encoding(path: Path, file_name: str, encoding: str | None = None) -> str:
    """Return the user's `encoding`, or else that of the file's first block that is not plain ASCII."""
    if encoding:
        return resolve_encoding(encoding)
    with _open_binary(path, file_name) as stream:
        # Blocks end at a line break, so that no character is split.
        blocks = iter(lambda: stream.read(_SAMPLE_BYTES) + stream.readline(4 * MAX_ROW_CHARACTERS), b"")
        sample = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
        if len(sample) % 2 and stream.peek(1):
            sample = sample[:-1]  # half of a UTF-16 line break
    # charset_normalizer misdetects some valid UTF-8 as cp1252, so test for UTF-8 first, tolerating stray bytes.
    decoded = sample.decode(errors="surrogateescape")
    is_utf_16 = 8 * sample.count(0) > len(sample) or sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if not is_utf_16 and 2 * len(_INVALID_BYTE.findall(decoded)) <= len(_NON_ASCII.findall(decoded)):
        return "utf-8-sig" if sample.startswith(codecs.BOM_UTF8) else "utf-8"
    if (match := from_bytes(sample, cp_isolation=_UTF_16_ENCODINGS if is_utf_16 else ["cp1252"]).best()) is None:
        raise _create_decoding_error(file_name, "UTF-8, UTF-16 or Windows-1252")
    return resolve_encoding(match.encoding)


@contextmanager
def open_text_file(path: Path, file_name: str, encoding: str | None = None) -> Iterator[IO[str]]:
    """Open `path` as text, without translating line terminators. `file_name` is its name in messages."""
    encoding = detect_encoding(path, file_name, encoding)
    try:
        with _open_binary(path, file_name) as stream:
            yield io.TextIOWrapper(stream, "utf-8-sig" if encoding == "utf-8" else encoding, newline="")
    except UnicodeError:
        raise _create_decoding_error(file_name, encoding.removesuffix("-sig").upper()) from None


def create_length_error(subject: str) -> UserError:
    return UserError(f"{subject} is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Split or shorten it.")


def read_lines(path: Path, file_name: str, encoding: str | None = None) -> Iterator[str]:
    """Yield lines with their terminators. Reject a line over the length limit before all of it is in memory."""
    with open_text_file(path, file_name, encoding) as stream:
        for line_number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise create_length_error(f"{file_name}, line {line_number},")
            yield line
