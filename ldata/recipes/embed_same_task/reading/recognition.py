"""Tells by its first row whether an input must be read as a whole, and says what rows were taken to be."""

from collections.abc import Sequence
from itertools import chain

from ldata import BadRow
from ldata.common import warn
from ldata.recipes.embed_same_task.reading import joins, shapes
from ldata.recipes.embed_same_task.reading.labelled_texts import LABELLED, LABELS, TEXTS, LabelledTexts, label_columns
from ldata.recipes.embed_same_task.reading.scored_pairs import ScoredPairs
from ldata.recipes.embed_same_task.records import CLASS, FIELDS
from ldata.sources import (
    ColumnMap,
    Input,
    Row,
    column_override,
    fields,
    mapped_fields,
)

KNOWN_COLUMNS = (*FIELDS, *shapes.KNOWN_COLUMNS, *joins.KNOWN_COLUMNS, *chain(*TEXTS, *LABELS))


def adapt(inputs: Sequence[Input], columns: ColumnMap, positive_score: float | None, labels_as: str) -> list[Input]:
    firsts = [item.first_row(columns) for item in inputs]
    kinds = [_kind(item, row) for item, row in zip(inputs, firsts, strict=True)]
    tables = [(item, kind) for item, kind in zip(inputs, kinds, strict=True) if kind in ("corpus", "queries")]

    def other_splits(item: Input, kind: str) -> tuple[Input, ...]:
        same = (other for other, own in zip(inputs, kinds, strict=True) if own == kind and other.task == item.task)
        return tuple(other for other in same if other is not item)

    adapted: list[Input] = []
    for item, kind in zip(inputs, kinds, strict=True):
        if kind == "scored":
            adapted.append(ScoredPairs.of(item, others=other_splits(item, kind), positive_score=positive_score))
        elif kind == "labelled":
            adapted.append(LabelledTexts.of(item, others=other_splits(item, kind), labels_as=labels_as))
        else:
            adapted.append(
                (kind == "ids" and joins.join(item, tables, positive_score, columns.mapped.get("text"))) or item
            )
    joined = {id(table) for item in adapted if isinstance(item, joins.JoinedIds) for table in item.others}
    return [item for item in adapted if id(item) not in joined]


def describe(row: Row) -> str:
    if LABELLED in row:
        task = "classification" if row["type"] == CLASS.name else "clustering"
        return "a {} task with texts in {} and classes in {}".format(task, *row[LABELLED])
    if joins.JOINED in row:
        return "queries with their positives and negatives"
    shape = shapes.shape_of(row)
    if shapes.JUDGED in row:
        return "{}, if {} is at least {:g}".format(shape._replace(neg=[]), *row[shapes.JUDGED])
    return str(shape)


def _kind(item: Input, row: Row) -> str:
    try:
        shape = shapes.shape_of(row)
        if joins.holds_ids(row):
            return "ids"
        if shape.query is None or shape.pos is None:
            return joins.role_of(item, row) or ("labelled" if all(label_columns(row)) else "")
    except BadRow:  # which its parsing will report
        return ""
    if shape.score:
        return "" if isinstance(fields.structured(row[shape.score]), list | tuple) else "scored"
    if not (shape.states_positive or shape.neg) and (
        name := shapes.possible_score(row, (*shape[:2], *FIELDS, *mapped_fields(row).values()))
    ):
        warn(
            f"Every pair in {item.origin} is taken for a match. If {name!r} scores them, set "
            f"{column_override('score', name)}."
        )
    return ""
