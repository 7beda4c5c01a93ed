"""A run's progress: the stored state that points to its checkpoints, and the events that the trainer emits."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from fewshot.storage import Location
from fewshot.storage.artifacts import translate_format_errors
from fewshot.storage.serializer import Serializer


@dataclass(frozen=True)
class ProgressEvent:
    kind: Literal["started", "step", "validation", "note", "idle"]
    step: int = 0
    value: float = 0.0  # a step's loss, or a validation's accuracy
    text: str = ""
    is_best: bool = False  # whether a validation is the best so far
    checkpoint_write: Future[None] | None = None  # of a validation's checkpoint, on rank 0


ProgressCallback = Callable[[ProgressEvent], bool]
"""Receives an event, and returns True to stop the run at its last checkpoint. All ranks must return the same value."""


class ValidationResult(BaseModel):
    step: int
    accuracy: float


class TrainerState(BaseModel):
    """Written last at each checkpoint, so it never points to an incomplete one."""

    step: int = 0
    episodes: int = 0
    seconds: float = 0.0
    validations: list[ValidationResult] = []
    end_reason: Literal["steps", "patience", "diverged"] | None = None

    @property
    def best(self) -> ValidationResult:
        """The earliest validation with the highest accuracy."""
        return max(self.validations, key=lambda validation: validation.accuracy)

    @classmethod
    def read(cls, run: Location) -> TrainerState | None:
        with translate_format_errors(file := run / "checkpoints" / "progress.json"):
            return _STATE.deserialize(file.read_json()) if file.is_file() else None

    def write(self, run: Location) -> None:
        (run / "checkpoints" / "progress.json").write_json(_STATE.serialize(self))


_VALIDATION = Serializer(ValidationResult, "step", "accuracy")
_STATE = Serializer(
    TrainerState, "step", "episodes", "seconds", validations=("validations", _VALIDATION), ended="end_reason"
)
