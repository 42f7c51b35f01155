"""Parses, encodes and writes one part of an input."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ldata.common.cache_layout import shard_folder
from ldata.common.errors import BadRow, UnwantedRow, UserError
from ldata.common.ragged import Array, Ragged
from ldata.sources.inputs import Advance, Input, Part, Row
from ldata.store.column_checks import ColumnCheck
from ldata.store.input_format import Recipe, column_map_of, describe_row, input_format_of
from ldata.store.manifest import BLANK, FORMAT_WITH_TAILS, STORE_FORMAT, Manifest
from ldata.store.parsing import ROWS_SEARCHED, Parsed, is_fault, parse_rows
from ldata.store.rejections import FAULTS_SHOWN, Faults, Rejections
from ldata.store.relayed_parts import rows_of
from ldata.store.shards import Column, Shard, ShardWriter
from ldata.store.store import ITEM, KEY, LINE, split_keys
from ldata.store.tails import TailWriter
from ldata.store.texts import SharedTexts, TextWriter

RECORD_INDEX = "record_index"
"""A key of `encode`'s result: for each row, the index of the record that it comes from."""
DROP_REASONS = "_drop_reasons"
"""A key of `encode`'s result: by record index, a reason or a `BadRow` for one that gets no row and is not blank."""

_GROUP_BYTES = 2 << 20  # of input for each call to `encode`
_GROUP_RECORDS = 8192  # a very short record takes far more memory than its bytes
_MOST_SHAPES = 100  # a row's shape is the set of fields that it fills; this many are described for the summary


class PartWriter:
    """Turns the rows of one part into shards, and holds no more than one shard in memory."""

    def __init__(
        self, store: Path, item: Input, part: Part, recipe: Recipe, texts: TextWriter, advance: Advance
    ) -> None:
        self._store = store
        self._input = item
        self._part = part
        self._recipe = recipe
        self._texts = texts
        self._advance = advance
        self._writer = ShardWriter(shard_folder(store))
        self._shards: list[Shard] = []
        self._tail_writers: dict[str, TailWriter] = {}  # by the columns that have tails in the current shard
        self._shards_with_tails: dict[str, list[str]] = defaultdict(list)
        self._pending_bytes = 0  # read since the last group
        self._rows_read = 0
        self._unpacked = 0
        self._rejections = Rejections(store, part.digest)
        self._faults: list[tuple[int, str]] = []
        self._text_columns: set[str] = set()
        self._columns = column_map_of(recipe)
        self._text_fields = input_format_of(recipe).text_fields
        self._column_check = ColumnCheck(recipe.source.columns, self._text_fields)
        self._shapes: dict[tuple[str, ...], str] = {}

    def write(self) -> Manifest:
        """Writes the part's shards, and returns its manifest, which is not written yet.

        Raises `Faults` at bad rows, unless they are to be skipped.
        """
        rows = rows_of(self._input, self._part, self._count_bytes, self._columns)
        parsed = parse_rows(self._input, rows, self._recipe)
        with self._rejections:
            for group in self._groups(parsed):
                columns = self._encode(group)
                if len(columns[KEY]) > 0:
                    self._writer.add(columns)
                if self._writer.is_full and not self._faults:
                    self._finish_shard()
            if self._faults:
                raise self._with_later_faults(parsed)
        self._finish_shard()
        return Manifest(
            format=FORMAT_WITH_TAILS if self._shards_with_tails else STORE_FORMAT,
            digest=self._part.digest,
            rows_read=self._rows_read,
            dropped=self._rejections.dropped,
            columns=sorted(self._columns.seen),
            shards=self._shards,
            text_shards=self._texts.finish_part(),
            text_columns=sorted(self._text_columns),
            unpacked=self._unpacked,
            shapes=sorted(set(self._shapes.values()) - {""}),
            rejected=self._rejections.lists,
            doubts=self._column_check.doubts(),
            shards_with_tails=dict(self._shards_with_tails),
        )

    def _finish_shard(self) -> None:
        if self._writer.rows:
            self._shards.append(self._writer.flush())
            for name in self._tail_writers:
                self._shards_with_tails[name].append(self._shards[-1].name)
        self._tail_writers = {}

    def _groups(self, parsed: Iterator[Parsed]) -> Iterator[list[Parsed]]:
        """Yields the sound records in groups for `encode`, and rejects the others. It stops at the first fault."""
        group = []
        while not self._faults:
            entry = next(parsed, None)
            if entry is None:
                break
            self._rows_read += 1
            if entry.item > 0:
                self._unpacked += 1
            if isinstance(entry.record, BadRow):
                self._reject(entry.record, entry.number)
                continue
            self._note_shape(entry.row or {})
            if self._text_fields:
                self._column_check.add(entry.row or {}, entry.record)
            group.append(entry._replace(row=None))  # the raw row need not stay in memory
            if self._pending_bytes >= _GROUP_BYTES or len(group) >= _GROUP_RECORDS:
                yield group
                group = []
                self._pending_bytes = 0
        if group:
            yield group

    def _with_later_faults(self, parsed: Iterator[Parsed]) -> Faults:
        """Returns the faults so far together with those of the next rows, so that several can be mended at once."""
        with contextlib.suppress(Exception):  # whatever else is wrong comes up once these are mended
            for entry in islice(parsed, ROWS_SEARCHED):
                if is_fault(entry.record):
                    self._faults.append((entry.number, str(entry.record)))
                if len(self._faults) >= FAULTS_SHOWN:
                    break
        shown = sorted(self._faults)[:FAULTS_SHOWN]
        return Faults(*((self._input.place(number), message) for number, message in shown))

    def _note_shape(self, row: Row) -> None:
        filled = tuple([name for name, value in row.items() if value is not None])
        if filled not in self._shapes and len(self._shapes) < _MOST_SHAPES:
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
        """Returns the columns to store for a group: the recipe's, and each row's split key, line and item."""
        records = [entry.record for entry in group]
        lines = np.array([entry.number for entry in group], np.int64)
        items = np.array([entry.item for entry in group], np.uint32)
        keys = split_keys(map(self._recipe.split_key, records))
        encoded = dict(self._recipe.encode(records))
        record_of_row = self._checked_record_index(encoded.pop(RECORD_INDEX, range(len(records))), len(records))
        self._reject_records_without_rows(record_of_row, lines, encoded.pop(DROP_REASONS, {}))

        columns: dict[str, Column] = {KEY: keys[record_of_row], LINE: lines[record_of_row], ITEM: items[record_of_row]}
        row_count = len(record_of_row)
        for name, values in encoded.items():
            columns[name] = self._column(name, values)
            if len(columns[name]) != row_count:
                raise UserError(
                    f"{type(self._recipe).__name__}.encode gave {len(columns[name])} values of {name!r} for "
                    f"{row_count} rows. Return one for each record, or a column {RECORD_INDEX!r} with each row's."
                )
        return columns | self._tail_columns(encoded, row_count)

    def _tail_columns(self, encoded: Mapping[str, Any], row_count: int) -> dict[str, Column]:
        tails = {name: values.tails for name, values in encoded.items() if isinstance(values, SharedTexts)}
        with_tails = [name for name in tails if any(tails[name] or ())]
        if not set(with_tails) <= set(self._tail_writers):
            self._finish_shard()  # since all rows of a shard have the same columns
            self._tail_writers = {name: TailWriter(name) for name in with_tails}
        columns: dict[str, Column] = {}
        for name, writer in self._tail_writers.items():
            of_rows = tails.get(name) or [None] * row_count
            if len(of_rows) != row_count:
                raise UserError(f"{type(self._recipe).__name__}.encode must give {name!r} a tail or None for each row.")
            columns |= writer.columns(of_rows, self._texts.add)
        return columns

    def _checked_record_index(self, record_index: Any, record_count: int) -> Array:
        record_of_row = np.asarray(record_index, np.int64)
        # With the first and the last valid index around it, one test finds a fall and an index out of range alike.
        if (np.diff(record_of_row, prepend=0, append=record_count - 1) < 0).any():
            raise UserError(
                f"{type(self._recipe).__name__}.encode gave a {RECORD_INDEX!r} that falls, or leaves the range of "
                f"its {record_count} records. Give each row the index of its record, in the records' order."
            )
        return record_of_row

    def _reject_records_without_rows(
        self, record_of_row: Array, lines: Array, reasons: Mapping[int, str | BadRow]
    ) -> None:
        for index in np.delete(np.arange(len(lines)), record_of_row).tolist():
            reason = reasons.get(index, BLANK)
            fault = reason if isinstance(reason, BadRow) else UnwantedRow("it gives nothing to train on.", reason)
            self._reject(fault, int(lines[index]))

    def _column(self, name: str, values: Any) -> Column:
        """Turns whatever `encode` gave for a column into an array or a `Ragged`."""
        if isinstance(values, SharedTexts):
            self._text_columns.add(name)
            return self._texts.add(values.rows)
        if isinstance(values, Ragged):
            return values
        if len(values) and isinstance(values[0], str):
            return np.array(values, object)
        if len(values) and np.ndim(values[0]) > 0:
            flat = [item for row in values for item in row]
            dtype = None if flat else np.int64  # NumPy would take an empty list for floats
            return Ragged.from_lengths(np.array(flat, dtype), [len(row) for row in values])
        return np.asarray(values)
