import copy
import pickle
import random
import string
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers

import ldata
from ldata.text import word_memory
from ldata.text.boundaries import TEXT_START
from tests.support import (
    BYTE_BPE,
    CHAT,
    GPT2,
    MASKED_FAMILIES,
    SENTENCEPIECE,
    WORDPIECE,
    WORDS,
    corpus_module_over,
    hf_tokenizer,
    shared_tokenizer,
    stored_chunks,
    write_rows,
)
from tests.text.tokenizer_kinds import KINDS, PIECES, by_words, changed, differing, tokenizer_of

TEXTS = st.lists(st.sampled_from(PIECES) | st.characters(codec="utf-8")).map("".join)
REPETITIVE = [" ".join(WORDS * 100) + " [MASK]  x"] * 3


def awkward_texts(count, *further_pieces):
    rng = random.Random(0)
    pieces = [*PIECES[:-1], *further_pieces * 6]
    return ["".join(rng.choices(pieces, k=rng.randint(0, 14))) for _ in range(count)]


def lines_tokenised(tokenizer, texts):
    with patch.object(tokenizer, "encode_with_offsets", wraps=tokenizer.encode_with_offsets) as encode:
        tokenizer.encode(texts)
    return [line for call in encode.call_args_list for line in call.args[0]]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=40)
@given(texts=st.lists(TEXTS, min_size=1, max_size=8))
def test_ids_words_and_offsets_are_those_of_the_whole_texts(kind, texts):
    assert differing(tokenizer_of(kind), [*texts, "a", *texts]) == []


@pytest.mark.parametrize("kind", KINDS)
def test_so_they_are_beside_special_tokens_that_are_meant(kind):
    tokenizer = tokenizer_of(kind)
    marked = [tokenizer.mark(token) for token in tokenizer.pretrained.all_special_tokens[:5]]
    assert by_words(tokenizer, [f"an otter{marked[0]} sleeps"]) is not None
    assert differing(tokenizer, awkward_texts(1000, *marked)) == []


@pytest.mark.parametrize("kind", ["bert", "gpt2", "t5"])
def test_one_offset_is_found_as_all_are(kind):
    texts = ["", "Otters, unriverlike 中文 é", "  x\n\n y."]
    spread = by_words(tokenizer_of(kind), texts)
    for index, ids in enumerate(spread.ids):
        assert [list(spread.span(index, token)) for token in range(len(ids))] == spread.offsets([index]).tolist()


@pytest.mark.parametrize("kind", ["bert", "qwen2", "t5", "llama2", "llama2_legacy"])
@pytest.mark.parametrize("options", [{}, {"lstrip": True}, {"rstrip": True}])
@pytest.mark.parametrize("added", [["the otter", "s,s", "<a>", "中文", "\n ", "Kx"], [" otter", "<a>"]])
def test_added_tokens_may_span_words_and_take_white_space(kind, options, added):
    loaded = copy.deepcopy(tokenizer_of(kind).pretrained)
    loaded.add_tokens([AddedToken(token, normalized=False, **options) for token in added])
    tokenizer = ldata.Tokenizer(loaded)
    assert by_words(tokenizer, ["a b"]) is not None
    assert differing(tokenizer, awkward_texts(1000, *added)) == []


# "00" "0" and "0" "00" have the same score, so the last bit of a sum decides between them.
TIES = [f"{word}{mark * count}" for word in ("a", "Wow", "x7", "so,") for mark in ".!-0a*_" for count in range(2, 30)]


@pytest.mark.parametrize("kind", ["t5", "xlm_roberta", "albert"])
def test_ties_between_unigram_paths_end_as_in_the_tokenizer_itself(kind):
    expected = KINDS[kind]()(TIES, add_special_tokens=False)["input_ids"]
    tokenizer = tokenizer_of(kind)
    assert [ids.tolist() for ids in by_words(tokenizer, TIES).ids] == expected
    assert [ids.tolist() for ids in tokenizer.encode_with_offsets(TIES)[0]] == expected


def test_so_they_do_in_another_process_and_where_the_scores_are_not_exact():
    sent = pickle.loads(pickle.dumps(tokenizer_of("t5")))
    assert [ids.tolist() for ids in by_words(sent, TIES).ids] == [
        ids.tolist() for ids in by_words(tokenizer_of("t5"), TIES).ids
    ]
    unused = pickle.loads(pickle.dumps(ldata.Tokenizer(hf_tokenizer(SENTENCEPIECE))))
    assert by_words(unused, TIES).ids.values.tolist() == by_words(sent, TIES).ids.values.tolist()
    inexact = changed(SENTENCEPIECE)  # a copy, which has gone through JSON
    expected = inexact(TIES, add_special_tokens=False)["input_ids"]
    assert [ids.tolist() for ids in by_words(ldata.Tokenizer(inexact), TIES).ids] == expected


def with_added(name, token):
    loaded = changed(name)
    loaded.add_tokens([token])
    return loaded


def with_dropout():
    loaded = changed(GPT2)
    loaded.backend_tokenizer.model.dropout = 0.1
    return loaded


@pytest.mark.parametrize(
    "make",
    [
        lambda: with_added(WORDPIECE, "Forest Réd"),
        lambda: with_added(GPT2, AddedToken("<a>", single_word=True)),
        with_dropout,
        lambda: changed(GPT2, pre_tokenizer=pre_tokenizers.ByteLevel(use_regex=False)),
        lambda: changed(GPT2, normalizer=normalizers.Replace("red green", "x")),
        lambda: changed(SENTENCEPIECE, normalizer=normalizers.Replace("red green", "x")),
        lambda: changed(
            GPT2,
            pre_tokenizer=pre_tokenizers.Sequence(
                [pre_tokenizers.Split(Regex(r"\S+ \S+"), "isolated"), pre_tokenizers.ByteLevel(use_regex=False)]
            ),
        ),
    ],
)
def test_a_tokenizer_whose_tokens_may_depend_on_their_neighbours_gets_whole_texts(make):
    assert by_words(ldata.Tokenizer(make()), REPETITIVE) is None


@pytest.mark.parametrize(
    ("name", "text"), [(SENTENCEPIECE, "\x0b shifts offsets"), (GPT2, f"a{TEXT_START}b"), (GPT2, "文" * 40_000)]
)
def test_texts_that_cannot_be_divided_go_to_the_tokenizer_whole(name, text):
    texts = [*REPETITIVE, text]
    placed = shared_tokenizer(name).encode_with_places(texts)
    whole = hf_tokenizer(name)(texts, add_special_tokens=False, verbose=False).encodings
    assert [each.ids for each in placed.encodings] == [each.ids for each in whole]


@pytest.mark.parametrize("name", [WORDPIECE, BYTE_BPE, SENTENCEPIECE])
def test_a_word_reaches_the_tokenizer_once_in_all_calls(name):
    tokenizer = ldata.Tokenizer(hf_tokenizer(name))
    assert "".join(lines_tokenised(tokenizer, REPETITIVE)).count("forest") == 1
    assert lines_tokenised(tokenizer, REPETITIVE) == []
    [line] = lines_tokenised(tokenizer, [*REPETITIVE, "red otter green"])
    assert line.split()[1:] == ["otter"]
    [line] = lines_tokenised(tokenizer, [*REPETITIVE, "red otter; green"])
    assert line[1:] == ";"
    assert "_word_memory" not in vars(pickle.loads(pickle.dumps(tokenizer)))


def test_the_memory_is_bounded_and_keeps_the_words_that_came_first(monkeypatch):
    monkeypatch.setattr(word_memory, "_MOST_BYTES", 100_000)
    tokenizer, rng = ldata.Tokenizer(hf_tokenizer(GPT2)), random.Random(0)
    tokenizer.encode(REPETITIVE)
    for _ in range(10):
        text = " ".join("".join(rng.choices(string.ascii_lowercase, k=6)) for _ in range(300))
        assert differing(tokenizer, [text]) == []
        assert sum(len(word) + len(tokens) + 120 for word, tokens in tokenizer._word_memory._tokens.items()) <= 100_000
    assert lines_tokenised(tokenizer, REPETITIVE) == []


@pytest.mark.parametrize("name", MASKED_FAMILIES)
def test_a_corpus_has_the_chunks_that_it_has_without_the_memory(tmp_path, name):
    documents = ["A" + ". ".join(awkward_texts(200)[start::20]) for start in range(20)]
    stored = []
    for fewest in (0, 10**9):
        with patch("ldata.text.tokenizer._FEWEST_CHARACTERS", fewest):
            options = {"max_length": 24, "keep_text": True, "cache_dir": tmp_path / str(fewest)}
            stored.append(stored_chunks(corpus_module_over(tmp_path, documents, name, **options)))
    assert stored[0] == stored[1]


def test_documents_between_chats_keep_their_places(tmp_path):
    chat = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}
    source = write_rows(tmp_path / "rows.jsonl", [row for text in REPETITIVE for row in ({"text": text}, chat)])
    tokenizer = ldata.Tokenizer(hf_tokenizer(CHAT))
    module = ldata.InstructDataModule(source, tokenizer, split=ldata.NoSplit(), max_length=4096)
    rows = ldata.pipeline_of(module).prepared.store.read("input_ids", range(6))
    assert "_word_memory" not in vars(module.tokenizer)  # it is freed once the data is prepared
    document = [*tokenizer.pretrained(REPETITIVE[0])["input_ids"], tokenizer.pretrained.eos_token_id]
    assert [row.tolist() for row in rows][::2] == [document] * 3
    assert all("Hello" in tokenizer.decode(row.tolist()) for row in list(rows)[1::2])


def test_a_long_text_is_not_taken_for_a_list_of_its_characters():
    with pytest.raises(TypeError, match="Put a single one in a list"):
        shared_tokenizer(WORDPIECE).encode(" ".join(REPETITIVE))
