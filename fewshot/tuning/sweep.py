"""A sweep's directory: its manifest, its trial history and its result table."""

import logging
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel
from tensorboard.plugins.hparams import summary_v2 as hparams

from fewshot.config.schema import RunConfig, format_flag
from fewshot.data.mixture import TrainingData
from fewshot.errors import UserError
from fewshot.storage import Location
from fewshot.storage.artifacts import MANIFEST_FILE, ArtifactFormat, translate_format_errors
from fewshot.storage.serializer import Serializer, validate_keys
from fewshot.tables.output import write_records
from fewshot.training.planning import adjust_config, build_initial_model
from fewshot.training.run import get_run_identity, read_existing_manifest, validate_resume_config
from fewshot.training.state import TrainerState
from fewshot.training.tensorboard import BEST_VALIDATION, EventWriter
from fewshot.tuning.space import DIMENSION, SearchSpace

log = logging.getLogger(__name__)

SWEEP = ArtifactFormat("sweep", 1)
# Settings whose values can be validated only by building the model.
_MODEL_KEYS = {"method", "recipe", "encoder", "template", "max_length", "frozen_layers", "label_words", "wordnet"}


class Trial(BaseModel):
    index: int
    settings: dict[str, Any]  # the searched settings; trial 0 has the recipe's values
    status: Literal["running", "finished", "stopped early", "out of time", "diverged", "invalid"] = "running"
    accuracy: float | None = None  # the best validation accuracy
    best_step: int = 0
    steps: int = 0

    def format_settings(self) -> str:
        values = (f"{value:.3g}" if isinstance(value, float) else repr(value) for value in self.settings.values())
        return ", ".join(f"{name} {value}" for name, value in zip(self.settings, values, strict=True))

    def record_state(self, state: TrainerState) -> None:
        """Record the `state` of this trial's run after it has exited."""
        if state.end_reason:
            self.status = "diverged" if state.end_reason == "diverged" else "finished"
        elif self.status == "running":
            self.status = "out of time"
        if state.validations:
            self.accuracy, self.best_step, self.steps = state.best.accuracy, state.best.step, state.step
            log.info("Trial %d %s at step %d: %.1f%%", self.index, self.status, self.steps, 100 * state.best.accuracy)


_TRIAL = Serializer(Trial, "settings", "status", "accuracy", "best_step", "steps", number="index")


@dataclass(frozen=True)
class Sweep:
    location: Location
    space: SearchSpace
    dataset: TrainingData
    trial_count: int
    deadline: float = math.inf  # by the clock of the driver's node, where the trial functions run too
    working_directory: Path = field(default_factory=Path.cwd)  # the driver's, for relative paths in the config

    def get_trial_location(self, index: int) -> Location:
        return self.location / "trials" / f"{index:03d}"

    def get_trial_config(self, index: int, settings: dict[str, Any]) -> RunConfig:
        """Return the config of trial `index`. Trial 0 ignores `settings`, which are its recipe's defaults."""
        return self.space.derive_config((settings if index else {}) | {"out": str(self.get_trial_location(index))})

    def _get_identity(self) -> dict[str, Any]:
        dimensions = {name: DIMENSION.serialize(dimension) for name, dimension in self.space.dimensions.items()}
        return get_run_identity(self.space.config, self.dataset) | {"space": dimensions, "trials": self.trial_count}

    def validate_manifest(self) -> None:
        """Raise `UserError` if the directory holds anything but this sweep."""
        if manifest := read_existing_manifest(self.location, SWEEP):
            validate_resume_config(self.location, manifest["identity"], self._get_identity())

    def write_manifest(self) -> None:
        """Write the manifest, and the columns of TensorBoard's HParams tab. The caller holds the lock."""
        self.validate_manifest()
        (self.location / MANIFEST_FILE).write_json(SWEEP.header | {"identity": self._get_identity()})
        events = EventWriter(self.location / "tensorboard")
        metrics = [hparams.Metric(BEST_VALIDATION, display_name="validation accuracy")]
        events.add_summary(hparams.hparams_config_pb([hparams.HParam(name) for name in self.space.dimensions], metrics))
        events.detach_writer("0")()

    def read_trials(self) -> list[Trial]:
        with translate_format_errors(file := self.location / "trials.json"):
            history = file.read_json() if file.is_file() else {"trials": []}
            validate_keys(history, ["trials"])
            return list(map(_TRIAL.deserialize, history["trials"]))

    def write_trials(self, trials: list[Trial]) -> None:
        (self.location / "trials.json").write_json({"trials": list(map(_TRIAL.serialize, trials))})

    def write_table(self) -> list[Trial]:
        """Write `trials.csv`, and return the trials in its order: best first, with ties in order of index."""
        trials = sorted(self.read_trials(), key=lambda trial: 1 if trial.accuracy is None else -trial.accuracy)
        rows = [
            {"trial": trial.index, "status": trial.status, "valid_accuracy": trial.accuracy}
            | {"best_step": trial.best_step, "steps_run": trial.steps, **trial.settings}
            for trial in trials
        ]
        write_records(self.location / "trials.csv", rows)
        return trials


def validate_search_space(space: SearchSpace, dataset: TrainingData, worker_count: int) -> RunConfig:
    """Raise `UserError` for an infeasible value or an unused setting. Return the default trial's adjusted config."""
    default_config = adjust_config(space.config, dataset, worker_count)
    build_initial_model(default_config, dataset)
    unused_keys = default_config.model.get_unused_keys()
    for name, dimension in space.dimensions.items():
        for value in dimension.values:
            config = adjust_config(space.derive_config({name: value}), dataset, worker_count)
            unused_keys &= config.model.get_unused_keys()
            if name in _MODEL_KEYS:
                build_initial_model(config, dataset)
    for name in unused_keys & space.dimensions.keys():
        raise UserError(f"{format_flag(name)} has no effect with the other settings. Remove it from the search space.")
    return default_config
