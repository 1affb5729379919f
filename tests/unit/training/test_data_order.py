"""Shuffling without a table, and telling shards of a stream from copies of it."""

import random

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.training.data.division import distinct_lanes
from orchestrator.training.randomness import shuffled


@given(size=st.integers(1, 5000), seed=st.integers(0, 2**64 - 1))
def test_shuffling_is_a_permutation(size, seed):
    assert sorted(shuffled(np.arange(size), size, seed)) == list(range(size))


def test_shuffling_is_even_and_needs_no_table():
    firsts = np.bincount([shuffled(np.arange(1), 10, seed)[0] for seed in range(2000)])
    assert 150 < firsts.min() <= firsts.max() < 250
    assert shuffled(np.arange(1000), 10**15, 0).max() > 10**14


def test_duplicates_in_the_data_are_not_taken_for_an_undivided_stream():
    draw = random.Random(0)
    for kinds in (2, 50, 1000, 20_000):
        assert distinct_lanes(
            [[draw.randrange(kinds) for _ in range(256)] for _ in range(8)]
        ) == list(range(8))
    assert distinct_lanes([draw.sample(range(2000), 256) for _ in range(8)]) == [0]
    assert distinct_lanes([[7] * 16 + list(range(rank, 480, 2)) for rank in (0, 1)]) == [0, 1]
