import pytest
import torch
from transformers import DataCollatorForLanguageModeling

import ldata
from tests.support import (
    BYTE_BPE,
    WORDPIECE,
    contents,
    corpus_module,
    corpus_module_over,
    corpus_rows,
    epoch_of,
    hf_tokenizer,
    row_ids,
    stored_chunks,
    write_rows,
)

SPLITS = ("train", "validation", "test")
BOTH = [ldata.BertCorpusDataModule, ldata.RetroMAEDataModule]


def documents_of(module, split):
    """The number that each chunk's document repeats."""
    module.collator = lambda rows: {"numbers": [int(row["text"].split()[0]) for row in rows]}
    return [number for batch in epoch_of(module, split) for number in batch["numbers"]]


@pytest.fixture
def long_documents(tmp_path):
    """Document i has 1 + i % 4 chunks of 8 tokens."""
    rows = [{"text": f" {index} is here now." * (1 + index % 4)} for index in range(60)]
    write_rows(tmp_path / "data" / "a.jsonl", rows[:1])
    write_rows(tmp_path / "data" / "b" / "a.jsonl", rows[1:])
    return lambda **options: corpus_module(tmp_path / "data", max_length=8, keep_text=True, **options)


@pytest.mark.parametrize("split", [ldata.HashSplit(0.2, 0.2), ldata.CountSplit(7, 5)])
def test_splits_and_caps_take_whole_documents(long_documents, split):
    module = long_documents(split=split, max_example_num_per_dataset=20)
    report, sides = module.report(), {name: documents_of(module, name) for name in SPLITS}
    for name, numbers in sides.items():
        assert all(numbers.count(number) == 1 + number % 4 for number in numbers)
        assert (report["rows"][name], report["chunks"][name]) == (len(set(numbers)), len(numbers))
        assert report["tokens"][name] == 7 * len(numbers)
    assert report["rows_read"] == 60 == sum(report["rows"].values()) + report["rows_dropped"]["over_task_cap"]
    assert report["tasks"]["b/a"]["rows"]["train"] == 20
    assert isinstance(split, ldata.HashSplit) or (report["rows"]["validation"], report["rows"]["test"]) == (7, 5)


@pytest.mark.parametrize("setting", ["950,49,1", "[95, 4.9, 0.1]"])
def test_the_three_shares_are_train_test_validation(setting):
    split = ldata.from_config("bert_corpus", [f"data.train_test_validation={setting}", "data.split.seed=3"]).split
    assert (split.test, split.validation, split.seed) == pytest.approx((0.049, 0.001, 3))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.train_test_validation=950,50"], "train, test and validation, in that order"),
        (["data.train_test_validation=0,0,0"], "in that order"),
        (["data.train_test_validation=9,-1,1"], "in that order"),
        (["data.train_test_validation=9,1,0", "data/split=count"], "Use one"),
        (["data.train_test_validation=9,1,0", "data.split.test=0.2"], "Use one"),
        (["data.val_datasets_field=dev"], "one of: train, validation, test"),
        (["data.train_datasets_field=test"], "train_datasets_field: the test split is empty"),
        (["data.max_length=2"], "max_length=2 leaves no room"),
        (["data.collator.mask_rate=15"], "from 0 to 1"),
        (["data.num_proc=0"], "at least 1"),
        (["data/collator=contrastive"], "data/collator"),
    ],
)
def test_mistakes_are_named(overrides, message):
    with pytest.raises(ldata.UserError, match=message):
        ldata.from_config("bert_corpus", overrides).batch_at(0)


def test_published_training_shards_are_all_kept_whole(tmp_path):
    rows = corpus_rows(30)
    for index, name in enumerate(["train/a", "train/b", "validation/a"]):
        write_rows(tmp_path / f"{name}.jsonl", rows[index::3])
    assert corpus_module(tmp_path, split=ldata.HashSplit(0.5)).report()["rows"] == {
        "train": 20,
        "validation": 10,
        "test": 0,
    }


def test_each_stage_has_its_split_and_batch_size(long_documents):
    options = {
        "split": ldata.CountSplit(7, 5),
        "sampler": ldata.ShuffleSampler(5, eval_batch_size=3, test_batch_size=2),
    }
    plain = long_documents(**options)
    assert [len(plain.batch_at(0, split=name)["row_ids"]) for name in SPLITS] == [5, 3, 2]
    fields = {"train_datasets_field": "validation", "val_datasets_field": "test", "test_datasets_field": "train"}
    turned = long_documents(**options, **fields)
    for stage, split in zip(SPLITS, fields.values(), strict=True):
        assert sorted(row_ids(epoch_of(turned, stage))) == sorted(row_ids(epoch_of(plain, split)))
    assert turned.report()["rows"] == plain.report()["rows"]
    with pytest.raises(ldata.UserError, match="train_datasets_field"):
        turned.load_state_dict(plain.state_dict())
    with pytest.warns(ldata.DataWarning, match="validation loader reads the train split"):
        long_documents(val_datasets_field="train").setup()


@pytest.mark.parametrize("cls", BOTH)
def test_blank_texts_are_dropped_and_counted(tmp_path, cls):
    module = corpus_module_over(tmp_path, ["one", "", " \n\u3000", "\u200b", "two"], cls=cls)
    with pytest.warns(ldata.DataWarning, match=r"3 for blank \(first: .*line 2\)"):
        report = module.report()
    assert (report["rows_read"], report["rows_dropped"], report["rows"]["train"]) == (5, {"blank": 3}, 2)
    with pytest.raises(ldata.UserError, match=r"2 rows were read .* none was kept"):
        corpus_module_over(tmp_path, ["", " "], cls=cls).setup()


@pytest.mark.parametrize("cls", BOTH)
def test_a_tokenizer_without_a_mask_token_is_refused_before_preparing(tmp_path, cls):
    with pytest.raises(ldata.UserError, match=f"{BYTE_BPE} has no mask token"):
        corpus_module_over(tmp_path, ["one"], BYTE_BPE, cls=cls, cache_dir=tmp_path / "cache").prepare_data()
    assert not (tmp_path / "cache").exists()


def test_retromae_refuses_a_tokenizer_without_a_leading_token(tmp_path):
    module = corpus_module_over(tmp_path, ["one"], cls=ldata.RetroMAEDataModule)
    module.tokenizer = ldata.Tokenizer(BYTE_BPE)
    module.tokenizer.pretrained.mask_token = "<repo_name>"
    with pytest.raises(ldata.UserError, match="puts no special token before a text"):
        module.prepare_data()


def test_text_in_another_language_than_the_tokenizers_warns(tmp_path):
    with pytest.warns(ldata.DataWarning, match="About 50% of the tokens are unknown"):
        corpus_module_over(tmp_path, ["🙂 red"]).setup()


def test_both_recipes_share_a_store_that_masking_does_not_change(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", corpus_rows(5))

    def store(**options):
        return corpus_module(path, **options).report()["store"]

    assert store() == store(cls=ldata.RetroMAEDataModule) == store(collator=ldata.TokenMaskCollator(0.4), num_proc=2)
    others = [{"max_length": 9}, {"long_texts": "truncate"}, {"chinese_words": "characters"}, {"keep_text": True}]
    assert len({store(**options) for options in [{}, *others]}) == 5


def test_a_collator_of_ones_own_gets_rows_and_randomness(tmp_path):
    def collate(rows, rng):
        inputs = ldata.pad(rows["input_ids"], rows.tokenizer.pad_id)
        return inputs | {"labels": torch.from_numpy(rng.uniform("noise", inputs["input_ids"].shape[1]))}

    module = corpus_module_over(tmp_path, ["one", "two three", "four"], collator=collate)
    shares = [module.batch_at(0, rank=rank, world_size=2) for rank in range(2)]
    rows = sorted(contents(shares[0]) + contents(shares[1]), key=lambda row: row["row_ids"])
    assert rows == contents(module.batch_at(0)) != contents(module.batch_at(0, epoch=1))
    module.collator = lambda rows: {"is_list": isinstance(rows, list)}
    assert module.batch_at(0)["is_list"]


def test_a_collator_of_one_argument_gets_a_list_of_dicts(tmp_path):
    texts, tokenizer = ["one", "two three"], hf_tokenizer(WORDPIECE)
    collator = DataCollatorForLanguageModeling(tokenizer, mlm_probability=1.0)
    labels = corpus_module_over(tmp_path, texts, collator=collator).batch_at(0)["labels"]
    assert [tokenizer.decode(row[row >= 0]) for row in labels] == texts

    def read_text(rows):
        return {"text": [row["text"] for row in rows]}

    assert corpus_module_over(tmp_path, texts, collator=read_text, keep_text=True).batch_at(0)["text"] == texts
    with pytest.raises(KeyError, match="keep_text=true"):
        corpus_module_over(tmp_path, texts, collator=read_text).batch_at(0)
    with pytest.raises(ldata.UserError, match="returned a list"):
        corpus_module_over(tmp_path, texts, collator=lambda rows: rows).batch_at(0)


def test_text_files_and_json_arrays_give_the_chunks_of_json_lines(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "a.txt").write_bytes('\ufeff007\r\n\r\n"NA"\n'.encode())
    (tmp_path / "data" / "b.json").write_text('[{"text": "下雨"}, {"text": ""}]', encoding="utf-8")
    (tmp_path / "data" / "README.txt").write_text("No part of the corpus.")
    module = corpus_module(tmp_path / "data")
    assert stored_chunks(module) == stored_chunks(corpus_module_over(tmp_path, ["007", '"NA"', "下雨"]))
    assert module.report()["rows_dropped"] == {"blank": 2}
    assert module.report()["files_skipped"] == [str(tmp_path / "data" / "README.txt")]


def test_a_file_whose_name_misleads_is_refused_or_read_as_stated(tmp_path):
    (tmp_path / "wiki.raw").write_text("one\ntwo")
    (tmp_path / "rows.txt").write_text('{"text": "one"}')
    for name, message in (("wiki.raw", "is not JSON Lines"), ("rows.txt", "looks like JSON Lines")):
        with pytest.raises(ldata.UserError, match=f"{message}.*data/source=text"):
            corpus_module(ldata.Source(tmp_path / name, on_bad_row="skip")).prepare_data()
    stored = stored_chunks(corpus_module(ldata.Source(tmp_path, format="text"), keep_text=True))
    assert [chunk["text"] for chunk in stored] == ['{"text": "one"}', "one", "two"]


def test_files_that_are_held_out_by_name_are_named(tmp_path):
    for name in ("dev_blog", "blood-test"):
        (tmp_path / f"{name}.txt").write_text(name)
    with pytest.raises(ldata.UserError, match=r"blood-test.txt.*splits_from_names=false"):
        corpus_module(tmp_path, split=ldata.HashSplit()).setup()
    (tmp_path / "other.txt").write_text("other")
    with pytest.warns(ldata.DataWarning, match=r"because of their names: .*blood-test.txt, .*dev_blog.txt"):
        corpus_module(tmp_path, split=ldata.HashSplit(0)).setup()
