"""Finds where to cut a text that is too long: at the end of a sentence if possible, else between words."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ldata.common.ragged import Array

SECTION_CHARACTERS = 1 << 18  # a tokenizer needs a few hundred bytes for each character that it is given

# Group 1 is the punctuation, and group 2 the marks after it that can only close a quotation or a bracket.
_TERMINATORS = re.compile(r"""([.!?…。！？][.!?…。！？]*)([”’」』）]*)["')\]]*""")
_GOES_ON = tuple("，。！？,?!")  # after a closing mark, these show that the outer sentence has not ended there


def sentence_ends(text: str, start: int, stop: int) -> Iterator[int]:
    """Yields the offsets in (start, stop] at which a sentence ends, the last one first.

    White space belongs to the sentence after it, so the whole of "Hi. It is 3.5! Go" gives 14 and 3.
    """
    for match in reversed(list(_TERMINATORS.finditer(text, start, stop + 1))):
        is_closed = match.end() > match.end(1)
        if text[match.end() : match.end() + 1].isspace():
            end = match.end()
        elif match[1] in (".", "..") or (is_closed and text.startswith(_GOES_ON, match.end())):
            continue
        else:
            end = match.end(2)  # a straight quote may as well open the next sentence
        if end <= stop:
            yield end


def sections(text: str) -> Iterator[str]:
    """Yields the text in pieces that are small enough to tokenise. Only a very long one has several."""
    start = 0
    while start + SECTION_CHARACTERS < len(text):
        end = _section_end(text, start, start + SECTION_CHARACTERS)
        yield text[start:end]
        start = end
    yield text[start:]


def _section_end(text: str, start: int, stop: int) -> int:
    sentence_end = next(sentence_ends(text, start, stop), None)
    if sentence_end is not None:
        return sentence_end
    last_space = max(text.rfind(" ", start, stop), text.rfind("\n", start, stop))
    return last_space if last_space > start else stop


@dataclass(frozen=True)
class Tokenized:
    """A text with its tokens, which can be cut into chunks.

    Attributes:
        span: Maps the index of a token to the offsets at which its characters begin and end.
        word_starts: For each token, whether a word starts with it.
    """

    text: str
    span: Callable[[int], tuple[int, int]]
    word_starts: Array

    def cuts(self, limit: int) -> Iterator[tuple[int, bool]]:
        """Yields the token before which each chunk of at most `limit` tokens stops, and whether it cuts a sentence."""
        token_count = len(self.word_starts)
        start = 0
        while start + limit < token_count:
            stop = self._last_sentence_start(start, start + limit)
            cuts_sentence = stop is None
            if stop is None:
                stop = self._last_word_start(start, start + limit)
            yield stop, cuts_sentence
            start = stop
        yield token_count, False

    def between(self, start: int, stop: int) -> str:
        """Returns the characters of the tokens from `start` up to `stop`. Neighbouring stretches leave none out."""
        return self.text[self._offset_after(start) : self._offset_after(stop)]

    def _last_sentence_start(self, start: int, stop: int) -> int | None:
        """Returns the last token in (start, stop] that starts both a sentence and a word, or None."""
        for end in sentence_ends(self.text, self._offset_of(start), self._offset_of(stop)):
            token = bisect_left(range(stop), end, start + 1, key=self._offset_of)
            if self.word_starts[token]:
                return token
        return None

    def _last_word_start(self, start: int, stop: int) -> int:
        """Returns the last token in (start, stop] that starts a word, or `stop` if one word fills all of that."""
        words = np.flatnonzero(self.word_starts[start + 1 : stop + 1])
        return start + 1 + int(words[-1]) if len(words) else stop

    def _offset_of(self, token: int) -> int:
        return self.span(token)[0]

    def _offset_after(self, token_count: int) -> int:
        """Returns where the characters of the first `token_count` tokens end."""
        if token_count == len(self.word_starts):
            return len(self.text)
        if token_count == 0:
            return 0
        return self.span(token_count - 1)[1]
