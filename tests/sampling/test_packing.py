import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ldata
from ldata.sampling import packing
from tests.support import contents, epoch_of, instruct_module, instruct_rows, row_ids, write_rows

LENGTHS = st.lists(st.integers(1, 20), min_size=1, max_size=40)


@given(lengths=LENGTHS, size=st.integers(20, 50))
def test_best_fit_fills_packs_as_the_plain_loop_does(lengths, size):
    filled = []
    for length in sorted(lengths, reverse=True):
        if fitting := [index for index, tokens in enumerate(filled) if tokens + length <= size]:
            filled[max(fitting, key=filled.__getitem__)] += length
        else:
            filled.append(length)
    packs = packing.pack_whole_rows(np.arange(len(lengths)), np.array(lengths), size)
    assert [sum(lengths[row] for row in rows) for rows in packs.rows] == packs.tokens.tolist()
    assert sorted(packs.tokens) == sorted(filled)
    assert sorted(packs.rows.flat()) == list(range(len(lengths)))


@pytest.mark.parametrize("size", [7, 50, 64, 5000])
def test_the_stream_is_all_rows_end_to_end_without_the_chunks_that_predict_nothing(size):
    rows = instruct_rows(12)
    padded = contents(instruct_module(rows).batch_at(0))
    ids, labels = ([token for row in padded for token in row[key][0]] for key in ("input_ids", "labels"))
    chunks = [(ids[at : at + size], labels[at : at + size]) for at in range(0, len(ids), size)]
    expected = [chunk for chunk in chunks if max(chunk[1][1:], default=-1) >= 0]

    module = instruct_module(rows, collator=ldata.StreamCollator(size))
    shares = [module.batch_at(0, rank=rank, world_size=5) for rank in range(5)]
    found = [
        (own_ids[mask.bool()].tolist(), own_labels[mask.bool()].tolist())
        for batch in shares
        for own_ids, own_labels, mask in zip(batch["input_ids"], batch["labels"], batch["attention_mask"], strict=True)
        if (own_labels >= 0).any()
    ]
    assert found == expected
    assert {batch["input_ids"].shape[1] for batch in shares} == {size}
    assert module.report()["tokens_in_packs_without_label"] == len(ids) - sum(len(chunk[0]) for chunk in expected)
    assert sum(int(((batch["row_ids"] >= 0) & ~batch["is_continued"]).sum()) for batch in shares) == 12


def test_packs_hold_the_padded_rows_and_are_the_same_in_every_epoch():
    rows = instruct_rows(40)
    module = instruct_module(rows, collator=ldata.PackedCollator(200), max_length=100, sampler=ldata.ShuffleSampler(1))
    packed = sorted((row for batch in epoch_of(module) for row in contents(batch)), key=lambda row: row["row_ids"])
    assert packed == contents(instruct_module(rows).batch_at(0))
    first, second = ([batch["row_ids"].tolist() for batch in epoch_of(module, epoch=epoch)] for epoch in range(2))
    assert first != second
    assert sorted(first) == sorted(second)
    batch, report = module.batch_at(0), module.report()
    assert (batch.keys(), batch["use_cache"]) == (
        {"input_ids", "labels", "position_ids", "use_cache", "row_ids"},
        False,
    )
    assert report["packs"] == report["steps_per_epoch"] == len(first)
    assert report["pack_fill"] == pytest.approx(report["tokens"]["train"] / (200 * len(first)), abs=1e-4)


def test_the_same_task_sampler_packs_each_file_apart(tmp_path):
    for name in "ab":
        write_rows(tmp_path / f"{name}.jsonl", instruct_rows(3))
    for sampler, expected in (
        (ldata.SameTaskSampler(), [[0, 1, 2], [3, 4, 5]]),
        (ldata.ShuffleSampler(), [[*range(6)]]),
    ):
        module = instruct_module(tmp_path, collator=ldata.PackedCollator(), sampler=sampler)
        assert sorted(sorted(row_ids([batch])) for batch in epoch_of(module)) == expected
