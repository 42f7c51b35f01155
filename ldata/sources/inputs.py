"""An input is one file or one split of a dataset: the unit that is hashed and named in errors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import xxhash

from ldata.common.errors import BadRow, UserError
from ldata.common.files import digest_of, file_digest
from ldata.sources.columns import ColumnMap
from ldata.sources.fields import Row as Row
from ldata.sources.reading import Reading
from ldata.sources.streams import TextFile, compression_of

NumberedRows = Iterator[tuple[int, Row | BadRow]]
Advance = Callable[[int], object]
Result = TypeVar("Result")

PART_BYTES = 32 << 20
_ROWS_PEEKED = 100


def unreported(count: int) -> None:
    pass


@dataclass(frozen=True)
class Part:
    """A stretch of an input that can be read, and so prepared, without the rest.

    Attributes:
        digest: Equal for parts with the same rows under the same numbers.
        start, stop: Its place, in bytes or rows, as its input counts.
        first: The number of its first row, counted from 1.
        content: Its bytes, where they cannot be read again without all before them.
    """

    digest: str
    size: int
    start: int = 0
    stop: int = 0
    first: int = 1
    content: bytes | None = field(default=None, repr=False)


@dataclass(frozen=True, kw_only=True)
class Input(ABC):
    """
    Attributes:
        origin: Where it is, for messages.
        full_name: Its absolute path without a suffix, or its Hub id; then the dataset's split, if it is one.
        files: The files whose bytes decide its rows.
        stated_split: The split that the user put it in, if any.
        task: The task that its rows belong to. A source sets this and `split` once it has seen all its inputs.
        split: The split that it is published as, if any.
    """

    unit: ClassVar[str]
    form: ClassVar[str]  # the same bytes give other rows in another form
    container: ClassVar[str]

    origin: str
    full_name: str
    files: tuple[Path, ...]
    reading: Reading = field(default_factory=Reading)
    stated_split: str | None = None
    task: str = ""
    split: str | None = None

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    @property
    def is_compressed(self) -> bool:
        """Whether more than `size` will be read."""
        return bool(self.files and compression_of(self.files[0]))

    @property
    def description(self) -> str:
        return self.container

    @property
    def row_unit(self) -> str:
        return self.unit

    @property
    def row_origins(self) -> Sequence[str]:
        """Where each row is a file of its own."""
        return ()

    @property
    def text_file(self) -> TextFile:
        return TextFile(self.files[0], self.origin, self.reading)

    def parts(self, digest: str) -> Iterator[Part]:
        """At least one, each of about `PART_BYTES` where the form allows it. `digest` is the input's own."""
        yield Part(digest_of([digest]), self.size)

    @abstractmethod
    def rows(self, part: Part, advance: Advance) -> NumberedRows:
        """Each row, or what is wrong with it, after its number. Reports bytes read to `advance`."""

    def mapped_rows(self, part: Part, advance: Advance, columns: ColumnMap) -> NumberedRows:
        return converted(self.rows(part, advance), columns.apply)

    def all_rows(self, columns: ColumnMap | None = None, advance: Advance = unreported) -> NumberedRows:
        for part in self.parts(""):
            yield from self.mapped_rows(part, advance, columns) if columns else self.rows(part, advance)

    def first_row(self, columns: ColumnMap) -> Row:
        """The first sound one, at little cost; empty if there is none near the start."""
        rows = islice(converted(self.first_rows(), columns.apply), _ROWS_PEEKED)
        return next((row for _, row in rows if isinstance(row, dict)), {})

    def class_names(self, column: str) -> Sequence[str]:
        """The names that a column's numbers stand for, where the data says so."""
        return ()

    def digest(self, memo_dir: Path) -> str:
        return digest_of([*self.how_it_is_read(), *(file_digest([file], memo_dir) for file in self.files)])

    def locate(self, number: int) -> tuple[str, int]:
        """The file of a row, and its number there."""
        return (self.row_origins[number - 1], 1) if self.row_origins else (self.origin, number)

    def place(self, number: int) -> str:
        origin, number = self.locate(number)
        return f"{origin}, {self.row_unit} {number}"

    def changed_error(self) -> UserError:
        return UserError(f"{self.origin} changed while it was being read. Run again once it is complete.")

    def first_rows(self) -> NumberedRows:
        return self.all_rows()

    def how_it_is_read(self) -> list[Any]:
        return [self.form, *sorted(self.reading.stated().items())]


def converted(rows: NumberedRows, convert: Callable[[Row], Result]) -> Iterator[tuple[int, Result | BadRow]]:
    """Each sound row as `convert` gives it, or the `BadRow` that it raises."""
    for number, row in rows:
        try:
            result = row if isinstance(row, BadRow) else convert(row)
        except BadRow as fault:
            result = fault
        yield number, result


@dataclass(frozen=True, kw_only=True)
class RowsInput(Input):
    """Rows that the user holds in memory."""

    unit = form = "row"
    container = "rows in memory"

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
