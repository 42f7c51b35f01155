"""Micro-batches of rows with similar lengths, so that little work goes to padding."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

_TOKENS_WORTH_A_PASS = 1024  # the padding that a further pass through the model must save; an estimate


@dataclass
class TokenCount:
    """Of what has gone through the model; `computed` includes padding."""

    real: int = 0
    computed: int = 0


def length_groups(
    lengths: Tensor, max_tokens: int | None, worth: int | None = None, count: TokenCount | None = None
) -> Iterator[tuple[Tensor, int]]:
    """The rows of each group and the length of its longest. Rows of length 0 are left out.

    `worth` is the padding that a further group must save.
    """
    falling, order = lengths.sort(descending=True, stable=True)
    known = falling.cpu().numpy()
    for start, stop in _similar_lengths(known[known > 0], max_tokens, worth or _TOKENS_WORTH_A_PASS):
        if count:
            count.real += int(known[start:stop].sum())
            count.computed += int(known[start]) * (stop - start)
        yield order[start:stop], int(known[start])


def _similar_lengths(lengths: np.ndarray, max_tokens: int | None, worth: int, start: int = 0) -> list[tuple[int, int]]:
    """Cuts falling lengths where that saves most padding, for as long as it saves enough; then to `max_tokens`."""
    if not len(lengths):
        return []
    saved = (lengths[0] - lengths) * np.arange(len(lengths), 0, -1)
    best, stop = int(saved.argmax()), start + len(lengths)
    if saved[best] >= worth:
        longer, shorter = lengths[:best], lengths[best:]
        return _similar_lengths(longer, max_tokens, worth, start) + _similar_lengths(
            shorter, max_tokens, worth, start + best
        )
    rows = max(max_tokens // int(lengths[0]), 1) if max_tokens else len(lengths)
    return [(first, min(first + rows, stop)) for first in range(start, stop, rows)]
