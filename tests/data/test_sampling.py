import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fewshot.data.sampling import EpisodeSampler
from fewshot.errors import UserError


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(2, 7), st.integers(1, 11), st.integers(1, 15), st.integers(0, 2**32 - 1))
def test_supports_queries_and_sources_are_disjoint(topics, ways, shots, queries, seed):
    train = topics.get_partition("01").train
    sampler = EpisodeSampler(topics, train, "train", ways, shots, queries, seed, with_source_set=True)
    episodes = sampler.sample_episodes(range(3))
    class_by_row = {row: class_id for class_id in range(18) for row in topics.get_class_rows(class_id)}
    for classes, supports, query_rows, sources in zip(*vars(episodes).values(), strict=True):
        assert len(set(classes) & set(train)) == ways
        for class_id, class_supports, class_queries in zip(classes, supports, query_rows, strict=True):
            rows = [*class_supports, *class_queries[class_queries >= 0]]
            assert len(set(rows)) == len(rows) == min(12, shots + queries)
            assert {class_by_row[row] for row in rows} == {class_id}
        assert len(sources) == query_rows.size
        assert {class_by_row[row] for row in sources} <= set(train) - set(classes)


def test_episode_depends_only_on_seed_and_index(topics):
    def sample_queries(seed, indices):
        return EpisodeSampler(topics, range(18), "train", 5, 1, 2, seed).sample_episodes(indices).queries

    assert np.array_equal(sample_queries(1, range(10))[7], sample_queries(1, [7])[0])
    assert not np.array_equal(sample_queries(1, [7]), sample_queries(2, [7]))


def test_too_few_classes_or_rows_error_states_the_required_count(topics):
    with pytest.raises(UserError, match="need 5 test classes, and the partition has 2"):
        EpisodeSampler(topics, [0, 1], "test", 5, 1, 5)
    with pytest.raises(UserError, match=f"'{topics.labels[0]}' has 12 row.*need 13"):
        EpisodeSampler(topics, range(5), "train", 5, 12, 5)
