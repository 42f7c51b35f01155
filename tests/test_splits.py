from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ldata
from ldata.common.split_names import TEST, TRAIN, UNPUBLISHED, VALIDATION
from tests.support import toy_module, write_rows


def assign(split, keys, published=None):
    published = [UNPUBLISHED] * len(keys) if published is None else published
    return split.assign(np.array(keys, np.uint64), np.array(published, np.int8))


def test_hash_shares_are_met_and_independent():
    sides = assign(ldata.HashSplit(0.1, 0.2), range(50_000))
    assert np.bincount(sides) / len(sides) == pytest.approx([0.7, 0.1, 0.2], abs=0.006)
    assert ((assign(ldata.HashSplit(0.3, 0.2), range(50_000)) == TEST) == (sides == TEST)).all()


@given(st.lists(st.integers(1, 6), min_size=1, max_size=7), st.integers(0, 20))
def test_count_is_exact_whenever_whole_keys_can_make_it(sizes, count):
    keys = np.repeat(np.arange(len(sizes)), sizes)
    if any(sum(subset) == count for size in range(len(sizes) + 1) for subset in combinations(sizes, size)):
        held_out = assign(ldata.CountSplit(count), keys) == VALIDATION
        assert held_out.sum() == count
        assert not set(keys[held_out]) & set(keys[~held_out])
    else:
        with pytest.raises(ldata.UserError, match=r"data\.split\.validation"):
            assign(ldata.CountSplit(count), keys)


def test_large_counts_are_exact():
    keys = np.random.default_rng(0).integers(10_000, size=30_000)
    assert np.bincount(assign(ldata.CountSplit(5001, 3003), keys)).tolist() == [21_996, 5001, 3003]


def test_an_input_called_train_is_divided_until_its_task_has_held_out_data(tmp_path):
    def held_out(added):
        write_rows(tmp_path / f"{added}.jsonl", [{"text": f"{added} {index}"} for index in range(20)])
        tasks = toy_module(tmp_path, split=ldata.HashSplit(0.3)).report()["tasks"]
        return {name: task["rows"]["validation"] for name, task in tasks.items()}

    held_out("a_train")
    drawn = held_out("b_train")
    assert all(0 < count < 20 for count in drawn.values())
    assert held_out("b_dev") == {"a": drawn["a"], "b": 20}
    assert held_out("dev") == {"a": 0, "b": 20, "data": 20}


def test_from_train_draws_from_a_published_training_split():
    published = [TRAIN] * 8 + [TEST] * 2
    with pytest.raises(ldata.UserError, match="from_train=true"):
        assign(ldata.CountSplit(3), range(10), published)
    sides = assign(ldata.CountSplit(3, from_train=True), range(10), published)
    assert np.bincount(sides).tolist() == [5, 3, 2]
    assert sides[8:].tolist() == [TEST, TEST]


def test_a_free_row_follows_its_key_into_a_published_split():
    published = [TRAIN, TEST, UNPUBLISHED, UNPUBLISHED, UNPUBLISHED]
    assert assign(ldata.HashSplit(1.0), [1, 2, 1, 2, 3], published).tolist() == [TRAIN, TEST, TRAIN, TEST, VALIDATION]


def test_none_says_when_it_trains_on_held_out_rows():
    with pytest.warns(ldata.DataWarning, match="trains on 1 rows"):
        assert assign(ldata.NoSplit(), [1, 2], [TRAIN, TEST]).tolist() == [TRAIN, TRAIN]
