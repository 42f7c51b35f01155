"""Finds the tokens that start a word, also in scripts that are written without spaces."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np

from ldata.common.errors import UserError
from ldata.common.ragged import Array, Ragged, packed_ints, spans
from ldata.text.placed import Placed
from ldata.text.tokenizer import Tokenizer

CHINESE_WORDS = ("jieba", "characters", "spaces")

_HAN = [(0x3400, 0x4DBF), (0x4E00, 0x9FFF), (0xF900, 0xFAFF), (0x20000, 0x323AF)]
_WIDE_PUNCTUATION = [(0x3001, 0x303F), (0xFF01, 0xFF0F), (0xFF1A, 0xFF20), (0xFF5B, 0xFF65)]
_THAI_LAO_TIBETAN_MYANMAR_KHMER_KANA = [(0x0E00, 0x109F), (0x1780, 0x17FF), (0x3040, 0x30FF)]
_UNSPACED = _HAN + _WIDE_PUNCTUATION + _THAI_LAO_TIBETAN_MYANMAR_KHMER_KANA


def _one_of(ranges: Sequence[tuple[int, int]]) -> str:
    return "[" + "".join(f"{chr(first)}-{chr(last)}" for first, last in ranges) + "]"


UNSPACED = _one_of(_UNSPACED)  # a regular expression for one character of a script without spaces
_ANY_UNSPACED = re.compile(UNSPACED)
_TWO_HAN = re.compile(_one_of(_HAN) * 2)
_SPACED_WORD = re.compile(r"\s|\S+")
_IS_UNSPACED = np.zeros(0x110000, bool)  # by code point
for _first, _last in _UNSPACED:
    _IS_UNSPACED[_first : _last + 1] = True


def word_starts(texts: Sequence[str], placed: Placed, tokenizer: Tokenizer, chinese_words: str) -> Ragged:
    """Returns, for each token of each text, whether a word starts with it.

    Words are the tokenizer's own, except in scripts without spaces, where it takes either each character or a whole
    clause for one. Chinese is segmented there, and in the other scripts each token that starts a character is a word.
    """
    ids = placed.ids
    # Some SentencePiece tokenizers do not split at spaces, and so report one word for the whole text.
    flags = placed.opens_word() | tokenizer.begins_with_space[ids.values]
    unspaced = [index for index, text in enumerate(texts) if not text.isascii() and _ANY_UNSPACED.search(text)]
    if unspaced:
        token_counts = ids.lengths[unspaced]
        tokens = spans(ids.starts[unspaced], token_counts)
        is_beside_unspaced, opens_word = _unspaced_starts(
            [texts[index] for index in unspaced], token_counts, placed.offsets(unspaced), chinese_words
        )
        flags[tokens] = np.where(is_beside_unspaced, opens_word, flags[tokens])
    flags[ids.starts[ids.lengths > 0]] = True
    return Ragged(flags, ids.starts, ids.lengths)


def _unspaced_starts(texts: list[str], token_counts: Array, offsets: Array, chinese_words: str) -> tuple[Array, Array]:
    """Returns whether each token of the texts begins beside an unspaced character, and if so whether a word does."""
    # All texts are handled as one string, in which each has a space on either side.
    joined = " ".join(["", *texts, ""])
    text_starts = np.cumsum([1, *(len(text) + 1 for text in texts[:-1])], dtype=np.int32)
    begin, end = offsets.T + text_starts.repeat(token_counts)

    # Byte-level tokens share a character, and SentencePiece's lone space mark shares the offset of the next token.
    opens_word = np.append(True, (begin[1:] >= end[:-1]) & (begin[1:] > begin[:-1]))
    if chinese_words != "characters":
        is_boundary = np.zeros(len(joined) + 1, bool)
        is_boundary[packed_ints(_segment_lengths(texts, chinese_words)).cumsum() + 1] = True
        opens_word &= is_boundary[begin]

    is_unspaced = _IS_UNSPACED[np.frombuffer(joined.encode("utf-32-le"), np.uint32)]
    is_either_unspaced = is_unspaced[:-1] | is_unspaced[1:]  # entry i is about the characters i and i + 1
    return is_either_unspaced[begin - 1], opens_word


def _segment_lengths(texts: list[str], chinese_words: str) -> Iterator[list[int]]:
    """Yields for each text the lengths of its words, and then a 1 for the space that joins it to the next."""
    for text in texts:
        if chinese_words == "spaces":
            yield [*map(len, _SPACED_WORD.findall(text)), 1]
        elif _TWO_HAN.search(text):
            segment = _segmenter()
            yield [*map(len, segment(text)), 1]
        else:  # there is no Chinese word to find, so each character counts as one
            yield [1] * (len(text) + 1)


@cache
def _segmenter() -> Callable[[str], list[str]]:
    try:
        import rjieba
    except ImportError as error:
        raise UserError(
            "The text holds Chinese, and finding its words needs rjieba. Install it with `pip install rjieba` (the "
            "extra ldata[chinese]), or take each character for a word with data.chinese_words=characters."
        ) from error
    return rjieba.Jieba().cut  # not the shared instance, to which a user may have added words
