"""Files with a row on each line: JSON Lines and plain text."""

import io
import json
import re
from abc import abstractmethod
from codecs import BOM_UTF8
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from ldata.errors import BadRow, UserError
from ldata.sources import inputs
from ldata.sources.inputs import Advance, Input, NumberedRows, Part, Row
from ldata.store.files import digest_of

JSON_SUFFIXES = (".jsonl", ".jsonlines", ".ndjson", ".json")
_JSON_OBJECT = re.compile(rb'\s*\{\s*"[^"]*"\s*:')
_START_BYTES = 256


def holds_json_array(path: Path) -> bool:
    return b"".join(_start_of(path).split()).startswith((b"[{", b"[]"))


@dataclass(frozen=True, kw_only=True)
class _LinesInput(Input):
    unit = "line"

    def parts(self, digest: str) -> Iterator[Part]:
        """Each is known by its own bytes, so that a file that has grown keeps its earlier parts."""
        self._check_start()
        start, first = 0, 1
        with self.files[0].open("rb") as file:
            while (block := file.read(inputs.PART_BYTES) + file.readline()) or not start:
                yield Part(self._part_digest(block, first), len(block), start, start + len(block), first)
                if not block:
                    return
                start, first = start + len(block), first + block.count(b"\n")

    def rows(self, part: Part, advance: Advance) -> NumberedRows:
        with self.files[0].open("rb") as file:
            file.seek(part.start)
            block = file.read(part.size)
        if self._part_digest(block, part.first) != part.digest:
            raise self.changed_error()
        for number, line in enumerate(io.BytesIO(block), part.first):
            advance(len(line))
            try:
                row = self._decode(line.removeprefix(BOM_UTF8))
            except UnicodeError:
                row = BadRow("the line is not UTF-8. Save the file as UTF-8.", "not_utf8")
            if row is not None:
                yield number, row

    @abstractmethod
    def _decode(self, line: bytes) -> Row | BadRow | None:
        """None for a line that is no row."""

    def _part_digest(self, block: bytes, first: int) -> str:
        return digest_of([self.form, xxhash.xxh3_128_hexdigest(block), first])

    def _check_start(self) -> None:
        """Refuses a file whose every line would be bad for one cause, even when bad rows are to be skipped."""
        start = _start_of(self.files[0])
        if b"\0" in start or start.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise UserError(f"{self.origin} is not UTF-8 text (it may be UTF-16, or compressed). Save it as UTF-8.")


@dataclass(frozen=True, kw_only=True)
class JsonLinesInput(_LinesInput):
    form = "line"

    def _check_start(self) -> None:
        super()._check_start()
        if holds_json_array(self.files[0]):
            raise UserError(f"{self.origin} holds a JSON array. Name it .json, or write one object on each line.")
        first = _start_of(self.files[0]).strip()[:1]
        if self.files[0].suffix.lower() not in JSON_SUFFIXES and first not in (b"{", b""):
            raise UserError(f"{self.origin} is not JSON Lines. For a corpus in plain text, use data/source=text.")

    def _decode(self, line: bytes) -> Row | BadRow | None:
        if not (line := line.strip()):
            return None
        try:
            row = _parse_json(line)
        except UnicodeError:
            raise
        except (ValueError, RecursionError) as error:
            return BadRow(f"the line is not valid JSON ({error}). Write one whole object on each line.", "broken_json")
        if not isinstance(row, dict):
            return BadRow("the line is not a JSON object. Write one {...} on each line.", "not_an_object")
        return row


@dataclass(frozen=True, kw_only=True)
class TextInput(_LinesInput):
    """Each line is a row with the one column `text`."""

    form = "text line"

    is_stated: bool = False  # by the user, rather than read from the name

    def _check_start(self) -> None:
        super()._check_start()
        if not self.is_stated and _JSON_OBJECT.match(_start_of(self.files[0])):
            raise UserError(
                f"{self.origin} looks like JSON Lines. Name it .jsonl, or read it as plain text with data/source=text."
            )

    def _decode(self, line: bytes) -> Row:
        return {"text": line.rstrip(b"\r\n").decode()}


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_START_BYTES).removeprefix(BOM_UTF8)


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
