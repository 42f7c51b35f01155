"""Parses, encodes and writes one part of an input."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import xxhash

from ldata.errors import BadRow, UnwantedRow, UserError
from ldata.ragged import Array, Ragged
from ldata.sources.inputs import Advance, Input, Part, Row
from ldata.sources.source import Source
from ldata.store.manifest import BLANK, Dropped, Manifest
from ldata.store.shards import Column, ShardWriter
from ldata.store.store import KEY, LINE
from ldata.store.texts import SharedTexts, TextWriter
from ldata.text.tokenizer import Tokenizer

RECORD_INDEX = "record_index"
DROP_REASONS = "_drop_reasons"  # by record index, a reason or a `BadRow` for one that gets no row and is not blank

_GROUP_BYTES = 2 << 20  # of input for each call to `encode`
_GROUP_RECORDS = 8192  # a very short record takes far more memory than its bytes
_NAMED_COLUMNS = 1000  # beyond that, keys are data rather than column names


class Recipe(Protocol):
    source: Source
    tokenizer: Tokenizer
    num_proc: int | None

    def parse(self, row: Row) -> Any: ...
    def split_key(self, record: Any) -> str: ...
    def encode(self, records: Sequence[Any]) -> Mapping[str, Any]: ...


class PartWriter:
    """Holds no more than a shard of the part in memory."""

    def __init__(self, item: Input, part: Part, recipe: Recipe, texts: TextWriter, advance: Advance) -> None:
        self._input = item
        self._part = part
        self._recipe = recipe
        self._texts = texts
        self._advance = advance
        self._pending_bytes = 0
        self._rows_read = 0
        self._dropped: dict[str, Dropped] = {}
        self._text_columns: set[str] = set()
        self._columns: set[str] = set()

    def write(self, folder: Path) -> Manifest:
        writer, shards = ShardWriter(folder), []
        for group in self._groups():
            if len((columns := self._encode(group))[KEY]):
                writer.add(columns)
            if writer.is_full:
                shards.append(writer.flush())
        if writer.rows:
            shards.append(writer.flush())
        return Manifest(
            digest=self._part.digest,
            rows_read=self._rows_read,
            dropped=self._dropped,
            columns=sorted(self._columns),
            shards=shards,
            text_shards=self._texts.finish_part(),
            text_columns=sorted(self._text_columns),
        )

    def _groups(self) -> Iterator[dict[int, Any]]:
        """Records by line number."""
        source, group = self._recipe.source, {}
        for number, row in self._input.rows(self._part, self._count_bytes):
            self._rows_read += 1
            try:
                if isinstance(row, BadRow):
                    raise row
                self._columns |= (
                    row.keys() & source.columns.values() if len(self._columns) > _NAMED_COLUMNS else row.keys()
                )
                group[number] = self._recipe.parse(source.rename(row))
            except BadRow as fault:
                self._reject(fault, number)
            except Exception as error:
                error.add_note(f"while parsing {self._input.place(number)}")
                raise
            if group and (self._pending_bytes >= _GROUP_BYTES or len(group) >= _GROUP_RECORDS):
                yield group
                group, self._pending_bytes = {}, 0
        if group:
            yield group

    def _count_bytes(self, count: int) -> None:
        self._pending_bytes += count
        self._advance(count)

    def _reject(self, fault: BadRow, number: int) -> None:
        source, is_fault = self._recipe.source, not isinstance(fault, UnwantedRow)
        if is_fault and source.on_bad_row == "error":
            raise UserError(
                f"{self._input.place(number)}: {source.explain(fault)} "
                "To drop and count such rows instead, set data.source.on_bad_row=skip."
            ) from None
        self._drop(fault.reason, number, is_fault=is_fault)

    def _drop(self, reason: str, number: int, *, is_fault: bool) -> None:
        self._dropped.setdefault(reason, Dropped(0, number, is_fault)).count += 1

    def _encode(self, group: Mapping[int, Any]) -> dict[str, Column]:
        records, lines = list(group.values()), np.array(list(group), np.int64)
        keys = [xxhash.xxh3_64_intdigest(self._recipe.split_key(record).encode()) for record in records]
        encoded = dict(self._recipe.encode(records))
        owners = self._owners(encoded.pop(RECORD_INDEX, range(len(records))), len(records))
        reasons = encoded.pop(DROP_REASONS, {})
        for index in np.delete(np.arange(len(records)), owners).tolist():
            reason = reasons.get(index, BLANK)
            self._reject(reason if isinstance(reason, BadRow) else UnwantedRow("", reason), int(lines[index]))
        columns: dict[str, Column] = {KEY: np.array(keys, np.uint64)[owners], LINE: lines[owners]}
        for name, values in encoded.items():
            columns[name] = self._column(name, values)
            if len(columns[name]) != len(owners):
                raise UserError(
                    f"{type(self._recipe).__name__}.encode gave {len(columns[name])} values of {name!r} for "
                    f"{len(owners)} rows. Return one for each record, or a column {RECORD_INDEX!r} with each row's."
                )
        return columns

    def _owners(self, record_index: Any, records: int) -> Array:
        owners = np.asarray(record_index, np.int64)
        if (np.diff(owners, prepend=0, append=records - 1) < 0).any():
            raise UserError(
                f"{type(self._recipe).__name__}.encode gave a {RECORD_INDEX!r} that falls, or leaves the range of "
                f"its {records} records. Give each row the index of its record, in the records' order."
            )
        return owners

    def _column(self, name: str, values: Any) -> Column:
        if isinstance(values, SharedTexts):
            self._text_columns.add(name)
            return self._texts.add(values)
        if isinstance(values, Ragged):
            return values
        if len(values) and isinstance(values[0], str):
            return np.array(values, object)
        if len(values) and np.ndim(values[0]):
            flat = [item for row in values for item in row]
            return Ragged.from_lengths(np.array(flat, None if flat else np.int64), [len(row) for row in values])
        return np.asarray(values)
