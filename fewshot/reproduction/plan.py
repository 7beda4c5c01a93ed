"""Expands the requested datasets, methods and partitions into runs."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from fewshot.config.loading import resolve_config
from fewshot.config.schema import RunConfig, RuntimeConfig, TrainingDataConfig
from fewshot.data.splits import NUMBERED_PARTITIONS
from fewshot.errors import UserError, format_suggestion
from fewshot.methods.registry import get_method_spec
from fewshot.reproduction.published import DOCUMENTS, LENGTH_LIMITS, get_protocol
from fewshot.reproduction.results import WHOLE, Subject

_UNHASHED_KEYS = RuntimeConfig.model_fields | TrainingDataConfig.model_fields


@dataclass(frozen=True)
class DatasetSpec:
    """A benchmark to fetch, or the user's own dataset."""

    name: str
    partitions: Sequence[str]
    fingerprint: str | None = None  # only for a user's dataset


@dataclass(frozen=True)
class ReproductionRequest:
    """The axes of a reproduction. An empty one takes its default."""

    sources: Sequence[DatasetSpec]
    methods: Sequence[str] = ()
    recipes: Sequence[str] = ()
    shot_counts: Sequence[int] = ()
    partitions: Sequence[str] = ()
    seeds: Sequence[int] = ()
    ablations: bool = False
    variants: Sequence[str] = ()  # a subset of the ablations and controls
    rows_per_class: int | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)  # for every run


@dataclass(frozen=True)
class Run:
    subject: Subject
    config: RunConfig
    shots: tuple[int, ...]  # to evaluate with
    rows_per_class: int | None
    digest: str  # of everything that the scores depend on, so that a changed recipe invalidates a result

    @property
    def name(self) -> str:
        subject = self.subject
        return f"{subject.dataset}-{subject.split}-{subject.method}-{subject.recipe}-{self.digest}"


def _get_variants(method: str) -> dict[str, dict[str, Any]]:
    without = {f"without {part}": {"without": [part]} for part in get_method_spec(method).config_class.parts}
    return {WHOLE: {}} | without | get_method_spec(method).config_class.controls


def _is_requested(request: ReproductionRequest, variant: str) -> bool:
    if variant == WHOLE:
        return True
    return variant.lower() in map(str.lower, request.variants) if request.variants else request.ablations


def _select_splits(request: ReproductionRequest, source: DatasetSpec, method: str) -> Sequence[str]:
    if not request.partitions:
        numbered = [name for name in source.partitions if name in NUMBERED_PARTITIONS]
        return ["bao"] if method == "pgca" and "bao" in source.partitions else numbered or source.partitions
    splits = [name if name in source.partitions else name.zfill(2) for name in request.partitions]
    if missing := [name for name in splits if name not in source.partitions]:
        raise UserError(f"{source.name} has no partition {missing[0]!r}. It has {', '.join(source.partitions)}.")
    return splits


def _generate_runs(request: ReproductionRequest, source: DatasetSpec, method: str, recipe: str) -> Iterator[Run]:
    defaults: dict[str, Any] = {"method": method, "recipe": recipe} | get_protocol(source.name)
    if recipe == "paper" and (limit := LENGTH_LIMITS.get(method, LENGTH_LIMITS["selp"]).get(source.name)):
        defaults["max_length"] = limit
    changed = {
        key: str(value) for key, value in sorted(request.overrides.items()) if key not in RuntimeConfig.model_fields
    }
    changed |= {"rows_per_class": str(request.rows_per_class)} if request.rows_per_class else {}
    shot_counts = sorted(set(request.shot_counts)) or [1, 5]
    seeds = request.seeds or ([0, 1, 2] if request.ablations else [0])
    # The papers train a model for each number of shots. Elsewhere the 1-shot model serves them all.
    scored_shots = {count: (count,) for count in shot_counts} if recipe == "paper" else {1: tuple(shot_counts)}
    variants = {name: changes for name, changes in _get_variants(method).items() if _is_requested(request, name)}
    method_keys = get_method_spec(method).config_class.model_fields.keys()
    for split, seed, variant, shots in product(_select_splits(request, source, method), seeds, variants, scored_shots):
        overrides = {**defaults, **request.overrides, "split": split, "seed": seed, "shots": shots, **variants[variant]}
        # A control may be another method, with fewer settings.
        unused_keys = method_keys - get_method_spec(overrides["method"]).config_class.model_fields.keys()
        config = resolve_config({name: value for name, value in overrides.items() if name not in unused_keys})
        values = {name: value for name, value in config.to_flat_dict().items() if name not in _UNHASHED_KEYS}
        identity = json.dumps([values, request.rows_per_class, source.fingerprint], sort_keys=True)
        subject = Subject(
            dataset=source.name,
            own_copy=source.fingerprint is not None,
            method=method,
            recipe=recipe,
            variant=variant,
            changed=changed,
            split=split,
            seed=seed,
        )
        digest = hashlib.sha256(identity.encode()).hexdigest()[:10]
        yield Run(subject, config, scored_shots[shots], request.rows_per_class, digest)


def plan_runs(request: ReproductionRequest) -> list[Run]:
    """Return the runs of `request`. The default is SELP on every dataset, and PGCA on the four document datasets."""
    runs = {
        run.name: run
        for source in request.sources
        for method in request.methods or (["selp", "pgca"] if source.name in DOCUMENTS else ["selp"])
        for recipe in request.recipes or ["fast"]
        for run in _generate_runs(request, source, method, recipe)
    }
    methods = sorted({run.subject.method for run in runs.values()})
    known_variants = [name for method in methods for name in _get_variants(method)]
    for variant in request.variants:
        if variant.lower() not in map(str.lower, known_variants):
            suggestion = format_suggestion(variant, known_variants)
            raise UserError(f"There is no variant {variant!r} of {' or '.join(methods)}. {suggestion}")
    return list(runs.values())
