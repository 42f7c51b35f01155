"""Results of passes over all rows, kept beside a large store so that reopening it reads none."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import xxhash

from ldata.common.cache_layout import derived_path, locked
from ldata.common.errors import recorded_warnings, warn
from ldata.common.files import digest_of, note_use, open_whole
from ldata.common.hooks import is_part_of_ldata
from ldata.common.resume import settings_of

Result = TypeVar("Result")

RULES_VERSION = 1  # raise it when a remembered result would now come out differently
_ARRAY = "\0array"  # in the JSON of a result, {_ARRAY: [column, dtype]} stands for an array


@dataclass(frozen=True)
class DerivedCache:
    """Keeps results under a key of all that they depend on.

    Arrays come back memory-mapped, so all processes of a machine share them. A small store has no folder for them, and
    then every result is computed again.

    Example:
        order = prepared.cache.depending_on(self.seed).get("order by length, version 1", compute_order)
    """

    folder: Path | None = None
    key: str = ""

    def depending_on(self, *values: Any) -> "DerivedCache":
        """Returns the cache for results that also depend on those JSON values."""
        if self.folder is None:
            return self
        return DerivedCache(self.folder, digest_of([self.key, values]))

    def depending_on_options_of(self, *components: object) -> "DerivedCache":
        """Returns the cache for results that also depend on the class and the fields of each of those dataclasses.

        It keeps nothing for a user's class, whose code may be edited at any time.
        """
        if not all(is_part_of_ldata(type(component)) for component in components):
            return DerivedCache()
        return self.depending_on(*(settings_of("", component) for component in components))

    def kept(self, key: Any) -> Any:
        """Returns the result that `get` has kept under that key, or None if there is none."""
        entry = None if self.folder is None else _read(self._path(self.folder, key))
        return None if entry is None else entry["result"]

    def get(self, key: Any, compute: Callable[[], Result]) -> Result:
        """Returns the kept result, or else computes and keeps it. The warnings of `compute` are given each time.

        Args:
            key: A JSON value that names the result. Change it whenever the code of `compute` changes.
            compute: Its result is made of lists, dicts with string keys, JSON scalars and flat arrays.
        """
        if self.folder is None:
            return compute()
        path = self._path(self.folder, key)
        entry = _read(path)
        if entry is None:
            with locked(path):  # so that one rank does the work, and needs the memory for it
                entry = _read(path)  # another process may have written it meanwhile
                if entry is None:
                    return _compute_and_keep(path, compute)
        for message in entry["warnings"]:
            warn(message)
        return entry["result"]

    def forget(self, key: Any) -> None:
        """Removes the result that is kept under that key, if there is one."""
        if self.folder is not None:
            self._path(self.folder, key).unlink(missing_ok=True)

    def _path(self, folder: Path, key: Any) -> Path:
        return derived_path(folder, digest_of([RULES_VERSION, self.key, key]))


def _compute_and_keep(path: Path, compute: Callable[[], Result]) -> Result:
    """Returns the result as it reads back from its file, or as it was computed if it cannot be written."""
    with recorded_warnings() as messages:
        result = compute()
    with contextlib.suppress(OSError):  # a read-only store costs only the time to compute again
        _write(path, {"result": result, "warnings": messages})
    entry = _read(path)
    return entry["result"] if entry else result


def _write(path: Path, value: Any) -> None:
    """Writes an Arrow file of one row, with a column for each array in `value` and a last one for the rest as JSON."""
    columns: dict[str, pa.Array] = {}

    def as_column(array: np.ndarray) -> dict[str, Any]:
        stored = array.view(np.uint8) if array.dtype == bool else array  # Arrow's booleans are bits
        name = str(len(columns))
        columns[name] = pa.LargeListArray.from_arrays([0, len(array)], stored)
        return {_ARRAY: [name, array.dtype.name]}

    text = json.dumps(value, default=as_column)
    batch = pa.record_batch(columns | {"json": pa.array([text], pa.large_string())})
    batch = batch.replace_schema_metadata({"digest": _digest(batch)})
    options = pa.ipc.IpcWriteOptions(allow_64bit=True)  # a corpus may have more than 2**31 tokens or bytes
    with open_whole(path) as file, pa.ipc.new_file(file, batch.schema, options=options) as writer:
        writer.write_batch(batch)


def is_intact(path: Path) -> bool:
    """Returns whether a result's file agrees with its digest. This reads all of it, which opening it does not."""
    try:
        with pa.memory_map(str(path)) as file:
            reader = pa.ipc.open_file(file)
            return reader.schema.metadata[b"digest"].decode() == _digest(reader.get_batch(0))
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _digest(batch: pa.RecordBatch) -> str:
    hasher = xxhash.xxh3_128(batch["json"][0].as_py().encode())
    for column in batch.columns[:-1]:
        hasher.update(column.values.to_numpy())
    return hasher.hexdigest()


def _read(path: Path) -> dict[str, Any] | None:
    """Returns what `_write` wrote, with its arrays memory-mapped, or None if the file is missing or unreadable."""

    def as_array(node: dict[str, Any]) -> Any:
        if _ARRAY not in node:
            return node
        column, dtype = node[_ARRAY]
        return batch[column].values.to_numpy().view(dtype)

    try:
        with pa.memory_map(str(path)) as file:
            batch = pa.ipc.open_file(file).get_batch(0)
        note_use(path)
        return json.loads(batch["json"][0].as_py(), object_hook=as_array)
    except (OSError, ValueError):
        return None
