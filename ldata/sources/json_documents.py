"""Reads JSON whose rows are not one on each line, without holding all of it in memory."""

import json
import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TextIO

import msgspec

from ldata.common.errors import BadRow, UserError
from ldata.sources.columns import plain_column_name
from ldata.sources.inputs import Advance, Input, NumberedRows, Part, Row
from ldata.sources.json_rows import as_row
from ldata.sources.reading import Reading, half_a_character, not_utf8

WRAPPERS = ("data", "rows", "records", "examples", "items")  # keys under which an object holds the array of rows

# Keys that may describe a whole file as well as a row, and so do not show an object to be a row.
_METADATA_KEYS = {"id", "title", "type", "description", "source", "category", "label", "labels"}
_BLOCK_CHARACTERS = 1 << 18
_LONGEST_LITERAL = 16  # an error this near the end of the text read so far may be a literal or escape cut in two
_NUMBERED_COLUMN = re.compile(rb'\s*\{\s*"[^"]*"\s*:\s*\{\s*"\d+"\s*:')
_NOT_SPACE = re.compile(r"[^ \t\r\n]")


class _TooLarge(Exception):
    """Raised for a JSON value that is larger than a row may be."""


@dataclass(frozen=True, kw_only=True)
class JsonDocumentInput(Input):
    """A JSON file: an array of rows, an object that holds one, or objects one after another that span lines.

    Attributes:
        known: The column names that the recipe reads. They tell a row from an object that holds rows.
    """

    unit = form = "item"
    container = "JSON"

    known: frozenset[str]

    def rows(self, part: Part, advance: Advance) -> NumberedRows:
        number = 1
        with self.text_file.open_text() as file:
            scanner = _Scanner(file, advance, self.reading.max_record_bytes)
            try:
                for item in _ItemReader(scanner, self.reading, self.known).items():
                    for row in self.rows_of(item):
                        yield number, row
                        number += 1
            # These are not rows to skip: nothing says where the next one starts.
            except _TooLarge:
                raise self.reading.too_large(self.place(number)) from None
            except RecursionError:
                raise UserError(f"{self.place(number)}: {self.reading.too_deep()}") from None
            except UserError:  # which is a `ValueError` too
                raise
            except ValueError as error:
                reason = getattr(error, "msg", error)
                line = scanner.line_at(getattr(error, "pos", None))
                raise UserError(
                    f"{self.place(number)}: the file is not valid JSON ({reason}, on line {line}). Repair it."
                ) from None

    def how_it_is_read(self) -> list[Any]:
        return [*super().how_it_is_read(), *(["paired by key"] if self._is_paired_anew else [])]

    @cached_property
    def _is_paired_anew(self) -> bool:
        """Whether it is an object of columns whose keys give other rows than their positions do."""
        if self.reading.reading_version == 1 or not _NUMBERED_COLUMN.match(self.text_file.head()):
            return False
        first_version = replace(self, reading=replace(self.reading, reading_version=1))
        return repr(list(self.all_rows())) != repr(list(first_version.all_rows()))

    def rows_of(self, item: Row | BadRow) -> list[Row | BadRow]:
        """Returns the rows that one item of the file stands for. By default that is the item itself."""
        return [item]


@dataclass(frozen=True, kw_only=True)
class SquadInput(JsonDocumentInput):
    """A SQuAD file with a row for each question, which has its paragraph as `context` and the texts of `answers`."""

    unit = form = "question"
    container = "SQuAD's JSON"

    def rows_of(self, item: Row | BadRow) -> list[Row | BadRow]:
        if isinstance(item, BadRow):
            return [item]
        rows: list[Row | BadRow] = []
        try:
            for paragraph in item["paragraphs"]:
                for question in paragraph["qas"]:
                    row = {"title": item.get("title"), "context": paragraph["context"], **question}
                    answers = [answer["text"] for answer in question.get("answers") or ()]
                    row["answers"] = list(dict.fromkeys(answers))
                    rows.append(row)
        except (KeyError, TypeError, AttributeError):
            return [BadRow("its article has no paragraphs[].context or paragraphs[].qas[]. Mend it.", "not_squad")]
        return rows


@dataclass(frozen=True, kw_only=True)
class SquadParagraphsInput(JsonDocumentInput):
    """A SQuAD file with a row for each paragraph. It serves a corpus, which has no use for the questions."""

    unit = form = "paragraph"
    container = "SQuAD's JSON"

    def rows_of(self, item: Row | BadRow) -> list[Row | BadRow]:
        if isinstance(item, BadRow):
            return [item]
        paragraphs = item.get("paragraphs")
        if isinstance(paragraphs, list) and all(isinstance(paragraph, dict) for paragraph in paragraphs):
            return paragraphs
        return [item]


class _Scanner:
    """Reads the punctuation and whole values of a JSON text one by one, holding only a block of it at a time.

    Its methods raise `ValueError` where the text is not JSON, and `_TooLarge` for a value beyond `longest_value`.
    """

    def __init__(self, file: TextIO, advance: Advance, longest_value: int) -> None:
        self._file = file
        self._advance = advance
        self._longest_value = longest_value
        self._decoder = json.JSONDecoder()
        self._text = ""
        self._position = 0  # in `_text`
        self._lines_before_text = 0

    def peek(self) -> str:
        """Skips white space and returns the next character without taking it, or "" at the end of the file."""
        while True:
            match = _NOT_SPACE.search(self._text, self._position)
            if match:
                self._position = match.start()
                return match[0]
            self._position = len(self._text)
            if not self._read_more():
                return ""

    def take_mark(self, *marks: str) -> str:
        """Takes the next character, which must be one of `marks`, and returns it."""
        mark = self.peek()
        if mark not in marks:
            raise ValueError(f"expected {' or '.join(map(repr, marks))}")
        self._position += 1
        return mark

    def take_value(self) -> Any:
        """Takes the next whole value, and returns it decoded."""
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_LITERAL
                if may_be_cut and self._read_more():
                    continue
                raise
            if end - self._position > self._longest_value:
                raise _TooLarge
            may_go_on = end >= len(self._text) - _LONGEST_LITERAL  # as a number does that is cut in two
            if may_go_on and self._read_more():
                continue
            self._position = end
            return value

    def line_at(self, position: int | None) -> int:
        """Returns the file's line for the position of a decoding error or, without one, for the current position."""
        return self._lines_before_text + self._text.count("\n", 0, position or self._position) + 1

    def _read_more(self) -> bool:
        """Drops the text that has been taken and appends a block. Returns False at the end of the file."""
        rest = self._text[self._position :]
        if len(rest) > self._longest_value + _LONGEST_LITERAL:
            raise _TooLarge
        block = self._file.read(max(_BLOCK_CHARACTERS, len(rest)))  # doubling keeps a long item's cost linear
        if not block:
            return False
        self._lines_before_text += self._text.count("\n", 0, self._position)
        self._text = rest + block
        self._position = 0
        self._advance(len(block))
        return True


class _ItemReader:
    """Finds the items of a JSON document, in whichever way it is laid out."""

    def __init__(self, scanner: _Scanner, reading: Reading, known: frozenset[str]) -> None:
        self._scanner = scanner
        self._reading = reading
        self._known = known

    def items(self) -> Iterator[Row | BadRow]:
        """Yields each item as a row, or what is wrong with it."""
        if self._scanner.peek() == "[":
            yield from self._items_of_array()
        else:
            first_object = yield from self._items_of_first_object()
            if first_object is not None:
                yield from self._objects_as_items(first_object)
        if self._scanner.peek():
            raise ValueError("more follows the closing bracket")

    def _items_of_array(self) -> Iterator[Row | BadRow]:
        scanner = self._scanner
        scanner.take_mark("[")
        if scanner.peek() == "]":
            scanner.take_mark("]")
            return
        is_last = False
        while not is_last:
            item = scanner.take_value()
            is_last = scanner.take_mark(",", "]") == "]"
            yield self._as_row({"text": item} if isinstance(item, str) else item)

    def _items_of_first_object(self) -> Generator[Row | BadRow, None, Row | None]:
        """Yields the items of an object such as `{"data": [...]}`. An object that holds no rows is returned instead."""
        scanner = self._scanner
        scanner.take_mark("{")
        if scanner.peek() == "}":
            scanner.take_mark("}")
            return {}

        members: Row = {}
        holds_rows = False
        is_last = False
        while not is_last:
            if scanner.peek() != '"':
                raise ValueError("expected a key")
            key = scanner.take_value()
            scanner.take_mark(":")
            if key in WRAPPERS and scanner.peek() == "[" and not self._is_row(members):
                if holds_rows:
                    raise ValueError(f"{key!r} is a second array of rows")
                holds_rows = True
                if isinstance(members.get("columns"), list):  # as pandas writes it with orient="split"
                    self._reading = replace(self._reading, column_names=list(map(str, members["columns"])))
                yield from self._items_of_array()
            else:
                members[key] = scanner.take_value()
            is_last = scanner.take_mark(",", "}") == "}"

        if not holds_rows:
            return members
        if self._is_row(members):
            raise ValueError("a row starts with an array that looks like the file's rows; write one row on each line")
        return None

    def _objects_as_items(self, first_object: Row) -> Iterator[Row | BadRow]:
        """Yields an object that has been read, and all values after it. One that is alone may be a table of columns."""
        is_alone = not self._scanner.peek()
        if is_alone and (rows := _columns_as_rows(first_object, by_key=self._reading.reading_version > 1)):
            yield from map(self._as_row, rows)
        else:
            yield self._as_row(first_object)
        while self._scanner.peek():
            yield self._as_row(self._scanner.take_value())

    def _is_row(self, members: Row) -> bool:
        known_keys = self._known.intersection(map(plain_column_name, members))
        return bool(known_keys - _METADATA_KEYS)

    def _as_row(self, value: Any) -> Row | BadRow:
        row = as_row(value, self._reading)
        if isinstance(row, BadRow):
            return row
        try:
            msgspec.json.encode(row)  # refuses the half surrogate pairs that stand for bytes which are not UTF-8
        except UnicodeEncodeError as error:
            stands_for_a_byte = "\udc80" <= error.object[error.start] <= "\udcff"
            return not_utf8() if stands_for_a_byte else half_a_character()
        return row


def _columns_as_rows(table: Row, *, by_key: bool) -> list[Row]:
    """Returns the rows of an object of columns, as `to_dict` and pandas' `to_json` write it. Others give no rows.

    Both `{"a": [1, 2]}` and `{"a": {"0": 1, "1": 2}}` give `[{"a": 1}, {"a": 2}]`.

    Args:
        by_key: Whether values with the same number make a row, rather than those at the same position.
    """
    index = dict.fromkeys(key for column in table.values() if isinstance(column, dict) for key in column)
    columns = []
    for column in table.values():
        if isinstance(column, dict) and all(key.isdecimal() for key in column):
            columns.append([column.get(key) for key in index] if by_key else list(column.values()))
        elif isinstance(column, list):
            columns.append(column)
        else:
            return []
    if any(len(column) != len(columns[0]) for column in columns):
        return []
    is_one_chat = len(columns) == 1 and any(isinstance(value, dict) for value in columns[0])
    if is_one_chat:
        return []
    return [dict(zip(table, values, strict=True)) for values in zip(*columns, strict=True)]
