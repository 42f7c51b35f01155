"""Parses, encodes and writes one part of an input."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ldata.common.errors import BadRow, UnwantedRow, UserError
from ldata.common.ragged import Array, Ragged
from ldata.sources.inputs import Advance, Input, Part, Row
from ldata.store.input_format import Recipe, column_map_of, describe_row
from ldata.store.manifest import BLANK, Manifest, shard_folder
from ldata.store.parsing import ROWS_SEARCHED, Parsed, is_fault, parse_rows
from ldata.store.rejections import FAULTS_SHOWN, Faults, Rejections
from ldata.store.shards import Column, ShardWriter
from ldata.store.store import ITEM, KEY, LINE, split_keys
from ldata.store.texts import SharedTexts, TextWriter

RECORD_INDEX = "record_index"
DROP_REASONS = "_drop_reasons"  # by record index, a reason or a `BadRow` for one that gets no row and is not blank

_GROUP_BYTES = 2 << 20  # of input for each call to `encode`
_GROUP_RECORDS = 8192  # a very short record takes far more memory than its bytes
_SHAPES_TOLD = 100


class PartWriter:
    """Holds no more than a shard of the part in memory."""

    def __init__(
        self, store: Path, item: Input, part: Part, recipe: Recipe, texts: TextWriter, advance: Advance
    ) -> None:
        self._store = store
        self._input = item
        self._part = part
        self._recipe = recipe
        self._texts = texts
        self._advance = advance
        self._pending_bytes = 0
        self._rows_read = self._unpacked = 0
        self._rejections = Rejections(store, part.digest)
        self._faults: list[tuple[int, str]] = []
        self._text_columns: set[str] = set()
        self._columns = column_map_of(recipe)
        self._shapes: dict[tuple[str, ...], str] = {}

    def write(self) -> Manifest:
        """Raises `Faults` at bad rows, unless they are to be skipped."""
        writer, shards = ShardWriter(shard_folder(self._store)), []
        rows = self._input.mapped_rows(self._part, self._count_bytes, self._columns)
        parsed = parse_rows(self._input, rows, self._recipe)
        with self._rejections:
            for group in self._groups(parsed):
                if len((columns := self._encode(group))[KEY]):
                    writer.add(columns)
                if writer.is_full and not self._faults:
                    shards.append(writer.flush())
            if self._faults:
                raise self._with_later_faults(parsed)
        if writer.rows:
            shards.append(writer.flush())
        return Manifest(
            digest=self._part.digest,
            rows_read=self._rows_read,
            dropped=self._rejections.dropped,
            columns=sorted(self._columns.seen),
            shards=shards,
            text_shards=self._texts.finish_part(),
            text_columns=sorted(self._text_columns),
            unpacked=self._unpacked,
            shapes=sorted(set(self._shapes.values()) - {""}),
            rejected=self._rejections.lists,
        )

    def _groups(self, parsed: Iterator[Parsed]) -> Iterator[list[Parsed]]:
        """Up to the first fault."""
        group = []
        while not self._faults and (each := next(parsed, None)):
            self._rows_read += 1
            self._unpacked += each.item > 0
            if isinstance(each.record, BadRow):
                self._reject(each.record, each.number)
                continue
            self._note_shape(each.row or {})
            group.append(each._replace(row=None))
            if self._pending_bytes >= _GROUP_BYTES or len(group) >= _GROUP_RECORDS:
                yield group
                group, self._pending_bytes = [], 0
        if group:
            yield group

    def _with_later_faults(self, parsed: Iterator[Parsed]) -> Faults:
        with contextlib.suppress(Exception):  # whatever else is wrong comes up once these are mended
            for _, each in zip(range(ROWS_SEARCHED), parsed, strict=False):
                if is_fault(each.record):
                    self._faults.append((each.number, str(each.record)))
                if len(self._faults) >= FAULTS_SHOWN:
                    break
        return Faults(*((self._input.place(number), text) for number, text in sorted(self._faults)[:FAULTS_SHOWN]))

    def _note_shape(self, row: Row) -> None:
        filled = tuple([name for name, value in row.items() if value is not None])
        if filled not in self._shapes and len(self._shapes) < _SHAPES_TOLD:
            self._shapes[filled] = describe_row(self._recipe, row)

    def _count_bytes(self, count: int) -> None:
        self._pending_bytes += count
        self._advance(count)

    def _reject(self, fault: BadRow, number: int) -> None:
        if is_fault(fault) and self._recipe.source.on_bad_row == "error":
            self._faults.append((number, str(fault)))
        else:
            self._rejections.add(number, fault, is_fault=is_fault(fault))

    def _encode(self, group: Sequence[Parsed]) -> dict[str, Column]:
        records, lines = [each.record for each in group], np.array([each.number for each in group], np.int64)
        items = np.array([each.item for each in group], np.uint32)
        keys = split_keys(map(self._recipe.split_key, records))
        encoded = dict(self._recipe.encode(records))
        owners = self._owners(encoded.pop(RECORD_INDEX, range(len(records))), len(records))
        reasons = encoded.pop(DROP_REASONS, {})
        for index in np.delete(np.arange(len(records)), owners).tolist():
            reason = reasons.get(index, BLANK)
            self._reject(
                reason if isinstance(reason, BadRow) else UnwantedRow("it gives nothing to train on.", reason),
                int(lines[index]),
            )
        columns: dict[str, Column] = {KEY: keys[owners], LINE: lines[owners], ITEM: items[owners]}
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
