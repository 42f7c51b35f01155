"""From a JSON value to a row."""

import gc
import json
from typing import Any

import msgspec

from ldata.common.errors import BadRow
from ldata.sources.fields import Row
from ldata.sources.reading import Reading


def parse_json(content: bytes) -> Any:
    try:
        return msgspec.json.decode(content)
    except msgspec.DecodeError:
        if b"NaN" not in content and b"Infinity" not in content:
            raise
    # Not JSON, but Python writes them. Let the field that holds one be named, or pass if no recipe reads it.
    value = json.loads(content)
    msgspec.json.encode(value)  # refuses half a surrogate pair, which `json` lets through
    return value


def as_row(value: Any, reading: Reading) -> Row | BadRow:
    if is_too_deep([value], reading):
        return reading.too_deep()
    if isinstance(value, dict):
        return value
    if isinstance(value, list) and reading.column_names:
        if len(value) == len(reading.column_names):
            return dict(zip(reading.column_names, value, strict=True))
        return BadRow(
            f"it has {len(value)} values for the columns {list(reading.column_names)}. Mend it.", "wrong_width"
        )
    if isinstance(value, list) and len(value) > 1 and isinstance(value[0], str):
        return {f"column_{number}": item for number, item in enumerate(value, 1)}
    return BadRow("it is not a JSON object. Write each row as {...}.", "not_an_object")


def is_too_deep(values: list[Any], reading: Reading) -> bool:
    for _ in range(reading.max_depth):
        if not (values := gc.get_referents(*values)):  # the members of all lists and dicts, without a Python loop
            return False
    return any(isinstance(value, dict | list) for value in values)
