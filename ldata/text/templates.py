"""Format strings that name the fields of a row."""

from collections.abc import Callable, Mapping
from string import Formatter
from typing import Any


def format_fields(template: Any) -> list[str]:
    """The names in a format string; none unless it is a valid one with plain names only."""
    try:
        found = [item for item in Formatter().parse(template) if item[1] is not None]
    except (ValueError, TypeError):
        return []
    is_plain = all(name and not spec and not conversion for _, name, spec, conversion in found)
    return list(dict.fromkeys(str(item[1]) for item in found)) if is_plain else []


def typed_newlines(text: str) -> str:
    """A shell hands over a typed \\n as two characters. A text with real line breaks did not come that way."""
    return text if "\n" in text else text.replace("\\n", "\n")


class FormatString:
    """Unlike `str.format`, takes any name as a plain key. `mark` is applied to the template's own words."""

    def __init__(self, template: str, mark: Callable[[str], str] = str) -> None:
        self._pieces = [(mark(literal), name) for literal, name, _, _ in Formatter().parse(template)]

    def fill(self, values: Mapping[str, str]) -> str:
        return "".join(literal + values[name] if name else literal for literal, name in self._pieces)

    def count(self, field: str) -> int:
        return sum(name == field for _, name in self._pieces)
