"""An input is one file or one split of a dataset: the unit that is hashed, prepared and named in errors."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import msgspec
import xxhash

from ldata.errors import BadRow, UserError
from ldata.store.files import digest_of, file_digest

if TYPE_CHECKING:
    from datasets import Dataset

Row = dict[str, Any]
Advance = Callable[[int], object]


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

    origin: str
    full_name: str
    files: tuple[Path, ...]
    task: str = ""
    split: str | None = None

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    @abstractmethod
    def rows(self, advance: Advance) -> Iterator[tuple[int, Row | BadRow]]:
        """Each row, or what is wrong with it, after its number counted from 1. Reports bytes read to `advance`."""

    def digest(self, memo_dir: Path) -> str:
        return digest_of([self.unit, *(file_digest(file, memo_dir) for file in self.files)])

    def place(self, number: int) -> str:
        return f"{self.origin}, {self.unit} {number}"


@dataclass(frozen=True, kw_only=True)
class JsonLinesInput(Input):
    unit = "line"

    def rows(self, advance: Advance) -> Iterator[tuple[int, Row | BadRow]]:
        with self.files[0].open("rb") as lines:
            self._check_start(lines.peek(64)[:64])
            for number, line in enumerate(lines, 1):
                advance(len(line))
                if content := line.removeprefix(b"\xef\xbb\xbf").strip():
                    yield number, _decode(content)

    def _check_start(self, start: bytes) -> None:
        """Refuses a file whose every line would be bad for one cause, even when bad rows are to be skipped."""
        if b"\0" in start:
            raise UserError(f"{self.origin} is not UTF-8 text (it may be UTF-16, or compressed). Save it as UTF-8.")
        if b"".join(start.removeprefix(b"\xef\xbb\xbf").split()).startswith((b"[{", b"[]")):
            raise UserError(f"{self.origin} holds a JSON array. Write it as JSON Lines, one object on each line.")


def _parse_json(line: bytes) -> Any:
    try:
        return msgspec.json.decode(line)
    except msgspec.DecodeError:
        if b"NaN" not in line and b"Infinity" not in line:
            raise
    # Not JSON, but Python writes them. Let the field that holds one be named, or pass if no recipe reads it.
    value = json.loads(line)
    msgspec.json.encode(value)  # refuses half a surrogate pair, which `json` lets through
    return value


def _decode(line: bytes) -> Row | BadRow:
    try:
        row = _parse_json(line)
    except UnicodeError:
        return BadRow("the line is not UTF-8. Save the file as UTF-8.", "not_utf8")
    except (ValueError, RecursionError) as error:
        return BadRow(f"the line is not valid JSON ({error}). Write one whole object on each line.", "broken_json")
    if not isinstance(row, dict):
        return BadRow("the line is not a JSON object. Write one {...} on each line.", "not_an_object")
    return row


@dataclass(frozen=True, kw_only=True)
class DatasetInput(Input):
    unit = "row"

    dataset: "Dataset"

    @property
    def size(self) -> int:
        return self.dataset.data.nbytes

    def digest(self, memo_dir: Path) -> str:
        if self.files:
            return super().digest(memo_dir)
        hasher = xxhash.xxh3_128()
        for row in self.rows(lambda count: None):
            hasher.update(repr(row).encode())
        return hasher.hexdigest()

    def rows(self, advance: Advance) -> Iterator[tuple[int, Row | BadRow]]:
        number, row_size = 0, self.size // max(len(self.dataset), 1)
        # As Arrow, so that image and audio columns that no recipe reads are not decoded.
        for table in self.dataset.with_format("arrow").iter(batch_size=256):
            for row in table.to_pylist():
                number += 1
                advance(row_size)
                yield number, row
