"""A text with its summaries, as read from a row."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

from ldata import BadRow
from ldata.recipes.summarize import news
from ldata.recipes.summarize.options import DOCUMENT, REFERENCE, QueryOptions, ResponseOptions
from ldata.sources import (
    Row,
    choose_column,
    fields,
    list_columns,
    mapped_fields,
    plain_column_name,
    unknown_shape,
)

_DOCUMENTS = (
    (DOCUMENT,),
    ("article", "post", "dialogue", "report", "input_text", "prompt"),
    ("input", "text", "body", "content", "description"),
    ("source",),  # which more often says where a row is from
)
_REFERENCES = (REFERENCE, "summary", "highlights", "target", "summary_text", "tldr", "output", "completion", "abstract")
KNOWN_COLUMNS = (*chain(*_DOCUMENTS), *_REFERENCES)
_CUE = "TL;DR:"


@dataclass(frozen=True)
class SummaryRecord:
    """
    Attributes:
        values: The text of each field that a template names, the reference aside.
        extra_fields: The raw row without its reference.
    """

    values: dict[str, str]
    references: list[str]
    extra_fields: dict[str, Any]


@dataclass(frozen=True)
class RowReader:
    query: QueryOptions
    response: ResponseOptions
    news: str | None

    def read(self, row: Row) -> SummaryRecord:
        row = self._without_story(row)
        columns = self._columns(row)
        values = {name: self._value(row, name, column) for name, column in columns.items() if name != REFERENCE}
        references = self._references(row, columns[REFERENCE])
        if columns.get(DOCUMENT) == "prompt" and columns[REFERENCE] == "completion":  # formatted already
            values[DOCUMENT] = values[DOCUMENT].rstrip().removesuffix(_CUE).rstrip()
            references = [text.strip() for text in references]
        spellings = (columns[REFERENCE], plain_column_name(mapped_fields(row).get(REFERENCE)))
        extra = {name: value for name, value in row.items() if plain_column_name(name) not in spellings}
        return SummaryRecord(values, references, extra)

    def describe(self, row: Row) -> str:
        columns = self._columns(self._without_story(row))
        return ", ".join(name if name == column else f"{name} in {column}" for name, column in columns.items())

    def _without_story(self, row: Row) -> Row:
        if not (self.news and isinstance(story := row.get("text"), str) and news.HIGHLIGHT in story):
            return row
        article, highlights = news.split_story(story)
        return {name: row[name] for name in row if name != "text"} | {"article": article, "highlights": highlights}

    def _columns(self, row: Row) -> dict[str, str]:
        """The column that holds each field."""
        named = {name: name for name in (*self.query.fields, *self.response.fields)}
        free = {name: value for name, value in row.items() if name not in named or name in (DOCUMENT, REFERENCE)}
        found = {DOCUMENT: choose_column(free, DOCUMENT, *_DOCUMENTS)} if DOCUMENT in named else {}
        found[REFERENCE] = choose_column(free, REFERENCE, *zip(_REFERENCES, strict=True))
        for name in named:
            if name not in found and name not in row:
                option = "query.format_str" if name in self.query.fields else "response.ref_format_str"
                raise BadRow(
                    f"data.{option} names {{{name}}}, and the row has only {list_columns(list(row))}. "
                    "Change the template, "
                    f"or name the column that holds it with data.source.columns.{name}=COLUMN.",
                    f"missing_{name}",
                )
        if None in found.values():
            raise unknown_shape(row, "a document and its summary", found)
        return named | {name: str(column) for name, column in found.items()}

    def _value(self, row: Row, name: str, column: str) -> str:
        text = fields.joined(row, column)
        if self.news and name == self.query.cut_field:
            text = news.clean_article(text)
        if name == self.query.cut_field:
            fields.text({column: text}, column)
        return text.removeprefix("r/") if f"r/{{{name}}}" in self.query.format_str else text

    def _references(self, row: Row, column: str) -> list[str]:
        texts = fields.texts(row, column)
        if self.news and row[column] is row.get("highlights"):
            return [fields.text({column: news.join_highlights(texts, self.news)}, column)]
        return [fields.joined(row, column)] if self.response.list_is == "sentences" else texts
