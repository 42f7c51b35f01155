"""Promises 4 to 6: evaluation counts each row once, splits do not leak, and nothing vanishes silently."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ldata
from tests.support import contents, epoch_of, row_ids, write_rows

SPLITS = ("train", "validation", "test")


def sides(module):
    return {row: split for split in SPLITS for row in row_ids(epoch_of(module, split))}


@given(world_size=st.integers(1, 9), batch_size=st.integers(2, 9), held_out=st.integers(1, 11))
def test_evaluation_sees_each_row_once_in_equally_many_steps(recipe, source, world_size, batch_size, held_out):
    module = recipe.module(source, batch_size, drop_last=True, split=ldata.CountSplit(held_out))
    ranks = [list(module.val_dataloader(rank=rank, world_size=world_size)) for rank in range(world_size)]
    seen = [row for batches in ranks for row in row_ids(batches) if row != -1]
    report = module.report()
    assert report["rows"]["validation"] == held_out
    assert len(seen) == len(set(seen)) == report.get("chunks", report["rows"])["validation"]
    assert len(set(map(len, ranks))) == 1


def test_evaluation_draws_are_fixed(recipe, source):
    module = recipe.module(source, split=ldata.CountSplit(9))
    loader = module.val_dataloader()
    first = list(map(contents, loader))
    assert first == list(map(contents, loader)) == list(map(contents, epoch_of(module, "validation", epoch=5)))


@pytest.mark.parametrize("split", [ldata.HashSplit(0.3, 0.2), ldata.CountSplit(21, 10)])
def test_equal_keys_land_on_one_side(recipe, tmp_path, split):
    rows = recipe.rows(40)
    write_rows(tmp_path / "data" / "a.jsonl", rows)
    write_rows(tmp_path / "data" / "b.jsonl", rows[:30])
    side = sides(recipe.module(tmp_path / "data", split=split))
    assert set(side.values()) == set(SPLITS)
    assert all(side[row] == side[row + 40] for row in range(30))


def test_neither_a_new_file_nor_the_run_seed_moves_a_row(recipe, tmp_path):
    rows, folder = recipe.rows(90), tmp_path / "data"
    write_rows(folder / "b.jsonl", rows[:60])
    before = sides(recipe.module(folder, split=ldata.HashSplit(0.3, 0.2)))
    assert before != sides(recipe.module(folder, split=ldata.HashSplit(0.3, 0.2, seed=1)))
    write_rows(folder / "a.jsonl", rows[60:])
    after = sides(recipe.module(folder, split=ldata.HashSplit(0.3, 0.2), seed=7))
    assert before == {row: after[row + 30] for row in range(60)}


@pytest.mark.parametrize("split", [ldata.HashSplit(0.5), ldata.GivenSplit()])
def test_published_splits_stay_and_their_overlap_is_reported(recipe, tmp_path, split):
    rows = recipe.rows(30)
    write_rows(tmp_path / "data" / "train.jsonl", rows[:22])
    write_rows(tmp_path / "data" / "dev.jsonl", rows[20:])
    with pytest.warns(ldata.DataWarning, match="2 validation rows have a key that is also in the train split"):
        report = recipe.module(tmp_path / "data", split=split).report()
    assert report["rows"] == {"train": 22, "validation": 10, "test": 0}
    assert report["overlap"] == {"train/validation": 2}


def test_an_empty_validation_split_warns_and_is_skipped(recipe, source):
    with pytest.warns(ldata.DataWarning, match="validation split is empty"):
        assert recipe.module(source, split=ldata.HashSplit(0.0)).val_dataloader() == []


def test_rows_read_are_kept_or_dropped_by_reason(recipe, tmp_path):
    rows = recipe.rows(30)
    rows[3][recipe.key_field] = rows[9][recipe.key_field] = None
    path = write_rows(tmp_path / "a.jsonl", rows)
    content = path.read_bytes() + b"\n{broken\n[1]\n"
    path.write_bytes(content)
    for _ in ("prepared", "reopened"):
        module = recipe.module(
            ldata.Source(path, on_bad_row="skip"), 6, True, split=ldata.CountSplit(5), max_example_num_per_dataset=20
        )
        with pytest.warns(ldata.DataWarning, match=r"2 for invalid_\w+ \(first: .*a.jsonl, line 4\)"):
            report = json.loads(json.dumps(module.report()))
        assert report["rows_read"] == 32
        assert report["rows"] == {"train": 20, "validation": 5, "test": 0}
        dropped = {f"invalid_{recipe.key_field}": 2, "broken_json": 1, "not_an_object": 1, "over_task_cap": 3}
        assert report["rows_dropped"] == dropped
        assert report["rows_per_epoch"] == len(row_ids(epoch_of(module)))
        assert report["rows_per_epoch"] == 18 or (recipe.packs and report["steps_per_epoch"] == report["packs"] // 6)
    assert path.read_bytes() == content

    with pytest.raises(ldata.UserError, match=rf"a.jsonl, line 4: field '{recipe.key_field}'.*on_bad_row=skip"):
        recipe.module(path).prepare_data()


def test_an_epoch_without_a_batch_is_refused(recipe, source):
    with pytest.raises(ldata.UserError, match=r"make no batch.*500.*drop_last=false"):
        recipe.module(source, 500, drop_last=True).setup()
