import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import ldata
from ldata.common import files
from ldata.store import encode, shards
from tests.support import (
    BYTE_BPE,
    ToyDataModule,
    contents,
    embed_module,
    embed_rows,
    epoch_of,
    shared_tokenizer,
    toy_module,
    toy_rows,
    unpadded,
    write_embed_mix,
    write_rows,
)


@pytest.fixture
def tokenised(monkeypatch):
    """The rows' texts that reach the tokenizer."""
    texts, original = [], ldata.Tokenizer.encode

    def record(self, batch):
        texts.extend(text for text in batch if any(map(str.isdigit, text.split()[1:])))
        return original(self, batch)

    monkeypatch.setattr(ldata.Tokenizer, "encode", record)
    return texts


def batches(module):
    return list(map(contents, epoch_of(module)))


def store_of(module):
    return Path(module.report()["store"])


def test_a_text_is_tokenised_and_stored_once_across_rows_files_and_runs(tmp_path, tokenised):
    pool = [f"passage {index}" for index in range(6)]
    rows = [
        {"query": f"query {index}", "pos": [pool[index]], "neg": pool[:index] + pool[index + 1 :]} for index in range(6)
    ]
    write_rows(tmp_path / "b.jsonl", rows[:3])
    write_rows(tmp_path / "c.jsonl", rows[2:5])
    assert embed_module(tmp_path).report()["texts_stored"] == len(tokenised) == len(set(tokenised)) == 11

    write_rows(tmp_path / "a.jsonl", rows[5:])
    extended = embed_module(tmp_path)
    assert extended.report()["texts_stored"] == 12
    assert tokenised[11:] == ["query 5"]
    assert batches(extended) == batches(embed_module(tmp_path, cache_dir=tmp_path / ".fresh"))
    assert batches(embed_module(tmp_path / "c.jsonl")) == batches(
        embed_module(tmp_path / "c.jsonl", cache_dir=tmp_path / ".own")
    )


def test_options_that_do_not_shape_text_tokenise_nothing(tmp_path, tokenised):
    folder = write_embed_mix(tmp_path / "data")
    embed_module(folder).prepare_data()
    assert tokenised
    tokenised.clear()
    (folder / "normal.jsonl").touch()
    collator = ldata.InContextCollator(100, 20, knowledge_distillation=True, shuffle_ratio=0.5, max_examples=3)
    options = {"split": ldata.HashSplit(0.3), "sampler": ldata.SameTaskSampler(3), "collator": collator}
    assert batches(embed_module(folder, seed=1, train_group_size=2, max_example_num_per_dataset=5, **options))
    assert tokenised == []


def test_whatever_shapes_text_gets_its_own_store(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", embed_rows(3))
    modules = [
        embed_module(path),
        embed_module(path, BYTE_BPE),
        embed_module(path, use_special_tokens=False),
        embed_module(path, passage_instruction_for_retrieval="p: "),
        embed_module(ldata.Source(path, columns={"query": "category"})),
    ]
    assert len(set(map(store_of, modules))) == len(modules)


def test_changed_content_is_noticed_under_the_old_size_and_time(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_SETTLED_NS", -(10**9))
    path = write_rows(tmp_path / "a.jsonl", [{"text": "red"}])
    before, stat = batches(toy_module(path)), path.stat()
    write_rows(path, [{"text": "tan"}])
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert batches(toy_module(path)) != before


def test_many_small_shards_read_as_one(tmp_path, monkeypatch):
    folder = write_embed_mix(tmp_path / "data")
    expected = batches(embed_module(folder, BYTE_BPE))
    monkeypatch.setattr(shards, "SHARD_BYTES", 300)
    monkeypatch.setattr(encode, "_GROUP_RECORDS", 2)
    module = embed_module(folder, BYTE_BPE, cache_dir=tmp_path / "small")
    assert batches(module) == expected
    assert len(list(store_of(module).glob("shards/*"))) > 40


def test_ids_are_narrow_offsets_wide_and_reads_are_views(tmp_path):
    module = toy_module(write_rows(tmp_path / "a.jsonl", toy_rows(5)))
    [shard] = store_of(module).glob("shards/*")
    assert pa.ipc.open_file(shard).schema.field("ids").type == pa.large_list(pa.uint16())
    assert not ldata.pipeline_of(module).store.read("ids", np.array([3, 1])).values.flags.owndata


@pytest.mark.parametrize("damage", [Path.unlink, lambda shard: shard.write_bytes(shard.read_bytes()[:100])])
def test_a_damaged_shard_is_rebuilt(tmp_path, damage):
    folder = write_embed_mix(tmp_path / "data", rows=4)
    module = embed_module(folder)
    expected = batches(module)
    for shard in sorted(store_of(module).glob("shards/*"))[::2]:
        damage(shard)
    assert batches(embed_module(folder)) == expected


def test_a_failed_build_publishes_nothing_of_the_bad_file(tmp_path, tokenised):
    write_rows(tmp_path / "a.jsonl", toy_rows(3))
    write_rows(tmp_path / "b.jsonl", [{"text": "more 1"}, {}])
    with pytest.raises(ldata.UserError, match="line 2"):
        toy_module(tmp_path).prepare_data()
    tokenised.clear()
    write_rows(tmp_path / "b.jsonl", [{"text": "more 1"}])
    assert toy_module(tmp_path).report()["rows_read"] == 4
    assert tokenised == ["more 1"]


def test_two_jobs_at_once_prepare_once(tmp_path, tokenised):
    path = write_rows(tmp_path / "a.jsonl", toy_rows(3000))
    with ThreadPoolExecutor(2) as jobs:
        assert list(jobs.map(lambda _: toy_module(path).report()["rows_read"], range(2))) == [3000, 3000]
    assert len(tokenised) == 3000


def test_a_copied_cache_is_reopened(tmp_path, tokenised):
    path = write_rows(tmp_path / "a.jsonl", toy_rows(5))
    expected = batches(toy_module(path, cache_dir=tmp_path / "first"))
    assert batches(toy_module(path, cache_dir=shutil.move(tmp_path / "first", tmp_path / "second"))) == expected
    assert len(tokenised) == 5


def test_a_damaged_manifest_is_rebuilt_and_a_newer_one_refused(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", toy_rows(3))
    [manifest] = store_of(toy_module(path)).glob("inputs/*")
    manifest.write_text(json.dumps({"format": 1}))
    assert toy_module(path).report()["rows_read"] == 3
    manifest.write_text(json.dumps({"format": 3}))
    with pytest.raises(ldata.UserError, match=r"store format 3.*Upgrade"):
        toy_module(path).prepare_data()


def test_plain_lists_are_stored_as_columns(tmp_path):
    class Plain(ToyDataModule):
        def encode(self, records):
            return {
                "text": records,
                "size": list(map(len, records)),
                "codes": [list(text.encode()) for text in records],
            }

        def collate(self, rows, rng):
            return {"seen": list(zip(rows["text"], rows["size"], map(list, rows["codes"]), strict=True))}

    path = write_rows(tmp_path / "a.jsonl", [{"text": "007"}, {"text": "é"}])
    batch = toy_module(path, Plain, sampler=ldata.SequentialSampler()).batch_at(0)
    assert batch["seen"] == [("007", 3, [48, 48, 55]), ("é", 1, [195, 169])]


SUBCLASS = """
WORDS = {{"greeting": "{word}"}}
def helper(text):
    return WORDS["greeting"] + text.{method}()
class Mine(ToyDataModule):
    def parse(self, row):
        return self.decorate(row["text"])
    def decorate(self, text):
        return helper(text) + self.ending
    def collate(self, rows, rng):
        return dict(inputs=ldata.pad(rows["ids"], {pad}))
"""


def test_a_subclass_is_prepared_again_when_its_encoding_code_changes(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"text": " red"}])

    def module(word="hello", method="lower", ending="!", pad=0):
        namespace = {"ToyDataModule": ToyDataModule, "ldata": ldata, "__name__": "notebook"}
        exec(SUBCLASS.format(word=word, method=method, pad=pad), namespace)
        made = toy_module(path, namespace["Mine"])
        made.ending = ending
        return made

    assert store_of(module()) == store_of(module(pad=1))
    variants = [module(), module(word="bye"), module(method="strip"), module(ending="?")]
    assert len({str(unpadded(variant.batch_at(0)["inputs"])) for variant in variants}) == 4


class Prefix:
    def __init__(self, text):
        self.text = text

    def add(self, text):
        return self.text + text


@pytest.mark.parametrize(
    "make",
    [lambda word: f"{word} {{}}".format, lambda word: Prefix(word).add, lambda word: partial(re.compile(word).sub, "")],
)
def test_the_object_behind_a_bound_method_counts_as_code(tmp_path, make):
    def store(clean):
        class Mine(ToyDataModule):
            def parse(self, row):
                return clean(row["text"])

        return store_of(toy_module(write_rows(tmp_path / "a.jsonl", toy_rows(2)), Mine))

    assert store(make("red")) == store(make("red")) != store(make("row"))


def test_a_subclass_with_settings_of_its_own_is_still_keyed_by_the_template(tmp_path):
    class Mine(ldata.EmbedSameTaskDataModule):
        version = 1

        def encoding_settings(self):
            return {"version": self.version}

    path = write_rows(tmp_path / "a.jsonl", embed_rows(3))
    modules = [Mine(path, shared_tokenizer(BYTE_BPE), icl_suffix_str=f"{end}<response>") for end in "aab"]
    modules[1].version = 2
    assert len(set(map(store_of, modules))) == 3
