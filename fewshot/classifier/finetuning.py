"""Fine-tunes a copy of the encoder, so that each example is closer to its class than to similar classes."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from fewshot.classifier.encoding import EncodedExamples
from fewshot.classifier.examples import Examples
from fewshot.classifier.windows import hash_window, split_affixes, split_sentences
from fewshot.config.classifier import ClassifierConfig
from fewshot.encoders.packed import PackedEncoder
from fewshot.encoders.packing import copy_to_device
from fewshot.errors import UserError
from fewshot.methods.base import Method
from fewshot.methods.heads import compute_class_means
from fewshot.training.step import Objective, StepConfig, TrainStep

_REFERENCE_LR, _REFERENCE_WIDTH, _MAX_DEFAULT_LR = 1.5e-4, 384, 1e-3  # tuned on MiniLM; wider encoders need less
_MAX_CHARACTERS_PER_TOKEN = 16  # so that a huge text is truncated before it is split
_MAX_ACTIVATIONS = 25_000_000  # tokens × width × depth without gradient checkpointing, about 1.5 GB

type _Episode = tuple[list[np.ndarray], np.ndarray]  # token sequences, and the way of each


def compute_contrastive_loss(vectors: Tensor, membership: Tensor, scale: float) -> Tensor:
    """Cross-entropy over the cosines of `vectors` [B, D] to leave-one-out class means. `membership` is one-hot."""
    vectors = normalize(vectors, dim=-1)
    means = normalize(membership.T @ vectors - membership[..., None] * vectors[:, None], dim=-1)  # [B, ways, D]
    losses = cross_entropy(scale * (means * vectors[:, None]).sum(-1), membership, reduction="none")
    has_positive = membership @ membership.sum(0) > 1
    return (losses * has_positive).sum() / has_positive.sum().clamp(min=1)


class ContrastiveObjective(Objective[list[_Episode]]):
    """The contrastive loss on batches of similar classes. A batch is one episode, since the loss couples its texts."""

    out_of_memory_advice = "Lower --examples-per-step or --max-length, or pass --steps 0."

    def __init__(self, method: Method, examples: Examples, encoded: EncodedExamples, config: ClassifierConfig) -> None:
        super().__init__(method)
        self.config = config
        self._texts, self._names = examples.texts, list(examples.names.values())
        self._targets, self._sample_weights = examples.targets, np.array(examples.weights)
        vectors, targets = encoded.append_names()
        means = compute_class_means(vectors[None], targets[None], len(self._names))[0]
        self._class_directions = normalize(means, dim=-1).cpu().numpy()
        windows = encoded.windows
        self._boilerplate_hashes = set(windows.hashes[windows.find_boilerplate(encoded.targets)].tolist())
        self._class_visits, self.example_visits = np.zeros(len(self._names)), np.zeros(len(self._texts))
        self._is_long_by_text: dict[str, bool] = {}
        self._rng = np.random.default_rng(config.seed)

    def set_training_data(self, excluded_indices: np.ndarray, pseudo_labelled: list[list[str]]) -> None:
        """Sample from the examples except `excluded_indices`, and from any `pseudo_labelled` texts, by class."""
        class_ends = np.bincount(self._targets, minlength=len(self._names)).cumsum()
        by_class = np.split(self._targets.argsort(), class_ends[:-1])
        self._indices_by_class = [np.setdiff1d(indices, excluded_indices) for indices in by_class]
        self._pseudo_labelled = pseudo_labelled or [[] for _ in by_class]

    def sample_batch(self, episode_indices: range) -> tuple[list[_Episode], int]:
        """Sample the least visited class and classes similar to it."""
        rng, visits, directions = self._rng, self._class_visits, self._class_directions
        anchor = np.argmin(visits + rng.random(len(visits)) / 2)
        logits = directions @ directions[anchor] / self.config.sampling_temperature + rng.gumbel(size=len(visits))
        logits[anchor] = np.inf
        classes = np.argsort(visits / 2 - logits)[: self.config.train_ways].tolist()
        visits[classes] += 1
        shots = max(1, self.config.examples_per_step // len(classes))
        texts_by_class = [self._sample_texts(target, shots) for target in classes]
        sequences = self._tokenize_texts([text for texts in texts_by_class for text in texts])
        targets = np.repeat(classes, list(map(len, texts_by_class)))
        return [(sequences, targets)], sum(map(len, sequences))

    def forward(self, batch: list[_Episode]) -> dict[str, Tensor]:
        ((sequences, targets),), encoder = batch, self.method.encoder
        # On a CPU, the kernel kills a process that runs out of memory before the step could recover.
        was_checkpointing = encoder.gradient_checkpointing
        encoder.gradient_checkpointing |= sum(map(len, sequences)) * encoder.width * encoder.depth > _MAX_ACTIVATIONS
        vectors = self.method.embed(sequences)[0]
        encoder.gradient_checkpointing = was_checkpointing
        membership = copy_to_device(targets[:, None] == np.unique(targets), vectors.device).to(vectors.dtype)
        return {"loss/total": compute_contrastive_loss(vectors, membership, self.config.scale)}

    def _sample_texts(self, target: int, count: int) -> list[str]:
        """Return up to `count` of the class's least visited examples and pseudo-labelled texts, and its name."""
        indices, pool, name = self._indices_by_class[target], self._pseudo_labelled[target], self._names[target]
        priorities = (self.example_visits[indices] + self._rng.random(len(indices))) / self._sample_weights[indices]
        pool_indices = self._rng.permutation(len(pool))[: round(self.config.pseudo_label_fraction * count)]
        indices = indices[priorities.argsort()][: count - len(pool_indices)]
        self.example_visits[indices] += 1
        texts = [*(self._texts[index] for index in indices), *(pool[index] for index in pool_indices)]
        texts = [text if self._is_long(text) else self._apply_word_dropout(text) for text in texts]
        return [*texts, name] if name else texts

    def _is_long(self, text: str) -> bool:
        """Whether a classifier reads `text` in windows."""
        method = self.method
        if text not in self._is_long_by_text:  # a text recurs at many steps
            may_be_long = len(text) > method.config.max_length < method.max_tokens
            self._is_long_by_text[text] = may_be_long and method.tokenize([text])[1] > 0
        return self._is_long_by_text[text]

    def _apply_word_dropout(self, text: str) -> str:
        """Drop random words, so that a few examples are not memorized."""
        words = text[: self.method.config.max_length * _MAX_CHARACTERS_PER_TOKEN].split()
        keep_mask = self._rng.random(len(words)) > self.config.word_dropout
        return " ".join(word for word, is_kept in zip(words, keep_mask, strict=True) if is_kept) or text

    def _tokenize_texts(self, texts: list[str]) -> list[np.ndarray]:
        sequences, max_length = self.method.tokenize(texts, self.method.max_tokens)[0], self.method.config.max_length
        return [self._sample_span(ids) if len(ids) > max_length else ids for ids in sequences]

    def _sample_span(self, sequence: np.ndarray) -> np.ndarray:
        """Return a random span of a long `sequence`, after removing its boilerplate and dropping random tokens."""
        prefix, body, suffix = split_affixes(self.method, sequence)
        sentences, boilerplate = split_sentences(self.method, body), self._boilerplate_hashes
        content = [ids for ids in sentences if hash_window(np.concatenate([prefix, ids, suffix])) not in boilerplate]
        body = np.concatenate(content or sentences)
        body = body.compress(self._rng.random(len(body)) > self.config.word_dropout)
        length = self.method.config.max_length - len(prefix) - len(suffix)
        start = int(self._rng.integers(max(1, len(body) - length + 1)))
        return np.concatenate([prefix, body[start : start + length] if len(body) else sentences[0], suffix])


class FineTuner:
    """One fine-tune of `steps` steps, which may run in parts. `encoded` holds `examples` as `original` encodes them."""

    def __init__(
        self, original: Method, examples: Examples, encoded: EncodedExamples, config: ClassifierConfig, steps: int
    ) -> None:
        if config.frozen_layers >= (depth := original.encoder.depth):
            raise UserError(f"--frozen-layers {config.frozen_layers} must be below the encoder's depth, {depth}.")
        self._original, self.method, self._finished_steps = original, copy.deepcopy(original), 0
        # The fine-tune has no dropout, but a packed encoder replays CUDA graphs only in training mode.
        encoder = self.method.encoder
        encoder.set_dropout(0.0)
        encoder.train(isinstance(encoder, PackedEncoder))
        lr = config.lr or min(_REFERENCE_LR * (_REFERENCE_WIDTH / encoder.width) ** 1.5, _MAX_DEFAULT_LR)
        step_config = StepConfig(
            steps, lr, config.warmup, config.weight_decay, config.clip, config.train_embeddings, config.frozen_layers
        )
        self.objective = ContrastiveObjective(self.method, examples, encoded, config)
        self.train_step = TrainStep(self.objective, step_config)

    @torch.enable_grad()
    def train_until(
        self,
        end_step: int,
        excluded_indices: np.ndarray,
        pseudo_labelled: list[list[str]],
        on_step: Callable[[], object],
    ) -> None:
        """Continue to `end_step`, on the data that `ContrastiveObjective.set_training_data` describes."""
        self.objective.set_training_data(excluded_indices, pseudo_labelled)
        for step in range(self._finished_steps, end_step):
            self.train_step(step, step)
            on_step()
        self.train_step.optimizer.zero_grad()
        self._finished_steps = end_step

    @torch.no_grad()
    def _interpolate_weights(self) -> None:
        original_weights = dict(self._original.named_parameters())
        for name, weight in self.train_step.optimizer.parameters.items():
            weight.lerp_(original_weights[name], 1 - self.objective.config.tuned_fraction)

    @contextmanager
    def preview_method(self) -> Iterator[Method]:
        """Yield the method as `finalize_method` would return it now, and then restore its weights."""
        weights = {name: weight.detach().clone() for name, weight in self.train_step.optimizer.parameters.items()}
        self._interpolate_weights()
        yield self.method
        self.method.load_state_dict(weights, strict=False)

    def finalize_method(self) -> Method:
        """Return the method for serving, with its weights interpolated towards the original's."""
        self._interpolate_weights()
        self.method.encoder.set_cuda_graphs(False)
        self.method.encoder.gradient_checkpointing = False
        return self.method.eval()
