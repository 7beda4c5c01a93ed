"""Downloads the papers' eight benchmarks by pinned commit, verifies each file's git blob id, and stages them."""

import hashlib
import json
import logging
import os
from dataclasses import dataclass, field
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from fewshot.data.dataset import Dataset
from fewshot.data.splits import Splits
from fewshot.data.staging import open_dataset_writer
from fewshot.errors import UserError, format_suggestion
from fewshot.storage import Uri, parse_uri
from fewshot.storage.temporary import create_temporary_directory
from fewshot.tables.reading import read_labelled_rows

log = logging.getLogger(__name__)

_DEFAULT_SERVER = "https://raw.githubusercontent.com"
_TIMEOUT_SECONDS = 30
_MAX_FILE_BYTES = 100 << 20  # GitHub's file size limit


@dataclass(frozen=True)
class Benchmark:
    """An entry of `benchmarks.json`."""

    credit: str
    repository: str
    commit: str
    directory: str
    rows: dict[str, str]  # file name -> blob id
    partitions: dict[str, dict[str, str]]  # partition name -> role -> blob id of its class list
    classes: list[str] = field(default_factory=list)  # labels by index, if the files have numeric labels
    bao: dict[str, list[int]] = field(default_factory=dict)  # the fixed partition of Bao et al. 2020


BENCHMARKS = {
    name: Benchmark(**entry) for name, entry in json.loads(Path(__file__).with_suffix(".json").read_bytes()).items()
}


def stage_benchmark(name: str, out: Uri, *, mirror: str | None = None) -> Dataset:
    """Stage benchmark `name` at `out`. `mirror` serves OWNER/REPOSITORY/COMMIT/PATH, like raw.githubusercontent.com."""
    benchmark = BENCHMARKS.get(name.lower())
    if benchmark is None:
        raise UserError(f"Unknown benchmark {name!r}. {format_suggestion(name, BENCHMARKS)}")
    server = (mirror or os.environ.get("FEWSHOT_BENCHMARK_MIRROR") or _DEFAULT_SERVER).rstrip("/")
    if not server.startswith(("http://", "https://")) or any(char in server for char in "@?#"):
        # The message omits the URL, which may contain a secret.
        raise UserError("Invalid benchmark mirror: use http(s)://HOST/PATH, without a password or a query.")
    base_url = f"{server}/{benchmark.repository}/{benchmark.commit}/{benchmark.directory}"
    labels = {str(index): label for index, label in enumerate(benchmark.classes)}
    with open_dataset_writer(parse_uri(out)) as writer, create_temporary_directory() as directory:
        log.info("Fetching %s (%s) from %s.", name, benchmark.credit, server)
        splits: Splits = {partition: {} for partition in benchmark.partitions}
        for partition, blob_ids in benchmark.partitions.items():
            for role, blob_id in blob_ids.items():
                content = _download_file(f"{base_url}/few_shot/{partition}/labels.{role}.txt", blob_id)
                splits[partition][role] = [labels.get(label, label) for label in content.decode().split()]
        if benchmark.bao:
            splits["bao"] = {role: [labels[str(index)] for index in indices] for role, indices in benchmark.bao.items()}
        for file_name, blob_id in benchmark.rows.items():
            (directory / file_name).write_bytes(_download_file(f"{base_url}/{file_name}", blob_id))
            for row in read_labelled_rows(directory / file_name, "sentence", "label"):
                writer.add_row(row.text, labels.get(row.label, row.label))
        writer.finalize(splits, {}, name)
    return Dataset(parse_uri(out))


def _download_file(url: str, blob_id: str) -> bytes:
    hint = "Check the network, or set FEWSHOT_BENCHMARK_MIRROR to a server that has the files."
    try:
        with urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            content: bytes = response.read(_MAX_FILE_BYTES)
    except (OSError, HTTPException, ValueError) as error:
        raise UserError(f"Cannot fetch {url}: {getattr(error, 'reason', error)}. {hint}") from None
    if hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False).hexdigest() != blob_id:
        raise UserError(f"Checksum mismatch for {url}: expected git blob id {blob_id}. {hint}")
    return content
