"""Groups examples that are copies of one another, up to punctuation, a greeting, a typo or a paraphrase.

Cross-validation holds out a group together. Otherwise it would measure recall of the copies, not accuracy.
"""

import re
from collections.abc import Sequence

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn.functional import normalize

from fewshot.data.texts import normalize_text

_NGRAM_LENGTH = 4
_MAX_CHARACTERS = 50_000
_MAX_NGRAMS = 512  # of a text: those with the lowest hashes, so that copies keep the same n-grams
_MINHASH_ROUNDS = 16
_PAIR_BATCH_SIZE = 4096
# Distinct texts of a large class often resemble one another, as new texts will. Loose matches would chain them.
_MAX_SMALL_CLASS_SIZE = 40
# Of TF-IDF vectors, in which boilerplate that many texts share has little weight: (within a small class, otherwise).
_MIN_COSINES = (0.7, 0.85)
_MIN_CONTAINMENTS = (0.85, 0.97)
_MIN_CONTAINED_COSINES = (0.45, 0.6)
_MAX_PARAPHRASE_DISTANCE = 0.2  # 1 - cosine of the encoder's vectors
_MAX_RELATIVE_DISTANCE = 0.3  # of the class's median distance


def _hash_ngrams(text: str) -> np.ndarray:
    letters = re.sub(r"[\W_]+", " ", normalize_text(text[:_MAX_CHARACTERS])).strip() or text[:_MAX_CHARACTERS]
    codes = np.frombuffer(f" {letters} ".ljust(_NGRAM_LENGTH).encode("utf-32-le"), dtype=np.uint32)
    hashes = np.zeros(len(codes) - _NGRAM_LENGTH + 1, dtype=np.uint32)
    for offset in range(_NGRAM_LENGTH):
        hashes = (hashes + codes[offset : offset + len(hashes)]) * np.uint32(0x9E3779B1)
    return np.unique(hashes)[:_MAX_NGRAMS]


def _build_tfidf(texts: Sequence[str]) -> sparse.csr_array:
    ngrams = list(map(_hash_ngrams, texts))
    hashes = np.concatenate(ngrams)
    _, columns, frequencies = np.unique(hashes, return_inverse=True, return_counts=True)
    weights = np.log((len(texts) + 2) / frequencies).astype(np.float32)
    return sparse.csr_array((weights[columns], columns, np.cumsum([0, *map(len, ngrams)])))


def _find_candidate_pairs(tfidf: sparse.csr_array) -> np.ndarray:
    """Return [pairs, 2]: neighbours in several orders by weighted MinHash, so the work is linear in the texts."""
    generator, squared_weights = np.random.default_rng(0), tfidf.data**2
    signatures = np.empty((_MINHASH_ROUNDS, tfidf.shape[0]), dtype=np.float32)
    for signature in signatures:
        keys = generator.standard_exponential(tfidf.shape[1], dtype=np.float32)[tfidf.indices] / squared_weights
        signature[:] = np.minimum.reduceat(keys, tfidf.indptr[:-1])
    pairs = []
    for shift in range(_MINHASH_ROUNDS):
        sort_keys = np.roll(signatures, shift, 0)
        order = np.lexsort(sort_keys)
        pairs.append(np.stack([order[:-1], order[1:]], 1))
    candidates: np.ndarray = np.concatenate(pairs)
    candidates.sort(1)
    return np.unique(candidates, axis=0)


def _find_lexical_pairs(texts: Sequence[str], targets: np.ndarray) -> np.ndarray:
    tfidf = _build_tfidf(texts)
    squared_norms, candidates = (tfidf * tfidf).sum(1), _find_candidate_pairs(tfidf)
    is_small_class, matches = np.bincount(targets) <= _MAX_SMALL_CLASS_SIZE, []
    for pairs in np.split(candidates, range(_PAIR_BATCH_SIZE, len(candidates), _PAIR_BATCH_SIZE)):
        overlaps, norms = (tfidf[pairs[:, 0]] * tfidf[pairs[:, 1]]).sum(1), squared_norms[pairs]
        cosines = overlaps / np.sqrt(norms.prod(1))
        first_targets, second_targets = targets.take(pairs.T)
        is_loose = (first_targets == second_targets) & is_small_class.take(first_targets)
        thresholds = _MIN_COSINES, _MIN_CONTAINMENTS, _MIN_CONTAINED_COSINES
        min_cosine, min_containment, min_contained_cosine = (np.where(is_loose, *pair) for pair in thresholds)
        is_contained = (overlaps >= min_containment * norms.min(1)) & (cosines >= min_contained_cosine)
        matches.append(pairs[(cosines >= min_cosine) | is_contained])
    return np.concatenate(matches)


def _find_paraphrase_pairs(vectors: Tensor, targets: np.ndarray) -> list[np.ndarray]:
    """Return the pairs of one small class that are far closer than its examples usually are."""
    directions, matches = normalize(vectors, dim=-1).cpu(), []
    class_ends = np.bincount(targets).cumsum()
    for members in np.split(targets.argsort(), class_ends[:-1]):
        if 2 < len(members) <= _MAX_SMALL_CLASS_SIZE:
            pairs = torch.triu_indices(len(members), len(members), 1).T.numpy()
            distances = 1 - (directions[members] @ directions[members].T).numpy()[pairs[:, 0], pairs[:, 1]]
            max_distance = min(_MAX_PARAPHRASE_DISTANCE, _MAX_RELATIVE_DISTANCE * float(np.median(distances)))
            matches.append(members[pairs[distances < max_distance]])
    return matches


def group_near_duplicates(texts: Sequence[str], vectors: Tensor, targets: np.ndarray) -> np.ndarray:
    """Return a group id for each of `texts`, whose vectors are `vectors` and whose class indices are `targets`."""
    if len(texts) < 2:
        return np.arange(len(texts))
    pairs = np.concatenate([_find_lexical_pairs(texts, targets), *_find_paraphrase_pairs(vectors, targets)])
    graph = sparse.coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(len(texts), len(texts)))
    return connected_components(graph, directed=False)[1]
