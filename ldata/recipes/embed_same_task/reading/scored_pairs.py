"""Reads pairs of texts with a score or a label. What counts as a match depends on the scale of the whole task."""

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
    """A row's two texts, the column of its score, and that score as `verdict` gives it."""

    row: Row
    query: str
    passage: str
    column: str | None
    score: float


@dataclass(frozen=True, kw_only=True)
class ScoredPairs(DerivedInput):
    """An input of scored pairs, in which each pair that matches becomes a row.

    A pair below half the score of a match becomes a negative in the rows of its query.

    Attributes:
        others: The task's other splits, which help to tell the scale.
        positive_score: The least score of a match. None infers it from the scale.
    """

    form = "scored pairs"

    positive_score: float | None

    def mapped_rows(self, part: Part, advance: Advance, columns: ColumnMap) -> NumberedRows:
        threshold = self._infer_threshold(columns) if self.positive_score is None else self.positive_score
        negatives = self._negatives_of_matched_queries(columns, threshold)
        for number, pair in _pairs(self.inner, columns, advance):
            if isinstance(pair, BadRow):
                yield number, pair
            elif pair.score >= threshold:
                yield number, pair.row | {JUDGED: (pair.column, threshold), "neg": list(negatives.get(pair.query, ()))}
            elif pair.passage in negatives.get(pair.query, ()):
                yield number, UnwantedRow("it is no match, and serves as a negative of its query.", "used_as_negative")
            else:
                reason = f"its {pair.column} is no match's, which starts at {threshold:g}."
                yield number, UnwantedRow(reason, "low_score")

    def pairs(self, columns: ColumnMap) -> Iterator[tuple[int, _Pair | BadRow]]:
        """Yields every numbered pair with its score, whether it matches or not."""
        return _pairs(self.inner, columns)

    def settings(self) -> Any:
        return self.positive_score

    def _negatives_of_matched_queries(self, columns: ColumnMap, threshold: float) -> dict[str, dict[str, None]]:
        """Returns the negatives of the queries that have a match, as ordered sets. A match is never among them."""
        negatives: dict[str, dict[str, None]] = defaultdict(dict)
        for _, pair in _pairs(self.inner, columns):
            if isinstance(pair, _Pair) and is_negative(pair.score, threshold):
                negatives[pair.query][pair.passage] = None
        of_matched = {}
        for _, pair in _pairs(self.inner, columns):
            if isinstance(pair, _Pair) and pair.score >= threshold and pair.query in negatives:
                negatives[pair.query].pop(pair.passage, None)
                of_matched[pair.query] = negatives[pair.query]
        return of_matched

    def _infer_threshold(self, columns: ColumnMap) -> float:
        """Returns the least score of a match on a scale that ends at 1 or at 5. Raises `UserError` on any other."""
        low = math.inf
        high = -math.inf
        are_whole = True
        column = ""
        for item in (self.inner, *self.others):
            for _, pair in _pairs(item, columns):
                if isinstance(pair, _Pair) and math.isfinite(pair.score):
                    low = min(low, pair.score)
                    high = max(high, pair.score)
                    are_whole = are_whole and pair.score.is_integer()
                    column = str(pair.column)
        if low >= -1 and high <= 1:
            return 1 if are_whole else _MATCHING_SHARE
        may_be_classes = are_whole and "label" in column
        if low >= 0 and 4 <= high <= 5 and not may_be_classes:
            return 5 * _MATCHING_SHARE
        raise UserError(
            f"{self.origin}: its column {column!r} runs from {low:g} to {high:g}, which is no scale that ldata knows. "
            f"Set data.positive_score to the least score of a match; or, if every pair is one, ignore the column with "
            f"data.source.columns.{column}=null."
        )


def _pairs(item: Input, columns: ColumnMap, advance: Advance = unreported) -> Iterator[tuple[int, _Pair | BadRow]]:
    class_names = cache(item.class_names)
    return converted(item.all_rows(columns, advance), lambda row: _parse_pair(row, class_names))


def _parse_pair(row: Row, class_names: Callable[[str], Sequence[str]]) -> _Pair:
    shape = shape_of(row)
    if shape.query is None or shape.pos is None or shape.neg:
        raise BadRow("it is no scored pair, as the first row of its file is. Give it a file of its own.", "not_a_pair")
    passage = fields.texts({shape.pos: passages(row[shape.pos])}, shape.pos)[0]
    score = read_score(row, shape, class_names)
    return _Pair(row, fields.text(row, shape.query), passage, shape.score, score)


def read_score(row: Row, shape: Shape, class_names: Callable[[str], Sequence[str]]) -> float:
    """Returns a pair's score as `verdict` gives it. `class_names` has the names of a column's numbered labels."""
    value = row[shape.score] if shape.score else None
    if shape.score and isinstance(value, int):
        names = class_names(mapped_fields(row).get(shape.score, shape.score))
        if names:
            value = names[value] if 0 <= value < len(names) else "neutral"
    if fields.is_absent(value) and shape.states_positive:
        return math.inf
    score = verdict(value)
    if score is None:
        column = shape.score or "score"
        wanted = f"a number, true or false; or ignore it with data.source.columns.{column}=null"
        raise fields.wrong_type(column, value, wanted)
    return score
