import re
import sys

import pytest
import rjieba
from hypothesis import given
from hypothesis import strategies as st

import ldata
from ldata.datamodule import corpus_columns as columns
from ldata.text import chunks, words
from tests.support import (
    MASKED_FAMILIES,
    ROBERTA,
    WORDPIECE,
    XLM_ROBERTA,
    corpus_module_over,
    hf_tokenizer,
    stored_chunks,
)

PIECES = ["Otters", " sleep", " unriverlike", " 3.14", ".", ". ", "! ", "...", "\n\n", " ", '"', "#####", "é", "🙂"]
PIECES += ["今天", "下雨了", "。", "？", "”", "，", "ありがとう", "\u200b"]
DOCUMENTS = st.lists(st.sampled_from(PIECES), max_size=60).map(lambda pieces: "A" + "".join(pieces))
CHINESE = "今天下雨了。她问：“带伞了吗？”我没带。"


def texts_of(module):
    return [chunk["text"] for chunk in stored_chunks(module)]


def words_of(chunk):
    """Each word's ids."""
    starts = [index for index, flag in enumerate(chunk["word_starts"]) if flag]
    return [chunk["input_ids"][start:stop] for start, stop in zip(starts, [*starts[1:], -1], strict=True)]


@pytest.mark.parametrize(
    "marked",
    [
        "今天下雨了。|她问：“带伞了吗？”|我没带。|",
        "Hi!| How are you?| Fine.|\nPi is 3.14 here.| Wait...|what?!|",
        "他说：“好。”，然后走了……|真的",
        'He said "Go."| She went (far.)| "Why?", he asked',
        '好。|"走"',
        "a..b ##### c",
    ],
)
def test_sentence_ends(marked):
    text = marked.replace("|", "")
    expected = [match.start() - index for index, match in enumerate(re.finditer(r"\|", marked))]
    for stop in range(len(text) + 1):
        assert sorted(chunks.sentence_ends(text, 0, stop)) == [end for end in expected if end <= stop]


@pytest.mark.parametrize("tokenizer", MASKED_FAMILIES)
@given(text=DOCUMENTS, max_length=st.integers(3, 24))
def test_chunks_fit_and_lose_nothing(tmp_path, tokenizer, text, max_length):
    stored = stored_chunks(corpus_module_over(tmp_path, [text], tokenizer, max_length=max_length, keep_text=True))
    loaded = hf_tokenizer(tokenizer)
    opening, *whole, closing = loaded(text)["input_ids"]
    for chunk in stored:
        assert 2 < len(chunk["input_ids"]) <= max_length
        assert (chunk["input_ids"][0], chunk["input_ids"][-1]) == (opening, closing)
        assert (chunk["word_starts"][:2], chunk["word_starts"][-1]) == ([0, 1], 0)
        assert not chunk["text"].isspace()

    def without_spaces(ids):  # a chunk of nothing but white space is left out
        return [token for token in ids if loaded.decode([token]).strip()]

    assert "".join("".join(chunk["text"] for chunk in stored).split()) == "".join(text.split())
    assert without_spaces(token for chunk in stored for token in chunk["input_ids"][1:-1]) == without_spaces(whole)


@pytest.mark.parametrize("tokenizer", MASKED_FAMILIES)
@given(sizes=st.lists(st.integers(1, 9), min_size=1, max_size=12), limit=st.integers(10, 30))
def test_a_chunk_closes_before_the_sentence_that_would_not_fit(tmp_path, tokenizer, sizes, limit):
    sentences = [" red" * size + "." for size in sizes]
    expected = [""]
    for sentence in sentences:
        if len(hf_tokenizer(tokenizer).tokenize(expected[-1] + sentence)) > limit:
            expected.append("")
        expected[-1] += sentence
    module = corpus_module_over(tmp_path, ["".join(sentences)], tokenizer, max_length=limit + 2, keep_text=True)
    assert texts_of(module) == expected
    assert module.report()["sentences_cut"] == 0


def test_chinese_is_cut_at_sentences_and_a_long_sentence_between_words(tmp_path):
    module = corpus_module_over(tmp_path, [CHINESE], max_length=12, keep_text=True)
    assert texts_of(module) == ["今天下雨了。", "她问：“带伞了吗？”", "我没带。"]
    module = corpus_module_over(tmp_path, ["中国大学生日本大学", "a b unriverlike c"], max_length=6, keep_text=True)
    assert texts_of(module) == ["中国", "大学生", "日本大学", "a b", " unriverlike c"]
    assert module.report()["sentences_cut"] == 3


@pytest.mark.parametrize("text", ["One two. " * 40, "one two " * 40, "下雨" * 100])
def test_a_very_long_document_is_tokenised_in_sections(tmp_path, monkeypatch, text):
    for module in (chunks, columns):
        monkeypatch.setattr(module, "SECTION_CHARACTERS", 50)
    sizes, encode = [], ldata.Tokenizer.encode_with_offsets
    monkeypatch.setattr(
        ldata.Tokenizer,
        "encode_with_offsets",
        lambda self, texts: sizes.append(len("".join(texts))) or encode(self, texts),
    )
    whole = hf_tokenizer(WORDPIECE)(text)["input_ids"][1:-1]
    stored = stored_chunks(corpus_module_over(tmp_path, [text], max_length=9))
    assert [token for chunk in stored for token in chunk["input_ids"][1:-1]] == whole
    assert max(sizes) <= 100

    report = corpus_module_over(tmp_path, [text, "b"], max_length=9, long_texts="truncate").report()
    assert (report["chunks"]["train"], report["rows_truncated"], report["tokens_lost"]) == (2, 1, len(whole) - 7)


@pytest.mark.parametrize("tokenizer", MASKED_FAMILIES)
@pytest.mark.slow
def test_truncation_is_the_tokenizers_own(tmp_path, tokenizer):
    texts = ["Otters sleep. They hold hands all night long.", "Short."]
    stored = stored_chunks(corpus_module_over(tmp_path, texts, tokenizer, max_length=9, long_texts="truncate"))
    assert [chunk["input_ids"] for chunk in stored] == hf_tokenizer(tokenizer)(texts, truncation=True, max_length=9)[
        "input_ids"
    ]


@pytest.mark.parametrize("tokenizer", MASKED_FAMILIES)
def test_words_are_the_tokenizers(tmp_path, tokenizer):
    texts = ["Unriverlike otters don't sleep (naïve, state-of-the-art)!\nЗдравствуйте 🙂", "otterishly", "x"]
    for text, chunk in zip(texts, stored_chunks(corpus_module_over(tmp_path, texts, tokenizer)), strict=True):
        encoding = hf_tokenizer(tokenizer)(text)
        expected = {}
        for token, word in zip(encoding["input_ids"][1:-1], encoding.word_ids()[1:-1], strict=True):
            expected.setdefault(word, []).append(token)
        assert words_of(chunk) == list(expected.values())


def test_sentencepiece_words_are_found_where_the_tokenizer_does_not_split_at_spaces(tmp_path):
    from tokenizers.pre_tokenizers import Metaspace

    tokenizer = ldata.Tokenizer("albert/albert-base-v2")
    tokenizer.pretrained.backend_tokenizer.pre_tokenizer = Metaspace(split=False)
    module = corpus_module_over(tmp_path, ["unriverlike otters sleep"])
    module.tokenizer = tokenizer
    [chunk] = stored_chunks(module)
    assert list(map(tokenizer.pretrained.decode, words_of(chunk))) == ["unriverlike", "otters", "sleep"]


@pytest.mark.parametrize("tokenizer", ["google-bert/bert-base-chinese", ROBERTA, XLM_ROBERTA])
def test_chinese_words_are_the_segmenters(tmp_path, tokenizer):
    def found(text, **options):
        stored = stored_chunks(corpus_module_over(tmp_path, ["中 a", text], tokenizer, **options))
        return [hf_tokenizer(tokenizer).decode(ids).replace(" ", "") for ids in words_of(stored[1])]

    text = "中国大陆由盛大游戏运营。台湾的otters开发与发行"
    assert found(text) == rjieba.cut(text)
    assert max(map(len, found(text)[:6])) > 1
    if tokenizer != XLM_ROBERTA:  # whose tokens span characters
        assert found("今天下雨", chinese_words="characters") == list("今天下雨")


def test_an_unspaced_clause_is_never_one_word(tmp_path):
    [chunk] = stored_chunks(
        corpus_module_over(tmp_path, ["きょうはあめがふっていますからかさをもっていきます"], XLM_ROBERTA)
    )
    assert max(map(len, words_of(chunk))) <= 2


def test_the_segmenter_is_needed_only_for_chinese_and_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "rjieba", None)
    words._segmenter.cache_clear()
    assert len(stored_chunks(corpus_module_over(tmp_path, ["Otters."]))) == 1
    assert len(stored_chunks(corpus_module_over(tmp_path, [CHINESE], chinese_words="characters"))) == 1
    with pytest.raises(ldata.UserError, match=r"pip install rjieba.*data.chinese_words=characters"):
        corpus_module_over(tmp_path, [CHINESE]).prepare_data()
