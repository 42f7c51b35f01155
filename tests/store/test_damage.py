"""A shard whose size is right and whose content is not."""

import numpy as np
import pyarrow as pa
import pytest

import ldata
from ldata import stores
from ldata.store import upkeep
from tests.support import ToyDataModule, contents, embed_module, embed_rows, toy_module, toy_rows, write_rows

NAMES_THE_CAUSE = r"shards/\w+\.arrow is damaged.*python -m ldata\.stores check"


def flip(shard, place):
    content = bytearray(shard.read_bytes())
    content[place] ^= 0x40
    shard.write_bytes(content)


def place_of(shard, column, part):
    """Returns where a column's `offsets` or `values` start in the file."""
    content = shard.read_bytes()
    array = getattr(pa.ipc.open_file(content).get_batch(0)[column], part)
    return content.index(np.asarray(array).tobytes())


def shard_with(column, folder):
    return next(path for path in folder.glob("**/shards/*") if column in pa.ipc.open_file(path).schema.names)


@pytest.mark.parametrize("damage", ["offset", "footer", "reference"])
def test_a_flipped_byte_is_named_with_a_fix_that_works(tmp_path, damage):
    path = write_rows(tmp_path / "a.jsonl", embed_rows(6))

    def first_batch():
        return contents(embed_module(path, cache_dir=tmp_path / "cache").batch_at(0))

    expected = first_batch()
    texts, rows = shard_with("digest_low", tmp_path), shard_with("_key", tmp_path)
    if damage == "offset":
        flip(texts, place_of(texts, "ids", "offsets") + 4)
    elif damage == "footer":
        flip(rows, -1)
    else:
        [column, *_] = (
            field.name for field in pa.ipc.open_file(rows).schema if field.type == pa.large_list(pa.int64())
        )
        flip(rows, place_of(rows, column, "values") + 2)
    with pytest.raises(ldata.UserError, match=NAMES_THE_CAUSE):
        first_batch()
    assert stores.main(["check", "--cache-dir", str(tmp_path / "cache")]) == 1
    assert first_batch() == expected


def test_a_token_that_only_the_model_trips_over_is_traced_to_its_shard(command, tiny_model, tmp_path):
    write_rows(tmp_path / "a.jsonl", embed_rows(4, negatives=0))
    settings = ["data=embed_same_task", "data.source.path=a.jsonl", f"model.name={tiny_model()}", "logger=none"]
    settings += ["data/split=none", "data.sampler.batch_size=4", "data.cache_dir=cache", "data.train_group_size=1"]
    ldata.from_config("embed_same_task", settings[1:]).prepare_data()
    texts = shard_with("digest_low", tmp_path)
    content = bytearray(texts.read_bytes())
    content[place_of(texts, "ids", "values") + 1] = 0x7F  # beyond the vocabulary
    texts.write_bytes(content)
    status, output = command(*settings)
    assert (status, f"{texts} is damaged" in output) == (2, True), output


def test_nothing_is_hashed_without_an_error_and_a_bug_stays_a_bug(tmp_path, monkeypatch):
    class Faulty(ToyDataModule):
        def collate(self, rows, rng):
            return [][0]

    path = write_rows(tmp_path / "a.jsonl", toy_rows(3))
    with pytest.raises(IndexError) as raised:
        toy_module(path, Faulty).batch_at(0)
    assert not hasattr(raised.value, "__notes__")

    monkeypatch.setattr(upkeep, "_has_its_content", pytest.fail)
    assert len(toy_module(path).batch_at(0)["row_ids"]) == 3
    monkeypatch.setattr(upkeep, "_MOST_BYTES_CHECKED", 10)  # a large store must not hold an error back
    with pytest.raises(IndexError, match=r"python -m ldata\.stores check"):
        toy_module(path, Faulty).batch_at(0)
