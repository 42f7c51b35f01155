"""Reads the fields of a raw row as the types that a recipe declares. Nothing is guessed from the values."""

import reprlib
from typing import Any

from ldata.errors import BadRow
from ldata.sources.inputs import Row

_FLOAT32_MAX = 3.4e38


def string(row: Row, field: str) -> str:
    value = _required(row, field)
    if not isinstance(value, str):
        raise wrong_type(field, value, "a string")
    return value


def text(row: Row, field: str) -> str:
    value = string(row, field)
    if not value.strip():
        raise BadRow(f"field {field!r} is blank. Give it text, or remove the row.", f"empty_{field}")
    return value


def optional_text(row: Row, field: str) -> str | None:
    """Missing, null and blank all mean that there is none."""
    value = row.get(field)
    return None if value is None or (isinstance(value, str) and not value.strip()) else text(row, field)


def texts(row: Row, field: str) -> list[str]:
    _required(row, field)
    if values := optional_texts(row, field):
        return values
    raise BadRow(f"field {field!r} is empty. Give it at least one text, or remove the row.", f"empty_{field}")


def sentences(row: Row, field: str) -> list[str]:
    """Stripped, and without blank ones."""
    values = (string({field: value}, field).strip() for value in _as_list(_required(row, field)))
    return list(filter(None, values))


def optional_texts(row: Row, field: str) -> list[str]:
    values = _as_list(row.get(field))
    for index, value in enumerate(values):
        if not isinstance(value, str):
            raise wrong_type(field, value, "a list of strings")
        if not value.strip():
            raise BadRow(f"item {index + 1} of field {field!r} is blank. Remove it.", f"empty_{field}")
    return values


def optional_numbers(row: Row, field: str) -> list[float]:
    values = _as_list(row.get(field))
    for value in values:
        if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < _FLOAT32_MAX:
            raise wrong_type(field, value, "a list of finite numbers")
    return values


def optional_count(row: Row, field: str) -> int | None:
    value = row.get(field)
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1 <= value < 2**31 or value % 1:
        raise wrong_type(field, value, "a whole number of at least 1")
    return int(value)


def _required(row: Row, field: str) -> Any:
    if field not in row:
        raise BadRow(
            f"field {field!r} is missing; the row has {reprlib.repr(list(row))}. Add it, or name the column that "
            f"holds it with data.source.columns.{field}=COLUMN.",
            f"missing_{field}",
        )
    return row[field]


def _as_list(value: Any) -> list[Any]:
    if value is None or value == "":
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def wrong_type(field: str, value: Any, wanted: str) -> BadRow:
    found = "null" if value is None else reprlib.repr(value)
    return BadRow(f"field {field!r} holds {found}. Make it {wanted}.", f"invalid_{field}")
