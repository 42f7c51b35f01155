"""Defines an input, which is one file or one split of a dataset, and the parts in which it is read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import xxhash

from ldata.common.errors import BadRow, UserError
from ldata.common.files import digest_of, file_digest
from ldata.sources.columns import ColumnMap
from ldata.sources.fields import Row as Row
from ldata.sources.json_rows import has_lone_surrogate
from ldata.sources.reading import Reading, half_a_character
from ldata.sources.streams import TextFile, compression_of

NumberedRows = Iterator[tuple[int, Row | BadRow]]
"""Pairs of a row's number, counted from 1, and the row or what is wrong with it."""
Advance = Callable[[int], object]
"""A function that is called with the number of further bytes that have been read, for a progress bar."""
Result = TypeVar("Result")

PART_BYTES = 32 << 20
_ROWS_PEEKED = 100


def unreported(count: int) -> None:
    """Does nothing. It is the `Advance` for reading that shows no progress."""


@dataclass(frozen=True)
class Part:
    """A stretch of an input that can be read, and so prepared, without the rest.

    Attributes:
        digest: Equal for parts with the same rows under the same numbers.
        size: Its bytes, or an estimate of them.
        start, stop: Its place, in bytes, rows or row groups, as its input counts.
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
    """One file or one split of a dataset: the unit that is hashed, and named in errors.

    A subclass implements `rows`, and sets the class attributes `unit`, `form` and `container`.

    Attributes:
        unit: What its row numbers count, such as "line".
        form: Names the way in which it is read. It is part of the digest: the same bytes give other rows in another.
        container: Its kind of data in words, such as "JSON Lines".
        origin: Where it is, for messages.
        full_name: Its absolute path without a suffix, or its Hub id; then the dataset's split, if it is one.
        files: The files whose bytes decide its rows.
        reading: The source's options for reading files.
        stated_split: The split that the user put it in, if any.
        task: The task that its rows belong to. A source sets this and `split` once it has seen all its inputs.
        split: The split that it is published as, if any.
    """

    unit: ClassVar[str]
    form: ClassVar[str]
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
        """The bytes that it takes as it is stored."""
        return sum(file.stat().st_size for file in self.files)

    @property
    def is_compressed(self) -> bool:
        """Whether more bytes than `size` will be read."""
        return bool(self.files and compression_of(self.files[0]))

    @property
    def description(self) -> str:
        """The words for it in the summary of the data, such as "a table with semicolons"."""
        return self.container

    @property
    def row_unit(self) -> str:
        """The word before a row's number in messages, such as "line"."""
        return self.unit

    @property
    def row_origins(self) -> Sequence[str]:
        """The origin of each row, if each is a file of its own. It is empty otherwise."""
        return ()

    @property
    def header(self) -> Sequence[str]:
        """The cells that were taken for a table's column names, equal ones included. It is empty for other inputs."""
        return ()

    @property
    def pads_objects(self) -> bool:
        """Whether each nested object has the keys of all others in its column, with null for those that it lacks."""
        return False

    @property
    def text_file(self) -> TextFile:
        """Its first file, to be read as UTF-8 whatever its compression and encoding."""
        return TextFile(self.files[0], self.origin, self.reading)

    def parts(self, digest: str) -> Iterator[Part]:
        """Yields at least one part, each of about `PART_BYTES` where the form allows it. `digest` is the input's."""
        yield Part(digest_of([digest]), self.size)

    @abstractmethod
    def rows(self, part: Part, advance: Advance) -> NumberedRows:
        """Yields each row of a part, or what is wrong with it, after its number. Reports bytes read to `advance`."""

    def mapped_rows(self, part: Part, advance: Advance, columns: ColumnMap) -> NumberedRows:
        """Yields the numbered rows of a part with the column map applied."""
        return converted(self.rows(part, advance), columns.apply)

    def all_rows(self, columns: ColumnMap | None = None, advance: Advance = unreported) -> NumberedRows:
        """Yields the numbered rows of all parts, with the column map applied if there is one."""
        for part in self.parts(""):
            if columns:
                yield from self.mapped_rows(part, advance, columns)
            else:
                yield from self.rows(part, advance)

    def first_rows(self) -> NumberedRows:
        """Yields numbered rows from the start, as cheaply as possible for a caller that wants only a few."""
        return self.all_rows()

    def first_row(self, columns: ColumnMap) -> Row:
        """Returns the first sound row with the column map applied, or an empty dict if none is near the start."""
        for _, row in islice(converted(self.first_rows(), columns.apply), _ROWS_PEEKED):
            if isinstance(row, dict):
                return row
        return {}

    def class_names(self, column: str) -> Sequence[str]:
        """Returns the names that a column's numbers stand for. It returns none unless the data lists them."""
        return ()

    def digest(self, memo_dir: Path) -> str:
        """Returns a digest of its content and of how that is read. `memo_dir` remembers the digests of files."""
        options = self.how_it_is_read()
        file_digests = [file_digest([file], memo_dir) for file in self.files]
        return digest_of([*options, *file_digests])

    def how_it_is_read(self) -> list[Any]:
        """Returns JSON values for all that decides its rows beside its bytes."""
        return [self.form, *sorted(self.reading.stated().items())]

    def locate(self, number: int) -> tuple[str, int]:
        """Returns the origin of the file that holds a row, and the row's number there."""
        if self.row_origins:
            return self.row_origins[number - 1], 1
        return self.origin, number

    def place(self, number: int) -> str:
        """Returns where a row is, for a message: "data/nq.jsonl, line 7"."""
        origin, number_in_file = self.locate(number)
        return f"{origin}, {self.row_unit} {number_in_file}"

    def changed_error(self) -> UserError:
        """Returns the error for an input that has changed since it was hashed."""
        return UserError(f"{self.origin} changed while it was being read. Run again once it is complete.")


def converted(rows: NumberedRows, convert: Callable[[Row], Result]) -> Iterator[tuple[int, Result | BadRow]]:
    """Yields each row's number with `convert(row)`, or with the `BadRow` that this raises. Bad rows pass through."""
    for number, row in rows:
        try:
            result = row if isinstance(row, BadRow) else convert(row)
        except BadRow as fault:
            result = fault
        yield number, result


class _Survey(NamedTuple):
    """What one pass over rows in memory finds."""

    row_sizes: list[int]
    digest: str


@dataclass(frozen=True, kw_only=True)
class RowsInput(Input):
    """Rows that the user holds in memory. They are measured and hashed by their `repr`."""

    unit = form = "row"
    container = "rows in memory"

    items: Sequence[Any]

    @property
    def size(self) -> int:
        return sum(self._survey.row_sizes)

    def digest(self, memo_dir: Path) -> str:
        return self._survey.digest

    def rows(self, part: Part, advance: Advance) -> NumberedRows:
        for number, (item, size) in enumerate(zip(self.items, self._survey.row_sizes, strict=True), 1):
            advance(size)
            if not isinstance(item, Mapping):
                yield number, BadRow("the row is no dict. Make each one a dict.", "not_an_object")
            elif has_lone_surrogate(item):
                yield number, half_a_character()
            else:
                yield number, dict(item)

    @cached_property
    def _survey(self) -> _Survey:
        hasher = xxhash.xxh3_128()
        row_sizes = []
        for item in self.items:
            content = repr(item).encode()
            hasher.update(content)
            row_sizes.append(len(content))
        return _Survey(row_sizes, hasher.hexdigest())
