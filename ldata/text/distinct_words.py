"""Tokenises each word of many texts once, however often it occurs. A word begins with the space before it."""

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
    """Whether a word's tokens never depend on its neighbours, as with the tokenizers of BERT, RoBERTa and GPT-2.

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
    model, splitter = backend.model, backend.pre_tokenizer
    if not (isinstance(model, models.BPE) and isinstance(splitter, pre_tokenizers.ByteLevel)):
        return False
    if model.dropout or backend.normalizer is not None or splitter.add_prefix_space or not splitter.use_regex:
        return False
    # Some post-processors take the space out of every word's offsets but the first's.
    offsets = backend.encode(" a a", add_special_tokens=False).offsets
    return offsets[len(offsets) // 2 :] == [(begin + 2, end + 2) for begin, end in offsets[: len(offsets) // 2]]


@dataclass(frozen=True)
class DistinctWords:
    lines: list[str]  # the distinct words, end to end
    widths: Array  # of each word, with its space
    texts: Ragged  # each as indices of its words

    @staticmethod
    def if_they_pay(texts: Sequence[str]) -> "DistinctWords | None":
        if (characters := sum(map(len, texts))) < _FEWEST_CHARACTERS:
            return None
        occurring, counts, has_space = _split(texts)
        encoded = occurring.dictionary_encode()
        widths, indices = pc.utf8_length(encoded.dictionary).to_numpy(), encoded.indices.to_numpy()
        if widths.sum() > _MOST_DISTINCT * characters:
            return None
        opens_line = np.arange(len(widths)) % _WORDS_IN_A_LINE == 0
        opens_line[indices[~has_space]] = True  # the start of a text would merge with a word before it
        words, bounds = encoded.dictionary.to_pylist(), [*np.flatnonzero(opens_line).tolist(), len(widths)]
        lines = ["".join(words[start:stop]) for start, stop in pairwise(bounds)]
        return DistinctWords(lines, widths, Ragged.from_lengths(indices, counts))


def _split(texts: Sequence[str]) -> tuple[pa.Array, Array, Array]:
    """The words of all texts, how many each text has, and whether a space opens a word."""
    encoded = [text.encode() for text in texts]
    data, bounds = np.frombuffer(b"".join(encoded), np.uint8), np.cumsum([0, *map(len, encoded)])
    at_space = np.zeros(len(data) + 1, bool)
    at_space[:-2] = (data[:-1] == ord(" ")) & _NEVER_BLANK[data[1:]]
    at_space[bounds - 1] = False  # what follows there belongs to another text
    at_word = at_space.copy()
    at_word[bounds] = True
    starts = np.flatnonzero(at_word).astype(np.int64)
    words = pa.LargeStringArray.from_buffers(len(starts) - 1, pa.py_buffer(starts), pa.py_buffer(data))
    return words, np.diff(np.searchsorted(starts, bounds)), at_space[starts[:-1]]


class SpreadTokens:
    """The tokens of the lines, at every place where their words occur."""

    def __init__(self, words: DistinctWords, lines: Encodings) -> None:
        self._words, self._lines = words, lines
        word_starts = np.cumsum(words.widths) - words.widths
        line_starts = np.cumsum([0, *map(len, words.lines)])[:-1].repeat(lines.ids.lengths)
        offsets = lines.offsets(range(len(words.lines))) + line_starts[:, None]
        # By a token's end, since one of spaces alone may be trimmed to nothing there.
        owners = np.searchsorted(word_starts, offsets[:, 1]) - 1
        self._within_word = offsets - word_starts[owners, None]  # for each token of the lines

        sizes, occurring = np.bincount(owners, minlength=len(word_starts)), words.texts.values
        self._counts = sizes[occurring]  # the tokens of each word of the texts
        self._sources = spans((np.cumsum(sizes) - sizes)[occurring], self._counts)  # for each of those, its line token
        before = np.append(0, np.cumsum(self._counts))
        lengths = before[words.texts.starts + words.texts.lengths] - before[words.texts.starts]
        self.ids = Ragged.from_lengths(lines.ids.values[self._sources], lengths)

    def opens_word(self) -> Array:
        return self._lines.opens_word()[self._sources]

    def offsets(self, texts: Sequence[int]) -> Array:
        tokens = spans(self.ids.starts[list(texts)], self.ids.lengths[list(texts)])
        return self._within_word[self._sources[tokens]] + self._word_places[tokens, None]

    def span(self, text: int, token: int) -> tuple[int, int]:
        index = self.ids.starts[text] + token
        (begin, end), place = self._within_word[self._sources[index]].tolist(), self._word_places.item(index)
        return begin + place, end + place

    @cached_property
    def _word_places(self) -> Array:
        """For each token, where its word begins in its text."""
        texts = self._words.texts
        widths = self._words.widths[texts.values]
        places = np.append(0, np.cumsum(widths))
        return (places[:-1] - places[texts.starts].repeat(texts.lengths)).repeat(self._counts)
