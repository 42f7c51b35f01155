"""Finds a recipe's fields among a row's columns.

A column is a name in the user's data. A field is a name that the recipe reads.
"""

import re
import reprlib
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

from ldata.common.errors import BadRow, UserError
from ldata.sources.fields import Row, as_list, is_absent, structured

_SEPARATORS = re.compile(r"[\s_-]+")
_PATH_STEP = re.compile(r"[^.\[\]]+")
_MISSING = object()
_MOST_COLUMN_SETS = 1000  # beyond that, keys are data rather than column names

Mapped = str | Sequence[str] | None
"""What a column map gives a field: a column or a path, a list of them, or None to hide a column of that name."""


@lru_cache(4096)
def plain_column_name(name: object) -> str:
    """Returns a name in a form that ignores letter case and spacing: " Hard-Negatives" gives "hard_negatives"."""
    return _SEPARATORS.sub("_", str(name).strip("\ufeff").strip().lower())


class _MappedRow(dict[str, Any]):
    """A row that remembers which column each of its mapped fields came from."""

    all_mapped: dict[str, list[str]]


def mapped_fields(row: Row) -> Mapping[str, str]:
    """Returns the fields of a row that the user's column map has filled, each with its column, or its first."""
    return {field: columns[0] for field, columns in getattr(row, "all_mapped", {}).items()}


def mapped_columns(row: Row, field: str) -> Sequence[str]:
    """Returns all columns from which the user's column map has filled a field of a row."""
    return getattr(row, "all_mapped", {}).get(field, ())


class ColumnMap:
    """Adds to a row the names under which the recipe looks for its columns. The row keeps its own names too.

    `ColumnMap({"pos": "hits.text"}, known=["query"])` turns `{"Query": "q", "hits": [{"text": "a"}]}` into a row that
    also has `"query": "q"` and `"pos": ["a"]`.

    Args:
        mapped: For a field, the column or the path within one that holds it; None hides a column of that name.
            Several columns give the list of their values, without the empty ones.
        known: The names that the recipe reads. A column that is spelled otherwise is taken for one of them.

    Attributes:
        seen: The columns of the rows so far, and the mapped paths that led to a value.
    """

    def __init__(self, mapped: Mapping[str, Mapped], known: Collection[str]) -> None:
        self.mapped = mapped
        self.seen: set[str] = set()
        self._known_by_plain_name = {plain_column_name(name): name for name in known}
        self._aliases_by_columns: dict[tuple[str, ...], dict[str, str]] = {}

    def apply(self, row: Row) -> Row:
        """Returns a copy of the row with the recipe's names added, or the row itself if there are none to add.

        Raises `BadRow` if two columns are different spellings of one field.
        """
        columns = tuple(row)
        aliases = self._aliases_by_columns.get(columns)
        if aliases is None:
            aliases = self._find_aliases(columns)
        if not aliases and not self.mapped:
            return row

        result = _MappedRow(row | {field: row[column] for field, column in aliases.items()})
        result.all_mapped = {}
        for field, column in self.mapped.items():
            if column is None:
                result.pop(field, None)
                continue
            values = {name: value for name in columns_in(column) if (value := _look_up(row, name)) is not _MISSING}
            if values:
                is_one = isinstance(column, str)
                result[field] = values[str(column)] if is_one else list(chain(*map(as_list, values.values())))
                result.all_mapped[field] = list(values)
                self.seen.update(values)
            # A row without the mapped column keeps the field's own, so that files of both forms can share a folder,
            # unless that column is mapped to another field.
            elif field in self.mapped.values():
                result.pop(field, None)
        return result

    def _find_aliases(self, columns: tuple[str, ...]) -> dict[str, str]:
        """Returns, for each known field that is not among the columns, the column that spells it another way."""
        aliases: dict[str, str] = {}
        for column in columns:
            field = self._known_by_plain_name.get(plain_column_name(column))
            if field is None or field in columns:
                continue
            if field not in aliases:
                aliases[field] = column
            elif field not in self.mapped:
                raise _ambiguous(field, [aliases[field], column])
        if len(self._aliases_by_columns) < _MOST_COLUMN_SETS:
            self._aliases_by_columns[columns] = aliases
            self.seen.update(map(str, columns))
        return aliases


def check_mapped_columns(mapped: Mapping[str, Mapped], seen: Collection[str]) -> None:
    """Raises `UserError` if a mapped column is not among those seen in any row.

    A mistyped column of an optional field would otherwise read as that field being absent.
    """
    for field, columns in mapped.items():
        for column in columns_in(columns):
            if column not in seen:
                raise UserError(
                    f"data.source.columns.{field}: no row has a column {column!r}. Choose from: "
                    f"{list_columns(sorted(seen))}."
                )


def choose_column(row: Row, field: str, *tiers: Sequence[str]) -> str | None:
    """Returns the column of a row that holds a field, or None if the row has none of the names in `tiers`.

    Each tier lists names that are equally likely. The first tier of which the row has any column decides, even if
    that column is blank. Raises `BadRow` if several columns of that tier have a value.
    """
    for tier in tiers:
        present = [column for column in tier if column in row]
        if not present:
            continue
        filled = [column for column in present if not is_absent(row[column])]
        if len(filled) > 1:
            raise _ambiguous(field, filled)
        return filled[0] if filled else present[0]
    return None


def columns_in(mapped: Mapped) -> list[str]:
    """Returns the columns that one entry of a column map names."""
    return [mapped] if isinstance(mapped, str) else list(mapped or ())


def column_override(field: str, column: Mapped) -> str:
    """Returns the argument that maps a field to a column or to several, quoted as a shell and Hydra need it."""

    def spelled(name: object) -> str:
        return str(name) if re.fullmatch(r"[A-Za-z_][\w.-]*", str(name), re.ASCII) else f'"{name}"'

    value = f"[{','.join(map(spelled, column))}]" if isinstance(column, list | tuple) else spelled(column)
    argument = f"data.source.columns.{field}={value}"
    return f"'{argument}'" if value[0] in '["' else argument


def list_columns(columns: Sequence[str], most: int = 30) -> str:
    """Returns the first `most` column names as a list for a message, with long names shortened."""
    shortener = reprlib.Repr()
    shortener.maxlist = most
    shortener.maxstring = 50
    # A recipe notes what it has found out about a row under such a name.
    return shortener.repr([name for name in columns if not re.fullmatch(r"__[a-z]+__", str(name))])


def _ambiguous(field: str, columns: Sequence[str]) -> BadRow:
    return BadRow(
        f"the columns {list_columns(columns)} could each be the field {field!r}. Choose one, as in "
        f"{column_override(field, columns[0])}.",
        "ambiguous_columns",
    )


def _look_up(row: Row, column: str) -> Any:
    """Returns the value of a column or, if none has that name, of a path such as "hits[0].text"; else `_MISSING`."""
    value = _child(row, column)
    if value is _MISSING:
        return _follow_path(row, _PATH_STEP.findall(column))
    return value


def _follow_path(value: Any, steps: list[str]) -> Any:
    """Returns what a path leads to within a value, or `_MISSING`.

    On a list, a number picks one item, and "*" or a name goes on in every item. In `[{"a": 1}, {"a": [2, 3]}, {}]`,
    the steps ["0", "a"] lead to 1, and ["a"] leads to [1, 2, 3, None].
    """
    if not steps or value is None or value is _MISSING:
        return value
    step, *later_steps = steps
    value = structured(value)
    if not isinstance(value, list | tuple):
        return _follow_path(_child(value, step), later_steps)
    if step.removeprefix("-").isdecimal():
        index = int(step)
        return _follow_path(value[index], later_steps) if -len(value) <= index < len(value) else None
    return _follow_path_in_items(value, later_steps if step == "*" else steps)


def _follow_path_in_items(items: Sequence[Any], steps: list[str]) -> Any:
    results = [_follow_path(item, steps) for item in items]
    if results and all(result is _MISSING for result in results):
        return _MISSING
    flattened: list[Any] = []
    for result in results:
        if result is _MISSING:
            flattened.append(None)
        elif isinstance(result, list):
            flattened.extend(result)
        else:
            flattened.append(result)
    return flattened


def _child(value: Any, name: str) -> Any:
    """Returns a mapping's value under a name, or else under another spelling of it; else `_MISSING`."""
    if not isinstance(value, Mapping):
        return _MISSING
    if name in value:
        return value[name]
    for key in value:
        if plain_column_name(key) == plain_column_name(name):
            return value[key]
    return _MISSING
