"""Formats the results as Markdown and CSV tables."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from statistics import mean, stdev
from typing import Any

from fewshot.config.schema import format_flag
from fewshot.data.splits import NUMBERED_PARTITIONS
from fewshot.reproduction.published import ACCURACY, DOCUMENTS, INTENTS
from fewshot.reproduction.results import WHOLE, BenchmarkResult
from fewshot.storage import Location
from fewshot.tables.output import write_records

Row = dict[str, Any]

_TRACKS = ("start", "labelled", "pool_rows", "pool", "transductive")
_ORDER = {name: index for index, name in enumerate((*INTENTS, *DOCUMENTS))}
_LEGEND = """# Results

`fewshot reproduce` wrote this page from `cells.jsonl`. Figures are accuracies in percent on test classes.

- **Labelled** uses labelled data only, ± its standard deviation over partitions. **Start** is the same model untrained.
- **Published** is the paper's: SELP's mean of `01` to `05`, and PGCA's on a partition of its own.
- **Pool** has half of every class as unlabelled texts. It scores the other half, without the pool and then with it.
- **Transductive** lets an episode's queries inform each other, which neither paper does.
- **Gain** is a variant's labelled accuracy less the whole model's on the same episodes, ± its standard deviation over
  those pairs of runs.
"""


def _group_by[Item](items: Iterable[Item], key: Callable[[Item], Hashable]) -> dict[Any, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def _compute_stdev(values: Sequence[float]) -> float | None:
    return stdev(values) if len(values) > 1 else None


def _compute_mean(values: Sequence[float | None]) -> float | None:
    """Return None if any of `values` is None, so that every column covers the same runs."""
    return None if None in values else mean(value for value in values if value is not None)


def _format_differences(result: BenchmarkResult) -> str:
    changed = [f"{format_flag(name)} {value}" for name, value in result.subject.changed.items()]
    return "; ".join(
        ["another copy of the data"] * (result.subject.own_copy and result.subject.dataset in _ORDER) + changed
    )


def _get_group_key(result: BenchmarkResult) -> tuple[Any, ...]:
    """Return a key shared by results that differ only in variant, seed and numbered partition."""
    subject = result.subject
    split = "" if subject.split in NUMBERED_PARTITIONS else subject.split
    return (
        subject.method,
        subject.recipe,
        result.shots,
        _ORDER.get(subject.dataset, len(_ORDER)),
        subject.dataset,
        split,
        _format_differences(result),
    )


def _build_row(results: list[BenchmarkResult], baselines: list[BenchmarkResult]) -> Row:
    subject, shots = results[0].subject, results[0].shots
    partitions = _group_by(results, lambda result: result.subject.split)
    by_track = {
        track: [_compute_mean([getattr(result.scores, track) for result in seeds]) for seeds in partitions.values()]
        for track in _TRACKS
    }
    baseline_scores = {(result.subject.split, result.subject.seed): result.scores.labelled for result in baselines}
    pairs = [
        (result.scores.labelled, baseline_scores.get((result.subject.split, result.subject.seed))) for result in results
    ]
    gains = [score - baseline for score, baseline in pairs if baseline is not None and subject.variant != WHOLE]
    published = ACCURACY.get(subject.method, {}).get(subject.dataset, {}).get(shots)
    return {
        **subject.model_dump(include={"dataset", "method", "recipe", "variant"}),
        "shots": shots,
        "partitions": " ".join(sorted(partitions)),
        "runs": len(results),
        **{track: _compute_mean(values) for track, values in by_track.items()},
        "spread": _compute_stdev([value for value in by_track["labelled"] if value is not None]),
        "published": published if subject.variant == WHOLE and subject.changed.get("ways", "5") == "5" else None,
        "gain": _compute_mean(gains) if gains else None,
        "gain_spread": _compute_stdev(gains),
        "training_seconds": round(mean(result.training_seconds for result in results)),
        "workers": "; ".join(sorted({result.workers for result in results})),
        "differences": _format_differences(results[0]),
    }


def build_rows(results: Iterable[BenchmarkResult]) -> list[Row]:
    rows = []
    for _, group in sorted(_group_by(results, _get_group_key).items()):
        variants = _group_by(group, lambda result: result.subject.variant)
        rows += [_build_row(variants[name], variants.get(WHOLE, [])) for name in sorted(variants, key=WHOLE.__ne__)]
    return rows


def _escape_markdown(value: object) -> str:
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", " ".join(str(value).split()))


def _format_number(value: float | None, spread: float | None = None, format_spec: str = ".1f") -> str:
    return "" if value is None else f"{value:{format_spec}}" + ("" if spread is None else f" ± {spread:.1f}")


def _format_table(title: str, lines: list[dict[str, str]]) -> str:
    cells = [list(lines[0]), ["---"] * len(lines[0]), *(list(line.values()) for line in lines)]
    return f"## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in cells)


def _format_dataset_row(row: Row) -> dict[str, str]:
    return {
        "Set": _escape_markdown(row["dataset"]),
        "Partitions": _escape_markdown(row.get("partitions", "")),
        "Start": _format_number(row["start"]),
        "Labelled": _format_number(row["labelled"], row.get("spread")),
        "Published": _format_number(row["published"]),
        "Pool": "" if row["pool"] is None else f"{row['pool_rows']:.1f} → {row['pool']:.1f}",
        "Transductive": _format_number(row["transductive"]),
        "Training a run": _escape_markdown(f"{row['training_seconds']} s, {row['workers']}")
        if "workers" in row
        else "",
        "Differences": _escape_markdown(row.get("differences", "")),
    }


def _build_mean_rows(section: list[Row]) -> list[Row]:
    """Average over the datasets that the papers average, using each dataset's row with the most partitions."""
    complete_rows = {}
    for name, dataset_rows in _group_by(section, lambda row: row["dataset"]).items():
        by_count = _group_by(dataset_rows, lambda row: len(row["partitions"].split()))
        if len(candidates := by_count[max(by_count)]) == 1:
            complete_rows[name] = candidates[0]
    rows = []
    for title, names in {"Mean of the intent sets": INTENTS, "Mean of all eight": (*INTENTS, *DOCUMENTS)}.items():
        selected_rows = [complete_rows[name] for name in names if name in complete_rows]
        if len(selected_rows) == len(names) and len({row["partitions"] for row in selected_rows}) == 1:
            differing = ", ".join(row["dataset"] for row in selected_rows if row["differences"])
            rows.append(
                {"dataset": title, "differences": differing and f"those of {differing}"}
                | {key: _compute_mean([row[key] for row in selected_rows]) for key in (*_TRACKS, "published")}
            )
    return rows


def _format_variant_row(row: Row) -> dict[str, str]:
    return {
        "Set": _escape_markdown(row["dataset"]),
        "Partitions": _escape_markdown(row["partitions"]),
        "Variant": _escape_markdown(row["variant"]),
        "Runs": str(row["runs"]),
        "Start": _format_number(row["start"]),
        "Labelled": _format_number(row["labelled"]),
        "Gain": _format_number(row["gain"], row["gain_spread"], "+z.1f"),
        "Differences": _escape_markdown(row["differences"]),
    }


def format_markdown(rows: list[Row]) -> str:
    parts = [_LEGEND]
    sections = _group_by(rows, lambda row: f"{row['method'].upper()}, `{row['recipe']}`, {row['shots']}-shot")
    for title, section in sections.items():
        if baselines := [row for row in section if row["variant"] == WHOLE]:
            parts.append(
                _format_table(title, [_format_dataset_row(row) for row in baselines + _build_mean_rows(baselines)])
            )
        if variants := [row for row in section if row["variant"] != WHOLE]:
            parts.append(
                _format_table(f"{title}: ablations and controls", [_format_variant_row(row) for row in variants])
            )
    return "\n".join(parts)


def write_tables(directory: Location, results: list[BenchmarkResult]) -> None:
    rows = build_rows(results)
    (directory / "table.md").write_bytes(format_markdown(rows).encode())
    rounded = [
        {name: round(value, 2) if isinstance(value, float) else value for name, value in row.items()} for row in rows
    ]
    write_records(directory / "table.csv", rounded)
