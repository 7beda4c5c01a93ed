"""Validates a config against the data, the encoder and the worker count, before any worker starts."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from fewshot.config.schema import DataConfig, EvaluationConfig, RunConfig
from fewshot.data.dataset import Dataset
from fewshot.data.merging import merge_datasets
from fewshot.data.mixture import TrainingData
from fewshot.data.mixture_loading import open_mixture
from fewshot.data.staging import is_staged, open_dataset
from fewshot.encoders.loading import load_pretrained
from fewshot.errors import UserError
from fewshot.evaluation.episodic import build_evaluation_sampler
from fewshot.methods.registry import build_method
from fewshot.model import Model, find_trained_model
from fewshot.storage import parse_uri
from fewshot.storage.temporary import create_temporary_directory
from fewshot.training.job import build_training_sampler
from fewshot.training.warm_start import get_warm_backbone, inherit_training

log = logging.getLogger(__name__)


@contextmanager
def open_merged_dataset(config: DataConfig, evaluation: EvaluationConfig) -> Iterator[Dataset]:
    """Open the datasets of `config`. Several are merged, according to the split and shots of `evaluation`."""
    options = config.model_dump(include={"splits", "text_column", "label_column", "label_names", "encoding"})
    if config.unlabelled and all(is_staged(parse_uri(uri)) for uri in config.data):
        options["text_column"] = options["encoding"] = None  # these apply to the unlabelled files
    with ExitStack() as stack:
        datasets = [stack.enter_context(open_dataset(uri, **options)) for uri in config.data or [None]]
        if len(datasets) == 1:
            yield datasets[0]
        else:
            directory = stack.enter_context(create_temporary_directory())
            yield merge_datasets(datasets, evaluation.split, evaluation.shots + 1, parse_uri(directory))


def open_training_data(config: RunConfig) -> AbstractContextManager[TrainingData]:
    """Open the mixture of `config` if it has `valid_data`, and otherwise its merged dataset."""
    if not config.valid_data:
        return open_merged_dataset(config, config)
    options = config.model_dump(include={"text_column", "label_column", "encoding"})
    return open_mixture(config.data, config.valid_data, config.mixture, config.shots, **options)


def adjust_config(config: RunConfig, dataset: TrainingData, worker_count: int) -> RunConfig:
    """Adjust recipe defaults to `dataset` and `worker_count`. Raise `UserError` for an infeasible explicit value."""
    changes: dict[str, Any] = {"workers": worker_count}
    if isinstance(dataset, Dataset):
        partition = dataset.get_partition(config.split)
        changes["split"] = next(name for name, candidate in dataset.partitions.items() if candidate is partition)
        if "train_ways" not in config.explicit_keys:
            changes["train_ways"] = max(2, min(config.train_ways, len(partition.train) - config.model.uses_source_set))
    if config.episodes_per_step < worker_count:
        if "episodes_per_step" in config.explicit_keys:
            raise UserError(
                f"--episodes-per-step {config.episodes_per_step} leaves some of the {worker_count} workers without "
                f"an episode. Raise it to {worker_count}, omit it, or lower --workers."
            )
        log.info("Raising --episodes-per-step from %d to %d, one per worker.", config.episodes_per_step, worker_count)
        changes["episodes_per_step"] = worker_count
    config = config.replace(**changes)
    if isinstance(dataset, Dataset):  # a mixture is validated when it is opened
        for phase in ("test", "valid"):
            build_evaluation_sampler(dataset, config, phase)
    build_training_sampler(config, dataset)
    return config


def load_label_words(config: RunConfig, dataset: TrainingData) -> dict[str, list[str]]:
    """Return the words of each label of `dataset`, from the file or the WordNet that `config` names."""
    return config.model.load_label_words(dict(zip(dataset.labels, dataset.names, strict=True)))


def build_initial_model(config: RunConfig, dataset: TrainingData) -> Model:
    """Return the model at step 0 of a run of `config`. A recipe's `max_length` is capped at the encoder's."""
    words = load_label_words(config, dataset)
    source, needs_cloze = find_trained_model(config.encoder), config.model.requires_cloze_head
    if source:
        source.validate_prompt(config.prompt)
        backbone = get_warm_backbone(source, config.encoder, needs_cloze)
    else:
        backbone = load_pretrained(config.encoder, cloze=needs_cloze, prompt=config.prompt)
    depth = backbone.encoder.depth
    if config.frozen_layers >= depth:
        raise UserError(f"--frozen-layers {config.frozen_layers} leaves none of {depth} layers to train. Lower it.")
    if "max_length" not in config.explicit_keys:
        config = config.replace(max_length=min(config.model.max_length, backbone.encoder.max_positions))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(config.seed)
        method = build_method(config.model, backbone)
    method.label_words = words
    return inherit_training(source, method, set(dataset.labels)) if source else Model(method)
