"""Tokenises each word of many texts once, however often it occurs. A word is what stands between two spaces."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from ldata.ragged import Array, Ragged, spans
from ldata.text.placed import Encodings

_FEWEST_CHARACTERS = 20_000
_MOST_DISTINCT = 0.6  # of the characters; beyond it, too little is saved to pay for the splitting
_WORDS_IN_A_LINE = 128


def reads_words_alone(backend: Tokenizer) -> bool:
    """Whether a word's tokens never depend on its neighbours, as with BERT's tokenizer and its descendants.

    An added token may span words. A special one cannot, since in users' text it is read as plain characters.
    """
    return (
        isinstance(backend.model, models.WordPiece)
        and isinstance(backend.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
        and (backend.normalizer is None or isinstance(backend.normalizer, normalizers.BertNormalizer))
        and all(token.special for token in backend.get_added_tokens_decoder().values())
    )


@dataclass(frozen=True)
class DistinctWords:
    lines: list[str]  # the distinct words, with spaces between them
    widths: Array  # of each, with one space
    texts: Ragged  # each as indices of its words

    @staticmethod
    def if_they_pay(texts: Sequence[str]) -> "DistinctWords | None":
        if (characters := sum(map(len, texts))) < _FEWEST_CHARACTERS:
            return None
        split = pc.split_pattern(pa.array(texts, pa.large_string()), " ")
        encoded = split.flatten().dictionary_encode()
        widths = pc.utf8_length(encoded.dictionary).to_numpy() + 1
        if widths.sum() > _MOST_DISTINCT * characters:
            return None
        words = encoded.dictionary.to_pylist()
        lines = [" ".join(words[at : at + _WORDS_IN_A_LINE]) for at in range(0, len(words), _WORDS_IN_A_LINE)]
        return DistinctWords(lines, widths, Ragged.from_lengths(encoded.indices.to_numpy(), split.value_lengths()))


class SpreadTokens:
    """The tokens of the lines, at every place where their words occur."""

    def __init__(self, words: DistinctWords, lines: Encodings) -> None:
        self._words, self._lines = words, lines
        word_starts = np.cumsum(words.widths) - words.widths
        line_starts = word_starts[::_WORDS_IN_A_LINE].repeat(lines.ids.lengths)
        offsets = lines.offsets(range(len(words.lines))) + line_starts[:, None]
        owners = np.searchsorted(word_starts, offsets[:, 0], side="right") - 1
        self._within_word = offsets - word_starts[owners, None]  # for each token of the lines

        sizes, occurring = np.bincount(owners, minlength=len(word_starts)), words.texts.values
        self._counts = sizes[occurring]  # the tokens of each word of the texts
        self._sources = spans((np.cumsum(sizes) - sizes)[occurring], self._counts)  # for each of those, its line token
        lengths = np.add.reduceat(self._counts, words.texts.starts)  # even an empty text has one word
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
        places = np.cumsum(widths) - widths
        return (places - places[texts.starts].repeat(texts.lengths)).repeat(self._counts)
