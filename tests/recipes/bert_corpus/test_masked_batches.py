import numpy as np
import pytest
import torch

import ldata
from tests.support import (
    MASKED_FAMILIES,
    contents,
    corpus_module_over,
    corpus_rows,
    epoch_of,
    hf_tokenizer,
    stored_chunks,
)

COLLATORS = [ldata.TokenMaskCollator, ldata.WholeWordMaskCollator, ldata.NgramMaskCollator]
TEXTS = [row["text"] for row in corpus_rows(40, sentences=60)]


@pytest.mark.parametrize("tokenizer", MASKED_FAMILIES)
@pytest.mark.parametrize("collator", COLLATORS)
def test_rate_corruption_and_special_tokens(tmp_path, tokenizer, collator):
    module = corpus_module_over(tmp_path, TEXTS, tokenizer, collator=collator(0.3))
    loaded, chunks = hf_tokenizer(tokenizer), stored_chunks(module)
    special = set(loaded.all_special_ids)
    pairs, maskable, split_words = [], 0, 0
    for epoch in range(8):
        for chunk, row in zip(chunks, contents(module.batch_at(0, epoch=epoch)), strict=True):
            by_word = {}
            columns = chunk["input_ids"], np.cumsum(chunk["word_starts"]), row["input_ids"][0], row["labels"][0]
            for true, word, given, label in zip(*columns, strict=True):
                if label == -100:
                    assert given == true
                else:
                    assert label == true not in special
                    pairs.append((true, given))
                if true not in special:
                    maskable += 1
                    by_word.setdefault(word, set()).add(label == -100)
            split_words += sum(len(states) > 1 for states in by_word.values())
    assert len(pairs) / maskable == pytest.approx(0.3, abs=0.002)
    assert (split_words > 0) == (collator is ldata.TokenMaskCollator)
    replaced = [given for true, given in pairs if given not in (true, loaded.mask_token_id)]
    assert np.mean([given == loaded.mask_token_id for _, given in pairs]) == pytest.approx(0.8, abs=0.012)
    assert len(replaced) / len(pairs) == pytest.approx(0.1, abs=0.01)
    assert not special & set(replaced)
    assert np.histogram(replaced, 4, (0, len(loaded)))[0] / len(replaced) == pytest.approx([0.25] * 4, abs=0.04)


def test_replacements_are_drawn_from_every_token_but_the_special_ones(tmp_path):
    for name in MASKED_FAMILIES:
        ordinary = corpus_module_over(tmp_path, ["a"], name).tokenizer.ordinary_ids.tolist()
        assert set(ordinary) == set(hf_tokenizer(name).get_vocab().values()) - set(hf_tokenizer(name).all_special_ids)


@pytest.mark.parametrize(("if_padding", "width"), [(False, 5), (True, 12)])
def test_the_batch(tmp_path, if_padding, width):
    collator = ldata.NgramMaskCollator(if_padding=if_padding)
    module = corpus_module_over(
        tmp_path, ["red", "red green blue"], MASKED_FAMILIES[1], max_length=12, collator=collator
    )
    batch = module.batch_at(0)
    assert batch.pop("row_ids").tolist() == [0, 1]
    assert list(batch) == ["input_ids", "labels", "attention_mask", "token_type_ids"]
    assert {(value.dtype, value.shape) for value in batch.values()} == {(torch.int64, (2, width))}
    assert batch["attention_mask"].sum(dim=1).tolist() == [3, 5]
    assert batch["input_ids"][0, 3:].tolist() == [1] * (width - 3)  # RoBERTa's pad id
    assert not batch["token_type_ids"].any()
    assert (module.batch_at(0, rank=2, world_size=3)["labels"] == -100).all()


@pytest.mark.parametrize("collator", COLLATORS)
def test_every_text_gets_a_label_unless_the_rate_is_0(tmp_path, collator):
    texts = ["red", "unriverlike otterishly", "🙂"]
    labelled = corpus_module_over(tmp_path, texts, collator=collator()).batch_at(0)["labels"] >= 0
    shortest = min(len(hf_tokenizer(MASKED_FAMILIES[0]).tokenize(word)) for word in texts[1].split())
    assert labelled.sum(dim=1).tolist() == [1, 1 if collator is ldata.TokenMaskCollator else shortest, 0]
    assert (corpus_module_over(tmp_path, texts, collator=collator(0)).batch_at(0)["labels"] == -100).all()


def test_max_ngram_lengthens_spans(tmp_path):
    def runs(max_ngram):
        module = corpus_module_over(tmp_path, ["red " * 400], collator=ldata.NgramMaskCollator(max_ngram=max_ngram))
        return int(((module.batch_at(0)["labels"] >= 0).int().diff() == 1).sum())

    assert runs(1) > 2 * runs(10)


@pytest.mark.parametrize("cls", [ldata.BertCorpusDataModule, ldata.RetroMAEDataModule])
def test_masks_change_with_the_epoch_but_validation_masks_not_even_with_the_batch_size(tmp_path, cls):
    def rows(split, batch_size, epoch):
        sampler = ldata.SequentialSampler(batch_size)
        module = corpus_module_over(tmp_path, TEXTS[:9], cls=cls, split=ldata.CountSplit(5), sampler=sampler)
        return [row for batch in epoch_of(module, split, epoch) for row in contents(batch)]

    assert rows("validation", 2, epoch=0) == rows("validation", 3, epoch=4)
    assert all(one != other for one, other in zip(rows("train", 2, 0), rows("train", 2, 1), strict=True))
