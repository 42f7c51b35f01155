"""An input is one file or one split of a dataset: the unit that is hashed and named in errors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import xxhash

from ldata.errors import BadRow, UserError
from ldata.store.files import digest_of, file_digest

if TYPE_CHECKING:
    from datasets import Dataset

Row = dict[str, Any]
NumberedRows = Iterator[tuple[int, Row | BadRow]]
Advance = Callable[[int], object]

PART_BYTES = 32 << 20


@dataclass(frozen=True)
class Part:
    """A stretch of an input that can be read, and so prepared, without the rest.

    Attributes:
        digest: Equal for parts with the same rows under the same numbers.
        start, stop: Its place, in bytes or rows, as its input counts.
        first: The number of its first row, counted from 1.
    """

    digest: str
    size: int
    start: int = 0
    stop: int = 0
    first: int = 1


@dataclass(frozen=True, kw_only=True)
class Input(ABC):
    """
    Attributes:
        origin: Where it is, for messages.
        full_name: Its absolute path without a suffix, or its Hub id; then the dataset's split, if it is one.
        files: The files whose bytes decide its rows.
        task: The task that its rows belong to. A source sets this and `split` once it has seen all its inputs.
        split: The split that its publisher put it in, if any.
    """

    unit: ClassVar[str]
    form: ClassVar[str]  # the same bytes give other rows in another form

    origin: str
    full_name: str
    files: tuple[Path, ...]
    task: str = ""
    split: str | None = None

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    def parts(self, digest: str) -> Iterator[Part]:
        """At least one, each of about `PART_BYTES` where the form allows it. `digest` is the input's own."""
        yield Part(digest_of([digest]), self.size)

    @abstractmethod
    def rows(self, part: Part, advance: Advance) -> NumberedRows:
        """Each row, or what is wrong with it, after its number. Reports bytes read to `advance`."""

    def all_rows(self) -> NumberedRows:
        return (row for part in self.parts("") for row in self.rows(part, lambda count: None))

    def digest(self, memo_dir: Path) -> str:
        return digest_of([self.form, *(file_digest(file, memo_dir) for file in self.files)])

    def place(self, number: int) -> str:
        return f"{self.origin}, {self.unit} {number}"

    def changed_error(self) -> UserError:
        return UserError(f"{self.origin} changed while it was being read. Run again once it is complete.")


@dataclass(frozen=True, kw_only=True)
class DatasetInput(Input):
    unit = form = "row"

    dataset: "Dataset"

    @property
    def size(self) -> int:
        return self.dataset.data.nbytes

    def digest(self, memo_dir: Path) -> str:
        if self.files:
            return super().digest(memo_dir)
        hasher = xxhash.xxh3_128()
        for row in self.all_rows():
            hasher.update(repr(row).encode())
        return hasher.hexdigest()

    def parts(self, digest: str) -> Iterator[Part]:
        count = len(self.dataset)
        row_size = max(self.size // max(count, 1), 1)
        each = max(PART_BYTES // row_size, 1)
        for start in range(0, max(count, 1), each):
            stop = min(start + each, count)
            yield Part(digest_of([digest, start, stop]), (stop - start) * row_size, start, stop, start + 1)

    def rows(self, part: Part, advance: Advance) -> NumberedRows:
        # As Arrow, so that image and audio columns that no recipe reads are not decoded.
        tables = self.dataset.with_format("arrow")
        for start in range(part.start, part.stop, 256):
            for number, row in enumerate(tables[start : min(start + 256, part.stop)].to_pylist(), start + 1):
                advance(part.size // (part.stop - part.start))
                yield number, row


@dataclass(frozen=True, kw_only=True)
class RowsInput(Input):
    """Rows that the user holds in memory."""

    unit = form = "row"

    items: Sequence[Any]

    @cached_property
    def _sizes_and_digest(self) -> tuple[list[int], str]:
        hasher, sizes = xxhash.xxh3_128(), []
        for item in self.items:
            hasher.update(content := repr(item).encode())
            sizes.append(len(content))
        return sizes, hasher.hexdigest()

    @property
    def size(self) -> int:
        return sum(self._sizes_and_digest[0])

    def digest(self, memo_dir: Path) -> str:
        return self._sizes_and_digest[1]

    def rows(self, part: Part, advance: Advance) -> NumberedRows:
        for number, (item, size) in enumerate(zip(self.items, self._sizes_and_digest[0], strict=True), 1):
            advance(size)
            is_row = isinstance(item, Mapping)
            yield number, dict(item) if is_row else BadRow("the row is no dict. Make each one a dict.", "not_an_object")
