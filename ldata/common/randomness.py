"""Random numbers as pure functions of a key and a position, so that no draw depends on an earlier one.

Checkpoints store no random state and resume by recomputing, so the values produced here are part of their format.
"""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache, partial

import numpy as np
import xxhash

from ldata.common.ragged import Array

_SORTED_UP_TO = 1024  # a Feistel network mixes a very small range poorly, and sorting one costs little
_FEISTEL_ROUNDS = 6
_TABULATED_UP_TO = 2048  # a side; beyond it, a table costs too much to a mixture whose many orders evict one another
_ORDERS_KEPT = 64

# The constants of SplitMix64.
_STEP = np.array(0x9E3779B97F4A7C15, np.uint64)
_SHIFTS_AND_FACTORS = [
    (np.array(30, np.uint64), np.array(0xBF58476D1CE4E5B9, np.uint64)),
    (np.array(27, np.uint64), np.array(0x94D049BB133111EB, np.uint64)),
]
_LAST_SHIFT = np.array(31, np.uint64)


def derive_key(*parts: int | str) -> int:
    """Returns a 64-bit key made from the parts. Unlike with `seed + epoch`, neighbouring parts give unrelated keys."""
    return xxhash.xxh3_64_intdigest("\0".join(map(str, parts)).encode())


def scramble(key: int | Array, positions: Array) -> Array:
    """Returns the random uint64 at `positions` of the SplitMix64 stream that starts from `key`."""
    bits = positions.astype(np.uint64, copy=False) * _STEP + np.add(np.asarray(key, np.uint64), _STEP)
    for shift, factor in _SHIFTS_AND_FACTORS:
        bits ^= bits >> shift
        bits *= factor
    bits ^= bits >> _LAST_SHIFT
    return bits


def to_unit(bits: Array) -> Array:
    """Turns random 64-bit words into floats in [0, 1)."""
    return (bits >> np.uint64(11)) * 2.0**-53


def permute(key: int, size: int, positions: Array) -> Array:
    """Returns the items at `positions` of a random permutation of `range(size)`.

    The cost grows with the number of positions, and not with `size`.
    """
    if size <= _SORTED_UP_TO:
        return _sorted_order(key, size)[positions]
    # A position is taken as the two coordinates of a cell in the smallest square that holds `size` cells.
    side = math.isqrt(size - 1) + 1
    left, right = np.divmod(positions.astype(np.int64), side)
    for mix in _rounds(key, side):
        left, right = right, (left + mix(right)) % side
    items = left * side + right
    # The network permutes a square. Applying it again to the few that land outside the range permutes the range.
    is_outside = items >= size
    if is_outside.any():
        items[is_outside] = permute(key, size, items[is_outside])
    return items


@lru_cache(_ORDERS_KEPT)
def _sorted_order(key: int, size: int) -> Array:
    return np.argsort(scramble(key, np.arange(size)))


@lru_cache(_ORDERS_KEPT)
def _rounds(key: int, side: int) -> list[Callable[[Array], Array]]:
    """Returns a function for each round of the Feistel network: what it adds to one half, given the other half."""

    def mix(round_key: Array, halves: Array) -> Array:
        return (scramble(round_key, halves) % np.uint64(side)).astype(np.int64)

    round_keys = scramble(key, np.arange(_FEISTEL_ROUNDS))
    rounds: list[Callable[[Array], Array]] = [partial(mix, round_key) for round_key in round_keys]
    if side > _TABULATED_UP_TO:
        return rounds
    tables = [mix_of_round(np.arange(side)) for mix_of_round in rounds]
    return [table.take for table in tables]


class Randomness:
    """An independent random stream for each row of a batch.

    A row draws the same values on whichever rank or worker it lands. Each draw names its `purpose`: the same purpose
    gives the same values again, and another gives unrelated ones.
    """

    def __init__(self, keys: Array, global_batch: "Randomness | None" = None) -> None:
        self.row_keys = keys
        self._global_batch = global_batch

    @property
    def global_batch(self) -> "Randomness":
        """The streams of the rows of all ranks, in the order of `Rows.global_batch`."""
        return self if self._global_batch is None else self._global_batch

    def take(self, positions: Array) -> "Randomness":
        """Returns the streams of the rows at those positions."""
        return Randomness(self.row_keys[positions], self.global_batch)

    def bits(self, purpose: str, count: int) -> Array:
        """Returns [rows, count] random uint64. A larger `count` extends the same values."""
        return scramble(self._streams(purpose)[:, None], np.arange(count))

    def uniform(self, purpose: str, count: int = 1) -> Array:
        """Returns [rows, count] floats in [0, 1). A larger `count` extends the same values."""
        return to_unit(self.bits(purpose, count))

    def integers(self, purpose: str, below: int | Array) -> Array:
        """Returns [rows] whole numbers in [0, below), where `below` is one bound or one for each row."""
        return (self.uniform(purpose)[:, 0] * below).astype(np.int64)

    def sample(self, purpose: str, below: int | Array, count: int) -> Array:
        """Returns [rows, count] whole numbers in [0, below), distinct within a row and in random order.

        `below` is one bound or one for each row, and must be at least `count`.
        """
        remaining = np.reshape(below, (-1, 1)) - np.arange(count)
        picks = (self.uniform(purpose, count) * remaining).astype(np.int64)
        # Each pick counts among what the earlier ones left (a Lehmer code), so step over those.
        for column in reversed(range(count - 1)):
            picks[:, column + 1 :] += picks[:, column + 1 :] >= picks[:, column, None]
        return picks

    def generators(self, purpose: str) -> Iterator[np.random.Generator]:
        """Yields a NumPy generator for each row, for draws that the methods above do not cover."""
        return (np.random.Generator(np.random.PCG64(int(stream))) for stream in self._streams(purpose))

    def _streams(self, purpose: str) -> Array:
        return scramble(derive_key(purpose), self.row_keys)
