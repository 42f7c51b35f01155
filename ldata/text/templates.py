"""Reads and fills format strings that name the fields of a row."""

from collections.abc import Callable, Mapping
from string import Formatter
from typing import Any


def format_fields(template: Any) -> list[str]:
    """Returns the distinct names in a format string, in their order: "{a} {b} {a}" gives ["a", "b"].

    The list is empty unless the template is a valid format string whose fields are all plain names, unlike "{}",
    "{a:>5}" and "{a!r}".
    """
    try:
        pieces = list(Formatter().parse(template))
    except (ValueError, TypeError):
        return []
    names = []
    for _, name, spec, conversion in pieces:
        if name is None:  # literal text without a field after it
            continue
        if not name or spec or conversion:
            return []
        names.append(name)
    return list(dict.fromkeys(names))


def typed_newlines(text: str) -> str:
    """Returns the text with each typed \\n, which a shell hands over as two characters, turned into a line break.

    A text with real line breaks did not come that way, and is returned as it is.
    """
    return text if "\n" in text else text.replace("\\n", "\n")


class FormatString:
    """A template with fields in braces. Unlike `str.format`, it takes any name, such as "a.b", as a plain key.

    Args:
        template: The format string.
        mark: Is applied to the template's own words, and never to the values that fill it.
    """

    def __init__(self, template: str, mark: Callable[[str], str] = str) -> None:
        self._pieces = [(mark(literal), name) for literal, name, _, _ in Formatter().parse(template)]

    def fill(self, values: Mapping[str, str]) -> str:
        """Returns the template with each field replaced by its value."""
        return "".join((literal + values[name]) if name else literal for literal, name in self._pieces)

    def count(self, field: str) -> int:
        """Returns how often the template names that field."""
        return sum(name == field for _, name in self._pieces)
