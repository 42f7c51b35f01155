"""Arrays with an entry for every row of a store, for which memory may be too small. Their files are in `$TMPDIR`."""

import math
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
from numpy.typing import DTypeLike

from ldata.common.errors import UserError
from ldata.common.ragged import Array

_ENTRIES_IN_MEMORY = 1 << 20
_MOST_FILES = 256
_ENTRY = np.dtype([("key", np.uint64), ("value", np.int64)])


def no_room_error(error: Exception) -> UserError:
    """Returns the error for a temporary file that cannot be written."""
    return UserError(f"Cannot write a temporary file ({error}). Set TMPDIR to a local folder with room.")


def joined_on_disk(pieces: Iterable[Array], dtype: DTypeLike) -> Array:
    """Returns the pieces end to end. A long result is mapped from a temporary file, and cannot be changed."""
    item_bytes = np.dtype(dtype).itemsize
    with tempfile.SpooledTemporaryFile(_ENTRIES_IN_MEMORY * item_bytes) as file:
        for piece in pieces:
            with _disk_errors():
                file.write(piece.astype(dtype, copy=False).tobytes())
        count = file.tell() // item_bytes
        with _disk_errors():
            file.seek(0)
            if count <= _ENTRIES_IN_MEMORY:
                return np.frombuffer(file.read(), dtype)
            return np.asarray(np.memmap(file, dtype, "r", shape=count))  # the mapping outlives the file


def grouped_by_key(pieces: Iterable[tuple[Array, Array]], count: int) -> Iterator[tuple[Array, Array]]:
    """Yields the same (keys, values) again, in groups of about a million, of which no two share a key.

    Args:
        pieces: Pairs of uint64 hashes and their int64 values.
        count: About how many keys they have in all.
    """
    groups = min(max(math.ceil(count / _ENTRIES_IN_MEMORY), 1), _MOST_FILES)
    with ExitStack() as stack:
        in_memory = _ENTRIES_IN_MEMORY * _ENTRY.itemsize if groups == 1 else 1
        files = [stack.enter_context(tempfile.SpooledTemporaryFile(in_memory)) for _ in range(groups)]
        for keys, values in pieces:
            group_of_key = (keys % np.uint64(groups)).astype(np.uint8)
            order = np.argsort(group_of_key, kind="stable")
            entries = np.empty(len(keys), _ENTRY)
            entries["key"], entries["value"] = keys[order], values[order]
            ends = np.cumsum(np.bincount(group_of_key, minlength=groups))
            with _disk_errors():
                for file, of_group in zip(files, np.split(entries, ends[:-1]), strict=True):
                    file.write(of_group.tobytes())
        for file in files:
            with _disk_errors():
                file.seek(0)
                entries = np.frombuffer(file.read(), _ENTRY)
            yield entries["key"].copy(), entries["value"].copy()


@contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise no_room_error(error) from error
