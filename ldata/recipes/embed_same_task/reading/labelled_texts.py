"""Reads texts that have a class each as a classification or a clustering task."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from ldata import BadRow, UnwantedRow, UserError
from ldata.recipes.embed_same_task.records import CLASS, CLUSTERING
from ldata.sources import (
    Advance,
    ColumnMap,
    DerivedInput,
    Input,
    NumberedRows,
    Part,
    Row,
    choose_column,
    converted,
    fields,
    mapped_fields,
    unreported,
)

LABELS_AS = ("auto", "classification", "clustering")
LABELLED = "__labelled__"  # the key under which a row that was made from a text and a label names their columns
TEXTS = (("text",), ("sentence", "content", "utterance"))
LABELS = (("label_text",), ("label",), ("category", "intent", "topic", "class"))

_MOST_CLASSES = 1000  # that a classification row's negatives are drawn from
_TEXTS_PER_CLASS = 1000  # that a clustering row's passages are drawn from
# So many are stored for a clustering row, and each epoch draws among them.
_POSITIVES = 8
_NEGATIVES = 24


def label_columns(row: Row) -> tuple[str | None, str | None]:
    """Returns the column of the row's text and that of its label. Either is None if the row has none."""
    text_column = choose_column(row, "text", *TEXTS)
    if "label" in mapped_fields(row):
        return text_column, "label"
    return text_column, choose_column(row, "label", *LABELS)


@dataclass(frozen=True, kw_only=True)
class LabelledTexts(DerivedInput):
    """An input of texts with labels, in which each text becomes a query.

    For classification, its positive is the name of its class, and its negatives are the other names. For clustering,
    its positives are other texts of its class, and its negatives are texts of other classes.

    Attributes:
        others: The task's other splits, whose classes count too and whose texts do not.
        labels_as: One of `LABELS_AS`.
    """

    form = "labelled texts"

    labels_as: str

    def mapped_rows(self, part: Part, advance: Advance, columns: ColumnMap) -> NumberedRows:
        rng = random.Random(0)
        texts_by_class = self._sample_texts(columns, rng)
        all_classes = sorted({*texts_by_class, *self._classes_of_other_splits(columns)})
        are_names = all(fields.as_number(name) is None for name in all_classes)
        is_classification = are_names if self.labels_as == "auto" else self.labels_as == "classification"
        if is_classification and not are_names:
            raise UserError(
                f"{self.origin}: its labels are numbers, which mean nothing as text. Use data.labels_as=clustering, or "
                "name a column of class names with data.source.columns.label=COLUMN."
            )
        classes = all_classes if is_classification else sorted(texts_by_class)
        if len(classes) == 1:
            raise UserError(f"{self.origin}: all its rows have one label, so none has a negative. Add other classes.")

        for number, row in _labelled_rows(self.inner, columns, advance):
            if isinstance(row, BadRow):
                yield number, row
            elif is_classification:
                yield number, _classification_row(row, classes, rng)
            else:
                yield number, _clustering_row(row, classes, texts_by_class, rng, are_names)

    def settings(self) -> Any:
        return self.labels_as

    def _sample_texts(self, columns: ColumnMap, rng: random.Random) -> dict[str, list[str]]:
        """Returns up to `_TEXTS_PER_CLASS` texts of each class, by reservoir sampling."""
        texts_by_class: dict[str, list[str]] = defaultdict(list)
        counts: Counter[str] = Counter()
        for _, row in _labelled_rows(self.inner, columns):
            if isinstance(row, BadRow):
                continue
            label = row["category"]
            counts[label] += 1
            reservoir = texts_by_class[label]
            if len(reservoir) < _TEXTS_PER_CLASS:
                reservoir.append(row["query"])
            else:
                slot = rng.randrange(counts[label])
                if slot < _TEXTS_PER_CLASS:
                    reservoir[slot] = row["query"]
        return texts_by_class

    def _classes_of_other_splits(self, columns: ColumnMap) -> set[str]:
        classes = set()
        for item in self.others:
            for _, row in _labelled_rows(item, columns):
                if not isinstance(row, BadRow):
                    classes.add(row["category"])
        return classes


def _classification_row(row: Row, classes: list[str], rng: random.Random) -> Row:
    label = row["category"]
    if len(classes) > _MOST_CLASSES:
        classes = rng.sample(classes, _MOST_CLASSES)
    return row | {"type": CLASS.name, "pos": [label], "neg": [name for name in classes if name != label]}


def _clustering_row(
    row: Row, classes: list[str], texts_by_class: dict[str, list[str]], rng: random.Random, are_names: bool
) -> Row | BadRow:
    query = row["query"]
    label = row["category"]
    same_class = texts_by_class[label]
    drawn = rng.sample(same_class, min(len(same_class), _POSITIVES + 1))  # one more, as the query may be among them
    positives = [text for text in dict.fromkeys(drawn) if text != query][:_POSITIVES]
    if not positives:
        return UnwantedRow("no other text has its label.", "alone_in_its_class")

    drawn = []
    for _ in range(_NEGATIVES):
        # From all classes but the last, which stands in for the row's own.
        other_class = classes[rng.randrange(len(classes) - 1)]
        if other_class == label:
            other_class = classes[-1]
        drawn.append(rng.choice(texts_by_class[other_class]))
    negatives = [text for text in dict.fromkeys(drawn) if text != query and text not in positives]
    category = label if are_names else None  # a number is no answer for an in-context example
    return row | {"category": category, "type": CLUSTERING.name, "pos": positives, "neg": negatives}


def _labelled_rows(
    item: Input, columns: ColumnMap, advance: Advance = unreported
) -> Iterator[tuple[int, Row | BadRow]]:
    """Yields each numbered row with its text as `query`, and its class as `category`."""
    class_names = cache(item.class_names)
    return converted(item.all_rows(columns, advance), lambda row: _with_class(row, class_names))


def _with_class(row: Row, class_names: Callable[[str], Sequence[str]]) -> Row:
    text_column, label_column = label_columns(row)
    text_column = text_column or "text"
    label_column = label_column or "label"
    name = _class_name(row, label_column, class_names)
    return row | {"query": fields.text(row, text_column), "category": name, LABELLED: (text_column, label_column)}


def _class_name(row: Row, column: str, class_names: Callable[[str], Sequence[str]]) -> str:
    """Returns the row's label as text. An index becomes its name if the input has names, and "2.0" becomes "2"."""
    value = row.get(column)
    names = class_names(mapped_fields(row).get(column, column)) if isinstance(value, int) else ()
    if isinstance(value, int) and names:
        if not 0 <= value < len(names):
            raise UnwantedRow("it has no label.", "unlabelled")
        value = names[value]
    else:
        number = fields.as_number(value)
        if number is not None and number.is_integer():
            value = int(number)
    if isinstance(value, bool):
        return str(int(value))
    # Where the column is missing, the message lists those that the row has.
    return fields.text({column: value} if column in row else row, column).strip()
