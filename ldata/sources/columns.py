"""Finds a recipe's fields among a row's columns."""

import re
import reprlib
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any

from ldata.common.errors import BadRow, UserError
from ldata.sources.fields import Row, is_absent, structured

_SEPARATORS = re.compile(r"[\s_-]+")
_STEP = re.compile(r"[^.\[\]]+")
_MISSING = object()
# For the override that a message suggests. Nothing is read by them.
_ASKING, _ANSWERING = "quer|quest|prompt|instruct|title", "answer|respon|reply|summar|abstract"
_TELLING = "paragraph|passage|doc|context|article|content|body"
_HINTS = {"query": _ASKING, "instruction": _ASKING, "output": _ANSWERING, "reference": _ANSWERING}
_HINTS |= {"pos": f"{_TELLING}|{_ANSWERING}", "text": f"{_TELLING}|text", "document": f"{_TELLING}|text"}
_LIKE_DATA = re.compile(r"^\d+$|( \S+){3}")
_NO_HEADER = " If it is a table without a header, set data.source.column_names instead."
_NO_TEXT = re.compile(r"(^|_)(id|url|date|time|title)(_|$)")
_NAMED_COLUMNS = 1000  # beyond that, keys are data rather than column names


@lru_cache(4096)
def plain_column_name(name: object) -> str:
    """Equal for names that differ only in letter case and spacing."""
    return _SEPARATORS.sub("_", str(name).strip("\ufeff").strip().lower())


class _MappedRow(dict[str, Any]):
    mapped: dict[str, str]


def mapped_fields(row: Row) -> Mapping[str, str]:
    """The fields of a row that the user's column map has filled, each with its column."""
    return getattr(row, "mapped", {})


class ColumnMap:
    """Adds to a row the names under which the recipe looks for its columns. The row keeps its own names too.

    Args:
        mapped: For a field, the column or the path within one that holds it; None hides a column of that name.
        known: The names that the recipe reads. A column that is spelled otherwise is taken for one of them.

    Attributes:
        seen: The columns of the rows so far, and the mapped paths that led to a value.
    """

    def __init__(self, mapped: Mapping[str, str | None], known: Collection[str]) -> None:
        self.mapped = mapped
        self._known = {plain_column_name(name): name for name in known}
        self._aliases: dict[tuple[str, ...], dict[str, str]] = {}
        self.seen: set[str] = set()

    def apply(self, row: Row) -> Row:
        if (aliases := self._aliases.get(names := tuple(row))) is None:
            aliases = self._find_aliases(names)
        if not (aliases or self.mapped):
            return row
        result = _MappedRow(row | {name: row[column] for name, column in aliases.items()})
        result.mapped = {}
        for field, column in self.mapped.items():
            if column is not None and (value := _lookup(row, column)) is not _MISSING:
                result[field], result.mapped[field] = value, column
                self.seen.add(column)
            # A row without the mapped column keeps the field's own, so that files of both forms can share a folder.
            elif column is None or field in self.mapped.values():
                result.pop(field, None)
        return result

    def _find_aliases(self, names: tuple[str, ...]) -> dict[str, str]:
        aliases: dict[str, str] = {}
        for column in names:
            name = self._known.get(plain_column_name(column))
            if (
                name is not None
                and name not in names
                and aliases.setdefault(name, column) != column
                and name not in self.mapped
            ):
                raise ambiguous(name, [aliases[name], column])
        if len(self._aliases) < _NAMED_COLUMNS:
            self._aliases[names] = aliases
            self.seen.update(map(str, names))
        return aliases


def check_mapped_columns(mapped: Mapping[str, str | None], found: Collection[str]) -> None:
    """A mistyped column of an optional field would otherwise read as that field being absent."""
    for name, column in mapped.items():
        if column is not None and column not in found:
            raise UserError(
                f"data.source.columns.{name}: no row has a column {column!r}. Choose from: "
                f"{list_columns(sorted(found))}."
            )


def choose_column(row: Row, field: str, *tiers: Sequence[str]) -> str | None:
    """The column that holds a field, from the first tier that has any. A blank there is no reason to look further."""
    for tier in tiers:
        if found := [name for name in tier if name in row]:
            filled = [name for name in found if not is_absent(row[name])]
            if len(filled) > 1:
                raise ambiguous(field, filled)
            return (filled or found)[0]
    return None


def ambiguous(field: str, columns: Sequence[str]) -> BadRow:
    return BadRow(
        f"the columns {list_columns(columns)} could each be the field {field!r}. Choose one, as in "
        f"{column_override(field, columns[0])}.",
        "ambiguous_columns",
    )


def unknown_shape(row: Row, needs: str, fields: Mapping[str, str | None]) -> BadRow:
    """`fields` are those that a row needs, each with its column if one was found."""
    spare = [name for name, value in row.items() if _is_text(value) and name not in fields.values()]
    spare.sort(key=lambda name: bool(_NO_TEXT.search(plain_column_name(name))))
    guesses = {field: "" for field, column in fields.items() if column is None}
    for by_name in (True, False):
        for field in (field for field, guess in guesses.items() if not guess):
            fitting = (name for name in spare if not by_name or re.search(_HINTS[field], plain_column_name(name)))
            guesses[field] = next((name for name in fitting if name not in guesses.values()), "")
    first, overrides = (
        next(iter(guesses)),
        [column_override(field, guess or "COLUMN") for field, guess in guesses.items()],
    )
    return BadRow(
        f"field {first!r} is missing, and the columns {list_columns(list(row))} are no known shape. "
        f"A row needs {needs}. "
        f"Name yours, as in {' '.join(overrides)}." + _NO_HEADER * any(map(_LIKE_DATA.search, map(str, row))),
        f"missing_{first}",
    )


def column_override(field: str, column: str) -> str:
    """As a shell and Hydra take it."""
    is_plain = re.fullmatch(r"[A-Za-z_][\w.-]*", str(column), re.ASCII)
    return f"data.source.columns.{field}={column}" if is_plain else f"'data.source.columns.{field}=\"{column}\"'"


def list_columns(columns: Sequence[str], most: int = 30) -> str:
    short = reprlib.Repr()
    short.maxlist, short.maxstring = most, 50
    return short.repr(list(columns))


def _is_text(value: Any) -> bool:
    return all(isinstance(item, str) for item in (value if isinstance(value, list) else [value]))


def _lookup(row: Row, column: str) -> Any:
    value = _child(row, column)
    return _follow(row, _STEP.findall(column)) if value is _MISSING else value


def _follow(value: Any, steps: list[str]) -> Any:
    """A name on a list is looked up in each of its items."""
    if not steps or value is None or value is _MISSING:
        return value
    step, *rest = steps
    if not isinstance(value := structured(value), list | tuple):
        return _follow(_child(value, step), rest)
    if step.removeprefix("-").isdecimal():
        return _follow(value[int(step)], rest) if -len(value) <= int(step) < len(value) else None
    items = [_follow(item, rest if step == "*" else steps) for item in value]
    if items and all(item is _MISSING for item in items):
        return _MISSING
    items = [None if item is _MISSING else item for item in items]
    return [inner for item in items for inner in (item if isinstance(item, list) else [item])]


def _child(value: Any, name: str) -> Any:
    if not isinstance(value, Mapping):
        return _MISSING
    if name in value:
        return value[name]
    return next((value[key] for key in value if plain_column_name(key) == plain_column_name(name)), _MISSING)
