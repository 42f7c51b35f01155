"""Tokenises each word once, however often it occurs, and remembers its tokens for later texts.

A word here is all that lies between two `Boundaries`, so it begins with the white space or the punctuation before it.
New words are joined into lines, and the tokenizer encodes only those. A text's first word carries `TEXT_START`, since
many tokenizers treat it in a way of its own.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import islice, pairwise
from typing import cast

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from ldata.common.ragged import Array, Ragged, spans
from ldata.text.boundaries import TEXT_START, Boundaries, code_points
from ldata.text.placed import Encodings

_MOST_BYTES = 128 << 20
_ENTRY_BYTES = 120  # what Python takes for two byte strings in a dict, beside their content
_LONG_WORD = 64  # characters, from which a word is unlikely to come again
_WORDS_IN_A_LINE = 128
_CHARACTER_BYTES = 4  # words are held as UTF-32, in which offsets are those of Python and of the tokenizer


class WordMemory:
    """The tokens of the words that a tokenizer has met, in at most about `_MOST_BYTES`.

    Args:
        id_type: The type of the ids that it returns.
    """

    def __init__(self, boundaries: Boundaries, id_type: DTypeLike) -> None:
        self._boundaries = boundaries
        self._token = np.dtype([("id", id_type), ("begin", np.int32), ("end", np.int32), ("opens_word", bool)])
        self._tokens: dict[bytes, bytes] = {}  # by word, an array of `_token` with offsets within the word
        self._bytes = 0

    def encode(self, texts: Sequence[str], encode_lines: Callable[[list[str]], Encodings]) -> "SpreadTokens | None":
        """Returns the texts' tokens, or None if they are better left to the tokenizer, as text without spaces is.

        Args:
            encode_lines: Runs the tokenizer.
        """
        joined = TEXT_START.join(["", *texts])
        characters = code_points(joined)
        if joined.count(TEXT_START) != len(texts) or not self._boundaries.hold_for(characters):
            return None
        bounds = np.append(np.flatnonzero(self._boundaries.find(characters)), len(characters))
        widths = np.diff(bounds)
        if widths[widths > _LONG_WORD].sum() > len(characters) / 2:
            return None

        occurrences = _pieces(characters, bounds * _CHARACTER_BYTES).dictionary_encode()
        word_tokens = self._tokens_of(_as_list(occurrences.dictionary), encode_lines)
        text_bounds = np.cumsum([0, *(len(text) + 1 for text in texts)])
        first_words = np.searchsorted(bounds, text_bounds)
        return SpreadTokens(word_tokens, occurrences.indices.to_numpy(), bounds, first_words)

    def _tokens_of(self, words: list[bytes], encode_lines: Callable[[list[str]], Encodings]) -> Ragged:
        """Returns a row of `_token` for each of those distinct words."""
        found = list(map(self._tokens.get, words))
        new_places = [place for place, tokens in enumerate(found) if tokens is None]
        if new_places:
            new_words = [words[place] for place in new_places]
            new_tokens = self._tokenise(new_words, encode_lines)
            for place, tokens in zip(new_places, new_tokens, strict=True):
                found[place] = tokens
            self._remember(new_words, new_tokens)
        rows = cast(list[bytes], found)
        sizes = np.fromiter(map(len, rows), np.int64, len(rows))
        return Ragged.from_lengths(np.frombuffer(b"".join(rows), self._token), sizes // self._token.itemsize)

    def _remember(self, words: list[bytes], tokens: list[bytes]) -> None:
        self._tokens.update(zip(words, tokens, strict=True))
        self._bytes += _bytes_of(words, tokens)
        while self._bytes > _MOST_BYTES:
            # Frequent words are met early, so the older half is the one worth keeping.
            self._tokens = dict(islice(self._tokens.items(), len(self._tokens) // 2))
            self._bytes = _bytes_of(list(self._tokens), list(self._tokens.values()))

    def _tokenise(self, words: list[bytes], encode_lines: Callable[[list[str]], Encodings]) -> list[bytes]:
        """Returns the tokens that each word has within a text."""
        data = b"".join(words)
        characters = np.frombuffer(data, np.uint32)
        widths = np.fromiter(map(len, words), np.int64, len(words)) // _CHARACTER_BYTES
        starts = np.cumsum(widths) - widths
        opens_text = characters[starts] == ord(TEXT_START)
        # Two words can follow each other in a line only where that makes a boundary again.
        opens_line = opens_text | ~self._boundaries.find(characters)[starts]
        opens_line[::_WORDS_IN_A_LINE] = True

        joined = data.decode("utf-32-le")
        has_lead = ~opens_text[opens_line]
        line_bounds = pairwise([*starts[opens_line].tolist(), len(joined)])
        lines = [
            self._boundaries.lead + joined[start:stop] if is_led else joined[start + 1 : stop]
            for (start, stop), is_led in zip(line_bounds, has_lead.tolist(), strict=True)
        ]
        encoded = encode_lines(lines)

        # From here on, offsets count in `joined`. A lead comes before its line's first word, and `TEXT_START` within.
        offsets = encoded.offsets(range(len(lines)))
        is_lead = has_lead.repeat(encoded.ids.lengths) & (offsets[:, 1] <= 1)
        offsets = offsets + (starts[opens_line] + np.where(has_lead, -1, 1)).repeat(encoded.ids.lengths)[:, None]
        # By a token's end, since one of spaces alone may be trimmed to nothing there.
        word_of_token = np.searchsorted(starts, offsets[:, 1]) - 1

        tokens = np.empty(len(offsets), self._token)
        tokens["id"] = encoded.ids.values
        tokens["begin"], tokens["end"] = offsets.T - starts[word_of_token]
        tokens["opens_word"] = encoded.opens_word()
        counts = np.bincount(word_of_token[~is_lead], minlength=len(words))
        return _as_list(_pieces(tokens[~is_lead], np.append(0, np.cumsum(counts)) * self._token.itemsize))


def _pieces(data: Array, byte_bounds: Array) -> pa.Array:
    """Returns the bytes between each two neighbouring bounds, without copying them."""
    buffers = [None, pa.py_buffer(byte_bounds.astype(np.int64, copy=False)), pa.py_buffer(data.view(np.uint8))]
    return pa.Array.from_buffers(pa.large_binary(), len(byte_bounds) - 1, buffers)


def _as_list(pieces: pa.Array) -> list[bytes]:
    return pieces.to_numpy(zero_copy_only=False).tolist()


def _bytes_of(words: list[bytes], tokens: list[bytes]) -> int:
    return sum(map(len, words)) + sum(map(len, tokens)) + len(words) * _ENTRY_BYTES


class SpreadTokens:
    """The tokens of distinct words, copied to every place where those occur. It implements `Placed`.

    Args:
        word_tokens: Each distinct word's tokens, as `WordMemory` keeps them.
        occurrences: The words of all texts, as rows of `word_tokens`.
        word_starts: Where each occurrence begins in the joined texts.
        first_words: Each text's first occurrence, and then the number of all.
    """

    def __init__(self, word_tokens: Ragged, occurrences: Array, word_starts: Array, first_words: Array) -> None:
        self._tokens = word_tokens.values
        self._word_starts = word_starts
        self._text_starts = word_starts[first_words[:-1]] + len(TEXT_START)
        self._token_counts = word_tokens.lengths.take(occurrences)
        # For each token of the texts, its place in `_tokens`.
        self._places = spans(word_tokens.starts.take(occurrences), self._token_counts)
        tokens_per_text = np.add.reduceat(self._token_counts, first_words[:-1])
        self.ids = Ragged.from_lengths(self._tokens["id"].take(self._places), tokens_per_text)

    def opens_word(self) -> Array:
        """Returns, for each token of all texts, whether the tokenizer starts a word with it."""
        return self._tokens["opens_word"].take(self._places)

    def offsets(self, texts: Sequence[int]) -> Array:
        """Returns [tokens, 2]: where each token of the texts with those indices begins and ends in its text."""
        chosen = list(texts)
        tokens = spans(self.ids.starts[chosen], self.ids.lengths[chosen])
        places = self._places.take(tokens)
        shifts = self._word_start_of_token.take(tokens) - self._text_starts[chosen].repeat(self.ids.lengths[chosen])
        return np.stack([self._tokens[side].take(places) + shifts for side in ("begin", "end")], axis=1)

    def span(self, text: int, token: int) -> tuple[int, int]:
        """Returns where one token of one text begins and ends."""
        index = self.ids.starts.item(text) + token
        _, begin, end, _ = self._tokens.item(self._places.item(index))
        shift = self._word_start_of_token.item(index) - self._text_starts.item(text)
        return begin + shift, end + shift

    @cached_property
    def _word_start_of_token(self) -> Array:
        return self._word_starts[:-1].repeat(self._token_counts)
