"""Pairs with a score or a label. What counts as a match depends on the scale of the whole task."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from ldata import BadRow, UnwantedRow, UserError
from ldata.recipes.embed_same_task.reading.shapes import JUDGED, Shape, is_negative, passages, shape_of, verdict
from ldata.sources import (
    Advance,
    ColumnMap,
    DerivedInput,
    Input,
    NumberedRows,
    Part,
    Row,
    converted,
    fields,
    mapped_fields,
    unreported,
)

_MATCHING_SHARE = 0.8  # of a scale's top: STS's 4 of 5, "mostly equivalent"


class _Pair(NamedTuple):
    row: Row
    query: str
    passage: str
    column: str | None
    score: float


@dataclass(frozen=True, kw_only=True)
class ScoredPairs(DerivedInput):
    """A pair that matches is a row. One below half that score is a negative for the rows of its query.

    `others` are the task's other splits.
    """

    form = "scored pairs"

    positive_score: float | None

    def mapped_rows(self, part: Part, advance: Advance, columns: ColumnMap) -> NumberedRows:
        least = self._usual_score(columns) if self.positive_score is None else self.positive_score
        negatives: dict[str, dict[str, None]] = defaultdict(dict)
        for _, pair in _pairs(self.inner, columns):
            if isinstance(pair, _Pair) and is_negative(pair.score, least):
                negatives[pair.query][pair.passage] = None
        matched = set()
        for _, pair in _pairs(self.inner, columns):
            if isinstance(pair, _Pair) and pair.score >= least and pair.query in negatives:
                negatives[pair.query].pop(pair.passage, None)
                matched.add(pair.query)

        for number, pair in _pairs(self.inner, columns, advance):
            if isinstance(pair, BadRow):
                yield number, pair
            elif pair.score >= least:
                yield number, pair.row | {JUDGED: (pair.column, least), "neg": list(negatives.get(pair.query, ()))}
            elif pair.query in matched and pair.passage in negatives[pair.query]:
                yield number, UnwantedRow("it is no match, and serves as a negative of its query.", "used_as_negative")
            else:
                yield number, UnwantedRow(f"its {pair.column} is no match's, which starts at {least:g}.", "low_score")

    def pairs(self, columns: ColumnMap) -> Iterator[tuple[int, _Pair | BadRow]]:
        """All of them, with their scores."""
        return _pairs(self.inner, columns)

    def _usual_score(self, columns: ColumnMap) -> float:
        low, high, is_whole, column = math.inf, -math.inf, True, ""
        for item in (self.inner, *self.others):
            for _, pair in _pairs(item, columns):
                if isinstance(pair, _Pair) and math.isfinite(pair.score):
                    low, high, column = min(low, pair.score), max(high, pair.score), str(pair.column)
                    is_whole = is_whole and pair.score.is_integer()
        if low >= -1 and high <= 1:
            return 1 if is_whole else _MATCHING_SHARE
        if low >= 0 and 4 <= high <= 5 and not (is_whole and "label" in column):  # those may be classes
            return 5 * _MATCHING_SHARE
        raise UserError(
            f"{self.origin}: its column {column!r} runs from {low:g} to {high:g}, which is no scale that ldata knows. "
            f"Set data.positive_score to the least score of a match; or, if every pair is one, ignore the column with "
            f"data.source.columns.{column}=null."
        )

    def settings(self) -> Any:
        return self.positive_score


def _pairs(item: Input, columns: ColumnMap, advance: Advance = unreported) -> Iterator[tuple[int, _Pair | BadRow]]:
    names = cache(item.class_names)
    return converted(item.all_rows(columns, advance), lambda row: _pair(row, shape_of(row), names))


def _pair(row: Row, shape: Shape, class_names: Callable[[str], Sequence[str]]) -> _Pair:
    if shape.query is None or shape.pos is None or shape.neg:
        raise BadRow("it is no scored pair, as the first row of its file is. Give it a file of its own.", "not_a_pair")
    passage = fields.texts({shape.pos: passages(row[shape.pos])}, shape.pos)[0]
    value = row[shape.score] if shape.score else None
    if isinstance(value, int) and (names := class_names(mapped_fields(row).get(str(shape.score), str(shape.score)))):
        value = names[value] if 0 <= value < len(names) else "neutral"
    score = math.inf if fields.is_absent(value) and shape.states_positive else verdict(value)
    if score is None:
        wanted = f"a number, true or false; or ignore it with data.source.columns.{shape.score or 'score'}=null"
        raise fields.wrong_type(shape.score or "score", value, wanted)
    return _Pair(row, fields.text(row, shape.query), passage, shape.score, score)
