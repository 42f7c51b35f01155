"""Tokens with their words and their places in the texts."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Protocol

import numpy as np
from tokenizers import Encoding

from ldata.common.ragged import Array, Ragged, packed_ints


class Placed(Protocol):
    @property
    def ids(self) -> Ragged: ...

    def opens_word(self) -> Array:
        """For the tokens of all texts, whether the tokenizer starts a word with one."""

    def offsets(self, texts: Sequence[int]) -> Array:
        """[tokens, 2]: where each token of those texts begins and ends in its own."""

    def span(self, text: int, token: int) -> tuple[int, int]:
        """The same for one token."""


@dataclass(frozen=True)
class Encodings:
    """As the tokenizer gives them. Offsets are slow to fetch, so each waits until it is asked for."""

    ids: Ragged
    encodings: Sequence[Encoding]

    def opens_word(self) -> Array:
        flags = np.diff(packed_ints(each.word_ids for each in self.encodings), prepend=-1) != 0
        flags[self.ids.starts[self.ids.lengths > 0]] = True
        return flags

    def offsets(self, texts: Sequence[int]) -> Array:
        return packed_ints(tuple(chain.from_iterable(self.encodings[text].offsets)) for text in texts).reshape(-1, 2)

    def span(self, text: int, token: int) -> tuple[int, int]:
        return self.encodings[text].token_to_chars(token)  # type: ignore[return-value]
