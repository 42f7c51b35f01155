"""Reads the rows of Parquet files, Arrow files and `datasets` objects."""

import json
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import xxhash

from ldata.common.errors import UserError, first_line
from ldata.common.files import digest_of
from ldata.sources import inputs
from ldata.sources.inputs import Advance, Input, NumberedRows, Part, Row
from ldata.sources.streams import check_expansion, most_expanded_bytes

if TYPE_CHECKING:
    from datasets import Dataset

_ROWS_AT_ONCE = 128


@dataclass(frozen=True, kw_only=True)
class _ArrowRows(Input):
    """An input whose rows come in Arrow's record batches."""

    unit = "row"

    @property
    def is_compressed(self) -> bool:
        return True

    @property
    def pads_objects(self) -> bool:
        return True

    @abstractmethod
    def record_batches(self, part: Part) -> Iterator[Any]:
        """Yields the rows of a part as record batches or tables, of any size."""

    @abstractmethod
    def read_schema(self) -> pa.Schema:
        """Returns the schema, with its metadata."""

    def rows(self, part: Part, advance: Advance) -> NumberedRows:
        first_number = part.first
        stored_bytes = self.size
        expanded_bytes = 0
        with self.explaining_errors():
            for batch in self._small_batches(part):
                self._check_row_sizes(batch, first_number)
                if self.files and not _has_dictionary(batch.schema):
                    expanded_bytes += batch.nbytes
                    check_expansion(expanded_bytes, stored_bytes, self.origin, self.reading)
                advance(batch.nbytes)
                yield from enumerate(_as_rows(batch), first_number)
                first_number += batch.num_rows

    def class_names(self, column: str) -> Sequence[str]:
        with self.explaining_errors():
            metadata = self.read_schema().metadata or {}
            description = json.loads(metadata.get(b"huggingface", "{}"))
        features = description.get("info", {}).get("features", {})
        return features.get(column, {}).get("names", ())

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Turns the errors of reading a damaged file into a `UserError` that names it."""
        try:
            yield
        except (pa.ArrowException, OSError, UnicodeError, KeyError) as error:
            raise UserError(
                f"{self.origin} does not read as {self.container} ({first_line(error)}). Write or fetch it again."
            ) from None

    def _small_batches(self, part: Part) -> Iterator[Any]:
        for batch in self.record_batches(part):
            for start in range(0, batch.num_rows, _ROWS_AT_ONCE):
                yield batch.slice(start, _ROWS_AT_ONCE)

    def _check_row_sizes(self, batch: Any, first_number: int) -> None:
        if batch.nbytes <= self.reading.max_record_bytes:
            return
        for index in range(batch.num_rows):
            self.reading.check_size(batch.slice(index, 1).nbytes, self.place(first_number + index))


@dataclass(frozen=True, kw_only=True)
class ParquetInput(_ArrowRows):
    """A Parquet file. The `start` and `stop` of its parts count row groups."""

    form = container = "Parquet"

    def parts(self, digest: str) -> Iterator[Part]:
        with self.explaining_errors(), self._open() as file:
            groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        check_expansion(sum(group.total_byte_size for group in groups), self.size, self.origin, self.reading)
        start = 0
        first_number = 1
        size = 0
        for stop, group in enumerate(groups, 1):
            size += group.total_byte_size
            if size >= inputs.PART_BYTES and stop < len(groups):
                yield Part(digest_of([digest, start, stop]), size, start, stop, first_number)
                first_number += sum(finished.num_rows for finished in groups[start:stop])
                start = stop
                size = 0
        yield Part(digest_of([digest, start, len(groups)]), size, start, len(groups), first_number)

    def record_batches(self, part: Part) -> Iterator[Any]:
        with self._open() as file:
            for group in range(part.start, part.stop):
                rows_at_once = self._rows_within_limit(file.metadata.row_group(group))
                yield from file.iter_batches(rows_at_once, [group], use_threads=False)

    def _rows_within_limit(self, group: Any) -> int:
        """Returns how many rows can be decoded at once without passing the limit on expansion.

        A column with a dictionary stores a text once, however many rows have it. That text may be all of the column.
        """
        columns = [group.column(index) for index in range(group.num_columns)]
        largest_row = sum(
            column.total_uncompressed_size * max(column.num_values // max(group.num_rows, 1), 1)
            for column in columns
            if column.has_dictionary_page and column.physical_type == "BYTE_ARRAY"
        )
        fitting_rows = int(most_expanded_bytes(self.size, self.reading) // max(largest_row, 1))
        return min(max(fitting_rows, 1), _ROWS_AT_ONCE)

    def read_schema(self) -> pa.Schema:
        with self._open() as file:
            return file.schema_arrow

    def _open(self) -> Any:
        from pyarrow.parquet import ParquetFile

        return ParquetFile(self.files[0], buffer_size=1 << 20, pre_buffer=False)


@dataclass(frozen=True, kw_only=True)
class ArrowInput(_ArrowRows):
    """A file in Arrow's file format, which is also Feather's, or in the stream format that `datasets` writes."""

    form = container = "Arrow"

    def record_batches(self, part: Part) -> Iterator[Any]:
        with self._open() as reader:
            is_stream = isinstance(reader, pa.RecordBatchReader)
            if is_stream:
                yield from reader
            else:
                for index in range(reader.num_record_batches):
                    yield reader.get_batch(index)

    def read_schema(self) -> pa.Schema:
        with self._open() as reader:
            return reader.schema

    @contextmanager
    def _open(self) -> Iterator[Any]:
        with pa.OSFile(str(self.files[0])) as file:
            is_file_format = file.read(6) == b"ARROW1"
            file.seek(0)
            yield pa.ipc.open_file(file) if is_file_format else pa.ipc.open_stream(file)


@dataclass(frozen=True, kw_only=True)
class DatasetInput(_ArrowRows):
    """One split of a saved, Hub or in-memory dataset. The `start` and `stop` of its parts count rows."""

    form = "row"
    container = "a dataset"

    dataset: "Dataset"

    @property
    def size(self) -> int:
        return self.dataset.data.nbytes

    def digest(self, memo_dir: Path) -> str:
        """Returns the digest of the dataset's files or, if it has none, of its features and rows."""
        if self.files:
            return super().digest(memo_dir)
        hasher = xxhash.xxh3_128(repr(self.dataset.features).encode())
        for row in self.all_rows():
            hasher.update(repr(row).encode())
        return hasher.hexdigest()

    def parts(self, digest: str) -> Iterator[Part]:
        row_count = len(self.dataset)
        row_bytes = max(self.size // max(row_count, 1), 1)
        rows_per_part = max(inputs.PART_BYTES // row_bytes, 1)
        for start in range(0, max(row_count, 1), rows_per_part):  # an empty dataset still has one part
            stop = min(start + rows_per_part, row_count)
            yield Part(digest_of([digest, start, stop]), (stop - start) * row_bytes, start, stop, start + 1)

    def record_batches(self, part: Part) -> Iterator[Any]:
        # As Arrow, so that image and audio columns that no recipe reads are not decoded.
        tables = self.dataset.with_format("arrow")
        for start in range(part.start, part.stop, _ROWS_AT_ONCE):
            yield tables[start : min(start + _ROWS_AT_ONCE, part.stop)]

    def read_schema(self) -> pa.Schema:
        return self.dataset.features.arrow_schema


def _as_rows(batch: Any) -> list[dict[str, Any]]:
    """Returns the rows of a record batch as dicts.

    A column that Python cannot hold, such as dates out of range, is left out. Only a recipe that reads it will miss it.
    """
    columns = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        with suppress(OverflowError, KeyError):
            columns[name] = column.to_pylist(maps_as_pydicts="strict")
    return [{name: values[index] for name, values in columns.items()} for index in range(batch.num_rows)]


def without_null_padding(row: Row) -> Row:
    """Returns the row without the null keys of its nested objects. Its own columns all stay."""
    return {name: _without_nulls(value) for name, value in row.items()}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int | float | str):
        return [_without_nulls(item) for item in value]
    return value


def _has_dictionary(schema: pa.Schema) -> bool:
    """Returns whether a column is dictionary-encoded. Each slice of one counts the whole dictionary among its bytes."""
    return any(pa.types.is_dictionary(column.type) for column in schema)
