"""Tokenises each word of many texts once, however often it occurs.

A word begins with the space before it. The distinct words are joined into lines, the tokenizer encodes only those, and
each word's tokens are then copied to every place where the word occurs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from ldata.common.ragged import Array, Ragged, spans
from ldata.text.placed import Encodings

_FEWEST_CHARACTERS = 20_000
_MOST_DISTINCT = 0.6  # of the characters; beyond it, too little is saved to pay for the splitting
_WORDS_IN_A_LINE = 128
# Byte-level tokenizers join white space into runs, so a space opens a word only where no white space follows.
_NEVER_BLANK = np.arange(256) > ord(" ")
_NEVER_BLANK[[0xC2, 0xE1, 0xE2, 0xE3]] = False  # in UTF-8, the first bytes of white space beyond ASCII


def reads_words_alone(backend: Tokenizer) -> bool:
    """Returns whether a word's tokens never depend on its neighbours, as with BERT, RoBERTa and GPT-2.

    An added token may span words. A special one cannot, since in users' text it is read as plain characters.
    """
    is_known = _is_like_bert(backend) or _is_like_gpt2(backend)
    return is_known and all(token.special for token in backend.get_added_tokens_decoder().values())


def _is_like_bert(backend: Tokenizer) -> bool:
    return (
        isinstance(backend.model, models.WordPiece)
        and isinstance(backend.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
        and (backend.normalizer is None or isinstance(backend.normalizer, normalizers.BertNormalizer))
    )


def _is_like_gpt2(backend: Tokenizer) -> bool:
    model = backend.model
    splitter = backend.pre_tokenizer
    if not (isinstance(model, models.BPE) and isinstance(splitter, pre_tokenizers.ByteLevel)):
        return False
    if model.dropout or backend.normalizer is not None or splitter.add_prefix_space or not splitter.use_regex:
        return False
    # Some post-processors take the space out of every word's offsets but the first's.
    offsets = backend.encode(" a a", add_special_tokens=False).offsets
    first_word = offsets[: len(offsets) // 2]
    second_word = offsets[len(offsets) // 2 :]
    return second_word == [(begin + 2, end + 2) for begin, end in first_word]


@dataclass(frozen=True)
class DistinctWords:
    """Texts as sequences of their distinct words.

    The texts "a b b" and "a c" have the words "a", " b" and " c". That makes the line "a b c", the widths [1, 2, 2]
    and the texts [[0, 1, 1], [0, 2]].

    Attributes:
        lines: The distinct words, end to end.
        widths: The characters of each distinct word, with its space.
        texts: Each text as the indices of its words.
    """

    lines: list[str]
    widths: Array
    texts: Ragged

    @staticmethod
    def if_they_pay(texts: Sequence[str]) -> "DistinctWords | None":
        """Returns the distinct words, or None if the texts are too short or repeat too little for that to save time."""
        characters = sum(map(len, texts))
        if characters < _FEWEST_CHARACTERS:
            return None
        occurrences, words_per_text, has_space = _split_into_words(texts)
        encoded = occurrences.dictionary_encode()
        widths = pc.utf8_length(encoded.dictionary).to_numpy()
        if widths.sum() > _MOST_DISTINCT * characters:
            return None

        word_indices = encoded.indices.to_numpy()
        opens_line = np.arange(len(widths)) % _WORDS_IN_A_LINE == 0
        opens_line[word_indices[~has_space]] = True  # the start of a text would merge with a word before it
        words = encoded.dictionary.to_pylist()
        line_bounds = [*np.flatnonzero(opens_line).tolist(), len(widths)]
        lines = ["".join(words[start:stop]) for start, stop in pairwise(line_bounds)]
        return DistinctWords(lines, widths, Ragged.from_lengths(word_indices, words_per_text))


def _split_into_words(texts: Sequence[str]) -> tuple[pa.Array, Array, Array]:
    """Returns the words of all texts, the number of words in each text, and whether each word begins with a space."""
    encoded = [text.encode() for text in texts]
    data = np.frombuffer(b"".join(encoded), np.uint8)
    text_bounds = np.cumsum([0, *map(len, encoded)])

    # Both have a flag for each byte, and one for the end of the data.
    at_space = np.zeros(len(data) + 1, bool)
    at_space[:-2] = (data[:-1] == ord(" ")) & _NEVER_BLANK[data[1:]]
    at_space[text_bounds - 1] = False  # what follows there belongs to another text
    at_word = at_space.copy()
    at_word[text_bounds] = True

    word_bounds = np.flatnonzero(at_word).astype(np.int64)
    words = pa.LargeStringArray.from_buffers(len(word_bounds) - 1, pa.py_buffer(word_bounds), pa.py_buffer(data))
    words_per_text = np.diff(np.searchsorted(word_bounds, text_bounds))
    return words, words_per_text, at_space[word_bounds[:-1]]


class SpreadTokens:
    """The tokens of the distinct words, copied to every place where those occur. It implements `Placed`.

    Args:
        words: The texts, as sequences of distinct words.
        lines: The encodings of `words.lines`.
    """

    def __init__(self, words: DistinctWords, lines: Encodings) -> None:
        self._words = words
        self._lines = lines

        # Find the word of each token of the lines. Offsets count characters through all lines, end to end.
        word_starts = np.cumsum(words.widths) - words.widths
        line_starts = np.cumsum([0, *map(len, words.lines)])[:-1].repeat(lines.ids.lengths)
        offsets = lines.offsets(range(len(words.lines))) + line_starts[:, None]
        # By a token's end, since one of spaces alone may be trimmed to nothing there.
        word_of_token = np.searchsorted(word_starts, offsets[:, 1]) - 1
        self._offsets_in_word = offsets - word_starts[word_of_token, None]
        tokens_per_word = np.bincount(word_of_token, minlength=len(word_starts))
        first_token_of_word = np.cumsum(tokens_per_word) - tokens_per_word

        # Give each occurrence of a word its tokens. `_line_tokens` maps a token of the texts to one of the lines.
        texts = words.texts
        self._tokens_per_occurrence = tokens_per_word[texts.values]
        self._line_tokens = spans(first_token_of_word[texts.values], self._tokens_per_occurrence)
        tokens_before = np.append(0, np.cumsum(self._tokens_per_occurrence))
        tokens_per_text = tokens_before[texts.starts + texts.lengths] - tokens_before[texts.starts]
        self.ids = Ragged.from_lengths(lines.ids.values[self._line_tokens], tokens_per_text)

    def opens_word(self) -> Array:
        """Returns, for each token of all texts, whether the tokenizer starts a word with it."""
        return self._lines.opens_word()[self._line_tokens]

    def offsets(self, texts: Sequence[int]) -> Array:
        """Returns [tokens, 2]: where each token of the texts with those indices begins and ends in its text."""
        tokens = spans(self.ids.starts[list(texts)], self.ids.lengths[list(texts)])
        return self._offsets_in_word[self._line_tokens[tokens]] + self._word_offsets[tokens, None]

    def span(self, text: int, token: int) -> tuple[int, int]:
        """Returns where one token of one text begins and ends."""
        index = self.ids.starts[text] + token
        begin, end = self._offsets_in_word[self._line_tokens[index]].tolist()
        word_offset = self._word_offsets.item(index)
        return word_offset + begin, word_offset + end

    @cached_property
    def _word_offsets(self) -> Array:
        """For each token of the texts, where its word begins in its text."""
        texts = self._words.texts
        characters_before = np.append(0, np.cumsum(self._words.widths[texts.values]))
        text_starts = characters_before[texts.starts].repeat(texts.lengths)
        return (characters_before[:-1] - text_starts).repeat(self._tokens_per_occurrence)
