"""The papers' figures: a t-SNE plot of one episode, and a confusion matrix."""

import io
import warnings
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch.nn.functional import normalize

from fewshot.data.sampling import EpisodeRows, EpisodeSampler
from fewshot.evaluation.episodic import Evaluator, predict_episodes
from fewshot.methods.base import Method
from fewshot.methods.heads import compute_class_means
from fewshot.storage import Location
from fewshot.training.inputs import EmbeddedRows

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_QUERY_COUNT = 30
_MAX_WAYS = 10  # the size of Matplotlib's colour cycle
_MAX_CLASSES = 40
_MAX_LABEL_LENGTH = 28


def _create_figure(width: float, height: float) -> Figure:
    from matplotlib.figure import Figure  # deferred, like scikit-learn: most workers never plot

    return Figure((width, height), dpi=100, layout="constrained")


def _format_label(label: str) -> str:
    """Truncate `label`, and escape it so that Matplotlib does not parse it as a formula."""
    truncated = label if len(label) <= _MAX_LABEL_LENGTH else label[: _MAX_LABEL_LENGTH - 1] + "…"
    return truncated.replace("$", r"\$")


def _plot_episode(method: Method, embedded: EmbeddedRows, sampler: EpisodeSampler) -> Figure:
    from sklearn.manifold import TSNE

    is_encoded = np.zeros(len(sampler.dataset), dtype=bool)
    is_encoded[embedded.rows] = True
    sampler = replace(sampler, max_rows=None, row_mask=is_encoded)
    episodes = replace(sampler, ways=min(sampler.ways, _MAX_WAYS), queries=_QUERY_COUNT).sample_episodes([0])
    episode, ways = embedded.gather_episodes(episodes), episodes.classes.shape[1]
    state, query_mask = method.build_class_state(episode.support_set), episode.labels[0] >= 0
    class_means = compute_class_means(
        method.extract_features(state, episode.support_set.supports), episode.support_set.labels, ways
    )[0]
    groups = [method.extract_features(state, episode.queries)[0, query_mask], class_means, state.head.weights[0]]
    # A head's weights have a scale and an offset of their own, so each group is centred and normalized.
    points = torch.cat([normalize(group - group.mean(0), dim=-1) for group in groups]).float().cpu().numpy()
    coordinates = TSNE(perplexity=min(30, (len(points) - 1) / 3), init="random", random_state=0).fit_transform(points)
    queries, means, prototypes = np.split(coordinates, [-2 * ways, -ways])
    labels, colours = episode.labels[0, query_mask].cpu().numpy(), [f"C{way}" for way in range(ways)]

    figure = _create_figure(9, 5.2)
    titles = {"Before calibration: the supports' means": means, "After: the model's prototypes": prototypes}
    for axes, (title, markers) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        handles = [axes.scatter(*queries[labels == way].T, s=14, c=colours[way], alpha=0.7) for way in range(ways)]
        axes.scatter(*markers.T, s=260, c=colours, marker="*", edgecolors="black")
        axes.set(title=title, xticks=[], yticks=[])
    # The space keeps the legend from hiding a label that begins with an underscore.
    names = [" " + _format_label(sampler.dataset.labels[class_id]) for class_id in episodes.classes[0]]
    figure.legend(handles, names, loc="outside lower center", ncols=3, frameon=False)
    return figure


def _plot_confusion(episodes: EpisodeRows, predictions: np.ndarray, labels: list[str]) -> Figure:
    from sklearn.metrics import confusion_matrix

    query_mask = episodes.queries >= 0
    true_ids = np.broadcast_to(episodes.classes[..., None], query_mask.shape)[query_mask]
    predicted_ids = np.take_along_axis(episodes.classes, predictions, 1).reshape(query_mask.shape)[query_mask]
    class_ids = np.unique(true_ids)
    counts = confusion_matrix(true_ids, predicted_ids, labels=class_ids)
    error_counts = counts.sum(0) + counts.sum(1) - 2 * counts.diagonal()
    indices = np.sort(np.argsort(-error_counts, kind="stable")[:_MAX_CLASSES])
    rates = (counts / counts.sum(1, keepdims=True))[np.ix_(indices, indices)]

    size = 4.5 + 0.17 * len(indices)
    figure = _create_figure(size + 1, size)
    axes, names = figure.subplots(), [_format_label(labels[class_id]) for class_id in class_ids.take(indices)]
    image = axes.imshow(rates**0.5, cmap="Blues", vmin=0, vmax=1)  # the square root makes small rates visible
    ticks = np.array([0, 0.01, 0.05, 0.2, 0.5, 1])
    figure.colorbar(image, shrink=0.7).set_ticks((ticks**0.5).tolist(), labels=[f"{tick:.0%}" for tick in ticks])
    axes.set_xticks(range(len(names)), names, rotation=90, fontsize=8)
    axes.set_yticks(range(len(names)), names, fontsize=8)
    subset = f", the {len(names)} most confused of {len(class_ids)} classes" if len(names) < len(class_ids) else ""
    axes.set(title=f"Fraction of a class's queries{subset}", xlabel="Predicted", ylabel="True")
    return figure


@torch.no_grad()
def write_plots(
    directory: Location, evaluator: Evaluator, sampler: EpisodeSampler, episodes: EpisodeRows
) -> dict[str, bytes]:
    """Write the plots of `episodes` to `directory` as PNG files, and return their contents by name."""
    method, embedded = evaluator.method, evaluator.embedded
    figures = {
        "episode": _plot_episode(method, embedded, replace(sampler, classes=np.unique(episodes.classes).tolist())),
        "confusion": _plot_confusion(episodes, predict_episodes(method, embedded, episodes), sampler.dataset.labels),
    }
    images = {}
    for name, figure in figures.items():
        buffer = io.BytesIO()
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # the font may lack a label's glyphs
            figure.savefig(buffer, format="png")
        images[name] = buffer.getvalue()
        (directory / f"{name}.png").write_bytes(images[name])
    return images
