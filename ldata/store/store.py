"""Read access to prepared inputs, as one table."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from ldata.common.ragged import Array
from ldata.sources.inputs import Input
from ldata.sources.source import Listing
from ldata.store.derived_cache import DerivedCache
from ldata.store.manifest import Manifest, shard_folder
from ldata.store.shards import ShardReader, gather
from ldata.store.texts import Texts, renumber

KEY, LINE, ITEM = "_key", "_line", "_item"
_WORTH_A_CACHE = 50_000  # rows; opening a shard costs as much as reading 200


def split_keys(keys: Iterable[str]) -> Array:
    """As the column `KEY` holds them."""
    return np.array([xxhash.xxh3_64_intdigest(key.encode()) for key in keys], np.uint64)


@dataclass(frozen=True)
class StoredInput:
    input: Input
    manifest: Manifest
    first_row: int

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + self.manifest.rows)

    @property
    def row_ids(self) -> Array:
        return np.arange(self.rows.start, self.rows.stop)


class Store:
    """A row's id is its position among the stored rows of all inputs, in the source's order."""

    def __init__(
        self,
        folder: Path,
        listing: Listing,
        manifests: Sequence[Manifest],
        rejected: Path | None,
        advice_for_columns: Mapping[str, str],
    ) -> None:
        self._advice_for_columns = advice_for_columns
        self.folder = folder
        self.listing = listing
        self.rejected = rejected
        self._input_starts = np.cumsum([0, *(manifest.rows for manifest in manifests)])
        self.inputs = list(map(StoredInput, listing.inputs, manifests, self._input_starts.tolist()))

        text_shards = dict.fromkeys(shard for manifest in manifests for shard in manifest.text_shards)
        numbers = {shard: number for number, shard in enumerate(text_shards)}
        self.texts = Texts(shard_folder(folder), list(text_shards))
        self._text_columns = {name for manifest in manifests for name in manifest.text_columns}
        self._text_numbers: list[Array] = []  # for each row shard
        for manifest in manifests:
            own = np.array([numbers[shard] for shard in manifest.text_shards], np.int64)
            self._text_numbers += [own[start:] for start in manifest.text_starts or [0] * len(manifest.shards)]

        self._reader = ShardReader(shard_folder(folder), [shard for item in manifests for shard in item.shards])
        self._shard_starts = np.cumsum([0, *(shard.rows for shard in self._reader.shards)])

        is_large = len(self) + 200 * len(self._reader.shards) >= _WORTH_A_CACHE
        content = [[each.manifest.digest, each.input.task, each.input.split] for each in self.inputs]
        self.cache = DerivedCache(folder / "derived" if is_large else None).depending_on(content)

    @cached_property
    def tasks(self) -> dict[str, list[StoredInput]]:
        """The inputs of each task that has rows."""
        by_name = defaultdict(list)
        for stored in self.inputs:
            by_name[stored.input.task].append(stored)
        return {name: inputs for name, inputs in by_name.items() if any(each.manifest.rows for each in inputs)}

    def __len__(self) -> int:
        return int(self._shard_starts[-1])

    def read(self, column: str, row_ids: Array) -> Any:
        """An array of one value a row, or a `Ragged`."""
        if column not in self.columns:
            stored = [name for name in self.columns if not name.startswith("_")]
            advice = self._advice_for_columns.get(column, "")
            raise KeyError(f"No column {column!r} is stored, only {stored}. {advice}".strip())

        def read_shard(shard: int, selection: Any) -> Any:
            values = self._reader.read(shard, column, row_ids[selection] - self._shard_starts[shard])
            return renumber(values, self._text_numbers[shard]) if column in self._text_columns else values

        if len(self._reader.shards) == 1:
            return read_shard(0, slice(None))
        return gather(np.searchsorted(self._shard_starts, row_ids, side="right") - 1, read_shard)

    @cached_property
    def columns(self) -> list[str]:
        return self._reader.columns()

    def starts_record(self) -> Array:
        """Whether each row is the first of its source record. A record's rows are neighbours in one shard."""
        flags = np.concatenate([np.diff(lines, prepend=0) != 0 for lines in self._reader.scan(LINE)])
        if any(stored.manifest.unpacked for stored in self.inputs):
            flags |= np.concatenate([np.diff(items, prepend=0) != 0 for items in self._reader.scan(ITEM)])
        flags[self._input_starts[self._input_starts < len(self)]] = True
        return flags

    def keys(self, rows: Array) -> Array:
        """The split keys of the rows that are flagged."""
        keys, filled = np.empty(np.count_nonzero(rows), np.uint64), 0
        for stored, own in zip(self._reader.scan(KEY), np.split(rows, self._shard_starts[1:-1]), strict=True):
            count = int(np.count_nonzero(own))
            keys[filled : filled + count], filled = stored[own], filled + count
        return keys

    def input_of(self, row_ids: Array) -> Array:
        """Each row's index into `inputs`."""
        return np.searchsorted(self._input_starts, row_ids, side="right") - 1

    def origin_of(self, row_id: int) -> dict[str, Any]:
        """Where a row came from, as JSON values."""
        ids = np.array([row_id])
        item = self.inputs[self.input_of(ids)[0]].input
        file, line = item.locate(int(self.read(LINE, ids)[0]))
        return {"row_id": row_id, "task": item.task, "file": file, "line": line}

    def place(self, row_id: int) -> str:
        """The file and line that a row came from."""
        ids = np.array([row_id])
        return self.inputs[self.input_of(ids)[0]].input.place(int(self.read(LINE, ids)[0]))
