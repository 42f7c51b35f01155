"""Where to cut a text that is too long: at the end of a sentence if possible, else between words."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ldata.common.ragged import Array

SECTION_CHARACTERS = 1 << 18  # a tokenizer needs a few hundred bytes for each character that it is given

_TERMINATORS = re.compile(r"""([.!?…。！？][.!?…。！？]*)([”’」』）]*)["')\]]*""")
_GOES_ON = tuple("，。！？,?!")


def sentence_ends(text: str, start: int, stop: int) -> Iterator[int]:
    """The offsets in (start, stop] at which a sentence ends, last first. White space goes with the next one."""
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
    """The text in pieces that are small enough to tokenise. Only a very long one has several."""
    start = 0
    while (stop := start + SECTION_CHARACTERS) < len(text):
        last_space = max(text.rfind(space, start, stop) for space in " \n")
        end = next(sentence_ends(text, start, stop), last_space if last_space > start else stop)
        yield text[start:end]
        start = end
    yield text[start:]


@dataclass(frozen=True)
class Tokenized:
    """A text with its tokens."""

    text: str
    span: Callable[[int], tuple[int, int]]  # of a token's characters
    word_starts: Array

    def cuts(self, limit: int) -> Iterator[tuple[int, bool]]:
        """For each chunk of at most `limit` tokens, the token before which it stops and whether it cuts a sentence."""
        start = 0
        while start + limit < len(self.word_starts):
            sentence = self._last_sentence_start(start, start + limit)
            start = sentence or self._last_word_start(start, start + limit)
            yield start, not sentence
        yield len(self.word_starts), False

    def between(self, start: int, stop: int) -> str:
        """The characters of those tokens. Neighbouring stretches leave none out."""
        return self.text[self._after(start) : self._after(stop)]

    def _last_sentence_start(self, start: int, stop: int) -> int | None:
        for end in sentence_ends(self.text, self._begin(start), self._begin(stop)):
            token = bisect_left(range(stop), end, start + 1, key=self._begin)
            if self.word_starts[token]:
                return token
        return None

    def _last_word_start(self, start: int, stop: int) -> int:
        words = np.flatnonzero(self.word_starts[start + 1 : stop + 1])
        return start + 1 + int(words[-1]) if len(words) else stop

    def _begin(self, token: int) -> int:
        return self.span(token)[0]

    def _after(self, tokens: int) -> int:
        if tokens == len(self.word_starts):
            return len(self.text)
        return self.span(tokens - 1)[1] if tokens else 0
