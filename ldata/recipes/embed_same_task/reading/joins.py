"""Rows of ids, such as BEIR's qrels, joined to the texts that they stand for."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from ldata import BadRow, UnwantedRow, UserError
from ldata.recipes.embed_same_task.reading.shapes import (
    are_ids,
    is_negative,
    possible_score,
    score_columns,
    shape_of,
    titled,
    verdict,
)
from ldata.sources import (
    Advance,
    ColumnMap,
    DerivedInput,
    Input,
    NumberedRows,
    Part,
    Row,
    choose_column,
    column_override,
    converted,
    fields,
    unreported,
)

JOINED = "__joined__"  # in a row whose texts were looked up

_QUERY_IDS = ("query_id", "qid", "q_id", "question_id")
_JUDGED_IDS = ("corpus_id", "doc_id", "docid", "pid", "passage_id", "doc_ids")
_POSITIVE_IDS = ("positive_id", "positive_ids", "pos_id", "pos_ids", "positive_document_ids")
_NEGATIVE_IDS = ("negative_id", "negative_ids", "neg_id", "neg_ids", "negative_document_ids", "neg", "negative")
_STATED = (*_POSITIVE_IDS, "pos", "positive")
_OWN_IDS = ("_id", "id", *_QUERY_IDS, *_JUDGED_IDS[:-1])
_OWN_TEXTS = ("text", "contents", "query", "question", "passage")
KNOWN_COLUMNS = (*_OWN_IDS, *_OWN_TEXTS, *_JUDGED_IDS, *_POSITIVE_IDS, *_NEGATIVE_IDS)

_ROLES = {"corpus": re.compile("corpus|collection|passages|documents", re.I), "queries": re.compile("queries", re.I)}
_QRELS = re.compile(r"[/_.-]qrels(?=$|[/_.-])", re.IGNORECASE)


class _Ids(NamedTuple):
    query: str | None  # None where the row has the query's text
    pos: list[str]
    neg: list[str]
    row: Row
    grades: list[float]  # of `pos`


def holds_ids(row: Row) -> bool:
    shape = shape_of(row)
    if shape.query is None and _first(row, _QUERY_IDS):
        return bool(_first(row, (*_JUDGED_IDS, *_POSITIVE_IDS, "pos")))
    if shape.query is not None and shape.pos in _STATED:
        values = [str(value) for name in (shape.pos, *shape.neg) for value in fields.as_list(row[name])]
        return bool(values) and are_ids("", values) and not are_ids("", [str(row[shape.query])] * 2)
    return shape.query is not None and shape.pos is None and bool(_first(row, _POSITIVE_IDS))


def role_of(item: Input, row: Row) -> str | None:
    """ "corpus" or "queries" for an input that gives the texts of ids."""
    if not (_first(row, _OWN_IDS) and _first(row, _OWN_TEXTS)):
        return None
    names = PurePosixPath(item.full_name).parts[:-3:-1]
    return next((role for name in names for role, word in _ROLES.items() if word.search(name)), None)


def join(
    item: Input, tables: Sequence[tuple[Input, str]], positive_score: float | None, text: str | None
) -> "JoinedIds | None":
    """With the tables that are nearest to it; None if there is no corpus."""
    corpus, queries = (_nearest(item, [table for table, own in tables if own == role]) for role in _ROLES)
    if not corpus:
        return None
    *_, last = (None, *_QRELS.finditer(item.full_name))
    name = item.full_name[: last.start()] + item.full_name[last.end() :] if last else item.full_name
    return JoinedIds.of(
        item,
        full_name=name,
        others=(*corpus, *queries),
        corpora=len(corpus),
        positive_score=positive_score,
        text_column=text,
        stated_split=item.split,
    )


@dataclass(frozen=True, kw_only=True)
class JoinedIds(DerivedInput):
    """The judgements of a query make one row, with the number of its first. Only texts that rows name are held.

    `others` are `corpora` inputs of passages, and then those of queries.
    """

    form = "joined ids"

    corpora: int
    text_column: str | None  # of the corpus
    positive_score: float | None

    @property
    def description(self) -> str:
        names = (PurePosixPath(item.origin).name for item in self.others)
        return f"{self.inner.description} of ids, joined to {', '.join(dict.fromkeys(names))}"

    def mapped_rows(self, part: Part, advance: Advance, columns: ColumnMap) -> NumberedRows:
        columns.seen.update(filter(None, [self.text_column]))
        query_ids, passage_ids = set[str | None](), set[str]()
        for _, ids in self._ids(columns):
            if isinstance(ids, _Ids):
                query_ids.add(ids.query)
                passage_ids.update(ids.pos, ids.neg)
        passages, queries = (
            _texts(self.others[: self.corpora], passage_ids, self.text_column),
            _texts(self.others[self.corpora :], query_ids),
        )
        for number, ids in self._ids(columns, advance):
            yield number, ids if isinstance(ids, BadRow) else _with_texts(ids, queries, passages)

    def corpus(self) -> dict[str, str]:
        """All passages, by id."""
        return _texts(self.others[: self.corpora], None, self.text_column)

    def judgements(self, columns: ColumnMap) -> tuple[dict[str, str], Iterator[tuple[int, Any]]]:
        """The corpus; and for each row its query's text with the grades of its positives by id, or what is wrong."""
        corpus, queries = self.corpus(), _texts(self.others[self.corpora :], None)

        def judged(ids: _Ids | BadRow) -> Any:
            if isinstance(ids, BadRow) or isinstance(row := _with_texts(ids, queries, corpus), BadRow):
                return ids if isinstance(ids, BadRow) else row
            return row[shape_of(row).query or "query"], dict(zip(ids.pos, ids.grades, strict=True))

        return corpus, ((number, judged(ids)) for number, ids in self._ids(columns))

    def _ids(self, columns: ColumnMap, advance: Advance = unreported) -> Iterator[tuple[int, _Ids | BadRow]]:
        judged: dict[str | None, tuple[int, _Ids]] = {}
        for number, ids in converted(self.inner.all_rows(columns, advance), self._ids_of):
            if isinstance(ids, BadRow) or ids.query is None or _first(ids.row, _STATED):
                yield number, ids
            elif (first := judged.setdefault(ids.query, (number, ids))[1]) is not ids:
                first.pos.extend(ids.pos)
                first.neg.extend(ids.neg)
                first.grades.extend(ids.grades)
        yield from judged.values()

    def _ids_of(self, row: Row) -> _Ids:
        query = None if shape_of(row).query else fields.text(row, _first(row, _QUERY_IDS) or "query_id").strip()
        if stated := _first(row, _STATED):
            negatives = fields.structured(row.get(column := _first(row, _NEGATIVE_IDS) or "neg"))
            lists = negatives.values() if isinstance(negatives, dict) else [negatives]  # by the system that mined them
            neg = [each for ids in lists for each in _id_list(ids, column)]
            pos = _id_list(row[stated], stated) * (verdict(row.get("label")) not in (0, -math.inf))
            return _Ids(query, pos, neg, row, [1.0] * len(pos))
        column, relevance = _first(row, _JUDGED_IDS) or "doc_id", next(iter(score_columns(row)), None)
        if relevance is None and (name := possible_score(row, (*_QUERY_IDS, column))):
            raise BadRow(
                f"its {name!r} may be a grade. Set {column_override('score', name)}, or "
                f"data.source.columns.{name}=null.",
                "ambiguous_columns",
            )
        ids = _id_list(fields.as_list(row.get(column)), column)
        scores = fields.optional_numbers(row, relevance) if relevance else [1.0] * (len(ids) == 1)
        if len(scores) != len(ids) or not ids:
            raise BadRow(
                f"field {column!r} has {len(ids)} ids, with {len(scores)} labels. Give one for each.",
                "wrong_score_count",
            )
        if self.positive_score is None and not all(score.is_integer() for score in scores):
            raise BadRow(f"field {relevance!r} holds no whole grade. Set data.positive_score.", "unknown_scale")
        least, pairs = 1 if self.positive_score is None else self.positive_score, list(zip(ids, scores, strict=True))
        neg = [each for each, score in pairs if is_negative(score, least)]
        grades = {each: score if score > 0 else 1.0 for each, score in pairs if score >= least}
        return _Ids(query, list(grades), neg, row, list(grades.values()))

    def settings(self) -> Any:
        return [self.corpora, self.positive_score]


def passage_of(row: Row) -> str:
    if (column := choose_column(row, "text", *zip(_OWN_TEXTS, strict=True))) is None:
        raise BadRow(f"it has none of the columns {', '.join(_OWN_TEXTS)}. Call its text so.", "missing_text")
    return titled({"title": row.get("title"), "text": row[column]})


def _with_texts(ids: _Ids, queries: dict[str, str], passages: dict[str, str]) -> Row | BadRow:
    if not ids.pos:
        return UnwantedRow("none of its passages is a positive.", "low_score")
    if ids.query is not None and ids.query not in queries:
        return BadRow(f"no file of queries beside it has a text for {ids.query!r}. Add one.", "unknown_id")
    if missing := [each for each in ids.pos + ids.neg if each not in passages]:
        return BadRow(f"the corpus has no text for {missing[0]!r}. Add one, or remove the id.", "unknown_id")
    pos = dict.fromkeys(ids.pos)
    texts = {
        "pos": [passages[each] for each in pos],
        "neg": [passages[each] for each in dict.fromkeys(ids.neg) if each not in pos],
    }
    own = {name: value for name, value in ids.row.items() if name not in (*_STATED, *_NEGATIVE_IDS)}
    return own | texts | {JOINED: True} | ({} if ids.query is None else {"query": queries[ids.query]})


def _texts(tables: Sequence[Input], wanted: Collection[str | None] | None, column: str | None = None) -> dict[str, str]:
    texts: dict[str, str] = {}
    for table in tables:
        for number, row in table.all_rows(ColumnMap({"text": column} if column else {}, (*KNOWN_COLUMNS, "title"))):
            try:
                if isinstance(row, BadRow):
                    raise row
                own = fields.text(row, _first(row, _OWN_IDS) or "id").strip()
                if wanted is None or own in wanted:
                    text = passage_of(row)
                    if text and texts.setdefault(own, text) != text:
                        raise BadRow(f"the id {own!r} has another text already. Give each text an id of its own.")
            except BadRow as fault:  # not a row to skip, since the rows that are counted are those of the ids
                raise UserError(f"{table.place(number)}: {fault}") from None
    return texts


def _nearest(item: Input, tables: Sequence[Input]) -> list[Input]:
    def home(table: Input) -> PurePosixPath:
        folder = PurePosixPath(table.full_name).parent
        is_its_own = not own.is_relative_to(folder) and any(word.search(folder.name) for word in _ROLES.values())
        return folder.parent if is_its_own else folder

    own = PurePosixPath(item.full_name)
    above = [table for table in tables if own.is_relative_to(home(table))]
    deepest = max((len(home(table).parts) for table in above), default=0)
    near = [table for table in above if len(home(table).parts) == deepest]
    return [table for table in near if table.split in (None, item.split)] or near


def _id_list(value: Any, column: str) -> list[str]:
    return [each.strip() for each in fields.optional_texts({column: fields.as_list(value)}, column)]


def _first(row: Row, names: Sequence[str]) -> str | None:
    return next((name for name in names if name in row), None)
