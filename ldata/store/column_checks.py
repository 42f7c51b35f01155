"""Looks at the first rows of an input for signs that the wrong columns are being read."""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ldata.sources.advice import is_id, is_prose, sample_of
from ldata.sources.columns import Mapped, column_override
from ldata.sources.fields import structured
from ldata.sources.inputs import Row

_MOST_ROWS = 200
_FEWEST_ROWS = 8  # that tell ids and labels from short texts
_MOST_LABELS = 30
_LABEL_WORDS = 3
_EXCERPT_CHARACTERS = 30
_MOST_TEXTS = 20  # of one column in one row


class ColumnCheck:
    """Collects what the first sound rows of an input hold, and what their records have kept of it.

    Args:
        mapped: The user's column map.
        text_fields: The fields that are meant to hold running text.
    """

    def __init__(self, mapped: Mapping[str, Mapped], text_fields: Collection[str]) -> None:
        self._mapped_texts = {field: column for field, column in mapped.items() if column and field in text_fields}
        self._rows = 0
        self._values: dict[str, list[str]] = defaultdict(list)  # by each field of `_mapped_texts`
        self._read_characters = 0
        self._unread_characters: Counter[str] = Counter()  # by column

    def add(self, row: Row, record: Any) -> None:
        """Takes note of a row and of the record that it gave, unless it has seen enough."""
        if self._rows >= _MOST_ROWS:
            return
        self._rows += 1
        for field in self._mapped_texts:
            self._values[field] += list(_strings(row.get(field)))[:1]
        kept = "".join(_without_spaces(text) for text in _strings(record))
        if not kept:  # a tokenised row
            return
        seen = set()  # a mapped column stands in the row under two names
        for column, value in row.items():
            if id(value) in seen:
                continue
            seen.add(id(value))
            texts = [text for text in _strings(value) if is_prose(text)]
            characters = sum(map(len, texts))
            if any(_excerpt(text) in kept for text in texts[:_MOST_TEXTS]):
                self._read_characters += characters
            else:
                self._unread_characters[str(column)] += characters

    def doubts(self) -> list[str]:
        """Returns a sentence for each doubt, which names the override that settles it."""
        doubts = []
        for field, values in self._values.items():
            if holding := _ids_or_labels(values):
                doubts.append(
                    f"{column_override(field, self._mapped_texts[field])} names a column of {holding}, such as "
                    f"{sample_of(values[0])}, where a text is expected. Check that it is the column that you meant."
                )
        if self._unread_characters.total() > self._read_characters:
            [(column, _)] = self._unread_characters.most_common(1)
            hiding = f"data.source.columns.{column}=null"
            if not re.fullmatch(r"[\w-]+", column, re.ASCII):  # which Hydra's command line cannot spell
                hiding = f"`{column!r}: null` under data.source.columns in a config file"
            doubts.append(
                f"Most of the text is not read, above all that in the column {column!r}. Map a field to it with "
                f"data.source.columns.FIELD, or confirm that it is not wanted with {hiding}."
            )
        return doubts


def _ids_or_labels(values: list[str]) -> str | None:
    if len(values) < _FEWEST_ROWS:
        return None
    distinct = set(values)
    are_few = len(distinct) <= min(_MOST_LABELS, len(values) // 4)
    if are_few and all(len(value.split()) <= _LABEL_WORDS and len(value) < 50 for value in distinct):
        return "a few labels"
    return "ids or numbers" if sum(map(is_id, values)) >= 0.9 * len(values) else None


def _strings(value: Any) -> Iterator[str]:
    """Yields the strings and numbers in a value at any depth, but for a record's fields that its `repr` leaves out."""
    value = structured(value)
    if isinstance(value, str | int | float):
        yield str(value)
        return
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value) if field.repr]
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item)


def _excerpt(text: str) -> str:
    """Returns a piece from the middle of a text, since a recipe may cut or clean its ends."""
    text = _without_spaces(text)
    start = max(len(text) - _EXCERPT_CHARACTERS, 0) // 2
    return text[start : start + _EXCERPT_CHARACTERS]


def _without_spaces(text: str) -> str:
    return "".join(text.split())
