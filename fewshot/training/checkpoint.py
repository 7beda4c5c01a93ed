"""Checkpoints. Each holds a complete model and the optimizer's state, and is written while training continues."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import torch
from torch import Tensor

from fewshot.config.schema import Precision
from fewshot.encoders.backbone import write_tensors
from fewshot.model import MODEL, Model, move_to_device
from fewshot.model_format import serialize_tensor_names
from fewshot.storage import Location
from fewshot.storage.artifacts import ArtifactReader, write_artifact
from fewshot.training.state import TrainerState

OPTIMIZER = "optimizer.safetensors"


def get_checkpoint_location(run: Location, step: int) -> Location:
    return run / "checkpoints" / f"step-{step:07d}"


def open_checkpoint(run: Location, step: int) -> ArtifactReader:
    return ArtifactReader(get_checkpoint_location(run, step), MODEL)


def load_checkpoint(run: Location, step: int, device: torch.device, precision: Precision) -> Model:
    """Return the model of `run` at `step`, on `device` and in `precision`."""
    model = Model.read(open_checkpoint(run, step))
    move_to_device(model.method, device, precision)
    return model


def write_initial_checkpoint(run: Location, model: Model) -> None:
    """Write `model` as step 0. Workers load only checkpoints, so they need neither a hub nor the driver's files."""
    model.save(get_checkpoint_location(run, 0))
    TrainerState().write(run)


def _copy_to_cpu(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


class CheckpointWriter:
    """Writes one checkpoint at a time in a background thread. The next call raises a failed write's error."""

    def __init__(self, run: Location) -> None:
        self.run = run
        self._executor = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def raise_if_failed(self) -> None:
        if self._pending and self._pending.done():
            self.wait()

    def save(
        self, state: TrainerState, model: Model, optimizer_state: dict[str, Tensor], write_events: Callable[[], None]
    ) -> Future[None]:
        """Start writing `model` and `optimizer_state`, then call `write_events`, and write `state` last."""
        self.wait()
        state, model = state.model_copy(deep=True), replace(model)
        weights = _copy_to_cpu(model.method.state_dict() if state.step else {})
        moments = _copy_to_cpu(optimizer_state if state.step else {})

        def write_checkpoint() -> None:
            if state.step:
                with write_artifact(get_checkpoint_location(self.run, state.step), MODEL, replace=True) as writer:
                    model.write(writer, weights)
                    if not state.end_reason:
                        write_tensors(writer, OPTIMIZER, serialize_tensor_names(moments))
            write_events()
            state.write(self.run)
            self._prune(state)

        self._pending = self._executor.submit(write_checkpoint)
        return self._pending

    def _prune(self, state: TrainerState) -> None:
        retained = {get_checkpoint_location(self.run, step).name for step in (0, state.best.step, state.step)}
        directory = self.run / "checkpoints"
        for name in {path.partition("/")[0] for path in directory.list_files() if path.startswith("step-")} - retained:
            (directory / name).remove()
