"""JSON whose rows are not one on each line, read without holding all of it."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TextIO

import msgspec

from ldata.common.errors import BadRow, UserError
from ldata.sources.columns import plain_column_name
from ldata.sources.inputs import Advance, Input, NumberedRows, Part, Row
from ldata.sources.json_rows import as_row
from ldata.sources.reading import Reading, not_utf8

WRAPPERS = ("data", "rows", "records", "examples", "items")  # keys under which an object holds the array of rows

_ABOUT_A_FILE = {"id", "title", "type", "description", "source", "category", "label", "labels"}
_BLOCK_CHARACTERS = 1 << 18
_LONGEST_LITERAL = 16  # an error this near the end of the text read so far may be a literal or escape cut in two
_NOT_SPACE = re.compile(r"[^ \t\r\n]")


class _TooLarge(Exception):
    pass


@dataclass(frozen=True, kw_only=True)
class JsonDocumentInput(Input):
    """An array of rows, an object that holds one, or objects one after another that span lines."""

    unit = form = "item"
    container = "JSON"

    known: frozenset[str]  # column names that the recipe reads, by which a row is told from what holds rows

    def rows(self, part: Part, advance: Advance) -> NumberedRows:
        number = 1
        with self.text_file.open_text() as file:
            reader = _Reader(file, advance, self.reading, self.known)
            try:
                for item in reader.items():
                    for row in self.rows_of(item):
                        yield number, row
                        number += 1
            # Not rows to skip: nothing says where the next one starts.
            except _TooLarge:
                raise self.reading.too_large(self.place(number)) from None
            except RecursionError:
                raise UserError(f"{self.place(number)}: {self.reading.too_deep()}") from None
            except UserError:
                raise
            except ValueError as error:
                fault = f"{getattr(error, 'msg', error)}, on line {reader.line(getattr(error, 'pos', None))}"
                raise UserError(f"{self.place(number)}: the file is not valid JSON ({fault}). Repair it.") from None

    def rows_of(self, item: Row | BadRow) -> list[Row | BadRow]:
        return [item]


@dataclass(frozen=True, kw_only=True)
class SquadInput(JsonDocumentInput):
    """A row for each question, with its paragraph as `context` and the texts of its `answers`."""

    unit = form = "question"
    container = "SQuAD's JSON"

    def rows_of(self, item: Row | BadRow) -> list[Row | BadRow]:
        if isinstance(item, BadRow):
            return [item]
        try:
            return [
                {"title": item.get("title"), "context": paragraph["context"], **question}
                | {"answers": list(dict.fromkeys(answer["text"] for answer in question.get("answers") or ()))}
                for paragraph in item["paragraphs"]
                for question in paragraph["qas"]
            ]
        except (KeyError, TypeError, AttributeError):
            return [BadRow("its article has no paragraphs[].context or paragraphs[].qas[]. Mend it.", "not_squad")]


@dataclass(frozen=True, kw_only=True)
class SquadParagraphsInput(JsonDocumentInput):
    """For a corpus, which has no use for the questions."""

    unit = form = "paragraph"
    container = "SQuAD's JSON"

    def rows_of(self, item: Row | BadRow) -> list[Row | BadRow]:
        paragraphs = item.get("paragraphs") if isinstance(item, dict) else None
        is_sound = isinstance(paragraphs, list) and all(isinstance(each, dict) for each in paragraphs)
        return paragraphs if is_sound else [item]  # type: ignore[return-value]


def _transposed(columns: Row) -> list[Row]:
    """The rows of a file that is one object of columns, as `to_dict` and pandas' `to_json` write; else none."""
    by_index = (
        list(column.values()) if isinstance(column, dict) and all(map(str.isdecimal, column)) else column
        for column in columns.values()
    )
    lists = list(by_index)
    if not all(isinstance(column, list) and len(column) == len(lists[0]) for column in lists):
        return []
    is_one_chat = len(lists) == 1 and any(isinstance(value, dict) for value in lists[0])
    return [] if is_one_chat else [dict(zip(columns, values, strict=True)) for values in zip(*lists, strict=True)]


class _Reader:
    def __init__(self, file: TextIO, advance: Advance, reading: Reading, known: frozenset[str]) -> None:
        self._known = known
        self._file = file
        self._advance = advance
        self._reading = reading
        self._decoder = json.JSONDecoder()
        self._text = ""
        self._position = 0
        self._lines_before = 0

    def items(self) -> Iterator[Row | BadRow]:
        if self._peek() == "[":
            yield from self._array()
        elif (first := (yield from self._first_object())) is not None:
            yield from map(self._row, (not self._peek() and _transposed(first)) or [first])
            while self._peek():
                yield self._row(self._value())
        if self._peek():
            raise ValueError("more follows the closing bracket")

    def line(self, position: int | None) -> int:
        return self._lines_before + self._text.count("\n", 0, position or self._position) + 1

    def _array(self) -> Iterator[Row | BadRow]:
        self._take("[")
        mark = self._take("]") if self._peek() == "]" else ","
        while mark == ",":
            item = self._value()
            mark = self._take(",", "]")
            yield self._row({"text": item} if isinstance(item, str) else item)

    def _first_object(self) -> Any:
        """Yields the rows that it holds. If it holds none, it is a row itself, and is returned."""
        members: dict[str, Any] = {}
        holds_rows = False
        self._take("{")
        mark = self._take("}") if self._peek() == "}" else ","
        while mark == ",":
            if self._peek() != '"':
                raise ValueError("expected a key")
            key = self._value()
            self._take(":")
            if key in WRAPPERS and self._peek() == "[" and not self._is_row(members):
                if holds_rows:
                    raise ValueError(f"{key!r} is a second array of rows")
                if isinstance(members.get("columns"), list):  # as pandas writes it with orient="split"
                    self._reading = replace(self._reading, column_names=list(map(str, members["columns"])))
                holds_rows = True
                yield from self._array()
            else:
                members[key] = self._value()
            mark = self._take(",", "}")
        if holds_rows and self._is_row(members):
            raise ValueError("a row starts with an array that looks like the file's rows; write one row on each line")
        return None if holds_rows else members

    def _is_row(self, members: Row) -> bool:
        return len(self._known.intersection(map(plain_column_name, members)) - _ABOUT_A_FILE) > 0

    def _row(self, value: Any) -> Row | BadRow:
        row = as_row(value, self._reading)
        try:
            msgspec.json.encode(None if isinstance(row, BadRow) else row)
        except UnicodeError:
            return not_utf8()
        return row

    def _peek(self) -> str:
        """The next character after white space, or "" at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._position)):
            self._position = len(self._text)
            if not self._read_more():
                return ""
        self._position = found.start()
        return found[0]

    def _take(self, *marks: str) -> str:
        if (mark := self._peek()) not in marks:
            raise ValueError(f"expected {' or '.join(map(repr, marks))}")
        self._position += 1
        return mark

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_LITERAL
                if not is_cut or not self._read_more():
                    raise
            else:
                if end - self._position > self._reading.max_record_bytes:
                    raise _TooLarge
                if end < len(self._text) - _LONGEST_LITERAL or not self._read_more():  # a number may go on
                    self._position = end
                    return value

    def _read_more(self) -> bool:
        rest = self._text[self._position :]
        if len(rest) > self._reading.max_record_bytes + _LONGEST_LITERAL:
            raise _TooLarge
        if block := self._file.read(max(_BLOCK_CHARACTERS, len(rest))):  # doubling keeps a long item's cost linear
            self._lines_before += self._text.count("\n", 0, self._position)
            self._text, self._position = rest + block, 0
            self._advance(len(block))
        return bool(block)
