"""Which tokens start a word."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain

import numpy as np
from tokenizers import Encoding

from ldata.errors import UserError
from ldata.ragged import Array, Ragged
from ldata.text.tokenizer import Tokenizer

CHINESE_WORDS = ("jieba", "characters")

_HAN = [(0x3400, 0x4DBF), (0x4E00, 0x9FFF), (0xF900, 0xFAFF), (0x20000, 0x323AF)]
_WIDE_PUNCTUATION = [(0x3001, 0x303F), (0xFF01, 0xFF0F), (0xFF1A, 0xFF20), (0xFF5B, 0xFF65)]
_THAI_LAO_TIBETAN_MYANMAR_KHMER_KANA = [(0x0E00, 0x109F), (0x1780, 0x17FF), (0x3040, 0x30FF)]
_UNSPACED = _HAN + _WIDE_PUNCTUATION + _THAI_LAO_TIBETAN_MYANMAR_KHMER_KANA


def _one_of(ranges: Sequence[tuple[int, int]]) -> str:
    return "[" + "".join(f"{chr(first)}-{chr(last)}" for first, last in ranges) + "]"


_ANY_UNSPACED = re.compile(_one_of(_UNSPACED))
_TWO_HAN = re.compile(_one_of(_HAN) * 2)
_IS_UNSPACED = np.zeros(0x110000, bool)
for _first, _last in _UNSPACED:
    _IS_UNSPACED[_first : _last + 1] = True


def word_starts(
    texts: Sequence[str], encodings: Sequence[Encoding], ids: Ragged, tokenizer: Tokenizer, chinese_words: str
) -> Ragged:
    """For each token of each text, whether a word starts with it.

    Words are the tokenizer's own, except in scripts without spaces, where it takes either each character or a whole
    clause for one. Chinese is segmented there, and in the other scripts each token that starts a character is a word.
    """
    words = np.fromiter(chain.from_iterable(encoding.word_ids for encoding in encodings), np.int32, len(ids.values))
    # Some SentencePiece tokenizers do not split at spaces, and so report one word for the whole text.
    flags = (np.diff(words, prepend=-1) != 0) | tokenizer.begins_with_space[ids.values]
    starts = Ragged(flags, ids.starts, ids.lengths)
    for index, text in enumerate(texts):
        if not text.isascii() and ids.lengths[index] and _ANY_UNSPACED.search(text):
            _mark_unspaced(text, encodings[index], starts[index], chinese_words)
    flags[ids.starts[ids.lengths > 0]] = True
    return starts


def _mark_unspaced(text: str, encoding: Encoding, starts: Array, chinese_words: str) -> None:
    begin, end = np.fromiter(chain.from_iterable(encoding.offsets), np.int64, 2 * len(starts)).reshape(-1, 2).T
    # Padded, so that `unspaced[i]` and `unspaced[i + 1]` are the characters on both sides of offset i.
    unspaced = _IS_UNSPACED[np.frombuffer(f" {text} ".encode("utf-32-le"), np.uint32)]
    # Byte-level tokens share a character, and SentencePiece's lone space mark shares the offset of the next token.
    opens = np.append(True, (begin[1:] >= end[:-1]) & (begin[1:] > begin[:-1]))
    if chinese_words == "jieba" and _TWO_HAN.search(text):
        segments = _segmenter()(text)
        is_boundary = np.zeros(len(text) + 1, bool)
        is_boundary[np.fromiter(map(len, segments), np.int64, len(segments)).cumsum()] = True
        opens &= is_boundary[begin]
    np.copyto(starts, opens, where=unspaced[begin] | unspaced[begin + 1])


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
