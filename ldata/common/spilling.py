"""Arrays with an entry for every row of a store, for which memory may be too small. Their files are in `$TMPDIR`."""

import math
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ldata.common.errors import UserError
from ldata.common.ragged import Array

_ENTRIES_IN_MEMORY = 1 << 20
_SPOOLED_IN_MEMORY = 1 << 16  # bytes
_MOST_FILES = 256
_ENTRY = np.dtype([("key", np.uint64), ("value", np.int64)])


def no_room_error(error: Exception) -> UserError:
    """Returns the error for a temporary file that cannot be written."""
    return UserError(f"Cannot write a temporary file ({error}). Set TMPDIR to a local folder with room.")


class ArraySpool:
    """Collects a flat array piece by piece. A long one lies in a file that has no name, and so ends with its process.

    Attributes:
        length: The number of values so far.
    """

    def __init__(self, dtype: DTypeLike) -> None:
        self._dtype = np.dtype(dtype)
        self._file = tempfile.SpooledTemporaryFile(_SPOOLED_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.length = 0

    def add(self, values: ArrayLike) -> None:
        """Appends the values."""
        array = np.ascontiguousarray(values, self._dtype)
        with _disk_errors():
            self._file.seek(0, os.SEEK_END)
            self._file.write(array.tobytes())
            self._file.flush()
        self.length += len(array)

    def array(self) -> Array:
        """Returns all values so far, as an array that cannot be changed. A long one is mapped from the file."""
        self._file.seek(0)
        if self.length * self._dtype.itemsize <= _SPOOLED_IN_MEMORY:
            return np.frombuffer(self._file.read(), self._dtype)
        return np.asarray(np.memmap(self._file, self._dtype, "r"))


def grouped_by_key(pieces: Iterable[tuple[Array, Array]], count: int) -> Iterator[tuple[Array, Array]]:
    """Yields the same (keys, values) again, in groups of about a million, of which no two share a key.

    Args:
        pieces: Pairs of uint64 hashes and their int64 values.
        count: About how many keys they have in all.
    """
    groups = min(max(math.ceil(count / _ENTRIES_IN_MEMORY), 1), _MOST_FILES)
    spools = [ArraySpool(_ENTRY) for _ in range(groups)]
    for keys, values in pieces:
        group_of_key = (keys % np.uint64(groups)).astype(np.uint8)
        order = np.argsort(group_of_key, kind="stable")
        entries = np.empty(len(keys), _ENTRY)
        entries["key"], entries["value"] = keys[order], values[order]
        ends = np.cumsum(np.bincount(group_of_key, minlength=groups))
        for spool, of_group in zip(spools, np.split(entries, ends[:-1]), strict=True):
            spool.add(of_group)
    while spools:
        entries = spools.pop(0).array()
        yield entries["key"].copy(), entries["value"].copy()


@contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise no_room_error(error) from error
