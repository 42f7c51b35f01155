"""Reads the fields of a raw row as the types that a recipe declares. No type is guessed from a value.

The functions that take a row and a field raise `BadRow`, with a message that names the field and the fix, if its value
is not of their type. Those called `optional_...` accept a field that is missing or null.
"""

import ast
import json
import math
import re
import reprlib
import warnings
from decimal import Decimal
from typing import Any

from ldata.common.errors import BadRow

__all__ = [
    "as_list",
    "as_number",
    "as_text",
    "flags",
    "is_absent",
    "joined",
    "optional_count",
    "optional_numbers",
    "optional_text",
    "optional_texts",
    "string",
    "structured",
    "text",
    "texts",
    "token_ids",
    "wrong_type",
]

Row = dict[str, Any]
"""A raw row: its values by column."""

_FLOAT32_MAX = 3.4e38
_NUMBER = re.compile(r"\s*[-+\u2212]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*", re.ASCII)
_STRING = r"""(?:'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")"""
_STRING_OR_NUMBER = re.compile(rf"{_STRING}|[-+]?\d[\d.]*+(?:e[-+]\d+)?")
_NUMPY_ARRAY = re.compile(rf"\[\s*+(?:(?:{_STRING_OR_NUMBER.pattern})(?:\s++|(?=\])))++\]")
_LIKE_A_LIST_OF_STRINGS = re.compile(r"""\[\{?['"].*['"}]\]""", re.DOTALL)
_OPEN_STRING = r"""(?:'(?:[^'\\]++|\\.)*+|"(?:[^"\\]++|\\.)*+)\\?"""
_CUT_LIST = re.compile(
    rf"""\[\s*+(?=['"])(?:{_STRING}[\s,]*+)*+(?:{_OPEN_STRING}|\.\.\.)?|\[\s*+\{{\s*+{_STRING}\s*+:.*[^\]]""", re.DOTALL
)


class Cell(str):
    """A table's cell that opens like a list or an object. It is text, unless its field is declared to be more."""


def structured(value: Any) -> Any:
    """Returns the list or object that a table's cell holds, as JSON, pandas or NumPy write it.

    The cells `["a", "b"]`, `['a', 'b']` and `['a' 'b']` all give the same list. Any other value is returned as it is.
    """
    if not isinstance(value, Cell):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        pass

    is_numpy_array = _NUMPY_ARRAY.fullmatch(value)
    literal: str = value
    if is_numpy_array:  # which has no commas
        literal = f"[{','.join(_STRING_OR_NUMBER.findall(value))}]"
    try:
        with warnings.catch_warnings(action="ignore"):
            parsed = ast.literal_eval(literal)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value
    # A text that Python can parse, but would have written otherwise, stays a text.
    return parsed if is_numpy_array or repr(parsed) == value else value


def is_cut_list(text: str) -> bool:
    """Returns whether a text is the start of a list of strings or objects, such as `["a", "b`, and lacks its end."""
    is_bracketed_prose = "]" in text and text.count(text[1:].lstrip()[:1]) < 3  # as in "['Tis the season] they sang"
    return not is_bracketed_prose and bool(_CUT_LIST.fullmatch(text.rstrip()))


def is_absent(value: Any) -> bool:
    """Returns whether a value is null, an empty cell, or the NaN that pandas writes for either."""
    if isinstance(value, str):
        return not value
    if isinstance(value, float):
        return math.isnan(value)
    return value is None


def as_text(value: Any) -> str | None:
    """Returns a string or a number as a plain string. Anything else gives None, as do NaN, true and false."""
    if isinstance(value, str):
        return str(value)
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        return None
    is_nan = value != value
    return None if is_nan else str(value)


def as_number(value: Any) -> float | None:
    """Returns a number, or a string that spells one, as a float. Returns None unless it is finite as a float32.

    A comma is a decimal one, since no score has thousands: "1,5" gives 1.5.
    """
    if isinstance(value, str):
        if not _NUMBER.fullmatch(value):
            return None
        value = float(value.replace(",", ".").replace("\u2212", "-"))
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        return None
    is_nan = value != value
    if is_nan or not -_FLOAT32_MAX < value < _FLOAT32_MAX:
        return None
    return float(value)


def as_list(value: Any) -> list[Any]:
    """Returns the items of a list, also of one in a table's cell. A lone value is one item; an absent one is none."""
    if is_absent(value):
        return []
    parsed = structured(value)
    return list(parsed) if isinstance(parsed, list | tuple) else [value]


def string(row: Row, field: str) -> str:
    """Returns a required field as a string, which may be blank."""
    value = as_text(_required(row, field))
    if value is None:
        raise wrong_type(field, row[field], "a string")
    return value


def text(row: Row, field: str) -> str:
    """Returns a required field as a string that is not blank."""
    value = string(row, field)
    if not value.strip():
        raise BadRow(f"field {field!r} is blank. Give it text, or remove the row.", f"empty_{field}")
    return value


def optional_text(row: Row, field: str) -> str | None:
    """Returns a field as a string, or None if it is missing, null or blank."""
    value = row.get(field)
    if is_absent(value) or (isinstance(value, str) and not value.strip()):
        return None
    return text(row, field)


def texts(row: Row, field: str) -> list[str]:
    """Returns a required field as a list of at least one string, none of them blank. A lone string is a list of one."""
    _required(row, field)
    values = optional_texts(row, field)
    if not values:
        raise BadRow(f"field {field!r} is empty. Give it at least one text, or remove the row.", f"empty_{field}")
    return values


def optional_texts(row: Row, field: str) -> list[str]:
    """Returns a field as a list of strings, none of them blank. The list is empty if the field is absent."""
    values = _as_strings(row.get(field), field)
    for number, value in enumerate(values, 1):
        if not value.strip():
            raise BadRow(f"item {number} of field {field!r} is blank. Remove it.", f"empty_{field}")
    return values


def joined(row: Row, field: str) -> str:
    """Returns a required field as one string. A list of sentences is joined with spaces, without its blank ones."""
    value = _required(row, field)
    if not isinstance(value, list | tuple | Cell):
        return string(row, field)
    sentences = [sentence.strip() for sentence in _as_strings(value, field)]
    return " ".join(filter(None, sentences))


def optional_numbers(row: Row, field: str) -> list[float]:
    """Returns a field as a list of finite numbers. The list is empty if the field is absent."""
    numbers = []
    for value in as_list(row.get(field)):
        number = as_number(value)
        if number is None:
            raise wrong_type(field, value, "a list of finite numbers")
        numbers.append(number)
    return numbers


def optional_count(row: Row, field: str) -> int | None:
    """Returns a field as a whole number of at least 1, or None if it is absent."""
    value = row.get(field)
    if is_absent(value):
        return None
    number = as_number(value)
    # A comma is refused because "1,000" would be read as 1.
    if number is None or not 1 <= number < 2**31 or not number.is_integer() or "," in str(value):
        raise wrong_type(field, value, "a whole number of at least 1")
    return int(number)


def token_ids(row: Row, field: str, vocabulary: int) -> list[int]:
    """Returns a required field as a list of at least one token id. `vocabulary` is the number of ids there are."""
    ids = as_list(row.get(field))
    if not ids or not all(type(token) is int and 0 <= token < vocabulary for token in ids):
        raise wrong_type(field, row.get(field), f"a list of the tokenizer's ids, which are below {vocabulary}")
    return ids


def flags(row: Row, field: str, count: int, off: int = 0) -> list[bool]:
    """Returns, for each of `count` tokens, whether the field holds anything but `off` for it.

    With `off=-100`, the labels [-100, 7, 0] give [False, True, True]. All flags are true if the field is absent.
    """
    if is_absent(row.get(field)):
        return [True] * count
    values = as_list(row[field])
    if len(values) != count or not all(isinstance(value, int) for value in values):
        raise wrong_type(field, row[field], f"a list of {count} whole numbers, one for each token")
    return [value != off for value in values]


def wrong_type(field: str, value: Any, wanted: str) -> BadRow:
    """Returns the error for a field whose value is of the wrong type. `wanted` completes "Make it ..."."""
    if value is None:
        shown = "null"
    elif isinstance(value, str):
        shown = reprlib.repr(str(value))  # `reprlib` would shorten a `Cell` otherwise than a plain string
    else:
        shown = reprlib.repr(value)
    return BadRow(f"field {field!r} holds {shown}. Make it {wanted}.", f"invalid_{field}")


def _required(row: Row, field: str) -> Any:
    if field not in row:
        raise BadRow(
            f"field {field!r} is missing; the row has {reprlib.repr(list(row))}. Add it, or name the column that "
            f"holds it with data.source.columns.{field}=COLUMN.",
            f"missing_{field}",
        )
    return row[field]


def _as_strings(value: Any, field: str) -> list[str]:
    items = as_list(value)
    if isinstance(value, Cell) and is_cut_list(value):
        raise wrong_type(field, value, "a whole list: it is cut short, as Excel cuts a cell at 32,767 characters")
    if all(type(item) is str for item in items):
        return items
    if isinstance(value, Cell):
        if _LIKE_A_LIST_OF_STRINGS.fullmatch(value):
            raise wrong_type(field, value, "a list of strings in JSON, such as json.dumps writes")
        return [str(value)]  # a text that only opens like a list, such as "[1]"
    strings = []
    for item in items:
        item_text = as_text(item)
        if item_text is None:
            raise wrong_type(field, item, "a list of strings")
        strings.append(item_text)
    return strings
