"""Scores episodes with the refined head, exactly as a classifier fitted on each episode's supports would."""

import numpy as np
import torch

from fewshot.classifier.encoding import EncodedExamples
from fewshot.classifier.scoring import Scorer
from fewshot.classifier.windows import Windows, encode_texts
from fewshot.data.sampling import EpisodeRows
from fewshot.methods.base import Method
from fewshot.training.inputs import EmbeddedRows


@torch.no_grad()
def predict_with_refined_head(
    method: Method, embedded: EmbeddedRows, episodes: EpisodeRows, class_names: list[str]
) -> np.ndarray:
    """Return the predicted way of each query, [E, Q]. `class_names` are the dataset's, by class id."""
    names_as_texts = encode_texts(method, [class_names[class_id] for class_id in embedded.classes]).vectors
    predictions = []
    for index in range(len(episodes)):
        episode = embedded.gather_episodes(episodes[index : index + 1])
        vectors, targets = episode.support_set.supports[0], episode.support_set.labels[0]
        encoded = EncodedExamples(
            vectors,
            targets,
            sample_weights=torch.ones_like(vectors[:, 0]),
            windows=Windows.create_empty(vectors),
            boilerplate=vectors[:0],
            names=episode.support_set.names[0],
            names_as_texts=names_as_texts[np.searchsorted(embedded.classes, episodes.classes[index])],
            has_name=episode.support_set.has_name[0],
            centroids=vectors[:0],
            centroid_targets=targets[:0],
        )
        predictions.append(Scorer.fit(method, encoded, "refined")(method, episode.queries[0])[0].argmax(1))
    return torch.stack(predictions).cpu().numpy()
