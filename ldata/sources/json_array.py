"""A file that is one JSON array of rows, read without holding all of it."""

import json
import re
from dataclasses import dataclass
from typing import Any, TextIO

import msgspec

from ldata.errors import BadRow, UserError
from ldata.sources.inputs import Advance, Input, NumberedRows, Part, Row

_BLOCK_CHARACTERS = 1 << 20
_LONGEST_LITERAL = 16  # an error this near the end of the text read so far may be a literal or escape cut in two
_NOT_SPACE = re.compile(r"[^ \t\r\n]")


@dataclass(frozen=True, kw_only=True)
class JsonArrayInput(Input):
    unit = form = "item"

    def rows(self, part: Part, advance: Advance) -> NumberedRows:
        number = 1
        # Bytes that are not UTF-8 become half surrogate pairs, which `_checked` finds in the item that holds them.
        with self.files[0].open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            reader = _Reader(file, advance)
            try:
                reader.take("[")
                mark = reader.take("]") if reader.peek() == "]" else ","
                while mark == ",":
                    item = reader.value()
                    mark = reader.take(",", "]")
                    yield number, _checked(item)
                    number += 1
                if reader.peek():
                    raise ValueError("more follows the closing bracket")
            except (ValueError, RecursionError) as error:
                # Not a row to skip: nothing says where the next one starts.
                fault = getattr(error, "msg", error)
                raise UserError(f"{self.place(number)}: the array is not valid JSON ({fault}). Repair it.") from None


def _checked(item: Any) -> Row | BadRow:
    if not isinstance(item, dict):
        return BadRow("the item is not a JSON object. Write each as {...}.", "not_an_object")
    try:
        msgspec.json.encode(item)
    except UnicodeError:
        return BadRow("the item is not UTF-8. Save the file as UTF-8.", "not_utf8")
    return item


class _Reader:
    def __init__(self, file: TextIO, advance: Advance) -> None:
        self._file = file
        self._advance = advance
        self._decoder = json.JSONDecoder()
        self._text = ""
        self._position = 0
        self._bytes_read = 0

    def peek(self) -> str:
        """The next character after white space, or "" at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._position)):
            if not self._read_more():
                return ""
        self._position = found.start()
        return found[0]

    def take(self, *marks: str) -> str:
        if (mark := self.peek()) not in marks:
            raise ValueError(f"expected {' or '.join(map(repr, marks))}")
        self._position += 1
        return mark

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_LITERAL
                if not is_cut or not self._read_more():
                    raise
            else:
                if end < len(self._text) - _LONGEST_LITERAL or not self._read_more():  # a number may go on
                    self._position = end
                    return value

    def _read_more(self) -> bool:
        rest = self._text[self._position :]
        if block := self._file.read(max(_BLOCK_CHARACTERS, len(rest))):  # doubling keeps a long item's cost linear
            self._text, self._position = rest + block, 0
            self._advance(self._file.buffer.tell() - self._bytes_read)
            self._bytes_read = self._file.buffer.tell()
        return bool(block)
