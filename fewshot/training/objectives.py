"""The episodic objective of meta-training. Fine-tuning's is in `classifier.finetuning`."""

from dataclasses import fields
from typing import TYPE_CHECKING

from torch import Tensor

from fewshot.data.sampling import EpisodeRows, EpisodeSampler
from fewshot.training import distributed
from fewshot.training.inputs import EpisodeEncoder, get_unique_ids
from fewshot.training.step import Objective, StepConfig, TrainStep

if TYPE_CHECKING:
    from fewshot.config.schema import RunConfig
    from fewshot.data.mixture_sampling import MixtureSampler


class EpisodeObjective(Objective[EpisodeRows]):
    """The method's `compute_losses` on episodes from `sampler`."""

    out_of_memory_advice = (
        "Run it again with a lower --tokens-per-pass, or start a run with a lower --max-length or --train-ways."
    )

    def __init__(self, inputs: EpisodeEncoder, sampler: EpisodeSampler) -> None:
        super().__init__(inputs.method)
        self.inputs, self.sampler = inputs, sampler

    def sample_batch(self, episode_indices: range) -> tuple[EpisodeRows, int]:
        batch = self.sampler.sample_episodes(episode_indices)
        return batch, sum(map(len, self.inputs.tokenize_rows(batch.get_unique_rows())))

    def forward(self, batch: EpisodeRows) -> dict[str, Tensor]:
        if not self.method.training:  # as after a validation
            self.method.train()
        return self.method.compute_losses(self.inputs.encode_for_training(batch)[0])


class MixtureObjective(Objective[list[list[EpisodeRows]]]):
    """The method's `compute_losses`, averaged over the views of each episode from `sampler`, then over episodes."""

    out_of_memory_advice = EpisodeObjective.out_of_memory_advice

    def __init__(self, inputs: EpisodeEncoder, sampler: MixtureSampler) -> None:
        super().__init__(inputs.method)
        self.inputs, self.sampler = inputs, sampler

    def sample_batch(self, episode_indices: range) -> tuple[list[list[EpisodeRows]], int]:
        batch = self.sampler.sample_episodes(episode_indices)
        rows, _ = get_unique_ids([view for views in batch for view in views])
        return batch, sum(map(len, self.inputs.tokenize_rows(rows)))

    def forward(self, batch: list[list[EpisodeRows]]) -> dict[str, Tensor]:
        if not self.method.training:
            self.method.train()
        encoded = self.inputs.encode_for_training(*(view for views in batch for view in views))
        weights = [1 / (len(batch) * len(views)) for views in batch for _ in views]
        metrics: dict[str, Tensor] = {}
        for weight, losses in zip(weights, map(self.method.compute_losses, encoded), strict=True):
            metrics = {name: metrics.get(name, 0) + weight * value for name, value in losses.items()}
        return metrics


def build_episode_step(
    inputs: EpisodeEncoder, sampler: EpisodeSampler | MixtureSampler, config: RunConfig
) -> TrainStep:
    """Return the step that meta-trains `inputs.method` on episodes from `sampler`."""
    step_config = StepConfig(**{field.name: getattr(config, field.name) for field in fields(StepConfig)})
    objective = (
        EpisodeObjective(inputs, sampler) if isinstance(sampler, EpisodeSampler) else MixtureObjective(inputs, sampler)
    )
    return TrainStep(objective, step_config, distributed.get_rank(), distributed.get_world_size())
