"""Parses JSON, and turns a JSON value into a row."""

import gc
import json
import re
from typing import Any

import msgspec

from ldata.common.errors import BadRow
from ldata.sources.fields import Row
from ldata.sources.reading import Reading

_ESCAPED_SURROGATE = re.compile(rb"\\ud[89a-f]", re.IGNORECASE)


def parse_json(content: bytes) -> Any:
    """Returns the value of a JSON text, which may hold NaN and Infinity. Raises `ValueError` if it is broken.

    That is a `UnicodeDecodeError` for bytes that are not UTF-8, and a `UnicodeEncodeError` for a lone surrogate.
    """
    try:
        return msgspec.json.decode(content)
    except msgspec.DecodeError:
        if b"NaN" not in content and b"Infinity" not in content and not _ESCAPED_SURROGATE.search(content):
            raise
    # They are not JSON, but Python writes them. Let the field that holds one be named, or pass if no recipe reads it.
    value = json.loads(content.decode())
    msgspec.json.encode(value)  # refuses half a surrogate pair, which `json` lets through
    return value


def has_lone_surrogate(value: Any) -> bool:
    """Returns whether any string within a value has half of a surrogate pair."""
    try:
        json.dumps(value, ensure_ascii=False, default=str, skipkeys=True).encode()
    except UnicodeError:
        return True
    return False


def as_row(value: Any, reading: Reading) -> Row | BadRow:
    """Returns a JSON value as a row, or what is wrong with it.

    An object is a row as it is. A list gets the names in `reading.column_names`. Without those, a list of several
    values that starts with a string is numbered: `["q", "p"]` gives `{"column_1": "q", "column_2": "p"}`.
    """
    if is_too_deep([value], reading):
        return reading.too_deep()
    if isinstance(value, dict):
        return value
    if isinstance(value, list):
        names = reading.column_names
        if names:
            if len(value) != len(names):
                return BadRow(f"it has {len(value)} values for the columns {list(names)}. Mend it.", "wrong_width")
            return dict(zip(names, value, strict=True))
        if len(value) > 1 and isinstance(value[0], str):
            return {f"column_{number}": item for number, item in enumerate(value, 1)}
    return BadRow("it is not a JSON object. Write each row as {...}.", "not_an_object")


def is_too_deep(values: list[Any], reading: Reading) -> bool:
    """Returns whether any of the values has more than `reading.max_depth` lists and objects within one another."""
    level = values
    for _ in range(reading.max_depth):
        level = gc.get_referents(*level)  # the members of all lists and dicts, without a Python loop
        if not level:
            return False
    return any(isinstance(value, dict | list) for value in level)
