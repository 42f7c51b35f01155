"""Reads the fields of a raw row as the types that a recipe declares. No type is guessed from a value."""

import ast
import json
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

_FLOAT32_MAX = 3.4e38
_NUMBER = re.compile(r"\s*[-+\u2212]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*", re.ASCII)
_LITERAL = re.compile(r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+"|[-+]?\d[\d.]*+(?:e[-+]\d+)?""")
_NUMPY_ARRAY = re.compile(rf"\[\s*+(?:(?:{_LITERAL.pattern})(?:\s++|(?=\])))++\]")
_LIKE_A_LIST = re.compile(r"""\[\{?['"].*['"}]\]""", re.DOTALL)


class Cell(str):
    """A table's cell that opens like a list or an object. It is text, unless its field is declared to be more."""


def structured(value: Any) -> Any:
    """The list or object that a cell holds, as JSON, pandas or NumPy write it. Any other value stays as it is."""
    if not isinstance(value, Cell):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        pass
    is_array = _NUMPY_ARRAY.fullmatch(value)  # which has no commas
    try:
        with warnings.catch_warnings(action="ignore"):
            parsed = ast.literal_eval(f"[{','.join(_LITERAL.findall(value))}]" if is_array else value)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value
    return parsed if is_array or repr(parsed) == value else value


def is_absent(value: Any) -> bool:
    """Null, an empty cell, or the NaN that pandas writes for either."""
    return value is None or (isinstance(value, str) and not value) or (isinstance(value, float) and value != value)


def as_text(value: Any) -> str | None:
    if isinstance(value, str):
        return str(value)
    is_number = isinstance(value, int | float | Decimal) and not isinstance(value, bool)
    return str(value) if is_number and value == value else None


def as_number(value: Any) -> float | None:
    """A comma in a text is a decimal one, since no score has thousands."""
    if isinstance(value, str):
        value = float(value.replace(",", ".").replace("\u2212", "-")) if _NUMBER.fullmatch(value) else None
    is_number = isinstance(value, int | float | Decimal) and not isinstance(value, bool)
    return float(value) if is_number and value == value and abs(value) < _FLOAT32_MAX else None


def as_list(value: Any) -> list[Any]:
    if is_absent(value):
        return []
    return list(parsed) if isinstance(parsed := structured(value), list | tuple) else [value]


def string(row: Row, field: str) -> str:
    if (value := as_text(_required(row, field))) is None:
        raise wrong_type(field, row[field], "a string")
    return value


def text(row: Row, field: str) -> str:
    value = string(row, field)
    if not value.strip():
        raise BadRow(f"field {field!r} is blank. Give it text, or remove the row.", f"empty_{field}")
    return value


def optional_text(row: Row, field: str) -> str | None:
    """Missing, null and blank all mean that there is none."""
    value = row.get(field)
    return None if is_absent(value) or (isinstance(value, str) and not value.strip()) else text(row, field)


def texts(row: Row, field: str) -> list[str]:
    _required(row, field)
    if values := optional_texts(row, field):
        return values
    raise BadRow(f"field {field!r} is empty. Give it at least one text, or remove the row.", f"empty_{field}")


def optional_texts(row: Row, field: str) -> list[str]:
    values = _strings(row.get(field), field)
    for index, value in enumerate(values):
        if not value.strip():
            raise BadRow(f"item {index + 1} of field {field!r} is blank. Remove it.", f"empty_{field}")
    return values


def joined(row: Row, field: str) -> str:
    """A string, or a list of sentences as one."""
    value = _required(row, field)
    if not isinstance(value, list | tuple | Cell):
        return string(row, field)
    return " ".join(filter(None, (sentence.strip() for sentence in _strings(value, field))))


def optional_numbers(row: Row, field: str) -> list[float]:
    numbers = []
    for value in as_list(row.get(field)):
        if (number := as_number(value)) is None:
            raise wrong_type(field, value, "a list of finite numbers")
        numbers.append(number)
    return numbers


def optional_count(row: Row, field: str) -> int | None:
    if is_absent(value := row.get(field)):
        return None
    if (number := as_number(value)) is None or not 1 <= number < 2**31 or number % 1 or "," in str(value):
        raise wrong_type(field, value, "a whole number of at least 1")
    return int(number)


def token_ids(row: Row, field: str, vocabulary: int) -> list[int]:
    ids = as_list(row.get(field))
    if not ids or not all(type(token) is int and 0 <= token < vocabulary for token in ids):
        raise wrong_type(field, row.get(field), f"a list of the tokenizer's ids, which are below {vocabulary}")
    return ids


def flags(row: Row, field: str, count: int, off: int = 0) -> list[bool]:
    """For each of `count` tokens, whether the field holds anything but `off` for it. All true if there is no field."""
    if is_absent(row.get(field)):
        return [True] * count
    if len(values := as_list(row[field])) != count or not all(isinstance(value, int) for value in values):
        raise wrong_type(field, row[field], f"a list of {count} whole numbers, one for each token")
    return [value != off for value in values]


def wrong_type(field: str, value: Any, wanted: str) -> BadRow:
    found = "null" if value is None else reprlib.repr(str(value) if isinstance(value, str) else value)
    return BadRow(f"field {field!r} holds {found}. Make it {wanted}.", f"invalid_{field}")


def _required(row: Row, field: str) -> Any:
    if field not in row:
        raise BadRow(
            f"field {field!r} is missing; the row has {reprlib.repr(list(row))}. Add it, or name the column that "
            f"holds it with data.source.columns.{field}=COLUMN.",
            f"missing_{field}",
        )
    return row[field]


def _strings(value: Any, field: str) -> list[str]:
    items = as_list(value)
    if all(type(item) is str for item in items):
        return items
    if isinstance(value, Cell):  # such as "[1]"
        if _LIKE_A_LIST.fullmatch(value):
            raise wrong_type(field, value, "a list of strings in JSON, such as json.dumps writes")
        return [str(value)]
    if None in (strings := [as_text(item) for item in items]):
        raise wrong_type(field, items[strings.index(None)], "a list of strings")
    return strings  # type: ignore[return-value]
