"""Finds where to cut a field so that its context fits.

The rule: drop the field's last separator and all after it, or where it has none its last character, until the context
fits. Token counts do not rise steadily with a text's length, since half a word may take more tokens than the whole. So
cuts are tried in that order, but only those near the place where the field's tokens run out, and on the text near it.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence

from ldata import Tokenizer
from ldata.common import Array

_SLACK = 6  # tokens; more than a cut and the template's words beside it can merge away
_LEAD = 12  # tokens before the tried cuts, so that the start of what is tokenised does not affect their end
_MOST_TRIED = 512


class Cutter:
    """
    Args:
        fill: The whole context, given what is kept of the field.
        copies: How often the template names the field.
    """

    def __init__(self, text: str, fill: Callable[[str], str], copies: int, length: int, tokenizer: Tokenizer) -> None:
        self._text = text
        self._fill = fill
        self._length = length
        self._tokenizer = tokenizer
        self.overhead = len(self._encode(0))
        """The context's tokens when the field is empty."""

        [encoding] = tokenizer.encode_with_offsets([text])[1]
        room = max(length - self.overhead, 0) // copies

        def end_of(token: int) -> int:
            return 0 if token < 0 else (encoding.token_to_chars(token) or (0, len(text)))[1]

        self._lead, self._low, self._high = (end_of(room + shift) for shift in (-_SLACK - _LEAD, -_SLACK, _SLACK))
        self._left_out = self._lead and len(self._encode(self._low)) - len(self._encode(self._low, self._lead))

    def cut(self, separator: str | None, min_fill: float) -> Array | None:
        """The context's ids; None if it is too long even with an empty field."""
        places, end = [], len(self._text)
        while separator and (found := self._text.rfind(separator, 0, end)) >= 0:
            places.append(end := found)
        ids = self._longest(places[::-1])
        if ids is not None and len(ids) - self.overhead >= min_fill * (self._length - self.overhead):
            return ids
        by_characters = self._longest(range(end if ids is None else len(self._text)))
        return ids if by_characters is None else by_characters

    def _longest(self, ends: Sequence[int]) -> Array | None:
        """The ids for the last of the ascending `ends` that fits."""
        start, stop = bisect_left(ends, self._low), bisect_right(ends, self._high)
        if stop - start > _MOST_TRIED:  # as in a long run of white space that has no tokens
            stop = min(stop, bisect_right(ends, self._length, start, stop, key=self._estimate) + _MOST_TRIED // 2)
        for end in reversed(ends[:stop]):
            if end >= self._low and self._estimate(end) > self._length:
                continue
            if len(ids := self._encode(end)) <= self._length:
                return ids
        return None

    def _estimate(self, end: int) -> int:
        return self._left_out + len(self._encode(end, self._lead))

    def _encode(self, end: int, start: int = 0) -> Array:
        return self._tokenizer.encode([self._fill(self._text[start:end])])[0]
