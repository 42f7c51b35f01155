"""Cuts a batch into micro-batches. That is done on the host, so that a step never has to read from the device."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ldata.common.ragged import Array, spans
from ldata.modeling.length_groups import TokenCount, similar_lengths, worth_a_pass
from ldata.modeling.unpadded import Unpadded


@dataclass(frozen=True)
class Layout:
    """How some texts, the longest first, lie in the model's input: end to end, or else in padded rows.

    Attributes:
        texts: Their indices among all.
        starts: Where each begins in a flattened tensor of the batch.
        inputs: What an unpadded model needs beside the ids; empty for padded rows.
    """

    texts: Array
    starts: Array
    lengths: Array
    inputs: dict[str, Any]

    @property
    def size(self) -> int:
        return int(self.lengths.sum() if self.inputs else self.lengths[0] * len(self.lengths))

    @property
    def is_token(self) -> Tensor:
        """Of padded rows."""
        return torch.from_numpy(np.arange(self.lengths[0]) < self.lengths[:, None])

    def tokens_of(self, values: Tensor) -> Tensor:
        """[tokens], from a tensor of the batch."""
        return values.flatten()[spans(self.starts, self.lengths)]

    def input_of(self, values: Tensor) -> Tensor:
        """The same in the shape of the input. A row is padded with what follows its text."""
        if self.inputs:
            return self.tokens_of(values)[None]
        return values.flatten()[(self.starts[:, None] + np.arange(self.lengths[0])).clip(max=values.numel() - 1)]

    def places(self) -> Tensor:
        """Of the tokens in the flattened output."""
        return torch.arange(self.size) if self.inputs else self.is_token.flatten().nonzero()[:, 0]


@dataclass(frozen=True)
class Cutter:
    """
    Args:
        most_tokens, most_texts: In a micro-batch. A longer text goes alone.
    """

    unpadded: Unpadded | None
    device: torch.device
    most_tokens: int | None
    most_texts: int | None = None
    count: TokenCount | None = None

    def __call__(self, starts: Array, lengths: Array) -> list[Layout]:
        """Texts of length 0 are left out."""
        order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
        too_long = np.count_nonzero(lengths > self.unpadded.longest) if self.unpadded else len(order)
        padded, rest = order[:too_long], order[too_long:]
        groups = similar_lengths(lengths[padded], self.most_tokens, worth_a_pass(self.device))
        parts = [(padded[start:stop], None) for start, stop in groups]
        parts += [(rest[start:stop], self.unpadded) for start, stop in _filled(lengths[rest], self.most_tokens)]  # type: ignore[misc]
        layouts = [
            Layout(own, starts[own], lengths[own], unpadded.inputs(lengths[own]) if unpadded else {})
            for texts, unpadded in parts
            for own in np.array_split(texts, -(-len(texts) // (self.most_texts or len(texts))))
        ]
        if self.count:
            self.count.real += int(lengths.sum())
            self.count.computed += sum(layout.size for layout in layouts)
        return layouts


def _filled(lengths: Array, most_tokens: int | None) -> Iterator[tuple[int, int]]:
    ends, start = np.cumsum(lengths), 0
    while start < len(lengths):
        limit = ends[start] - lengths[start] + (most_tokens or ends[-1])
        stop = max(int(np.searchsorted(ends, limit, side="right")), start + 1)
        yield start, stop
        start = stop
