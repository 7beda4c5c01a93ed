"""Resolves an input URI to sources: table files, or directories of documents."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

from fewshot.data.limits import MAX_ROW_CHARACTERS
from fewshot.errors import UserError, format_list
from fewshot.storage import Location, Uri, parse_uri
from fewshot.storage.artifacts import MANIFEST_FILE, get_artifact_format
from fewshot.tables.batches import Batch, Record, batch_records
from fewshot.tables.columns import ColumnSpec
from fewshot.tables.delimited import read_delimited
from fewshot.tables.json_reader import read_json
from fewshot.tables.parquet import read_parquet
from fewshot.tables.text_files import create_length_error, get_table_suffix, open_text_file
from fewshot.tables.xlsx import read_workbook

log = logging.getLogger(__name__)

_READERS: dict[str, Callable[[Path, str, ColumnSpec], Iterator[Batch]]] = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt"], read_delimited),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], read_json),
    **dict.fromkeys([".xlsx", ".xlsm"], read_workbook),
    **dict.fromkeys([".parquet", ".pq"], read_parquet),
}
ROLE_ALIASES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["valid", "validation", "val", "dev"], "valid"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_IGNORED = re.compile(r"(^|/)(\.|~\$|__MACOSX/|_temporary/|(_SUCCESS|_(common_)?metadata|Thumbs\.db|desktop\.ini)$)")


@dataclass(frozen=True)
class Source:
    """One table file, or one directory with the relative paths of its `documents`; picklable."""

    location: Location
    documents: tuple[str, ...] = ()

    @property
    def role(self) -> str | None:
        """The split (`train`, `valid` or `test`) that the source's name or its parent directory's indicates."""
        roles = {
            ROLE_ALIASES[word] for word in re.findall("[a-z]+", self.location.name.lower()) if word in ROLE_ALIASES
        }
        return (
            roles.pop() if len(roles) == 1 else ROLE_ALIASES.get(PurePosixPath(str(self.location)).parent.name.lower())
        )

    def read_batches(self, spec: ColumnSpec) -> Iterator[Batch]:
        """Yield every row in order, with all of its cells and the text and label that `spec` selects."""
        file_name = str(self.location)
        if self.documents:
            columns = ["file", "text", "label"] if any("/" in name for name in self.documents) else ["file", "text"]
            records = enumerate((self._read_document(name, spec.encoding) for name in self.documents), 1)
            yield from batch_records(records, columns, ColumnSpec(("text",), spec.label and ("label",)), file_name)
        elif read_table := _READERS.get(get_table_suffix(file_name)):
            with self.location.open_for_reading() as path:
                yield from read_table(path, file_name, spec)
        else:
            raise UserError(f"{file_name} has no known format. Use .csv, .tsv, .xlsx, .jsonl, .json or .parquet.")

    def _read_document(self, name: str, encoding: str | None) -> Record:
        document = self.location / name
        with document.open_for_reading() as path, open_text_file(path, str(document), encoding) as stream:
            text = stream.read(MAX_ROW_CHARACTERS + 1)
        if len(text) > MAX_ROW_CHARACTERS:
            raise create_length_error(str(document))
        directory = name.rpartition("/")[0]
        return {"file": name, "text": text.rstrip("\r\n")} | ({"label": directory} if directory else {})


def find_sources(inputs: Uri | Sequence[Uri], role: Literal["train", "test"] | None = None) -> list[Source]:
    """Return the sources in the files and directories `inputs`, in order. Raise `UserError` if one is missing.

    With `role`, only that split is selected from a directory that contains several splits.
    """
    uris = [inputs] if isinstance(inputs, str) or not isinstance(inputs, Sequence) else inputs
    if not uris:
        raise UserError("No input was specified. Pass a file or a directory.")
    sources = [source for uri in uris for source in _select_split(_list_sources(parse_uri(uri)), role)]
    if role == "train" and (test_files := [str(source.location) for source in sources if source.role == "test"]):
        log.warning("Training on %s, whose name marks a test split. Do not evaluate on it.", format_list(test_files))
    return sources


def _select_split(sources: list[Source], role: str | None) -> list[Source]:
    accepted_roles = {None: (), "train": ("train", None), "test": ("test",)}[role]
    selected = [source for source in sources if source.role in accepted_roles] or sources
    if len(selected) < len(sources):
        skipped = format_list(source.location.name for source in sources if source not in selected)
        log.warning("Reading the %s split only, and not %s. Name a file to include it.", role, skipped)
    return selected


def list_entries(location: Location) -> list[Location]:
    """Return the table files and subdirectories in the directory `location`, sorted. Raise `UserError` if none."""
    paths = [name.partition("/") for name in location.list_files() if not _IGNORED.search(name)]
    names = {name for name, separator, _ in paths if separator or get_table_suffix(name) in _READERS.keys() - {".txt"}}
    if not names:
        raise UserError(f"There is no dataset at or below {location}. Check the path.")
    if ignored := sorted({name for name, _, _ in paths} - names):
        log.warning("%s: not reading %s.", location, format_list(ignored))
    return [location / name for name in sorted(names)]


def _list_input_files(location: Location) -> list[str]:
    """List a directory, without hidden files and without the artifacts that an earlier command wrote below it."""
    names = [name for name in location.list_files() if not _IGNORED.search(name)]
    prefixes = [name.removesuffix(MANIFEST_FILE) for name in names if name.endswith(f"/{MANIFEST_FILE}")]
    artifact_prefixes = tuple(prefix for prefix in prefixes if _try_get_artifact_format(location / prefix.rstrip("/")))
    return [name for name in names if not name.startswith(artifact_prefixes)]


def _list_sources(location: Location) -> list[Source]:
    if location.is_file():
        return [Source(location)]
    names = _list_input_files(location)
    if not names:
        raise UserError(f"There is no file at or below {location}. Check the path.")
    if format_name := _try_get_artifact_format(location):
        raise UserError(f"{location} holds a {format_name} that fewshot wrote. Pass the original file of texts.")
    tables = [name for name in names if get_table_suffix(name) in _READERS.keys() - {".txt"}]
    documents = sorted(set(names) - set(tables))
    nested_documents = [name for name in documents if "/" in name]
    is_class_tree = len(nested_documents) > len(tables)  # one subdirectory per class
    selected = nested_documents if is_class_tree else tables or documents
    if ignored := sorted(set(names) - set(selected)):
        log.warning("%s: not reading %s.", location, format_list(ignored))
    if tables and not is_class_tree:
        return [Source(location / name) for name in tables]
    directories = sorted({name.partition("/")[0] for name in selected})
    if all(name.count("/") > 1 for name in selected) and all(name.lower() in ROLE_ALIASES for name in directories):
        return [source for name in directories for source in _list_sources(location / name)]
    return [Source(location, tuple(selected))]


def _try_get_artifact_format(location: Location) -> str | None:
    try:
        return get_artifact_format(location)
    except UserError:  # an unrelated manifest.json, which may be JSON Lines
        return None
