"""The papers' protocol: mean accuracy over seeded episodes, with a 95% interval."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fewshot.config.schema import EvaluationConfig, RunConfig
from fewshot.data.dataset import Dataset
from fewshot.data.mixture import Mixture, TrainingData
from fewshot.data.mixture_sampling import sample_mixture_validation
from fewshot.data.names import get_readable_name
from fewshot.data.sampling import EpisodeRows, EpisodeSampler, Phase
from fewshot.data.texts import deduplicate_texts, hash_text
from fewshot.errors import UserError, format_list
from fewshot.methods.base import Method
from fewshot.model import Model
from fewshot.semi_supervised.smoothing import PoolUsage, encode_pool, smooth_with_pool
from fewshot.semi_supervised.transduction import compute_transductive_logits
from fewshot.training.inputs import EmbeddedRows, EpisodeEncoder

log = logging.getLogger(__name__)

_VECTOR_BATCH_SIZE = 4096
_CLASS_SAMPLE_SIZE = 16


def build_evaluation_sampler(
    dataset: Dataset, config: EvaluationConfig, phase: Phase, seed: int = 0, max_rows: int | None = None
) -> EpisodeSampler:
    """Return the sampler of the classes that `config.split` assigns to `phase`."""
    classes = getattr(dataset.get_partition(config.split), phase)
    return EpisodeSampler(dataset, classes, phase, config.ways, config.shots, config.queries, seed, max_rows=max_rows)


def sample_validation_episodes(dataset: TrainingData, config: RunConfig) -> dict[str, EpisodeRows]:
    """Return a run's validation episodes by name. Its validation accuracy is the mean over these."""
    if isinstance(dataset, Mixture):
        return sample_mixture_validation(dataset, config)
    sampler = build_evaluation_sampler(dataset, config, "valid", max_rows=config.valid_rows)
    return {"": sampler.sample_episodes(range(config.episodes))}


def compute_accuracies(method: Method, embedded: EmbeddedRows, episodes: Mapping[str, EpisodeRows]) -> dict[str, float]:
    """Return the accuracy of `method` on each of `episodes`."""
    return {name: score_episodes(method, embedded, rows)["accuracy"] for name, rows in episodes.items()}


@torch.no_grad()
def predict_episodes(
    method: Method, embedded: EmbeddedRows, episodes: EpisodeRows, transductive: bool = False
) -> np.ndarray:
    """Return the predicted class index of each query of `episodes`, [E, Q]."""
    batch_size = max(1, _VECTOR_BATCH_SIZE // (episodes.supports[0].size + episodes.queries[0].size))
    predictions = []
    for start in range(0, len(episodes), batch_size):
        batch = embedded.gather_episodes(episodes[start : start + batch_size])
        state = method.build_class_state(batch.support_set)
        if transductive:
            features = method.extract_features(state, batch.queries)
            predictions.append(compute_transductive_logits(state.head, features, batch.labels >= 0).argmax(-1))
        else:
            predictions.append(method.score(state, batch.queries).argmax(-1))
    return torch.cat(predictions).cpu().numpy()


def score_episodes(
    method: Method, embedded: EmbeddedRows, episodes: EpisodeRows, transductive: bool = False
) -> dict[str, Any]:
    """Return the accuracy of `method` on `episodes`, with its 95% interval and the protocol."""
    return _score_predictions(predict_episodes(method, embedded, episodes, transductive), episodes, transductive)


def _score_predictions(predictions: np.ndarray, episodes: EpisodeRows, transductive: bool = False) -> dict[str, Any]:
    query_mask = episodes.queries >= 0
    is_correct = predictions.reshape(query_mask.shape) == np.arange(query_mask.shape[1])[:, None]
    accuracies, query_counts = (is_correct & query_mask).sum((1, 2)) / query_mask.sum((1, 2)), query_mask.sum(-1)
    return {
        "accuracy": float(accuracies.mean()),
        "ci95": float(1.96 * accuracies.std(ddof=1) / len(episodes) ** 0.5),
        "transductive": transductive,
        "episodes": len(episodes),
        "ways": episodes.classes.shape[1],
        "shots": episodes.supports.shape[2],
        "queries": episodes.queries.shape[2],
        "fewest_queries": int(query_counts.min()),
        "mean_queries": float(query_counts.mean()),
    }


def sample_classes(dataset: TrainingData, class_ids: Sequence[int]) -> dict[str, list[int]]:
    """Return the fingerprints of a few texts of each class."""
    samples = {}
    for class_id in class_ids:
        rows = dataset.get_class_rows(class_id)
        texts = dataset.get_texts(rows[:: -(-len(rows) // _CLASS_SAMPLE_SIZE)])
        samples[dataset.labels[class_id]] = sorted(set(map(hash_text, texts)))
    return samples


def find_seen_classes(model: Model, sampler: EpisodeSampler) -> list[str]:
    """Return the labels of the `sampler`'s classes that `model` was trained on.

    A class matches by its readable label or name, or by containing most of a trained class's text sample. A numeric
    label is meaningless outside its dataset, so it matches only for a version 1 model, which has no samples.
    """
    dataset, trained_classes = sampler.dataset, model.trained_classes
    names = {*trained_classes.values(), *map(get_readable_name, trained_classes)} - {""}
    unsampled_labels = trained_classes.keys() - model.class_samples.keys()
    sampled_labels = {value: label for label, sample in model.class_samples.items() for value in sample}

    def is_seen(class_id: int) -> bool:
        label = dataset.labels[class_id]
        if names & {get_readable_name(label), dataset.names[class_id]} or label in unsampled_labels:
            return True
        texts = dataset.get_texts(dataset.get_class_rows(class_id)) if sampled_labels else []
        fingerprints = set(map(hash_text, texts))
        counts = Counter(sampled_labels[value] for value in fingerprints & sampled_labels.keys())
        return any(2 * count > len(model.class_samples[trained_label]) for trained_label, count in counts.items())

    return [dataset.labels[class_id] for class_id in sampler.classes if is_seen(class_id)]


class Evaluator:
    """Scores `model` on the `episodes` of `sampler`'s classes, and encodes each text once.

    `pool_texts` are unlabelled. `pool_episodes` are those that `score_with_pool` will be given.
    """

    def __init__(
        self,
        model: Model,
        sampler: EpisodeSampler,
        episodes: Iterable[EpisodeRows],
        pool_texts: Sequence[str] = (),
        pool_episodes: Sequence[EpisodeRows] = (),
        allow_seen: bool = True,
    ) -> None:
        self.method, self.seen_classes = model.method, find_seen_classes(model, sampler)
        if (seen := self.seen_classes) and not allow_seen:
            raise UserError(
                f"The model was trained on {len(seen)} of these classes ({format_list(seen, 3)}). "
                "Use the --split that it was trained with, or pass --allow-seen for a result marked as such."
            )
        self.embedded = EpisodeEncoder(model.method, sampler.dataset).encode_for_evaluation(*episodes, *pool_episodes)
        # A query that is also in the pool could move a support towards itself.
        scored_texts = (text for rows in pool_episodes for text in sampler.dataset.get_texts(rows.get_unique_rows()))
        texts = deduplicate_texts(pool_texts, scored_texts)
        if len(texts) < len(pool_texts):
            log.info("Removed %d unlabelled texts that are also in the episodes.", len(pool_texts) - len(texts))
        self._pool_size = len(texts)
        self._variants = smooth_with_pool(self.embedded, encode_pool(model.method, texts))

    def score(self, episodes: EpisodeRows, transductive: bool = False, usage: PoolUsage = "nothing") -> dict[str, Any]:
        result = score_episodes(self.method, self._variants[usage], episodes, transductive)
        return result | {"seen_classes": len(self.seen_classes)}

    def score_with_pool(self, valid: EpisodeRows, test: EpisodeRows, transductive: bool = False) -> dict[str, Any]:
        """Score `test` with the pool usage that is most accurate on `valid`, which may be none."""
        usage = max(self._variants, key=lambda usage: self.score(valid, usage=usage)["accuracy"])
        baseline = self.score(test, transductive)["accuracy"]
        pool = {"used_for": usage, "accuracy_without": baseline, "texts": self._pool_size}
        return self.score(test, transductive, usage) | {"pool": pool}


def evaluate_model(
    model: Model,
    sampler: EpisodeSampler,
    episode_count: int,
    *,
    allow_seen: bool = False,
    transductive: bool = False,
    pool: tuple[Sequence[str], EpisodeSampler] | None = None,
    predict: Callable[[Method, EmbeddedRows, EpisodeRows], np.ndarray] | None = None,
) -> dict[str, Any]:
    """Score `model` on `episode_count` episodes of `sampler`.

    `pool` is unlabelled texts with a sampler of validation episodes. `predict` replaces the method's own head.
    """
    episodes = sampler.sample_episodes(range(episode_count))
    if pool:
        valid = pool[1].sample_episodes(range(episode_count))
        evaluator = Evaluator(model, sampler, [], pool[0], [valid, episodes], allow_seen)
        return evaluator.score_with_pool(valid, episodes, transductive)
    evaluator = Evaluator(model, sampler, [episodes], allow_seen=allow_seen)
    if predict is None:
        return evaluator.score(episodes, transductive)
    result = _score_predictions(predict(model.method, evaluator.embedded, episodes), episodes)
    return result | {"head": "refined", "seen_classes": len(evaluator.seen_classes)}


def format_accuracy(result: dict[str, Any]) -> str:
    return f"{100 * result['accuracy']:.1f}% ± {100 * result['ci95']:.1f}"


def format_protocol(result: dict[str, Any]) -> str:
    has_fewer_queries = result["fewest_queries"] < result["queries"]
    queries = f"{result['mean_queries']:.1f} of {result['queries']}" if has_fewer_queries else result["queries"]
    seen = f", {result['seen_classes']} classes seen in training" if result["seen_classes"] else ""
    annotations = ", transductive" if result["transductive"] else ""
    annotations += ", refined head" if result.get("head") == "refined" else ""
    if pool := result.get("pool"):
        annotations += (
            f"; a pool of {pool['texts']} used for {pool['used_for']}, {pool['accuracy_without']:.1%} without it"
        )
    shape = f"{result['ways']}-way {result['shots']}-shot"
    return f"{result['episodes']} episodes, {shape}, {queries} queries per class{seen}{annotations}"
