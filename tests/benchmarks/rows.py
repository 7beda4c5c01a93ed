"""The benchmarks' texts. Peers read them too, in environments that lack fewshot's dependencies."""

import gzip
import json

import numpy as np


def read_rows(file):
    """Texts and labels from gzipped JSON Lines."""
    with gzip.open(file, "rt") as lines:
        records = [json.loads(line) for line in lines]
    return [record["text"] for record in records], [record.get("label") for record in records]


def generate_rows(words, mean_length):
    """40 classes of random words, with lengths spread as those of real texts are."""
    generator = np.random.default_rng(0)
    lengths = generator.lognormal(np.log(mean_length) - 0.15, 0.55, 2000).clip(min=2).astype(int)
    labels = [" ".join(generator.choice(words[:1000], 4)) for _ in range(40)]
    return [
        " ".join(words[index] for index in generator.integers(len(words), size=size)) for size in lengths
    ], labels * 50


class InMemoryDataset:
    """What a sampler and `EpisodeEncoder` need from a dataset."""

    def __init__(self, texts, labels):
        self._texts = texts
        distinct, self._classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
        self.labels, self.row_counts = distinct.tolist(), counts.tolist()
        self.dataset_indices = np.zeros(len(distinct))
        self.names = [label.replace("_", " ").lower() for label in self.labels]

    def get_class_rows(self, class_id):
        return np.flatnonzero(self._classes == class_id)

    def get_texts(self, rows):
        return [self._texts[row] for row in rows]
