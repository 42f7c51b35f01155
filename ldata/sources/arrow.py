"""Parquet files, Arrow files and `datasets` objects."""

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
from ldata.sources.inputs import Advance, Input, NumberedRows, Part
from ldata.sources.streams import check_expansion

if TYPE_CHECKING:
    from datasets import Dataset

_ROWS_AT_ONCE = 128


@dataclass(frozen=True, kw_only=True)
class _ArrowRows(Input):
    unit = "row"

    @property
    def is_compressed(self) -> bool:
        return True

    @abstractmethod
    def record_batches(self, part: Part) -> Iterator[Any]: ...

    @abstractmethod
    def read_schema(self) -> pa.Schema: ...

    def rows(self, part: Part, advance: Advance) -> NumberedRows:
        first, expanded, size = part.first, 0, self.size
        with self.opening():
            for whole in self.record_batches(part):
                for start in range(0, whole.num_rows, _ROWS_AT_ONCE):
                    batch = whole.slice(start, _ROWS_AT_ONCE)
                    for index in range(batch.num_rows) if batch.nbytes > self.reading.max_record_bytes else ():
                        self.reading.check_size(batch.slice(index, 1).nbytes, self.place(first + index))
                    if self.files and not _has_dictionary(batch.schema):
                        check_expansion(expanded := expanded + batch.nbytes, size, self.origin, self.reading)
                    advance(batch.nbytes)
                    yield from enumerate(_as_rows(batch), first)
                    first += batch.num_rows

    def class_names(self, column: str) -> Sequence[str]:
        with self.opening():
            described = json.loads((self.read_schema().metadata or {}).get(b"huggingface", "{}"))
        return described.get("info", {}).get("features", {}).get(column, {}).get("names", ())

    @contextmanager
    def opening(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, UnicodeError, KeyError) as error:
            raise UserError(
                f"{self.origin} does not read as {self.container} ({first_line(error)}). Write or fetch it again."
            ) from None


@dataclass(frozen=True, kw_only=True)
class ParquetInput(_ArrowRows):
    """A part is some of its row groups."""

    form = container = "Parquet"

    def parts(self, digest: str) -> Iterator[Part]:
        with self.opening(), self._open() as file:
            groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        start, first, size = 0, 1, 0
        for stop, group in enumerate(groups, 1):
            if (size := size + group.total_byte_size) >= inputs.PART_BYTES and stop < len(groups):
                yield Part(digest_of([digest, start, stop]), size, start, stop, first)
                start, first, size = stop, first + sum(each.num_rows for each in groups[start:stop]), 0
        yield Part(digest_of([digest, start, len(groups)]), size, start, len(groups), first)

    def record_batches(self, part: Part) -> Iterator[Any]:
        with self._open() as file:
            for group in range(part.start, part.stop):
                yield from file.iter_batches(_ROWS_AT_ONCE, [group], use_threads=False)

    def read_schema(self) -> pa.Schema:
        with self._open() as file:
            return file.schema_arrow

    def _open(self) -> Any:
        from pyarrow.parquet import ParquetFile

        return ParquetFile(self.files[0], buffer_size=1 << 20, pre_buffer=False)


@dataclass(frozen=True, kw_only=True)
class ArrowInput(_ArrowRows):
    """In the file format, which is also Feather's, or in the stream format that `datasets` writes."""

    form = container = "Arrow"

    def record_batches(self, part: Part) -> Iterator[Any]:
        with self._open() as reader:
            is_stream = isinstance(reader, pa.RecordBatchReader)
            yield from reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))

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
    form = "row"
    container = "a dataset"

    dataset: "Dataset"

    @property
    def size(self) -> int:
        return self.dataset.data.nbytes

    def digest(self, memo_dir: Path) -> str:
        if self.files:
            return super().digest(memo_dir)
        hasher = xxhash.xxh3_128(repr(self.dataset.features).encode())
        for row in self.all_rows():
            hasher.update(repr(row).encode())
        return hasher.hexdigest()

    def parts(self, digest: str) -> Iterator[Part]:
        count = len(self.dataset)
        row_size = max(self.size // max(count, 1), 1)
        each = max(inputs.PART_BYTES // row_size, 1)
        for start in range(0, max(count, 1), each):
            stop = min(start + each, count)
            yield Part(digest_of([digest, start, stop]), (stop - start) * row_size, start, stop, start + 1)

    def record_batches(self, part: Part) -> Iterator[Any]:
        # As Arrow, so that image and audio columns that no recipe reads are not decoded.
        tables = self.dataset.with_format("arrow")
        for start in range(part.start, part.stop, _ROWS_AT_ONCE):
            yield tables[start : min(start + _ROWS_AT_ONCE, part.stop)]

    def read_schema(self) -> pa.Schema:
        return self.dataset.features.arrow_schema


def _as_rows(batch: Any) -> list[dict[str, Any]]:
    """A column that Python cannot hold, such as dates out of range, is missing to a recipe that reads it."""
    columns = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        with suppress(OverflowError, KeyError):
            columns[name] = column.to_pylist(maps_as_pydicts="strict")
    return [{name: values[index] for name, values in columns.items()} for index in range(batch.num_rows)]


def _has_dictionary(schema: pa.Schema) -> bool:
    """Each slice of such a column counts the whole dictionary among its bytes."""
    return any(pa.types.is_dictionary(column.type) for column in schema)
