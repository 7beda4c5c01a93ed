"""One optimizer step, for meta-training and fine-tuning alike. An `Objective` supplies the batches and the loss."""

import logging
import math
import sys
from abc import ABC, abstractmethod
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fewshot.encoders.padded import PaddedEncoder
from fewshot.errors import UserError, is_out_of_memory
from fewshot.methods.base import Method
from fewshot.training.optimizer import Optimizer, get_lr_multiplier

log = logging.getLogger(__name__)


class Objective[Batch](nn.Module, ABC):
    """A sampler and a loss. A batch is a sequence of episodes whose losses are independent, so it can be sliced."""

    out_of_memory_advice: ClassVar[str]

    def __init__(self, method: Method) -> None:
        super().__init__()
        self.method = method

    @abstractmethod
    def sample_batch(self, episode_indices: range) -> tuple[Batch, int]:
        """Return the episodes at `episode_indices`, and their token count."""

    @abstractmethod
    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return `loss/total` and other metrics. It must run the encoder too: DDP averages only what runs in here."""


@dataclass(frozen=True)
class StepConfig:
    """The fields of `RunConfig` that a step reads."""

    steps: int
    lr: float
    warmup: float
    weight_decay: float
    clip: float
    train_embeddings: bool
    frozen_layers: int
    head_lr: float | Literal["tied"] = "tied"
    episodes_per_step: int = 1
    tokens_per_pass: int = sys.maxsize
    seed: int | None = None  # of dropout; None leaves PyTorch's global generator untouched


class TrainStep:
    """Trains `objective.method` on this `rank`'s episodes. It recovers from out-of-memory errors where it can."""

    def __init__(self, objective: Objective[Any], config: StepConfig, rank: int = 0, world_size: int = 1) -> None:
        self.objective, self.config, self.rank, self.world_size = objective, config, rank, world_size
        self.tokens_per_pass = config.tokens_per_pass
        method = objective.method
        method.freeze(not config.train_embeddings, config.frozen_layers)
        method.encoder.set_cuda_graphs(method.encoder.device.type == "cuda")
        head_lr = config.lr if config.head_lr == "tied" else config.head_lr
        self.optimizer = Optimizer(method, config.lr, head_lr, config.weight_decay, config.clip)
        self._ddp = None
        if world_size > 1:
            may_be_unused = isinstance(method.encoder, PaddedEncoder)  # an arbitrary transformers model's parameters
            self._ddp = DistributedDataParallel(
                objective, gradient_as_bucket_view=True, find_unused_parameters=may_be_unused
            )

    def __call__(self, step: int, first_episode: int) -> dict[str, Tensor]:
        """Take the step after `step` finished ones. The metrics stay on the device, and sum over ranks."""
        config = self.config
        indices = range(first_episode, first_episode + config.episodes_per_step)[self.rank :: self.world_size]
        batch, token_count = self.objective.sample_batch(indices)
        while True:
            if config.seed is not None:  # a function of `step`, so a resumed run needs no generator state
                torch.manual_seed(int(np.random.SeedSequence([config.seed, step, self.rank]).generate_state(1)[0]))
            pass_count = min(len(batch), math.ceil(token_count / self.tokens_per_pass))
            self._is_all_reducing = False
            try:
                metrics = self._accumulate_gradients(batch, pass_count)
                break
            except (RuntimeError, MemoryError) as error:
                if not (isinstance(error, torch.OutOfMemoryError) or is_out_of_memory(error)):
                    raise
                # Once the all-reduce has begun, one rank cannot retry alone.
                if self._is_all_reducing or not self._reduce_memory_use(token_count, pass_count, len(batch)):
                    raise UserError(
                        f"Out of memory with {token_count // pass_count} tokens in a pass. "
                        + self.objective.out_of_memory_advice
                    ) from None
        norm = self.optimizer.step(get_lr_multiplier(step, config.steps, config.warmup))
        return metrics | {"optimizer/gradient_norm": norm / self.world_size}

    def _accumulate_gradients(self, batch: Any, pass_count: int) -> dict[str, Tensor]:
        self.optimizer.zero_grad()
        metrics: dict[str, Tensor] = {}
        bounds = np.linspace(0, len(batch), pass_count + 1).round().astype(int).tolist()
        for start, end in pairwise(bounds):
            weight, is_last_pass = (end - start) / self.config.episodes_per_step, end == len(batch)
            with self._ddp.no_sync() if self._ddp and not is_last_pass else nullcontext():
                terms = (self._ddp or self.objective)(batch[start:end])
                self._is_all_reducing = bool(self._ddp) and is_last_pass
                (terms["loss/total"] * (weight * self.world_size)).backward()  # DDP divides by the world size
            metrics = {name: metrics.get(name, 0) + weight * value.detach() for name, value in terms.items()}
        return metrics

    def _reduce_memory_use(self, token_count: int, pass_count: int, episode_count: int) -> bool:
        """Apply the next fallback that keeps the gradient. Return False if none is left."""
        encoder = self.objective.method.encoder
        if encoder.set_cuda_graphs(False):
            log.warning("Out of memory; continuing without CUDA graphs.")
        elif pass_count < episode_count:
            self.tokens_per_pass = max(1, token_count // (2 * pass_count))
            log.warning("Out of memory; continuing with %d tokens per pass.", self.tokens_per_pass)
        elif not encoder.gradient_checkpointing:
            encoder.gradient_checkpointing = True
            log.warning("Out of memory; continuing with gradient checkpointing.")
        else:
            return False
        return True
