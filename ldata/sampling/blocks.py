"""A shuffle that reads a store in long runs, for one that is larger than memory or on a network file system."""

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np

from ldata.common.ragged import Array
from ldata.common.randomness import derive_key, permute, scramble

_STEPS_IN_A_ROUND = 16


@dataclass(frozen=True)
class Blocks:
    """Blocks of `size` neighbours come in random order, and the rows of `at_once` of them are shuffled together."""

    size: int
    at_once: int

    def permute(self, key: int, count: int, positions: Array) -> Array:
        """The items at `positions` of such an order of `range(count)`."""
        span = self.size * self.at_once
        windows, places = np.divmod(positions, span)
        for window in np.unique(windows).tolist():
            own = windows == window
            places[own] = permute(derive_key(key, window), min(span, count - window * span), places[own])
        return self.permute_whole(key, count, windows * span + places)

    def permute_whole(self, key: int, count: int, positions: Array) -> Array:
        """The same, with each block's rows left in order."""
        blocks, places = np.divmod(positions, self.size)
        is_full = blocks < count // self.size
        blocks[is_full] = permute(key, count // self.size, blocks[is_full])
        return (blocks * self.size + places + key % count) % count  # so that each order has other borders


def interleave(key: int, steps: Array, step: int) -> tuple[int, int]:
    """A step's pool, and its batch there. Pools take turns at random, while each goes through its batches in order.

    An epoch is cut into rounds, to which each pool gives its share of batches; only a round is shuffled.
    """
    rounds = max(int(steps.sum()) // _STEPS_IN_A_ROUND, 1)
    phases = (scramble(key, np.arange(len(steps))) % np.uint64(rounds)).astype(np.int64)

    def done_before(number: int) -> Array:
        return (number * steps + phases) // rounds

    number = bisect_right(range(rounds), step, key=lambda each: done_before(each).sum()) - 1
    before, after = done_before(number), done_before(number + 1)
    pools = np.arange(len(steps)).repeat(after - before)
    pools = pools[permute(derive_key(key, number), len(pools), np.arange(step - before.sum() + 1))]
    return int(pools[-1]), int(before[pools[-1]] + np.count_nonzero(pools[:-1] == pools[-1]))
