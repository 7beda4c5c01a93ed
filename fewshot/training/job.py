"""The work that is sent to each rank."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fewshot.config.schema import RunConfig
from fewshot.data.mixture import Mixture, TrainingData
from fewshot.data.mixture_sampling import MixtureSampler
from fewshot.data.sampling import EpisodeSampler
from fewshot.storage import Location

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class TrainingJob:
    config: RunConfig
    run: Location
    dataset: TrainingData
    should_finalize: bool = True  # score on the test classes and export; a sweep does so only for its best trial
    unlabelled: Sequence[str] = ()
    on_training_end: Callable[[TrainingJob, torch.device], None] | None = None  # called on every rank after training
    scoring_grid: dict[str, list[Any]] = field(default_factory=dict)  # settings to tune again without retraining


def build_training_sampler(config: RunConfig, dataset: TrainingData) -> EpisodeSampler | MixtureSampler:
    """Return the sampler of `config`'s training episodes from `dataset`."""
    if isinstance(dataset, Mixture):
        return MixtureSampler(dataset, config)
    return EpisodeSampler(
        dataset,
        dataset.get_partition(config.split).train,
        "train",
        config.train_ways,
        config.shots,
        config.train_queries,
        config.seed,
        with_source_set=config.model.uses_source_set,
    )
