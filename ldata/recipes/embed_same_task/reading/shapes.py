"""The shapes of embedder data that can be read row by row, each as query, pos and neg."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from ldata import BadRow, UnwantedRow
from ldata.sources import (
    Row,
    choose_column,
    column_override,
    fields,
    list_columns,
    mapped_fields,
    plain_column_name,
    unknown_shape,
)

JUDGED = "__judged__"  # in a row whose score has been found to be a positive's

_QUERIES = (
    ("query",),
    ("anchor",),
    ("question", "sent0", "sentence1", "sentence_1", "text1", "question1", "premise", "column_1"),
    ("hypothesis", "title"),
)
_STATED_POSITIVES = ("positive", "positives", "positive_passages", "positive_ctxs", "entailment", "sent1")
_ANSWERS = ("answer", "response")
_LISTS = ("documents", "docs", "passages")
_SECOND_TEXTS = (
    *("document", "answer", "response", "context", "passage", "body"),
    *("sentence2", "sentence_2", "text2", "question2", "column_2", *_LISTS),
)
_POSITIVES = (("pos",), _STATED_POSITIVES, _SECOND_TEXTS, ("hypothesis",))
# Hard ones first.
_NEGATIVES = (
    *("hard_negative_ctxs", "hard_neg", "hard_negative", "hard_negatives"),
    *("negative", "negatives", "negative_passages", "negative_ctxs", "contradiction"),
)
_NUMBERED_NEGATIVE = re.compile(r"(negative|neg|column)_?(\d+)")
_SCORES = (
    *("label", "gold_label", "is_duplicate", "labels", "score", "scores"),
    *("relevance", "rel", "grade", "similarity", "similarity_score", "relatedness_score"),
)
_WORDS = {
    **dict.fromkeys(("true", "yes", "entailment", "duplicate", "equivalent", "paraphrase"), math.inf),
    **dict.fromkeys(("relevant", "positive", "pos", "match", "similar"), math.inf),
    **dict.fromkeys(("false", "no", "contradiction", "not_entailment", "not_duplicate", "not_equivalent"), -math.inf),
    **dict.fromkeys(
        ("not_paraphrase", "irrelevant", "not_relevant", "negative", "neg", "no_match", "not_similar"), -math.inf
    ),
    **dict.fromkeys(("neutral", "_"), math.nan),  # SNLI has "-" where its annotators did not agree
}
_PASSAGE_IDS = re.compile(r"(pos|positive|positive_document|doc|corpus|passage|p)_?ids?")
_ID = re.compile(r"[A-Za-z]{0,8}[-_]?\d+|[0-9a-f-]{24,40}")
_LONG_ID = re.compile(r"[A-Za-z]{1,8}[-_]?\d{5,}|\d{6,}|[0-9a-f-]{24,40}")
_NO_SCORE = re.compile(r"(^|_)(\w?id|idx|index|year|date|time\w*|count|length|size|unnamed:|impossible)(_|$)|^$")
KNOWN_COLUMNS = (*chain(*_QUERIES, *_POSITIVES), *_NEGATIVES, *_SCORES)


class Shape(NamedTuple):
    """The columns of a row's parts. `score` says how well the two texts match, or each of a list of them."""

    query: str | None
    pos: str | None
    neg: list[str]
    score: str | None
    states_positive: bool  # by its column's name

    def __str__(self) -> str:
        if (self.query, self.pos) == ("query", "pos") and self.neg in ([], ["neg"]) and not self.score:
            return "query, pos and neg"
        negatives = f", negatives in {', '.join(self.neg if len(self.neg) < 4 else [self.neg[0], '...', self.neg[-1]])}"
        parts = f"queries in {self.query}, positives in {self.pos}{negatives * bool(self.neg)}"
        return parts + f", judged by {self.score}" * bool(self.score)


def shape_of(row: Row) -> Shape:
    mapped = mapped_fields(row)
    if type(row.get("pos")) is list and "query" in row and "neg" in row and not mapped:
        return Shape("query", "pos", ["neg"], None, True)
    query = choose_column(row, "query", *_QUERIES)
    pos = choose_column({name: row[name] for name in row if name != query}, "pos", *_POSITIVES)
    states_positive = plain_column_name(mapped.get("pos", pos)) in ("pos", *_STATED_POSITIVES)
    neg = ["neg"] if "neg" in row else _negative_columns(row)
    if "column_3" in row and verdict(row["column_3"]) is not None:
        return Shape(query, pos, ["neg"] * ("neg" in row), "column_3", False)
    if pos is None or neg:
        return Shape(query, pos, neg, None, states_positive)
    found = [name for name in score_columns(row) if _is_list(row[name]) == _is_list(row[pos])]
    if states_positive and _is_list(row[pos]):
        found = [name for name in found if "label" in name]  # scores of positives are a teacher's
    elif states_positive:  # a word such as a topic is then just another column
        found = [name for name in found if fields.is_absent(row[name]) or verdict(row[name]) is not None]
    filled = (name for name in found if not fields.is_absent(row[name]))
    return Shape(query, pos, neg, next(filled, next(iter(found), None)), states_positive)


def score_columns(row: Row) -> list[str]:
    """The likeliest first; or the one that the user named."""
    return [name for name in ("score", "label") if name in mapped_fields(row)] or [
        name for name in _SCORES if name in row
    ]


def possible_score(row: Row, taken: Collection[object]) -> str | None:
    """A column of an unknown name that might judge the row."""
    free = (name for name in row if name not in taken and not _NO_SCORE.search(plain_column_name(name)))
    return next((name for name in free if verdict(row[name]) is not None), None)


def is_negative(score: float, least: float) -> bool:
    """Clearly no match, where a match has at least `least`. What lies between is neither."""
    return score < min(least, least / 2)


def are_ids(query: str, passages: Sequence[str]) -> bool:
    """One short number may be an answer, unless its query is one too."""
    is_telling = len(passages) > 1 or _ID.fullmatch(query) or _LONG_ID.fullmatch(passages[0])
    return bool(is_telling) and all(map(_ID.fullmatch, passages))


def as_query_pos_neg(row: Row, positive_score: float | None) -> Row:
    shape = shape_of(row)
    if shape.query is None or shape.pos is None:
        texts = [value for value in row.values() if isinstance(value, str) and not _ID.fullmatch(value)]
        if len(texts) < 2 and any(name == "qid" or _PASSAGE_IDS.fullmatch(plain_column_name(name)) for name in row):
            raise ids_without_texts(row)
        raise unknown_shape(
            row, "a query and a positive, or a text and a label", {"query": shape.query, "pos": shape.pos}
        )
    if row.get("is_impossible") is True:
        raise UnwantedRow("its paragraph is marked as not answering it.", "unanswerable")
    query, pos = fields.text(row, shape.query), fields.texts({shape.pos: passages(row[shape.pos])}, shape.pos)
    neg = [text for name in shape.neg for text in fields.optional_texts({name: passages(row[name])}, name)]
    if shape.pos not in _ANSWERS and are_ids(query, pos + neg):
        raise ids_without_texts(row)
    own: Row = {"query": query, "pos": pos, "neg": neg}
    needs_label = neg and not shape.states_positive and JUDGED not in row
    if needs_label and any(verdict(row[name]) in (0, -math.inf) for name in score_columns(row)):
        raise UnwantedRow("it is labelled as no match.", "low_score")
    if _is_list(row[shape.pos]) and (shape.score or shape.pos in _SECOND_TEXTS):
        own |= _labelled_list(row, shape, pos, positive_score)
    elif shape.score and JUDGED not in row and not fields.is_absent(row[shape.score]):
        raise BadRow(
            f"it has a {shape.score!r}, and its file is not read as scored pairs, which takes one in the first row and "
            f"no subclass. Give them a file of their own, or set data.source.columns.{shape.score}=null.",
            "unexpected_score",
        )
    elif neg and shape.pos != "pos" and _is_list(row.get("scores")) and "pos_scores" not in row:
        scores = fields.optional_numbers(row, "scores")  # sentence-transformers': the positive's, then the negatives'
        own |= {"pos_scores": scores[: len(pos)], "neg_scores": scores[len(pos) :]}
    return row | own


def verdict(value: Any) -> float | None:
    """A score; or for a word, infinity for a match, its negative for none, and NaN for neither."""
    number = fields.as_number(value)
    return (
        _WORDS.get(plain_column_name(str(value)[:99])) if number is None and isinstance(value, str | bool) else number
    )


def passages(value: Any) -> Any:
    """With each `{title, text}` as one text."""
    items = [parsed] if isinstance(parsed := fields.structured(value), dict) else parsed
    if not isinstance(items, list | tuple) or not any(isinstance(item, dict) for item in items):
        return value
    return [titled(item) if isinstance(item, dict) and "text" in item else item for item in items]


def titled(passage: Mapping[str, Any]) -> str:
    parts = (fields.optional_text(dict(passage), name) for name in ("title", "text"))
    return " ".join(filter(None, parts))


def ids_without_texts(row: Row) -> BadRow:
    return BadRow(
        f"the columns {list_columns(list(row))} hold ids, not texts. Point data.source.path at the folder that "
        "also has "
        "their corpus and queries, in files with those words in their names and the columns id and text. If "
        "they are texts, call the positives' column `answer`.",
        "bare_ids",
    )


def _is_list(value: Any) -> bool:
    return isinstance(fields.structured(value), list | tuple)


def _negative_columns(row: Row) -> list[str]:
    matches = ((_NUMBERED_NEGATIVE.fullmatch(plain_column_name(name)), name) for name in row)
    numbered = [
        (int(match[2]), name) for match, name in matches if match and (match[1] != "column" or int(match[2]) > 2)
    ]
    return [name for name in _NEGATIVES if name in row] + [name for _, name in sorted(numbered)]


def _labelled_list(row: Row, shape: Shape, texts: Sequence[str], positive_score: float | None) -> Row:
    if shape.score is None:
        if len(texts) == 1 or shape.pos in _ANSWERS:
            return {}
        raise BadRow(
            f"field {shape.pos!r} is a list, and no list of labels says which of it are positives. If all are, set "
            f"{column_override('pos', str(shape.pos))}.",
            "ambiguous_columns",
        )
    labels = [float(label) if isinstance(label, bool) else label for label in fields.as_list(row[shape.score])]
    scores = fields.optional_numbers({shape.score: labels}, shape.score)
    if len(scores) != len(texts):
        raise BadRow(
            f"field {shape.score!r} has {len(scores)} values for {len(texts)} texts. Give one for each.",
            "wrong_score_count",
        )
    if positive_score is None and not set(scores) <= {0, 1}:
        raise BadRow(
            f"field {shape.score!r} holds more than 0 and 1. Set data.positive_score to the least score of a positive.",
            "unknown_scale",
        )
    least, judged = 1 if positive_score is None else positive_score, list(zip(texts, scores, strict=True))
    if not (pos := [text for text, score in judged if score >= least]):
        raise UnwantedRow("none of its texts is a positive.", "low_score")
    return {"pos": pos, "neg": [text for text, score in judged if is_negative(score, least)]}
