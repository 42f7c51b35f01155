"""Finds a recipe's fields among a row's columns.

A column is a name in the user's data. A field is a name that the recipe reads.
"""

import re
import reprlib
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any

from ldata.common.errors import BadRow, UserError
from ldata.sources.fields import Row, is_absent, structured

_SEPARATORS = re.compile(r"[\s_-]+")
_PATH_STEP = re.compile(r"[^.\[\]]+")
_MISSING = object()
_MOST_COLUMN_SETS = 1000  # beyond that, keys are data rather than column names

# These only choose the override that a message suggests. Nothing is read by them.
_QUESTION_WORDS = "quer|quest|prompt|instruct|title"
_ANSWER_WORDS = "answer|respon|reply|summar|abstract"
_PASSAGE_WORDS = "paragraph|passage|doc|context|article|content|body"
_LIKELY_COLUMNS = {
    "query": _QUESTION_WORDS,
    "instruction": _QUESTION_WORDS,
    "output": _ANSWER_WORDS,
    "reference": _ANSWER_WORDS,
    "pos": f"{_PASSAGE_WORDS}|{_ANSWER_WORDS}",
    "text": f"{_PASSAGE_WORDS}|text",
    "document": f"{_PASSAGE_WORDS}|text",
}
_METADATA_COLUMN = re.compile(r"(^|_)(id|url|date|time|title)(_|$)")
_NUMBER_OR_SENTENCE = re.compile(r"^\d+$|( \S+){3}")


@lru_cache(4096)
def plain_column_name(name: object) -> str:
    """Returns a name in a form that ignores letter case and spacing: " Hard-Negatives" gives "hard_negatives"."""
    return _SEPARATORS.sub("_", str(name).strip("\ufeff").strip().lower())


class _MappedRow(dict[str, Any]):
    """A row that remembers which column each of its mapped fields came from."""

    mapped: dict[str, str]


def mapped_fields(row: Row) -> Mapping[str, str]:
    """Returns the fields of a row that the user's column map has filled, each with its column."""
    return getattr(row, "mapped", {})


class ColumnMap:
    """Adds to a row the names under which the recipe looks for its columns. The row keeps its own names too.

    `ColumnMap({"pos": "hits.text"}, known=["query"])` turns `{"Query": "q", "hits": [{"text": "a"}]}` into a row that
    also has `"query": "q"` and `"pos": ["a"]`.

    Args:
        mapped: For a field, the column or the path within one that holds it; None hides a column of that name.
        known: The names that the recipe reads. A column that is spelled otherwise is taken for one of them.

    Attributes:
        seen: The columns of the rows so far, and the mapped paths that led to a value.
    """

    def __init__(self, mapped: Mapping[str, str | None], known: Collection[str]) -> None:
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
        result.mapped = {}
        for field, column in self.mapped.items():
            if column is None:
                result.pop(field, None)
                continue
            value = _look_up(row, column)
            if value is not _MISSING:
                result[field] = value
                result.mapped[field] = column
                self.seen.add(column)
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


def check_mapped_columns(mapped: Mapping[str, str | None], seen: Collection[str]) -> None:
    """Raises `UserError` if a mapped column is not among those seen in any row.

    A mistyped column of an optional field would otherwise read as that field being absent.
    """
    for field, column in mapped.items():
        if column is not None and column not in seen:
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


def unknown_shape(row: Row, needs: str, fields: Mapping[str, str | None]) -> BadRow:
    """Returns the error for a row that lacks a field. Its message suggests which columns to map.

    Args:
        row: The row as it was read.
        needs: The words that complete "A row needs ...".
        fields: The fields that a row needs, each with its column, or with None if it is missing. At least one is.
    """
    guesses = _guess_columns(row, fields)
    first_missing = next(iter(guesses))
    overrides = " ".join(column_override(field, column or "COLUMN") for field, column in guesses.items())
    message = (
        f"field {first_missing!r} is missing, and the columns {list_columns(list(row))} are no known shape. "
        f"A row needs {needs}. Name yours, as in {overrides}."
    )
    if any(_NUMBER_OR_SENTENCE.search(str(column)) for column in row):
        message += " If it is a table without a header, set data.source.column_names instead."
    return BadRow(message, f"missing_{first_missing}")


def column_override(field: str, column: str) -> str:
    """Returns the argument that maps a field to a column, quoted as a shell and Hydra need it."""
    needs_no_quotes = re.fullmatch(r"[A-Za-z_][\w.-]*", str(column), re.ASCII)
    if needs_no_quotes:
        return f"data.source.columns.{field}={column}"
    return f"'data.source.columns.{field}=\"{column}\"'"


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


def _guess_columns(row: Row, fields: Mapping[str, str | None]) -> dict[str, str]:
    """Returns for each missing field the text column that it most likely is, or "" if none is left."""
    spare = [column for column, value in row.items() if _is_text(value) and column not in fields.values()]
    spare.sort(key=_is_metadata)
    guesses = {field: "" for field, column in fields.items() if column is None}

    def first_unused(columns: list[str]) -> str:
        return next((column for column in columns if column not in guesses.values()), "")

    # Columns whose names fit are given out first, so that no other field takes them.
    for field in guesses:
        pattern = _LIKELY_COLUMNS.get(field, re.escape(field))
        fitting = [column for column in spare if re.search(pattern, plain_column_name(column))]
        guesses[field] = first_unused(fitting)
    for field in guesses:
        if not guesses[field]:
            guesses[field] = first_unused(spare)
    return guesses


def _is_text(value: Any) -> bool:
    if isinstance(value, list):
        return all(isinstance(item, str) for item in value)
    return isinstance(value, str)


def _is_metadata(column: str) -> bool:
    return bool(_METADATA_COLUMN.search(plain_column_name(column)))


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
