"""Finds the overrides that a message offers for a row of unknown shape. Nothing is read by these guesses."""

import re
import reprlib
from collections.abc import Mapping
from typing import Any

from ldata.common.errors import BadRow
from ldata.sources.columns import column_override, list_columns, plain_column_name
from ldata.sources.fields import Row, as_list, as_number, as_text

SAMPLE_OPENING = " In this row, "  # what follows it in a message differs from row to row

_QUESTION_WORDS = "quer|quest|prompt|instruct|title"
_ANSWER_WORDS = "answer|respon|reply|summar|abstract|chosen|solution|output|target|reference"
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
_LIST_FIELDS = ("output", "reference", "pos")
_WHOLE_TEXTS = ("text", "document")
_METADATA = (
    "id|idx|url|date|time|label|class|category|topic|section|tags?|types?|lang|language|author|user|rejected|negative"
)
_METADATA_COLUMN = re.compile(rf"(^|_)({_METADATA})(_|$)")
_NUMBER_OR_SENTENCE = re.compile(r"^\d+$|( \S+){3}")
_TWO_WORDS = re.compile(r"[^\W\d_]\S*\s+\S*[^\W_]|[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]{2}")  # or without spaces
_ID = re.compile(r"[!-~]*[\d_/][!-~]*")


def is_prose(text: str) -> bool:
    """Returns whether a text has several words, as no id, number, date or URL has."""
    return bool(_TWO_WORDS.search(text[:1000]))


def is_id(text: str) -> bool:
    """Returns whether a text looks like an id, a number or a path."""
    return len(text) < 300 and (bool(_ID.fullmatch(text.strip())) or as_number(text) is not None)


def sample_of(text: str) -> str:
    """Returns the start and the end of a value, in quotes."""
    shortener = reprlib.Repr()
    shortener.maxstring = 60
    return shortener.repr(text)


def has_no_header(row: Row) -> bool:
    """Returns whether a row's column names look like the cells of another row."""
    return any(_NUMBER_OR_SENTENCE.search(str(column)) for column in row)


def unknown_shape(row: Row, needs: str, fields: Mapping[str, str | None]) -> BadRow:
    """Returns the error for a row that lacks a field. Its message suggests which columns to map, if any hold a text.

    Args:
        row: The row as it was read.
        needs: The words that complete "A row needs ...".
        fields: The fields that a row needs, each with its column, or with None if it is missing. At least one is.
    """
    texts = {column: _text_in(value) for column, value in row.items() if column not in fields.values()}
    texts = {column: text for column, text in texts.items() if text.strip()}
    missing = [field for field, column in fields.items() if column is None]
    message = (
        f"field {missing[0]!r} is missing, and the columns {list_columns(list(row))} are no known shape. "
        f"A row needs {needs}."
    )
    if has_no_header(row):
        message += (
            " If it is a table without a header, set data.source.column_names, or for one file "
            "data.source.files.NAME.column_names."
        )
    lists = [column for column in texts if len(as_list(row[column])) > 1]
    guesses = _guess_columns(texts, lists, missing)
    if len(guesses) < len(missing):
        unmatched = next(field for field in missing if field not in guesses)
        message += f" No column looks like its {unmatched}; if one is, set data.source.columns.{unmatched}=COLUMN."
    else:
        overrides = [_override(field, guesses[field], texts) for field in missing if field in guesses]
        samples = [f"{column} is {sample_of(texts[column])}" for column in guesses.values()]
        message += f" Name yours, as in {' '.join(overrides)}.{SAMPLE_OPENING}{', and '.join(samples)}."
    return BadRow(message, f"missing_{missing[0]}")


def _guess_columns(texts: Mapping[str, str], lists: list[str], missing: list[str]) -> dict[str, str]:
    """Returns the column that each missing field most likely is. A field that no column suits is left out.

    Args:
        lists: The columns with several texts. Only their names can say that all of those suit a field.
    """
    guesses: dict[str, str] = {}
    longest_first = sorted(texts, key=lambda column: -len(texts[column]))
    # Columns whose names fit are given out first, so that no other field takes them.
    for field in missing:
        columns = longest_first if field in _WHOLE_TEXTS else sorted(texts, key=_is_title)
        fitting = [column for column in columns if _fits(field, column, texts[column])]
        if unused := [column for column in fitting if column not in guesses.values()]:
            guesses[field] = unused[0]

    # The longest of the other texts go to the other fields, in the order of the row.
    other_fields = [field for field in missing if field not in guesses]
    spare = [column for column in longest_first if column not in guesses.values() and not _is_metadata(column)]
    spare = [column for column in spare if is_prose(texts[column]) and column not in lists][: len(other_fields)]
    if not set(other_fields) & set(_WHOLE_TEXTS):
        spare.sort(key=list(texts).index)
    return guesses | dict(zip(other_fields, spare, strict=False))


def _fits(field: str, column: str, text: str) -> bool:
    name = plain_column_name(column)
    if field not in _LIKELY_COLUMNS:  # a recipe's own, which need not be a text
        return field in name
    if _is_metadata(column) or not re.search(_LIKELY_COLUMNS[field], name):
        return False
    may_be_one_word = field not in _WHOLE_TEXTS and re.search(f"{_ANSWER_WORDS}|{_QUESTION_WORDS}", name)
    return not is_id(text) if may_be_one_word else is_prose(text)


def _override(field: str, column: str, texts: Mapping[str, str]) -> str:
    """Returns the argument that maps a field to a column, or to all of `summary1`, `summary2` and so on."""
    stem = re.sub(r"\d+$", "", str(column))
    numbered = [name for name in texts if re.fullmatch(rf"{re.escape(stem)}\d+", str(name))]
    if field in _LIST_FIELDS and len(numbered) > 1 and re.search(_ANSWER_WORDS, plain_column_name(stem)):
        return column_override(field, numbered)
    return column_override(field, column)


def _text_in(value: Any) -> str:
    """Returns a value as text, or the first item of a list of texts. Anything else gives ""."""
    items = as_list(value)
    return (as_text(items[0]) or "") if items else ""


def _is_title(column: str) -> bool:
    return "title" in plain_column_name(column)


def _is_metadata(column: str) -> bool:
    return bool(_METADATA_COLUMN.search(plain_column_name(column)))
