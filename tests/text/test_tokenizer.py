import pytest
import tokenizers
import torch
from transformers import PreTrainedTokenizerFast

import ldata
from tests.support import BYTE_BPE, hf_tokenizer


def test_a_given_tokenizer_is_never_changed():
    given = hf_tokenizer(BYTE_BPE)
    before = given.backend_tokenizer.to_str()
    tokenizer = ldata.Tokenizer(given, ["<query>"])
    assert tokenizer.encode([tokenizer.mark("<query>")])[0].tolist() == [len(given)]
    assert tokenizer.pad_id == given.unk_token_id
    assert (given.pad_token, given.backend_tokenizer.to_str()) == (None, before)


def test_marks_keep_the_word_start_rule_of_llama_style_tokenizers():
    """These mark a word start at the very beginning only, so the text after a special token must get none."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["<unk>", "<s>"], show_progress=False)
    backend.train_from_iterator(["a cat sat", "the cat", "x<>y"], trainer)
    tokenizer = ldata.Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>"), ["<query>"])
    for text in ("cat<query>cat", "<query>cat <s> sat"):
        assert tokenizer.encode([tokenizer.mark(text)])[0].tolist() == tokenizer.pretrained(text)["input_ids"]
    assert backend.token_to_id("<s>") not in tokenizer.encode(["cat <s>"])[0]


@pytest.mark.parametrize(
    ("options", "ids"),
    [
        ({}, [[1, 2, 3], [4, 9, 9]]),
        ({"multiple_of": 4, "side": "left"}, [[9, 1, 2, 3], [9, 9, 9, 4]]),
        ({"multiple_of": 8, "limit": 5}, [[1, 2, 3, 9, 9], [4, 9, 9, 9, 9]]),
    ],
)
def test_padding(options, ids):
    inputs = ldata.pad(ldata.Ragged.from_lists([[1, 2, 3], [4]], "uint16"), 9, **options)
    assert inputs["input_ids"].tolist() == ids
    assert torch.equal(inputs["attention_mask"], (torch.tensor(ids) != 9).long())
    if "side" in options:
        assert inputs["position_ids"].tolist() == [[0, 0, 1, 2], [0, 0, 0, 0]]
