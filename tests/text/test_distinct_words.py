import copy
import math
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import processors

import ldata
from ldata.text import distinct_words
from tests.support import BYTE_BPE, SENTENCEPIECE, WORDPIECE, WORDS, hf_tokenizer, shared_tokenizer

CASED, GPT2, ROBERTA = "google-bert/bert-base-cased", "distilbert/distilgpt2", "FacebookAI/roberta-base"
ODD = [*" \n\t\r\x00\x0b\x85\xa0\u3000\u200b\ufffd\u0301\u0323.#'中İßΣ한🙂", "  ", "'s", "##", "[SEP]", "x" * 101]
TEXTS = st.lists(st.sampled_from([*ODD, *[" "] * 12, "otter", "Unriverlike"]) | st.characters(codec="utf-8")).map(
    "".join
)
REPETITIVE = [" ".join(WORDS * 100) + " [MASK]  x"] * 3


@pytest.mark.parametrize("name", [WORDPIECE, CASED, GPT2, ROBERTA])
@settings(max_examples=300)
@given(texts=st.lists(TEXTS, min_size=1, max_size=5))
def test_ids_words_and_offsets_are_those_of_the_whole_texts(name, texts):
    tokenizer, texts = shared_tokenizer(name), [*texts, "a", *texts]
    with patch.multiple(distinct_words, _FEWEST_CHARACTERS=0, _MOST_DISTINCT=math.inf, _WORDS_IN_A_LINE=3):
        spread = tokenizer._by_words(texts)
    whole = hf_tokenizer(name)(texts, add_special_tokens=False, split_special_tokens=True).encodings
    assert [ids.tolist() for ids in spread.ids] == [each.ids for each in whole]
    assert spread.opens_word().tolist() == [step != 0 for each in whole for step in np.diff([-1, *each.word_ids])]
    for index, each in enumerate(whole):
        assert list(map(tuple, spread.offsets([index]).tolist())) == each.offsets
        assert [spread.span(index, token) for token in range(len(each))] == each.offsets


@pytest.mark.parametrize("name", [WORDPIECE, ROBERTA])
def test_repeated_words_reach_the_tokenizer_once(name):
    tokenizer = shared_tokenizer(name)
    with patch.object(tokenizer, "encode_with_offsets", wraps=tokenizer.encode_with_offsets) as encode:
        ids = tokenizer.encode(REPETITIVE)
    encode.assert_called_once_with([" ".join([*WORDS, WORDS[0], "[MASK]", "", "x"])])
    assert ids[2].tolist() == tokenizer.encode(REPETITIVE[:1])[0].tolist()


def test_tokens_that_depend_on_their_neighbours_come_from_the_whole_text():
    phrased = copy.deepcopy(hf_tokenizer(WORDPIECE))
    phrased.add_tokens(["forest red"])
    for tokenizer in (ldata.Tokenizer(phrased), *map(shared_tokenizer, (BYTE_BPE, SENTENCEPIECE, WORDPIECE))):
        marked = list(map(tokenizer.mark, REPETITIVE))
        expected = tokenizer.pretrained(REPETITIVE, add_special_tokens=False, verbose=False)["input_ids"]
        assert [ids.tolist() for ids in tokenizer.encode(marked)] == expected
    assert len(phrased) - 1 in ldata.Tokenizer(phrased).encode(REPETITIVE)[0]


def test_offsets_that_differ_for_a_first_word_come_from_the_whole_text():
    loaded = copy.deepcopy(hf_tokenizer(ROBERTA))
    loaded.backend_tokenizer.post_processor = processors.ByteLevel(add_prefix_space=True, trim_offsets=True)
    texts = [" " + text for text in REPETITIVE]
    whole = loaded.backend_tokenizer.encode(texts[0], add_special_tokens=False)
    assert list(map(tuple, ldata.Tokenizer(loaded).encode_with_places(texts).offsets([0]).tolist())) == whole.offsets


def test_a_long_text_is_not_taken_for_a_list_of_its_characters():
    with pytest.raises(TypeError, match="Put a single one in a list"):
        shared_tokenizer(WORDPIECE).encode(" ".join(REPETITIVE))
