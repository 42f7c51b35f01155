"""Describes the texts that lie end to end in one sequence, in the form that each attention kernel wants."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ldata.common.ragged import Array, spans
from ldata.modeling.devices import to_device

_PADDING_WORTH_A_GROUP = {"cpu": 1}  # a GPU takes longer to start a kernel than to attend over some padding
_ON_A_GPU = 8192

UNLIMITED = -1


class Window(NamedTuple):
    """How many tokens a query sees on each side of itself. Causal attention is `Window(UNLIMITED, 0)`."""

    left: int
    right: int


class Segments:
    """The texts in a sequence, the longest first. All is worked out on the host, and shared by the model's layers.

    Attributes:
        kernel: The function of `ldata.modeling.kernels` that attends within them.
        offsets: On the device, where each text starts and the last one ends. Lengths of 3 and 2 give [0, 3, 5].
    """

    def __init__(self, lengths: Array, device: torch.device, kernel: Callable[..., Tensor]) -> None:
        self.lengths = lengths
        self.device = device
        self.kernel = kernel
        self.longest = int(lengths[0])
        self.offsets = to_device(torch.from_numpy(np.append(0, np.cumsum(lengths)).astype(np.int32)), device)
        self._masks: dict[Any, Any] = {}

    @cached_property
    def groups(self) -> "LengthGroups":
        return to_device(LengthGroups.of(self.lengths, self.device), self.device)

    def mask(self, make: Callable[..., Any], *arguments: Any) -> Any:
        """Returns `make(self, *arguments)`, which is computed for the first layer that asks."""
        key = (make, *arguments)
        if key not in self._masks:
            self._masks[key] = make(self, *arguments)
        return self._masks[key]

    def visible_keys(self, window: Window, block: int) -> tuple[Array, Array]:
        """Returns the first and the last key that each query sees, as places in the sequence.

        The sequence is filled up to whole blocks with queries that see only themselves. For texts of 3 and 2 tokens,
        `Window(1, 0)` and blocks of 2, the first keys are [0, 0, 1, 3, 3, 5] and the last [0, 1, 2, 3, 4, 5].
        """
        lengths = np.append(self.lengths, np.ones(-self.lengths.sum() % block, np.int64))
        ends = np.cumsum(lengths)
        places = np.arange(ends[-1])
        first = np.repeat(ends - lengths, lengths)
        last = np.repeat(ends - 1, lengths)
        if window.left != UNLIMITED:
            first = np.maximum(first, places - window.left)
        if window.right != UNLIMITED:
            last = np.minimum(last, places + window.right)
        return first, last


@dataclass
class LengthGroups:
    """Texts of similar lengths as padded batches, for the kernels that take no sequence of several texts.

    Attributes:
        shapes: The texts and the length of each group.
        padded, real: If any group has padding, the token at each place of the groups, and each token's place there.
        masks: For each group, [texts, 1, 1, length], or None if it has no padding.
    """

    shapes: list[tuple[int, int]]
    padded: Tensor | None
    real: Tensor | None
    masks: list[Tensor | None]

    @staticmethod
    def of(lengths: Array, device: torch.device) -> "LengthGroups":
        """Groups falling lengths as suits the device. The tensors are on the host."""
        groups = similar_lengths(lengths, None, _PADDING_WORTH_A_GROUP.get(device.type, _ON_A_GPU))
        shapes = [(stop - start, int(lengths[start])) for start, stop in groups]
        widths = np.repeat([length for _, length in shapes], [count for count, _ in shapes])
        if (widths == lengths).all():
            return LengthGroups(shapes, None, None, [None] * len(shapes))
        padded = spans(np.cumsum(lengths) - lengths, widths).clip(max=lengths.sum() - 1)
        masks = (np.arange(lengths[start]) < lengths[start:stop, None, None, None] for start, stop in groups)
        return LengthGroups(
            shapes,
            torch.from_numpy(padded),
            torch.from_numpy(spans(np.cumsum(widths) - widths, lengths)),
            [None if mask.all() else torch.from_numpy(mask) for mask in masks],
        )

    def split(self, states: Tensor) -> list[Tensor]:
        """From [tokens, heads, width] to [texts, heads, length, width] for each group."""
        states = states if self.padded is None else states.index_select(0, self.padded)
        groups = states.split([count * length for count, length in self.shapes])
        return [group.unflatten(0, shape).transpose(1, 2) for group, shape in zip(groups, self.shapes, strict=True)]

    def join(self, groups: list[Tensor]) -> Tensor:
        """From [texts, length, heads, width] for each group to [tokens, heads, width]."""
        states = torch.cat([group.flatten(0, 1) for group in groups])
        return states if self.real is None else states.index_select(0, self.real)


def similar_lengths(lengths: Array, most_tokens: int | None, worth: float, start: int = 0) -> list[tuple[int, int]]:
    """Returns the (start, stop) of groups of falling lengths that are each padded to their first.

    It cuts where that saves most padding, for as long as a cut saves `worth` tokens, and then to `most_tokens`.
    """
    if not len(lengths):
        return []
    saved = (lengths[0] - lengths) * np.arange(len(lengths), 0, -1)
    cut = int(saved.argmax())
    if saved[cut] >= worth:
        longer = similar_lengths(lengths[:cut], most_tokens, worth, start)
        shorter = similar_lengths(lengths[cut:], most_tokens, worth, start + cut)
        return longer + shorter
    rows = max(most_tokens // int(lengths[0]), 1) if most_tokens else len(lengths)
    stop = start + len(lengths)
    return [(first, min(first + rows, stop)) for first in range(start, stop, rows)]
