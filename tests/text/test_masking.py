"""The array forms against the rule as a loop: visit the units in random order, and take each that still fits."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ldata import Randomness
from ldata.text import masking

WORD = st.lists(st.sampled_from([True, True, True, False]), min_size=1, max_size=4)  # which tokens can be masked
RATES = st.sampled_from([0, 0.15, 0.3, 0.5, 0.9, 1])


def padded(texts):
    """From lists of words, with an opening token before each text."""
    width = 1 + max(sum(map(len, text)) for text in texts)
    is_token, maskable, starts = np.zeros((3, len(texts), width), bool)
    for row, text in enumerate(texts):
        flags = [False, *itertools.chain(*text)]
        is_token[row, : len(flags)], maskable[row, : len(flags)] = True, flags
        starts[row, np.cumsum([1, *map(len, text)])[:-1]] = True
    return masking.PaddedTexts(np.zeros(is_token.shape, np.int64), is_token, maskable, starts)


def positions(text):
    """The maskable positions of each word that has any."""
    counter = itertools.count(1)
    return list(filter(None, ([at for flag, at in zip(word, counter, strict=False) if flag] for word in text)))


def budget_of(units, rate):
    count = sum(map(len, units))
    return max(1, round(count * rate)) if rate and count else 0


def greedy(units, budget):
    taken = []
    for unit in units:
        if len(taken) + len(unit) <= budget:
            taken += unit
    return tuple(sorted(taken))


def streams(count):
    return Randomness(np.arange(count, dtype=np.uint64))


def as_sets(chosen):
    return [tuple(np.flatnonzero(row).tolist()) for row in chosen]


@given(texts=st.lists(st.lists(WORD, min_size=1, max_size=12), min_size=1, max_size=5), rate=RATES)
def test_words_are_taken_by_rising_key(texts, rate):
    batch, rng = padded(texts), streams(len(texts))
    keys = masking._keys(batch.words, rng, "order")
    for text, own_keys, chosen in zip(texts, keys, as_sets(masking.choose_words(batch, rate, rng)), strict=True):
        units = sorted(positions(text), key=lambda unit, own_keys=own_keys: own_keys[unit[0]])
        assert chosen == greedy(units, budget_of(units, rate))


@pytest.mark.parametrize("choose", [masking.choose_tokens, masking.choose_words, masking.choose_spans])
@given(texts=st.lists(st.lists(WORD, min_size=1, max_size=20), min_size=1, max_size=5), rate=RATES)
def test_the_budget_is_filled_as_far_as_whole_units_allow(choose, texts, rate):
    together = as_sets(choose(padded(texts), rate, streams(len(texts))))
    for row, (text, chosen) in enumerate(zip(texts, together, strict=True)):
        units = (
            positions(text) if choose != masking.choose_tokens else [[at] for unit in positions(text) for at in unit]
        )
        left = budget_of(units, rate) - len(chosen)
        others = [unit for unit in units if unit[0] not in chosen]
        assert sorted([*chosen, *itertools.chain(*others)]) == list(itertools.chain(*units))
        assert 0 <= left < min(map(len, others), default=1)
        assert as_sets(choose(padded([text]), rate, streams(len(texts)).take([row]))) == [
            chosen
        ]  # whatever the padding


@pytest.mark.parametrize("rate", [0.3, 0.5])
@pytest.mark.parametrize("pooled", [False, True])
def test_each_set_of_words_is_as_likely_as_under_a_shuffle(rate, pooled):
    text, draws = [[True] * 3, [True], [False, True, True], [False], [True], [True] * 4, [True]], 20000
    units = positions(text)
    orders = list(itertools.permutations(units))
    expected = Counter(greedy(order, budget_of(units, rate)) for order in orders)
    if pooled:
        [chosen] = masking.draw_pools(padded([text]), rate, np.array([draws]), [np.random.default_rng(0)], draws)
    else:
        chosen = masking.choose_words(padded([text] * draws), rate, streams(draws))
    found = Counter(as_sets(chosen))
    assert found.keys() == expected.keys()
    assert all(found[key] / draws == pytest.approx(expected[key] / len(orders), abs=0.01) for key in expected)


def test_units_that_draw_the_same_key_still_meet_the_budget():
    class Constant:
        def bits(self, purpose, count):
            return np.zeros((1, count), np.uint64)

    assert masking.choose_words(padded([[[True] * 2] * 10]), 0.3, Constant()).sum() == 6


@pytest.mark.parametrize("max_words", [1, 3, 5])
def test_spans_are_as_long_as_a_loop_draws_them(max_words):
    words, rate, rows, rng = 2000, 0.15, 100, random.Random(0)
    lengths = range(1, max_words + 1)

    def by_loop():
        ends = list(itertools.accumulate(rng.choices(lengths, [1 / k for k in lengths], k=words), initial=0))
        spans = [list(range(start, min(stop, words))) for start, stop in itertools.pairwise(ends) if start < words]
        return greedy(rng.sample(spans, len(spans)), round(words * rate))

    def run_shares(sets):
        runs = Counter(
            min(len(list(run)), 6)
            for each in sets
            for _, run in itertools.groupby(enumerate(each), lambda p: p[1] - p[0])
        )
        return [runs[length] / runs.total() for length in range(1, 7)]

    chosen = masking.choose_spans(padded([[[True]] * words] * rows), rate, streams(rows), max_words)
    assert run_shares(as_sets(chosen)) == pytest.approx(run_shares([by_loop() for _ in range(rows)]), abs=0.015)
    assert chosen[:, 1:].reshape(rows, 10, -1).mean(axis=(0, 2)) == pytest.approx([rate] * 10, abs=0.015)
