"""`cells.jsonl`: the finished results, from which the tables are written and a reproduction resumes."""

import json
from collections.abc import Iterable

from pydantic import BaseModel

from fewshot.errors import UserError
from fewshot.storage import Location
from fewshot.storage.artifacts import ArtifactFormat
from fewshot.storage.serializer import Serializer

REPRODUCTION = ArtifactFormat("reproduction", 1)
RESULTS_FILE = "cells.jsonl"
WHOLE = "whole"


class Subject(BaseModel):
    """The identity of a run in the tables."""

    dataset: str
    own_copy: bool  # not fetched by its pinned commit
    method: str
    recipe: str
    variant: str
    changed: dict[str, str]  # settings that are not the recipe's or the paper's
    split: str
    seed: int


class Scores(BaseModel):
    """Accuracies in percent."""

    start: float
    labelled: float
    transductive: float
    pool_rows: float | None = None  # labelled only, on the rows that `pool` is scored on
    pool: float | None = None
    pool_used_for: str | None = None


class BenchmarkResult(BaseModel):
    subject: Subject
    shots: int
    scores: Scores
    digest: str
    best_step: int
    training_seconds: float
    workers: str
    commit: str | None


_SUBJECT = Serializer(Subject, "dataset", "own_copy", "method", "recipe", "variant", "changed", "split", "seed")
_SCORES = Serializer(Scores, "start", "labelled", "transductive", "pool_rows", "pool", "pool_used_for")
_RESULT = Serializer(
    BenchmarkResult,
    "shots",
    "digest",
    "best_step",
    "training_seconds",
    "workers",
    "commit",
    subject=("subject", _SUBJECT),
    scores=("scores", _SCORES),
)


def read_results(directory: Location) -> list[BenchmarkResult]:
    file = directory / RESULTS_FILE
    lines = file.read_bytes().splitlines() if file.is_file() else []
    try:
        return [_RESULT.deserialize(json.loads(line)) for line in lines if line.strip()]
    except ValueError:
        raise UserError(f"{file} has an invalid line. Remove that line to repeat its run.") from None


def add_results(directory: Location, new_results: Iterable[BenchmarkResult]) -> list[BenchmarkResult]:
    """Store `new_results`, replacing earlier ones of the same subject and shots, and return all results."""
    results = {
        (result.subject.model_dump_json(), result.shots): result for result in [*read_results(directory), *new_results]
    }
    sorted_results = [results[key] for key in sorted(results)]
    lines = (
        json.dumps(_RESULT.serialize(result), separators=(",", ":"), ensure_ascii=False) for result in sorted_results
    )
    (directory / RESULTS_FILE).write_bytes("".join(f"{line}\n" for line in lines).encode())
    return sorted_results
