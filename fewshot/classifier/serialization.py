"""A classifier's stored form: its model's files, `classifier.json` and `classifier.safetensors`."""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fewshot.classifier.calibration import Calibration, Estimate
from fewshot.classifier.diagnostics import ClassScore, Confusion, Example, Report, Suspect
from fewshot.classifier.encoding import EncodedExamples
from fewshot.classifier.examples import Examples, Label
from fewshot.classifier.scoring import Scorer
from fewshot.classifier.state import ClassifierState, InitialState
from fewshot.classifier.windows import Windows
from fewshot.config.classifier import IN_SCOPE_RATE
from fewshot.data.labels import match_labels
from fewshot.data.texts import normalize_text
from fewshot.encoders.backbone import read_tensors, write_tensors
from fewshot.errors import UserError, format_list
from fewshot.methods.base import ClassState
from fewshot.methods.heads import LinearHead
from fewshot.model import CLASSIFIER, Model
from fewshot.storage import Location
from fewshot.storage.artifacts import (
    ArtifactReader,
    ArtifactWriter,
    get_artifact_format,
    translate_format_errors,
    write_artifact,
)
from fewshot.storage.serializer import Serializer, validate_keys

_METADATA_FILE = "classifier.json"
_TENSORS_FILE = "classifier.safetensors"
_METADATA_KEYS = (
    "classes",
    "texts",
    "positions",
    "text_columns",
    "max_length",
    "in_scope_rate",
    "episodic_head",
    "memorised",
    "calibration",
    "report",
)
_CLASS_KEYS = ("label", "name", "logit_bias", "closeness_deficit")

_ESTIMATE = Serializer(Estimate, "accuracy", "macro_accuracy", "sample_size")
_CALIBRATION = Serializer(
    Calibration,
    "default_threshold",
    sharpness="inverse_temperature",
    closeness="scope_scores",
    estimate=("estimate", _ESTIMATE),
)
_EXAMPLE = Serializer(Example, "position", "text", "label")
_SUSPECT = Serializer(Suspect, "likelier", "confidence", example=("example", _EXAMPLE))
_CLASS_SCORE = Serializer(ClassScore, "label", "held_out", "correct", "predicted")
_REPORT = Serializer(
    Report,
    "classes",
    "examples",
    "steps",
    "unlabelled",
    "pool_rejection",
    "head",
    "has_names",
    "is_estimate_inherited",
    "is_outdated",
    estimate=("estimate", _ESTIMATE),
    class_scores=("class_scores", _CLASS_SCORE),
    confusions=("confusions", Serializer(Confusion, first="first", second="second", times="times")),
    suspects=("suspects", _SUSPECT),
    duplicates=("duplicates", _EXAMPLE),
)
_HEAD = Serializer(LinearHead, "weights", "bias")
_WINDOWS = Serializer(Windows, "vectors", "token_counts", "hashes", "text_indices")
_ENCODED = Serializer(
    EncodedExamples,
    "vectors",
    "targets",
    "sample_weights",
    "boilerplate",
    "names",
    "names_as_texts",
    windows=("windows", _WINDOWS),
    named="has_name",
    clusters="centroids",
    cluster_targets="centroid_targets",
)


def _flatten_tensors(groups: dict[str, Any]) -> dict[str, Tensor]:
    """{"head": {"bias": x}} -> {"head.bias": x}. Copies, since safetensors refuses tensors that share memory."""
    tensors = {name: value.clone() for name, value in groups.items() if not isinstance(value, dict)}
    for name in groups.keys() - tensors.keys():
        tensors |= {f"{name}.{key}": value.clone() for key, value in groups[name].items()}
    return tensors


def _nest_tensors(tensors: dict[str, Tensor]) -> dict[str, Any]:
    groups: dict[str, Any] = {}
    for name, tensor in tensors.items():
        group, _, key = name.rpartition(".")
        (groups.setdefault(group, {}) if group else groups)[key] = tensor
    return groups


def write_classifier(writer: ArtifactWriter, state: ClassifierState, in_scope_rate: float | None) -> None:
    """Add `state` to an artifact. `in_scope_rate` becomes the default of `Classifier.load`."""
    examples, scorer, calibration = state.examples, state.scorer, state.calibration
    biases, deficits = calibration.logit_biases, calibration.scope_deficits
    metadata = {
        "classes": [
            dict(zip(_CLASS_KEYS, (label, name, biases.get(label, 0.0), deficits.get(label, 0.0)), strict=True))
            for label, name in examples.names.items()
        ],
        "texts": examples.texts,
        "positions": examples.positions,
        "text_columns": state.text_columns,
        "max_length": state.model.method.max_tokens,
        "in_scope_rate": in_scope_rate or IN_SCOPE_RATE,
        "episodic_head": state.initial.has_episodic_head,
        "memorised": sorted(state.initial.training_text_hashes),
        "calibration": _CALIBRATION.serialize(calibration),
        "report": _REPORT.serialize(state.report),
    }
    tensors = _ENCODED.serialize(state.encoded) | {
        "window_attention": scorer.window_attention,
        "background": state.initial.background,
        "head": _HEAD.serialize(scorer.state.head),
        "closeness": _HEAD.serialize(scorer.scope_head),
        "context": dict(enumerate(scorer.state.context)),
    }
    state.model.write(writer)
    writer.write_bytes(_METADATA_FILE, json.dumps(metadata).encode())
    write_tensors(writer, _TENSORS_FILE, _flatten_tensors(tensors))


def _migrate_version_1(metadata: dict[str, Any], tensors: dict[str, Tensor], max_length: int) -> None:
    """Add the keys of version 2, in place, with the values that keep every prediction."""
    calibration, vectors, classes = metadata["calibration"], tensors["vectors"], metadata["classes"]
    accuracy = calibration.pop("accuracy")
    estimate = None if accuracy is None else Estimate(accuracy, None, len(calibration["closeness"]))
    calibration.update(estimate=estimate and _ESTIMATE.serialize(estimate), default_threshold=0.4)
    report = Report(steps=None if metadata["memorised"] else 0, estimate=estimate, is_outdated=True)
    metadata.update(
        classes=[entry | {"logit_bias": 0.0, "closeness_deficit": 0.0} for entry in classes],
        positions=list(range(len(vectors))),
        text_columns=[],
        max_length=max_length,
        episodic_head=False,
        report=_REPORT.serialize(report),
    )
    tensors.update(sample_weights=torch.ones(len(vectors)), background=vectors[:0], boilerplate=vectors[:0])
    tensors.update(_flatten_tensors({"windows": _WINDOWS.serialize(Windows.create_empty(vectors))}))
    tensors["window_attention"] = torch.zeros_like(tensors["names"])


def _read_parts(artifact: ArtifactReader) -> tuple[dict[str, Any], dict[str, Tensor], Examples]:
    metadata, tensors = json.loads(artifact.read_bytes(_METADATA_FILE)), read_tensors(artifact, _TENSORS_FILE)
    if artifact.manifest["version"] == 1:
        _migrate_version_1(metadata, tensors, artifact.manifest["settings"]["max_length"])
    validate_keys(metadata, _METADATA_KEYS)
    for entry in metadata["classes"]:
        validate_keys(entry, _CLASS_KEYS)
    names = {entry["label"]: entry["name"] for entry in metadata["classes"]}
    classes = list(names)
    labels = [classes[target] for target in tensors["targets"].tolist()]
    examples = Examples(names, metadata["texts"], labels, metadata["positions"], tensors["sample_weights"].tolist())
    return metadata, tensors, examples


def read_classifier(artifact: ArtifactReader, model: Model) -> tuple[ClassifierState, float]:
    """Return the classifier, on its model's device, and the in-scope rate that it was saved with."""
    with translate_format_errors(artifact.location / _METADATA_FILE):
        metadata, tensors, examples = _read_parts(artifact)
        device = model.method.encoder.device
        groups = _nest_tensors({name: tensor.to(device, copy=True) for name, tensor in tensors.items()})
        context = tuple(tensor for _, tensor in sorted(groups.pop("context", {}).items()))
        scorer = Scorer(
            ClassState(_HEAD.deserialize(groups.pop("head")), context),
            _HEAD.deserialize(groups.pop("closeness")),
            groups["boilerplate"],
            groups.pop("window_attention"),
        )
        calibration = _CALIBRATION.deserialize(metadata["calibration"])
        for entry in metadata["classes"]:
            calibration.logit_biases[entry["label"]] = entry["logit_bias"]
            calibration.scope_deficits[entry["label"]] = entry["closeness_deficit"]
        model.method.max_tokens = metadata["max_length"]
        hashes = frozenset(metadata["memorised"])
        initial = InitialState(model, metadata["episodic_head"], groups.pop("background"), hashes, calibration)
        report, text_columns = _REPORT.deserialize(metadata["report"]), tuple(metadata["text_columns"])
        state = ClassifierState(initial, examples, _ENCODED.deserialize(groups), scorer, report, text_columns)
        return state, metadata["in_scope_rate"]


def validate_replacement(
    location: Location, classes: Iterable[Label], texts: Iterable[str], removed_classes: Collection[Label] = ()
) -> None:
    """Raise `UserError` if a classifier at `location` has classes or examples beyond `classes` and `texts`."""
    if get_artifact_format(location) != CLASSIFIER.name:
        return
    with translate_format_errors(location / _METADATA_FILE):
        stored = _read_parts(ArtifactReader(location, CLASSIFIER))[2]
    removed, new_texts = match_labels(stored.classes, removed_classes), set(map(normalize_text, texts))
    kept = match_labels(stored.classes, classes)
    lost_classes = [label for label in stored.classes if label not in kept and label not in removed]
    rows = zip(stored.texts, stored.labels, strict=True)
    lost_example_count = sum(label not in removed and normalize_text(text) not in new_texts for text, label in rows)
    if lost_classes or lost_example_count:
        names = f" ({format_list(lost_classes, 3)})" if lost_classes else ""
        raise UserError(
            f"The classifier in {location} has {len(lost_classes)} class(es){names} and {lost_example_count} "
            "example(s) that the new one lacks. Choose another --out, or pass --overwrite (overwrite=True in Python) "
            "to discard them. Classifier.add_examples applies corrections and keeps the rest."
        )


@contextmanager
def open_classifier_writer(location: Location) -> Iterator[ArtifactWriter]:
    """Validate and lock `location` on entry. An earlier classifier there stays intact until the block has ended."""
    with location.acquire_lock(), write_artifact(location, CLASSIFIER, replace=True) as writer:
        yield writer
