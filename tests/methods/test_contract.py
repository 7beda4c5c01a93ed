"""Invariants of every method."""

from dataclasses import replace

import pytest
import torch

from fewshot.methods.base import SupportSet
from tests.methods.episodes import make_episodes

for_each_method = pytest.mark.parametrize("method", ["selp", "pgca", "proto"])


def compute_logits(method, support_set, queries):
    return method.score(method.build_class_state(support_set), queries)


@for_each_method
@pytest.mark.parametrize("seed", range(5))
def test_scores_are_permutation_equivariant(make_method, method, seed):
    method, episodes = make_method(method), make_episodes(seed=seed)
    original, generator = episodes.support_set, torch.Generator().manual_seed(seed)
    ways, supports, queries = (torch.randperm(size, generator=generator) for size in (5, 10, 15))
    permuted = SupportSet(
        original.names[:, ways],
        original.has_name,
        original.supports[:, supports],
        ways.argsort()[original.labels[:, supports]],
    )
    expected = compute_logits(method, original, episodes.queries)[:, queries][:, :, ways]
    torch.testing.assert_close(
        compute_logits(method, permuted, episodes.queries[:, queries]), expected, atol=1e-4, rtol=1e-4
    )


@for_each_method
def test_scores_are_independent_of_other_queries_and_episodes(make_method, method):
    method, episodes = make_method(method), make_episodes()
    original = episodes.support_set
    single = SupportSet(original.names[1:], original.has_name[1:], original.supports[1:], original.labels[1:])
    expected = compute_logits(method, original, episodes.queries)[1:, 4:5]
    torch.testing.assert_close(
        compute_logits(method, single, episodes.queries[1:, 4:5]), expected, atol=1e-4, rtol=1e-4
    )


@for_each_method
def test_vector_is_independent_of_other_texts_in_the_batch(make_method, method):
    method = make_method(method)
    sequences, truncated_count = method.tokenize(["card lost", "where is my order " * 75])
    assert truncated_count == 1
    torch.testing.assert_close(
        method.encode_sequences(sequences)[:1], method.encode_sequences(sequences[:1]), atol=1e-5, rtol=1e-4
    )


@for_each_method
def test_query_position_does_not_leak_its_label(make_method, method):
    method, episodes = make_method(method), make_episodes(count=400, noise=1000)
    assert episodes.compute_accuracy(compute_logits(method, episodes.support_set, episodes.queries)) == pytest.approx(
        0.2, abs=0.02
    )


@pytest.mark.parametrize("method", ["selp", "pgca"])
def test_unnamed_class_ignores_its_name_vector(make_method, method):
    method, episodes = make_method(method), make_episodes()
    unnamed = replace(episodes.support_set, has_name=torch.zeros(2, 5, dtype=torch.bool))
    logits = compute_logits(method, unnamed, episodes.queries)
    torch.testing.assert_close(logits, compute_logits(method, replace(unnamed, names=-unnamed.names), episodes.queries))
    assert episodes.compute_accuracy(logits) > 0.9


@pytest.mark.parametrize("method", ["selp", "pgca"])
def test_zero_shot_classification_from_names(make_method, method):
    method, episodes = make_method(method), make_episodes(shots=0, noise=0.3)
    assert episodes.compute_accuracy(compute_logits(method, episodes.support_set, episodes.queries)) == 1


@for_each_method
def test_padding_queries_do_not_affect_the_losses(make_method, method):
    method, episodes = make_method(method), make_episodes(count=1)
    truncated = replace(
        episodes, queries=episodes.queries[:, :-2], labels=episodes.labels[:, :-2], sources=episodes.sources[:, :-2]
    )
    padded = replace(episodes, labels=torch.cat([truncated.labels, torch.full((1, 2), -1)], 1))
    torch.testing.assert_close(method.compute_losses(padded), method.compute_losses(truncated))
