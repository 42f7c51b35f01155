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

from ldata.common.errors import recorded_warnings, warn
from ldata.common.files import digest_of, locked, note_use, open_whole
from ldata.common.resume import settings_of

Result = TypeVar("Result")

RULES_VERSION = 1  # raise it when a remembered result would now come out differently
_ARRAY = "\0array"


@dataclass(frozen=True)
class DerivedCache:
    """Arrays come back memory-mapped, so all processes of a machine share them. Without a folder it keeps nothing."""

    folder: Path | None
    key: str = ""

    def within(self, *key: Any) -> "DerivedCache":
        """For results that also depend on those JSON values."""
        return DerivedCache(self.folder, digest_of([self.key, key])) if self.folder else self

    def given(self, *components: object) -> "DerivedCache":
        """For results that depend on their options. It keeps none for a user's class, which may be edited."""
        if not all(type(each).__module__.startswith("ldata.") for each in components):
            return DerivedCache(None)
        return self.within(*(settings_of("", each) for each in components))

    def __call__(self, key: Any, compute: Callable[[], Result]) -> Result:
        """The result is made of lists, dicts by name, JSON scalars and flat arrays. Its warnings are given again."""
        if self.folder is None:
            return compute()
        path = self.folder / f"{digest_of([RULES_VERSION, self.key, key])}.arrow"
        if (found := _read(path)) is None:
            with locked(path):  # so that one rank does the work, and needs the memory for it
                if (found := _read(path)) is None:
                    with recorded_warnings() as messages:
                        result = compute()
                    with contextlib.suppress(OSError):  # a read-only store costs only the time to compute again
                        _write(path, {"result": result, "warnings": messages})
                    return (_read(path) or {"result": result})["result"]
        for message in found["warnings"]:
            warn(message)
        return found["result"]


def _write(path: Path, value: Any) -> None:
    columns: dict[str, pa.Array] = {}

    def as_column(array: np.ndarray) -> dict[str, Any]:
        stored = array.view(np.uint8) if array.dtype == bool else array  # Arrow's booleans are bits
        columns[name := str(len(columns))] = pa.LargeListArray.from_arrays([0, len(array)], stored)
        return {_ARRAY: [name, array.dtype.name]}

    text = json.dumps(value, default=as_column)
    batch = pa.record_batch(columns | {"json": pa.array([text], pa.large_string())})
    batch = batch.replace_schema_metadata({"digest": _digest(batch)})
    with open_whole(path) as file, pa.ipc.new_file(file, batch.schema) as writer:
        writer.write_batch(batch)


def is_intact(path: Path) -> bool:
    """Reads all of it, which opening does not."""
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
    def as_array(node: dict[str, Any]) -> Any:
        return batch[node[_ARRAY][0]].values.to_numpy().view(node[_ARRAY][1]) if _ARRAY in node else node

    try:
        with pa.memory_map(str(path)) as file:
            batch = pa.ipc.open_file(file).get_batch(0)
        note_use(path)
        return json.loads(batch["json"][0].as_py(), object_hook=as_array)
    except (OSError, ValueError):
        return None
