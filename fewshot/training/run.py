"""A run's directory: initializing one, and deciding whether a command may resume one."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fewshot.config.loading import build_method_config, get_run_fields
from fewshot.config.schema import RunConfig, RuntimeConfig, TrainingDataConfig, format_flag
from fewshot.data.dataset import Dataset
from fewshot.data.mixture import Mixture, TrainingData
from fewshot.data.staging import copy_dataset
from fewshot.errors import UserError
from fewshot.storage import Location, parse_uri
from fewshot.storage.artifacts import (
    MANIFEST_FILE,
    ArtifactFormat,
    get_artifact_format,
    list_foreign_files,
    read_manifest,
)
from fewshot.training.checkpoint import write_initial_checkpoint
from fewshot.training.planning import adjust_config, build_initial_model, load_label_words
from fewshot.training.state import TrainerState

RUN = ArtifactFormat("run", 1)
CONFIG = "config.json"


def _drop_mutable_keys(values: Mapping[str, Any], config: RunConfig) -> dict[str, Any]:
    """Paths are mutable too: files may move, so they are compared by content."""
    mutable_keys = {*RuntimeConfig.model_fields, *TrainingDataConfig.model_fields, *config.model.file_keys}
    return {name: value for name, value in values.items() if name not in mutable_keys}


def get_run_identity(config: RunConfig, dataset: TrainingData) -> dict[str, Any]:
    """Return the values of `config` and `dataset` that must not change when a run resumes."""
    label_words = json.dumps(load_label_words(config, dataset), sort_keys=True).encode()
    return _drop_mutable_keys(config.to_flat_dict(), config) | {
        "prompt": config.prompt,
        "data": dataset.fingerprint[:16],
        "label_words": hashlib.sha256(label_words).hexdigest()[:16],
    }


def read_existing_manifest(directory: Location, artifact_format: ArtifactFormat) -> dict[str, Any] | None:
    """Return the manifest of `directory`, which must have `artifact_format`, or None if `directory` is empty."""
    if get_artifact_format(directory):
        return read_manifest(directory, artifact_format)
    if list_foreign_files(directory, set()):
        raise UserError(f"{directory} holds other files. Choose a new or empty directory for --out.")
    return None


def validate_resume_config(directory: Location, stored: Mapping[str, Any], requested: Mapping[str, Any]) -> None:
    """Raise `UserError` if the `requested` identity differs from the one `stored` in `directory`."""
    # A key that only one side has follows from another key that differs, or is newer than the stored run.
    stored = {"prompt": None, **stored}  # version 1 runs had no prompt
    differences = [
        f"{format_flag(name)} was {stored[name]!r} and is now {value!r}"
        for name, value in requested.items()
        if stored.get(name, value) != value
    ]
    if differences:
        raise UserError(
            f"{directory} was started with other settings or data: {'; '.join(differences)}. "
            "Choose another --out, or repeat the original command to resume."
        )


def load_resume_config(run: Location, requested: RunConfig, dataset: TrainingData, worker_count: int) -> RunConfig:
    """Return `requested`, adjusted, with the values that `run` has stored if it exists. Nothing is written."""
    config = adjust_config(requested, dataset, worker_count)
    manifest = read_existing_manifest(run, RUN)
    if manifest is None:
        return config
    stored = (run / CONFIG).read_json() if (run / CONFIG).is_file() else {}
    if unknown_keys := {*stored, *manifest["identity"]} - get_run_fields(requested.model.method).keys():
        raise UserError(
            f"{run} has the unknown setting {min(unknown_keys)!r}. Upgrade fewshot, or choose another --out."
        )
    # A value may equal either the originally requested one, in the manifest, or the adjusted one, in the config file.
    identity = get_run_identity(requested, dataset)
    changed_values = {name: value for name, value in identity.items() if stored.get(name, ()) != value}
    validate_resume_config(run, manifest["identity"], changed_values)
    stored |= build_method_config(stored).model_dump() if stored else {}  # with the defaults that checkpoints get
    episodes_per_step = max(stored.get("episodes_per_step", 1), config.episodes_per_step)
    return config.replace(**_drop_mutable_keys(stored, config) | {"episodes_per_step": episodes_per_step})


def prepare_run(run: Location, requested: RunConfig, dataset: TrainingData, worker_count: int) -> RunConfig:
    """Write the files that workers need to `run`, and return its config. Invalid input leaves `run` unchanged."""
    config = load_resume_config(run, requested, dataset, worker_count)
    model = None if TrainerState.read(run) else build_initial_model(config, dataset)
    if model:
        config = config.model_copy(update={"model": model.method.config})
        (run / MANIFEST_FILE).write_json(RUN.header | {"identity": get_run_identity(requested, dataset)})
    (run / CONFIG).write_json(config.to_flat_dict())
    if model:
        write_initial_checkpoint(run, model)
    return config


def ensure_shared_dataset(
    dataset: TrainingData, config: TrainingDataConfig, output: Location, on_cluster: bool
) -> TrainingData:
    """Return `dataset`, copied under `output` if it is temporary, or if it is local and workers are `on_cluster`."""
    if isinstance(dataset, Mixture):
        members = [
            replace(
                member,
                location=copy_dataset(Dataset(member.location), output / "data" / member.fingerprint[:16]).location,
            )
            if member.is_temporary or (on_cluster and member.location.is_local)
            else member
            for member in dataset.members
        ]
        return Mixture(members, dataset.train_tasks, dataset.valid_tasks)
    is_staged = len(config.data) == 1 and parse_uri(config.data[0]) == dataset.location
    is_reachable = is_staged and not (on_cluster and dataset.location.is_local)
    return dataset if is_reachable else copy_dataset(dataset, output / "data")
