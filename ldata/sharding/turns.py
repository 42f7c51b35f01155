"""Lets ranks that need different things of one another agree on what all do next.

Gathering a layer, or summing its gradient, takes every rank. Yet one rank may have more micro-batches than another, or
generate a longer text, or be the only one that exports. So each says what it wants before it does any such thing. The
lowest request is met first, and the ranks that want something else do their part of it and ask again.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
import torch.distributed as dist

from ldata.common import ranks

_INDICES = 1 << 32


class Kind(IntEnum):
    """What a rank can want, the most urgent first.

    A forward pass comes before a backward pass, and an early layer before a late one. Ranks that are out of step thus
    catch up, and then compute side by side.
    """

    FORWARD = 0
    WHOLE_WEIGHT = 1
    BACKWARD = 2
    MEETING = 3  # it wants nothing, and goes on when nobody does


class Request(NamedTuple):
    kind: Kind
    number: int = 0


class Turns:
    """The ranks talk on the host, so that none has to wait for its device.

    Args:
        help_with: Does this rank's part of a request that is not its own.
    """

    def __init__(self, help_with: Callable[[Request], None]) -> None:
        self._help_with = help_with
        self._group = dist.new_group(backend="gloo", timeout=ranks.PATIENCE)

    def wait_for(self, wanted: Request) -> None:
        """Helps the other ranks until all turn to this request."""
        while (agreed := self._lowest(wanted)) != wanted:
            self._help_with(agreed)

    def on_any_rank(self, flags: Sequence[bool]) -> list[bool]:
        """Returns for each flag whether any rank has set it. All ranks must call it within the same turn."""
        tensor = torch.tensor([*flags, False], dtype=torch.uint8)  # never empty
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)
        return tensor[:-1].bool().tolist()

    def _lowest(self, wanted: Request) -> Request:
        code = torch.tensor([wanted.kind * _INDICES + wanted.number])
        dist.all_reduce(code, dist.ReduceOp.MIN, self._group)
        kind, number = divmod(int(code), _INDICES)
        return Request(Kind(kind), number)
