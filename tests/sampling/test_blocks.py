from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ldata
from ldata.sampling.blocks import Blocks, interleave
from tests.support import epoch_of, instruct_module, instruct_rows, row_ids


@given(count=st.integers(1, 3000), size=st.integers(1, 70), at_once=st.integers(1, 30), key=st.integers(0, 2**64 - 1))
def test_each_row_comes_once_and_a_window_reads_few_runs(count, size, at_once, key):
    blocks = Blocks(size, at_once)
    order = blocks.permute(key, count, np.arange(count))
    assert sorted(order) == list(range(count))
    assert blocks.permute(key, count, np.arange(count)[::7]).tolist() == order[::7].tolist()
    for start in range(0, count, size * at_once):
        breaks = np.diff(np.sort(order[start : start + size * at_once])) > 1
        assert breaks.sum() <= at_once


@given(steps=st.lists(st.integers(0, 90), min_size=1, max_size=25).filter(any), key=st.integers(0, 99))
def test_pools_take_turns_evenly_and_keep_their_order(steps, key):
    places = [interleave(key, np.array(steps), step) for step in range(sum(steps))]
    for pool, count in enumerate(steps):
        assert [batch for owner, batch in places if owner == pool] == list(range(count))
        in_first_half = sum(owner == pool for owner, _ in places[: len(places) // 2])
        assert abs(in_first_half - count / 2) <= 2 + 32 * count / sum(steps)


def plan_of(sampler, **weights):
    tasks = {ldata.Task(name=name, weight=weights.get(name, 1)): np.arange(20_000) + first for name, first in NAMES}
    return sampler.plan_training(tasks, seed=1)


NAMES = [("a", 0), ("b", 20_000)]


@pytest.mark.parametrize("weights", [{}, {"a": 2}])
@pytest.mark.parametrize("cls", [ldata.ShuffleSampler, ldata.SameTaskSampler])
def test_an_epoch_has_the_same_rows_but_touches_far_fewer_pages_at_a_time(cls, weights):
    def epoch(number, **options):
        plan = plan_of(cls(50, **options), **weights)
        return np.concatenate([plan.row_ids(number, step) for step in range(len(plan))])

    def pages_at_a_time(order):
        return np.mean([len(set(part // 100)) for part in order.reshape(-1, 2000)])

    plain, blocked = epoch(0), epoch(0, block_size=200, blocks_at_once=5)
    assert Counter(blocked.tolist()) == Counter(plain.tolist())
    assert pages_at_a_time(blocked) < pages_at_a_time(plain) / 5
    assert (np.abs(np.diff(blocked)) == 1).mean() < 0.01
    assert (epoch(1, block_size=200, blocks_at_once=5) == blocked).mean() < 0.01


def test_packs_hold_neighbours():
    sampler = ldata.ShuffleSampler(1, block_size=16)
    batches = epoch_of(instruct_module(instruct_rows(2100, 3), sampler=sampler, collator=ldata.PackedCollator()))
    assert sorted(row_ids(batches)) == list(range(2100))
    assert {len(set((batch["row_ids"] // 1024).tolist())) for batch in batches} == {1}


def test_options_that_would_not_act_are_refused():
    with pytest.raises(ldata.UserError, match="sequential does not"):
        ldata.SequentialSampler(block_size=4)
    with pytest.raises(ldata.UserError, match="needs blocks"):
        ldata.ShuffleSampler(blocks_at_once=4)
