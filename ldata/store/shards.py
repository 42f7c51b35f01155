"""A shard is an Arrow file of one record batch, named after its content and never changed."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from ldata.common.errors import UserError
from ldata.common.files import write_whole
from ldata.common.ragged import Array, Ragged

Column = Array | Ragged
_View = tuple[Any, Array | None]  # a column's values and, if its rows are lists, their offsets into those

SHARD_BYTES = 64 << 20
_MOST_MAPPED = 16384  # Linux allows a process 65,530 mappings; they hold no file open


class Shard(msgspec.Struct, frozen=True):
    """A shard's file name, its number of rows, and its size in bytes."""

    name: str
    rows: int
    size: int

    def is_whole(self, folder: Path) -> bool:
        """Returns whether the shard's file is in the folder and has the right size."""
        try:
            return (folder / self.name).stat().st_size == self.size
        except FileNotFoundError:
            return False


class _Bits(NamedTuple):
    """Booleans as Arrow keeps them, eight to a byte."""

    packed: Array


class ShardWriter:
    """Collects chunks of columns and writes them as one shard."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._chunks: list[Mapping[str, Column]] = []
        self._bytes = 0
        self.rows = 0

    @property
    def is_full(self) -> bool:
        """Whether the rows so far are enough for a shard."""
        return self._bytes >= SHARD_BYTES

    def add(self, columns: Mapping[str, Column]) -> None:
        """Adds rows, given as columns of equal length. Every call must give the same columns."""
        self._chunks.append(columns)
        self._bytes += sum(map(_size, columns.values()))
        self.rows += len(next(iter(columns.values())))

    def flush(self) -> Shard:
        """Writes the rows so far as a shard, returns it, and starts the next."""
        columns = {}
        for name in self._chunks[0]:
            columns[name] = _to_arrow(concatenate([chunk[name] for chunk in self._chunks]))
        batch = pa.record_batch(columns)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, batch.schema) as writer:
            writer.write_batch(batch)
        content = memoryview(sink.getvalue())
        shard = Shard(f"{xxhash.xxh3_128_hexdigest(content)}.arrow", self.rows, len(content))
        write_whole(self._folder / shard.name, content)
        self._chunks = []
        self._bytes = 0
        self.rows = 0
        return shard


class ShardReader:
    """Reads from a list of shards, mapping each into memory when it is first needed."""

    def __init__(self, folder: Path, shards: Sequence[Shard]) -> None:
        self._folder = folder
        self.shards = list(shards)
        self._mapped: dict[int, tuple[pa.RecordBatch, dict[str, _View]]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_mapped": {}}  # pickling a view would copy the whole shard

    def read(self, shard: int, column: str, rows: Array) -> Any:
        """Returns some rows of one shard's column: an array of one value a row, or a `Ragged`."""
        values, offsets = self._view(shard, column)
        if isinstance(values, pa.Array):
            return values.take(rows).to_numpy(zero_copy_only=False)
        if offsets is None:
            return values[rows]
        starts = offsets[rows]
        stops = offsets[rows + 1]
        if isinstance(values, _Bits):
            return _unpack_bits(values.packed, starts, stops)
        return Ragged(values, starts, stops - starts)

    def scan(self, column: str) -> Iterator[Array]:
        """Yields a column of numbers shard by shard, with zeros for a shard that lacks it.

        No shard stays mapped, so its pages do not count as the process's memory.
        """
        for shard in self.shards:
            reader = ShardReader(self._folder, [shard])
            if column in reader.columns():
                values, _ = reader._view(0, column)
                yield values
            else:
                yield np.zeros(shard.rows, np.uint8)

    def columns(self) -> list[str]:
        """Returns the names of the first shard's columns."""
        batch, _ = self._map(0)
        return batch.schema.names

    def _map(self, index: int) -> tuple[pa.RecordBatch, dict[str, _View]]:
        """Returns a shard's record batch, and the views of its columns that were made so far."""
        if index not in self._mapped:
            path = self._folder / self.shards[index].name
            if not self.shards[index].is_whole(self._folder):
                raise UserError(f"{path} was removed or cut short during the run. Start again, which prepares it anew.")
            if len(self._mapped) >= _MOST_MAPPED:
                oldest = next(iter(self._mapped))
                del self._mapped[oldest]
            with pa.memory_map(str(path)) as file:  # the mapping outlives the handle
                batch = pa.ipc.open_file(file).get_batch(0)
            batch.validate()  # reads no rows, and keeps a damaged length from leading outside the file
            self._mapped[index] = batch, {}
        return self._mapped[index]

    def _view(self, shard: int, column: str) -> _View:
        batch, views = self._map(shard)
        if column not in views:
            views[column] = _from_arrow(batch.column(column))
        return views[column]


def concatenate(parts: Sequence[Any]) -> Any:
    """Returns the rows of several arrays, or of several `Ragged`s, one part after another."""
    return Ragged.stack(parts) if isinstance(parts[0], Ragged) else np.concatenate(parts)


def gather(shard_of: Array, read: Callable[[int, Any], Any]) -> Any:
    """Reads rows from several shards, and returns them in the order of `shard_of`, which has each row's shard.

    `read(shard, selection)` is called once for each shard, with an index into `shard_of` that selects its rows.
    For the shards [1, 0, 1], the calls are `read(0, [1])` and `read(1, [0, 2])`.
    """
    if len(shard_of) == 0:
        return read(0, slice(None))
    if (shard_of == shard_of[0]).all():
        return read(int(shard_of[0]), slice(None))
    order = np.argsort(shard_of, kind="stable")
    selections = np.split(order, np.flatnonzero(np.diff(shard_of[order])) + 1)
    by_shard = concatenate([read(int(shard_of[selection[0]]), selection) for selection in selections])
    return by_shard.take(np.argsort(order))


def _unpack_bits(packed: Array, starts: Array, stops: Array) -> Ragged:
    """Returns the rows of booleans between those bit offsets. It unpacks only the bytes that hold any of them."""
    first_bytes = starts // 8
    byte_counts = (stops + 7) // 8 - first_bytes
    flags = np.unpackbits(Ragged(packed, first_bytes, byte_counts).flat(), bitorder="little").view(bool)
    bytes_before = np.cumsum(byte_counts) - byte_counts
    return Ragged(flags, bytes_before * 8 + starts % 8, stops - starts)


def _size(column: Column) -> int:
    values = column.values if isinstance(column, Ragged) else column
    return sum(map(sys.getsizeof, values)) if values.dtype == object else values.nbytes


def _to_arrow(column: Column) -> pa.Array:
    if isinstance(column, Ragged):
        offsets = np.concatenate([[0], np.cumsum(column.lengths)])
        return pa.LargeListArray.from_arrays(offsets, column.flat())
    return pa.array(column)


def _from_arrow(array: pa.Array) -> _View:
    # Numbers are views, and single booleans copies. Strings and lists of booleans stay as they are until read.
    if pa.types.is_string(array.type):
        return array, None
    if array.type == pa.large_list(pa.bool_()) and len(array.values):
        return _Bits(np.frombuffer(array.values.buffers()[1], np.uint8)), array.offsets.to_numpy()
    if pa.types.is_large_list(array.type):
        return array.values.to_numpy(zero_copy_only=False), array.offsets.to_numpy()
    return array.to_numpy(zero_copy_only=False), None
