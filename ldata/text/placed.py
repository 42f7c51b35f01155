"""Describes tokens together with their words and their places in the texts."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Protocol

import numpy as np
from tokenizers import Encoding

from ldata.common.ragged import Array, Ragged, packed_ints


class Placed(Protocol):
    """The tokens of some texts, with the word and the characters that each belongs to."""

    @property
    def ids(self) -> Ragged:
        """The token ids of each text."""

    def opens_word(self) -> Array:
        """Returns, for each token of all texts, whether the tokenizer starts a word with it."""

    def offsets(self, texts: Sequence[int]) -> Array:
        """Returns [tokens, 2]: where each token of the texts with those indices begins and ends in its text."""

    def span(self, text: int, token: int) -> tuple[int, int]:
        """Returns where one token of one text begins and ends."""


@dataclass(frozen=True)
class Encodings:
    """Implements `Placed` over a tokenizer's output. Offsets are slow to fetch, so each waits until it is asked for."""

    ids: Ragged
    encodings: Sequence[Encoding]

    def opens_word(self) -> Array:
        """Returns, for each token of all texts, whether the tokenizer starts a word with it."""
        word_ids = packed_ints(encoding.word_ids for encoding in self.encodings)
        flags = np.diff(word_ids, prepend=-1) != 0
        flags[self.ids.starts[self.ids.lengths > 0]] = True  # a text's first word may have the number of the one before
        return flags

    def offsets(self, texts: Sequence[int]) -> Array:
        """Returns [tokens, 2]: where each token of the texts with those indices begins and ends in its text."""
        flat_offsets = (tuple(chain.from_iterable(self.encodings[text].offsets)) for text in texts)
        return packed_ints(flat_offsets).reshape(-1, 2)

    def span(self, text: int, token: int) -> tuple[int, int]:
        """Returns where one token of one text begins and ends."""
        return self.encodings[text].token_to_chars(token)  # type: ignore[return-value]
