"""A text with its summaries, as read from a row."""

import reprlib
from dataclasses import dataclass
from typing import Any

from ldata.errors import BadRow
from ldata.recipes.summarize import news
from ldata.recipes.summarize.options import DOCUMENT, REFERENCE, QueryOptions, ResponseOptions
from ldata.sources import fields
from ldata.sources.inputs import Row

# The columns that may hold each, likeliest first.
_DOCUMENTS = (DOCUMENT, "article", "post", "dialogue", "report", "source", "input_text", "input", "prompt")
_VAGUE_DOCUMENTS = ("text", "body", "content", "description")
_REFERENCES = (
    *(REFERENCE, "summary", "highlights", "target", "summary_text", "tldr", "output", "completion", "abstract"),
)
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
        if self.news and isinstance(story := row.get("text"), str) and news.HIGHLIGHT in story:
            article, highlights = news.split_story(story)
            row = {name: row[name] for name in row if name != "text"} | {"article": article, "highlights": highlights}
        columns = self.columns(row)
        values = {name: self._value(row, name, column) for name, column in columns.items() if name != REFERENCE}
        references = self._references(row, columns[REFERENCE])
        if columns.get(DOCUMENT) == "prompt" and columns[REFERENCE] == "completion":  # formatted already
            values[DOCUMENT] = values[DOCUMENT].rstrip().removesuffix(_CUE).rstrip()
            references = [text.strip() for text in references]
        extra = {name: value for name, value in row.items() if name != columns[REFERENCE]}
        return SummaryRecord(values, references, extra)

    def columns(self, row: Row) -> dict[str, str]:
        """The column that holds each field."""
        named = {name: name for name in (*self.query.fields, *self.response.fields)}
        named[REFERENCE] = _first(row, REFERENCE, [name for name in _REFERENCES if name not in self.query.fields])
        if DOCUMENT in named:
            named[DOCUMENT] = self._document_column(row)
        for name, column in named.items():
            if column not in row:
                option = "query.format_str" if name in self.query.fields else "response.ref_format_str"
                raise BadRow(
                    f"data.{option} names {{{name}}}, and the row has only {reprlib.repr(list(row))}. Change the "
                    f"template, or name the column that holds it with data.source.columns.{name}=COLUMN.",
                    f"missing_{name}",
                )
        return named

    def _document_column(self, row: Row) -> str:
        taken = set(self.query.fields) - {DOCUMENT}
        for names in (_DOCUMENTS, _VAGUE_DOCUMENTS):
            found = [name for name in names if name in row and name not in taken]
            filled = [name for name in found if row[name] is not None] or found[:1]
            if len(filled) > 1 and DOCUMENT not in filled:
                raise BadRow(
                    f"the columns {filled} could each be the document. Choose one, as in "
                    f"data.source.columns.document={filled[0]}.",
                    "ambiguous_columns",
                )
            if filled:
                return filled[0]
        return DOCUMENT

    def _value(self, row: Row, name: str, column: str) -> str:
        if isinstance(row[column], list | tuple):
            text = " ".join(fields.sentences(row, column))
        else:
            text = fields.string(row, column)
        if self.news and name == self.query.cut_field:
            text = news.clean_article(text)
        if name == self.query.cut_field:
            fields.text({column: text}, column)
        return text.removeprefix("r/") if f"r/{{{name}}}" in self.query.format_str else text

    def _references(self, row: Row, column: str) -> list[str]:
        texts = fields.texts(row, column)
        if self.news and row[column] is row.get("highlights"):
            return [fields.text({column: news.join_highlights(texts, self.news)}, column)]
        return [" ".join(fields.sentences(row, column))] if self.response.list_is == "sentences" else texts


def _first(row: Row, field: str, names: list[str]) -> str:
    found = [name for name in names if name in row]
    return next((name for name in found if row[name] is not None), found[0] if found else field)
