"""Rows of unequal length, handled without a Python loop over tokens."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

Array = NDArray[Any]
"""A NumPy array of any type."""

_WORTH_A_SLICE = 64  # items in a row from which copying it whole beats indexing each


@dataclass(frozen=True, eq=False)
class Ragged:
    """Rows of unequal length, in which row `i` is `values[starts[i] : starts[i] + lengths[i]]`.

    Choosing and cutting rows only changes `starts` and `lengths`, so `values` can be a whole memory-mapped shard.
    All three arrays have one dimension.

    Example:
        The rows [[5, 6, 7], [], [8]] can be held as values [5, 6, 7, 8], starts [0, 3, 3] and lengths [3, 0, 1].
    """

    values: Array
    starts: Array
    lengths: Array

    @staticmethod
    def from_lengths(values: Array, lengths: ArrayLike) -> "Ragged":
        """Returns the rows of those lengths that lie end to end in `values`."""
        sizes = np.asarray(lengths, np.int64)
        return Ragged(values, np.cumsum(sizes) - sizes, sizes)

    @staticmethod
    def from_lists(rows: Sequence[Sequence[Any]], dtype: DTypeLike) -> "Ragged":
        """Returns a copy of rows that are Python sequences."""
        lengths = [len(row) for row in rows]
        return Ragged.from_lengths(np.fromiter(chain.from_iterable(rows), dtype, sum(lengths)), lengths)

    @staticmethod
    def from_arrays(rows: Sequence[Array], dtype: DTypeLike) -> "Ragged":
        """Returns a copy of rows that are arrays."""
        values = np.concatenate([np.empty(0, dtype), *rows]).astype(dtype)  # the empty array allows for no rows
        return Ragged.from_lengths(values, [len(row) for row in rows])

    @staticmethod
    def repeat(row: Array, count: int) -> "Ragged":
        """Returns `count` rows that are all `row`, without copying it."""
        return Ragged(row, np.zeros(count, np.int64), np.full(count, len(row)))

    @staticmethod
    def stack(parts: Sequence["Ragged"]) -> "Ragged":
        """Returns the rows of the first part, then those of the second, and so on."""
        values = np.concatenate([part.flat() for part in parts])
        return Ragged.from_lengths(values, np.concatenate([part.lengths for part in parts]))

    @staticmethod
    def join(parts: Sequence["Ragged"]) -> "Ragged":
        """Returns rows made of the same row of every part, end to end.

        [[1], [2]] and [[3, 4], []] give [[1, 3, 4], [2]].
        """
        filled = [part for part in parts if part.lengths.any()]
        if not filled:
            return parts[0]
        if len(filled) == 1:
            return filled[0]
        lengths = np.sum([part.lengths for part in filled], axis=0)
        dtype = np.result_type(*(part.values for part in filled))
        joined = Ragged.from_lengths(np.empty(lengths.sum(), dtype), lengths)
        places = joined.starts
        for part in filled:
            part.copy_to(joined.values, places)
            places = places + part.lengths
        return joined

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, row: int) -> Array:
        return self.values[self.starts[row] : self.starts[row] + self.lengths[row]]

    def __iter__(self) -> Iterator[Array]:
        return iter(self.slices())

    def take(self, rows: Array | slice) -> "Ragged":
        """Returns the rows that an index array, a mask or a slice selects, without copying their values."""
        return Ragged(self.values, self.starts[rows], self.lengths[rows])

    def head(self, count: int | Array) -> "Ragged":
        """Returns at most the first `count` items of each row. `count` is one number, or one for each row."""
        return Ragged(self.values, self.starts, np.minimum(self.lengths, count))

    def skip(self, count: int | Array) -> "Ragged":
        """Returns each row without its first `count` items. `count` is one number, or one for each row."""
        skipped = np.minimum(self.lengths, count)
        return Ragged(self.values, self.starts + skipped, self.lengths - skipped)

    def only(self, keep: Array) -> "Ragged":
        """Returns the same rows, emptied where `keep` is false."""
        return Ragged(self.values, self.starts, self.lengths * keep)

    def pick(self, positions: Array) -> Array:
        """Returns [rows, k] items, given their [rows, k] positions within each row.

        From [[5, 6, 7], [8, 9]], the positions [[2], [0]] pick [[7], [8]].
        """
        return self.values[self.starts[:, None] + positions]

    def flat(self) -> Array:
        """Returns all items, row after row. The result may be a view of `values`."""
        total = int(self.lengths.sum())
        shifts = self.starts - (np.cumsum(self.lengths) - self.lengths)
        if total == 0:
            return self.values[:0]
        if (shifts == shifts[0]).all():  # the rows lie end to end already
            return self.values[shifts[0] : shifts[0] + total]
        has_long_rows = total >= _WORTH_A_SLICE * len(self)
        if has_long_rows and self.values.flags.contiguous and self.values.dtype.kind in "biuf":
            # A memoryview is sliced in half the time of an array.
            return np.frombuffer(bytearray().join(self._slices_of(self.values.data)), self.values.dtype)
        return self.values.take(spans(self.starts, self.lengths))

    def copy_to(self, target: Array, places: Array) -> None:
        """Copies each row `i` into the flat array `target`, from `places[i]` on."""
        if self.lengths.sum() < _WORTH_A_SLICE * len(self):
            target[spans(places, self.lengths)] = self.flat()
            return
        values = self.values
        for place, start, length in zip(places.tolist(), self.starts.tolist(), self.lengths.tolist(), strict=True):
            target[place : place + length] = values[start : start + length]

    def slices(self) -> list[Array]:
        """Returns each row as a view of `values`."""
        return self._slices_of(self.values)

    def _slices_of(self, values: Any) -> list[Any]:
        starts = self.starts.tolist()
        stops = (self.starts + self.lengths).tolist()
        return [values[start:stop] for start, stop in zip(starts, stops, strict=True)]


def spans(starts: Array, lengths: Array) -> Array:
    """Returns the numbers of several ranges, end to end: starts [10, 3] and lengths [2, 3] give [10, 11, 3, 4, 5]."""
    numbers = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    numbers += np.arange(len(numbers))
    return numbers


def packed_ints(rows: Iterable[Sequence[Any]]) -> Array:
    """Returns the rows end to end, as read-only int32. `struct` reads Python's integers faster than NumPy does."""
    return np.frombuffer(b"".join(struct.pack(f"{len(row)}i", *row) for row in rows), np.int32)


def blocks(count: int, size: int = 1 << 16) -> Iterator[slice]:
    """Yields slices that cover `count` rows, for work on all rows whose temporary arrays must stay small."""
    return (slice(start, start + size) for start in range(0, count, size))
