"""The training loop, for every method and any number of ranks."""

import time
from statistics import fmean

import torch
from torch import Tensor

from fewshot.encoders.backbone import read_tensors
from fewshot.errors import UserError
from fewshot.evaluation.episodic import compute_accuracies, sample_classes, sample_validation_episodes
from fewshot.model import Model, move_to_device
from fewshot.model_format import deserialize_tensor_names
from fewshot.training import distributed
from fewshot.training.checkpoint import OPTIMIZER, CheckpointWriter, open_checkpoint
from fewshot.training.finalization import finalize_run
from fewshot.training.inputs import EpisodeEncoder
from fewshot.training.job import TrainingJob, build_training_sampler
from fewshot.training.objectives import build_episode_step
from fewshot.training.optimizer import get_lr_multiplier
from fewshot.training.state import ProgressCallback, ProgressEvent, TrainerState, ValidationResult
from fewshot.training.tensorboard import BEST_VALIDATION, EventWriter

_ACCELERATOR_LOG_INTERVAL = 10  # in steps, since reading a metric synchronizes the host with the device


class Trainer:
    """Trains `job` on `device` from the checkpoint that `state` points to, and passes its events to `callback`."""

    def __init__(self, job: TrainingJob, state: TrainerState, device: torch.device, callback: ProgressCallback) -> None:
        self.job, self.config, self.state, self.device, self.callback = job, job.config, state, device, callback
        checkpoint = open_checkpoint(job.run, state.step)
        self.model = Model.read(checkpoint)
        self.inputs = EpisodeEncoder(move_to_device(self.model.method, device, self.config.precision), job.dataset)
        self.sampler = build_training_sampler(self.config, job.dataset)
        self.train_step = build_episode_step(self.inputs, self.sampler, self.config)
        if state.step:
            self.train_step.optimizer.load_state_dict(deserialize_tensor_names(read_tensors(checkpoint, OPTIMIZER)))
        self.validation_episodes = sample_validation_episodes(job.dataset, self.config)
        self.events = EventWriter(job.run / "tensorboard")
        self.writer = CheckpointWriter(job.run)

    def run(self) -> None:
        """Train until the run ends or the callback stops it."""
        try:
            if not self.state.validations:
                self.events.add_config(self.config.to_flat_dict(), self.job.run.name)
                self._validate()
                if self.inputs.truncated_count:
                    counts = f"{self.inputs.truncated_count} of {self.inputs.tokenized_count}"
                    text = f"{counts} validation texts are truncated to --max-length {self.config.model.max_length}."
                    self.callback(ProgressEvent("note", text=text))
            while not self.state.end_reason and self._train_until_validation():
                self._validate()
        finally:
            self.writer.wait()
        if self.state.end_reason == "diverged" and distributed.get_rank() == 0:
            self.state.write(self.job.run)

    def _train_until_validation(self) -> bool:
        """Return False if training diverged or was stopped, which leaves the state at the last checkpoint."""
        config, state = self.config, self.state
        end_step = min(state.step + config.eval_every, config.steps)
        log_interval = 1 if self.device.type == "cpu" else _ACCELERATOR_LOG_INTERVAL
        episode_count, start_time = state.episodes, time.perf_counter()
        for first_step in range(state.step, end_step, log_interval):
            interval_start_time, metrics = time.perf_counter(), []
            for step in range(first_step, min(first_step + log_interval, end_step)):
                metrics.append(self.train_step(step, episode_count))
                episode_count += config.episodes_per_step
            if not self._log_metrics(first_step, metrics, interval_start_time):
                return False
        state.step, state.episodes = end_step, episode_count
        state.seconds += time.perf_counter() - start_time
        dataset, model, labels = self.job.dataset, self.model, self.job.dataset.labels
        # These are new dicts, since the checkpoint writer may still be reading the old ones.
        new_ids = [class_id for class_id in self.sampler.classes if labels[class_id] not in model.class_samples]
        new_names = {labels[class_id]: dataset.names[class_id] for class_id in new_ids}
        model.trained_classes = model.trained_classes | new_names
        model.class_samples = model.class_samples | sample_classes(dataset, new_ids)
        return True

    def _log_metrics(self, first_step: int, metrics: list[dict[str, Tensor]], start_time: float) -> bool:
        """Log the `metrics` of the steps from `first_step`, and return whether training continues."""
        config = self.config
        table = distributed.all_reduce_sum(torch.stack([torch.stack(list(step.values())) for step in metrics])).cpu()
        throughput = len(metrics) * config.episodes_per_step / (time.perf_counter() - start_time)
        if not table.isfinite().all():
            self.state.end_reason = "diverged"
            return False
        for step, row in enumerate(table.tolist(), first_step):
            values = dict(zip(metrics[0], row, strict=True)) | {"speed/episodes_per_second": throughput}
            values["optimizer/learning_rate"] = config.lr * get_lr_multiplier(step, config.steps, config.warmup)
            self.events.add_scalars(step + 1, values)
        self.writer.raise_if_failed()
        return not self.callback(ProgressEvent("step", first_step + len(metrics), values["loss/total"]))

    def _validate(self) -> None:
        state, episodes = self.state, self.validation_episodes
        embeddings = self.inputs.encode_for_evaluation(*episodes.values())
        if not embeddings.vectors.isfinite().all():  # the last update diverged, which no loss has shown yet
            if not state.validations:
                raise UserError(f"The encoder {self.config.encoder} gives NaN before any training. Choose another.")
            state.step, state.end_reason = state.validations[-1].step, "diverged"
            return
        accuracies = distributed.broadcast_object(compute_accuracies(self.model.method, embeddings, episodes))
        accuracy = fmean(accuracies.values())
        state.validations.append(ValidationResult(step=state.step, accuracy=accuracy))
        best = state.best
        if state.step == self.config.steps:
            state.end_reason = "steps"
        elif sum(validation.step > best.step for validation in state.validations) >= self.config.patience:
            state.end_reason = "patience"
        by_dataset = {f"validation/{name}": value for name, value in accuracies.items() if name}
        self.events.add_scalars(
            state.step, {"accuracy/validation": accuracy, BEST_VALIDATION: best.accuracy} | by_dataset
        )
        write_events, write = self.events.detach_writer(f"{state.step:010d}.0"), None
        if distributed.get_rank() == 0:
            write = self.writer.save(state, self.model, self.train_step.optimizer.state_dict(), write_events)
        is_best = best.step == state.step
        self.callback(ProgressEvent("validation", state.step, accuracy, is_best=is_best, checkpoint_write=write))


def run_job(job: TrainingJob, device: torch.device, callback: ProgressCallback = lambda _: False) -> None:
    """Run the prepared `job` on `device` to its end, or until `callback` stops it. Every rank calls this."""
    state = distributed.broadcast_object(TrainerState.read(job.run))
    assert state is not None
    first_step = state.step
    callback(ProgressEvent("started", first_step))
    if not state.end_reason:
        Trainer(job, state, device, callback).run()
    if not distributed.broadcast_object(state.end_reason):  # also waits for rank 0 to write the last checkpoint
        return
    if job.should_finalize:
        finalize_run(job, state, device, first_step)
    if job.on_training_end:
        job.on_training_end(job, device)
