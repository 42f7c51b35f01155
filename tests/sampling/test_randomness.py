import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ldata.common.randomness import Randomness, derive_key, permute, scramble


def streams(count):
    return Randomness(scramble(1, np.arange(count)))


def test_scramble_is_splitmix64():
    assert scramble(0, np.arange(2)).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


@given(st.integers(1, 5000), st.integers(0, 2**64 - 1))
def test_permute_is_a_permutation_in_any_pieces(size, key):
    whole = permute(key, size, np.arange(size))
    assert sorted(whole) == list(range(size))
    assert permute(key, size, np.arange(size // 2, size)).tolist() == whole[size // 2 :].tolist()


@pytest.mark.parametrize("size", [1030, 2048**2, 2048**2 + 1, 10**10])
def test_permute_is_a_feistel_network(size):
    side, keys = math.isqrt(size - 1) + 1, scramble(7, np.arange(6))

    def slowly(item):
        left, right = divmod(item, side)
        for key in keys:
            left, right = right, (left + int(scramble(key, np.array([right]))[0])) % side
        return left * side + right if left * side + right < size else slowly(left * side + right)

    positions = np.linspace(0, size - 1, 50).astype(int)
    assert permute(7, size, positions).tolist() == [slowly(item) for item in positions.tolist()]


@pytest.mark.parametrize("size", [10, 1030, 10**9])
def test_neighbouring_positions_get_unrelated_items(size):
    pairs = np.array([permute(derive_key(key), size, np.arange(2)) for key in range(3000)]) / (size - 1)
    assert pairs.mean(axis=0) == pytest.approx([0.5, 0.5], abs=0.025)
    assert np.abs(pairs[:, 0] - pairs[:, 1]).mean() == pytest.approx((size + 1) / (size - 1) / 3, abs=0.02)


def test_sample_is_uniform_over_ordered_choices():
    counts = Counter(map(tuple, streams(24_000).sample("x", 4, 3).tolist()))
    assert all(len(set(choice)) == 3 and max(choice) < 4 for choice in counts)
    assert len(counts) == 24
    assert all(870 < count < 1130 for count in counts.values())


def test_purposes_are_unrelated_and_repeatable():
    rng = streams(5000)
    assert abs(np.corrcoef(rng.uniform("a")[:, 0], rng.uniform("b")[:, 0])[0, 1]) < 0.05
    assert (rng.uniform("a", 3)[:, :1] == rng.uniform("a")).all()
