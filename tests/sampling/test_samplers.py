import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ldata
from ldata.sampling.tasks import Task


def tasks_of(*sizes, **options):
    """Task i holds the rows from 100 * i."""
    return {
        Task(name=f"t{index}", **{key: values[index] for key, values in options.items()}): 100 * index + np.arange(size)
        for index, size in enumerate(sizes)
    }


def batches(plan, epoch=0):
    return [plan.row_ids(epoch, step).tolist() for step in range(len(plan))]


def shapes(plan):
    return sorted((sorted({row // 100 for row in batch}), len(batch)) for batch in batches(plan))


@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.integers(1, 12), st.booleans(), st.integers(0, 99))
def test_same_task_batches_match_cutting_each_task(sizes, batch_size, drop_last, epoch):
    plan = ldata.SameTaskSampler(batch_size, drop_last).plan_training(tasks_of(*sizes), seed=0)
    cuts = [
        ([task], min(batch_size, size - start))
        for task, size in enumerate(sizes)
        for start in range(0, size, batch_size)
    ]
    assert shapes(plan) == sorted(cut for cut in cuts if cut[1] == batch_size or not drop_last)
    rows = [row for batch in batches(plan, epoch) for row in batch]
    assert len(rows) == len(set(rows))


def test_tasks_are_interleaved_and_the_dropped_tail_changes():
    plan = ldata.SameTaskSampler(4, drop_last=True).plan_training(tasks_of(41, 41), seed=0)
    order = [batch[0] // 100 for batch in batches(plan)]
    assert order not in (sorted(order), sorted(order, reverse=True))
    assert len({row for epoch in range(3) for batch in batches(plan, epoch) for row in batch}) == 82


@given(st.integers(2, 30), st.integers(2, 8))
def test_a_row_that_needs_company_is_never_alone(rows, batch_size):
    planned = batches(ldata.SameTaskSampler(batch_size).plan_training(tasks_of(rows, needs_company=[True]), seed=0))
    assert sorted(row for batch in planned for row in batch) == list(range(rows))
    assert all(2 <= len(batch) <= max(batch_size, 3) for batch in planned)


def test_batch_size_comes_from_the_task_then_its_symmetry():
    tasks = tasks_of(6, 6, 6, symmetric=[False, True, True], batch_size=[None, None, 6])
    plan = ldata.SameTaskSampler(3, symmetric_batch_size=2).plan_training(tasks, seed=0)
    assert shapes(plan) == [([0], 3)] * 2 + [([1], 2)] * 3 + [([2], 6)]


def test_small_tasks_of_one_kind_merge_for_training_only():
    tasks = tasks_of(9, 2, 2, 3, kind="aaab", batch_size=[None, 4, None, None])
    sampler = ldata.SameTaskSampler(9, small_threshold=5, drop_threshold=4)
    with pytest.warns(ldata.DataWarning, match="t3 is never trained on.*drop_threshold"):
        assert shapes(sampler.plan_training(tasks, seed=0)) == [([0], 9), ([1, 2], 4)]
    assert shapes(sampler.plan_evaluation(tasks)) == [([0], 9), ([1], 2), ([2], 2), ([3], 3)]


def test_a_task_that_yields_no_batch_is_named():
    with pytest.warns(ldata.DataWarning, match="t1 is never trained on: its 3 rows do not fill a batch of 4"):
        ldata.SameTaskSampler(4, drop_last=True).plan_training(tasks_of(8, 3), seed=0)


def test_shuffle_mixes_tasks_of_one_kind_only():
    assert shapes(ldata.ShuffleSampler(8).plan_training(tasks_of(4, 4, kind="aa"), seed=0)) == [([0, 1], 8)]
    with pytest.raises(ldata.UserError, match="data/sampler=same_task"):
        ldata.ShuffleSampler(8).plan_training(tasks_of(4, 4, kind="ab"), seed=0)


def test_sequential_and_evaluation_keep_file_order():
    sampler = ldata.SequentialSampler(2, eval_batch_size=4)
    assert batches(sampler.plan_training(tasks_of(3, 2), seed=0), epoch=3) == [[0, 1], [2, 100], [101]]
    assert batches(sampler.plan_training(tasks_of(3, 2, kind="aa"), seed=0)) == [[0, 1], [2], [100, 101]]
    assert batches(sampler.plan_evaluation(tasks_of(3, 2))) == [[0, 1, 2, 100], [101]]
