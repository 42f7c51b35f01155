import numpy as np
import pytest
import torch

import ldata
from tests.support import MASKED_FAMILIES, corpus_module_over, corpus_rows, hf_tokenizer, stored_chunks

TEXTS = [row["text"] for row in corpus_rows(7, sentences=30)]
KEYS = [f"{side}_{key}" for side in ("encoder", "decoder") for key in ("input_ids", "attention_mask", "labels")]


def module_over(tmp_path, texts, tokenizer=MASKED_FAMILIES[0], max_seq_length=512, **options):
    collator = ldata.RetroMAECollator(**options)
    return corpus_module_over(
        tmp_path, texts, tokenizer, cls=ldata.RetroMAEDataModule, collator=collator, max_seq_length=max_seq_length
    )


def test_the_smallest_batch(tmp_path):
    batch = module_over(tmp_path, ["hi", "hi 🙂 you"]).batch_at(0)
    assert batch.keys() == {*KEYS, "row_ids"}
    matrix = batch.pop("decoder_attention_mask")
    assert (matrix.dtype, {value.dtype for value in batch.values()}) == (torch.bool, {torch.int64})
    assert matrix[0].int().tolist() == [[0, 0, 1, 0, 0], [1, 0, 1, 0, 0], *[[1, 0, 0, 0, 0]] * 3]
    assert batch["decoder_input_ids"].tolist() == [[101, 7632, 102, 0, 0], [101, 7632, 100, 2017, 102]]
    assert batch["decoder_labels"].tolist() == [[-100, 7632, -100, -100, -100], [-100, 7632, -100, 2017, -100]]
    assert batch["encoder_labels"][0].tolist() == [-100, 7632, -100, -100, -100]
    assert batch["encoder_attention_mask"].tolist() == [[1, 1, 1, 0, 0], [1] * 5]


@pytest.mark.parametrize("tokenizer", MASKED_FAMILIES)
def test_each_text_has_its_own_pool_of_whole_word_sets_that_meet_the_budget(tmp_path, tokenizer):
    texts = [*TEXTS, TEXTS[-1]]
    module = module_over(tmp_path, texts, tokenizer, compact=True)
    batch, dense = module.batch_at(0), module_over(tmp_path, texts, tokenizer).batch_at(0)
    assert torch.equal(ldata.decoder_attention_mask(batch), dense["decoder_attention_mask"])
    assert all(torch.equal(batch[key], dense[key]) for key in batch.keys() & dense.keys())
    pools = np.unpackbits(batch["decoder_mask_pool"].numpy(), axis=2, bitorder="little").astype(bool)
    assert not np.array_equal(pools[-1], pools[-2])

    for row, chunk in enumerate(stored_chunks(module)):
        length, words = len(chunk["input_ids"]), np.cumsum(chunk["word_starts"])
        maskable = ~np.isin(chunk["input_ids"], hf_tokenizer(tokenizer).all_special_ids)
        sizes = np.bincount(words, maskable)
        hidden = ~pools[row, : min(length, 128), :length]
        assert len(np.unique(hidden, axis=0)) > 0.7 * len(hidden)
        encoder = batch["encoder_labels"][row, :length].numpy() >= 0
        for taken, rate in [*((entry, 0.5) for entry in hidden), (encoder, 0.3)]:
            assert not (taken & ~maskable).any()
            of_word = np.bincount(words, taken)
            assert ((of_word == 0) | (of_word == sizes)).all()
            assert 0 <= round(maskable.sum() * rate) - taken.sum() < sizes[(of_word == 0) & (sizes > 0)].min()

        choices = batch["decoder_mask_choice"][row, :length].tolist()
        assert len(set(choices)) > len(hidden) / 2
        expected = [[not hidden[choices[i], j] and i != j for j in range(length)] for i in range(length)]
        matrix = dense["decoder_attention_mask"][row]
        assert matrix[:length, :length].tolist() == expected
        assert matrix[1:, 0].all()
        assert not matrix[:, length:].any()
        assert not matrix[length:, 1:].any()


@pytest.mark.parametrize(("rate", "visible"), [(0, 7), (1, 2)])
def test_the_extreme_rates(tmp_path, rate, visible):
    batch = module_over(tmp_path, ["red " * 6], encoder_mlm_probability=rate, decoder_mlm_probability=rate).batch_at(0)
    assert (batch["encoder_labels"] >= 0).sum() == 6 * rate
    assert batch["decoder_attention_mask"][0, 1:-1].sum(dim=1).tolist() == [visible] * 6


def test_the_encoder_can_take_any_masking(tmp_path):
    labels = [
        module_over(tmp_path, TEXTS, encoder_masking=name).batch_at(0)["encoder_labels"] >= 0
        for name in ("token", "whole_word", "ngram")
    ]
    token, word, span = (int((each.int().diff() == 1).sum()) for each in labels)
    assert token > word > span


def test_long_texts_go_compact_and_keep_their_rate(tmp_path):
    batch = module_over(tmp_path, ["red " * 8190], max_seq_length=8192).batch_at(0)
    assert "decoder_attention_mask" not in batch
    assert sum(value.nbytes for value in batch.values()) < 600_000
    assert (batch["encoder_labels"] >= 0).sum() == round(8190 * 0.3)
    assert set(ldata.decoder_attention_mask(batch)[0, ::64].sum(dim=1).tolist()) == {4096, 4097}
