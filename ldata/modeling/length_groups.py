"""Micro-batches of rows with similar lengths, so that little work goes to padding."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_TOKENS_WORTH_A_PASS = {"cpu": 128}  # the padding that a further pass through the model must save
_ON_A_GPU = 1024  # an estimate


@dataclass
class TokenCount:
    """Of what has gone through the model; `computed` includes padding."""

    real: int = 0
    computed: int = 0


def worth_a_pass(device: torch.device) -> int:
    return _TOKENS_WORTH_A_PASS.get(device.type, _ON_A_GPU)


def length_groups(
    lengths: Tensor, max_tokens: int | None, device: torch.device, count: TokenCount | None = None
) -> Iterator[tuple[Tensor, int]]:
    """The rows of each group and the length of its longest. Rows of length 0 are left out."""
    falling, order = lengths.sort(descending=True, stable=True)
    known = falling.cpu().numpy()
    for start, stop in similar_lengths(known[known > 0], max_tokens, worth_a_pass(device)):
        if count:
            count.real += int(known[start:stop].sum())
            count.computed += int(known[start]) * (stop - start)
        yield order[start:stop], int(known[start])


def similar_lengths(lengths: np.ndarray, max_tokens: int | None, worth: int, start: int = 0) -> list[tuple[int, int]]:
    """Cuts falling lengths where that saves most padding, for as long as it saves enough; then to `max_tokens`."""
    if not len(lengths):
        return []
    saved = (lengths[0] - lengths) * np.arange(len(lengths), 0, -1)
    best, stop = int(saved.argmax()), start + len(lengths)
    if saved[best] >= worth:
        longer, shorter = lengths[:best], lengths[best:]
        return similar_lengths(longer, max_tokens, worth, start) + similar_lengths(
            shorter, max_tokens, worth, start + best
        )
    rows = max(max_tokens // int(lengths[0]), 1) if max_tokens else len(lengths)
    return [(first, min(first + rows, stop)) for first in range(start, stop, rows)]
