"""Texts with a class each, as a classification or a clustering task."""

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
LABELLED = "__labelled__"  # in a row that was made from a text and a label: their columns
TEXTS = (("text",), ("sentence", "content", "utterance"))
LABELS = (("label_text",), ("label",), ("category", "intent", "topic", "class"))

_MOST_CLASSES, _TEXTS_A_CLASS = 1000, 1000  # that a row's negatives, and a class's passages, are drawn from
_POSITIVES, _NEGATIVES = 8, 24  # stored for a clustering row; each epoch draws among them


def label_columns(row: Row) -> tuple[str | None, str | None]:
    return choose_column(row, "text", *TEXTS), "label" if "label" in mapped_fields(row) else choose_column(
        row, "label", *LABELS
    )


@dataclass(frozen=True, kw_only=True)
class LabelledTexts(DerivedInput):
    """`others` are the task's other splits, whose classes count too and whose texts do not."""

    form = "labelled texts"

    labels_as: str

    def mapped_rows(self, part: Part, advance: Advance, columns: ColumnMap) -> NumberedRows:
        texts, seen, rng = defaultdict[str, list[str]](list), Counter[str](), random.Random(0)
        for _, row in _labelled(self.inner, columns):
            if isinstance(row, dict):
                seen[row["category"]] += 1
                kept = texts[row["category"]]
                if len(kept) < _TEXTS_A_CLASS:
                    kept.append(row["query"])
                elif (slot := rng.randrange(seen[row["category"]])) < _TEXTS_A_CLASS:
                    kept[slot] = row["query"]
        others = (row for item in self.others for _, row in _labelled(item, columns) if isinstance(row, dict))
        classes = sorted({*texts, *(row["category"] for row in others)})
        are_names = not any(fields.as_number(name) is not None for name in classes)
        is_classification = are_names if self.labels_as == "auto" else self.labels_as == "classification"
        if is_classification and not are_names:
            raise UserError(
                f"{self.origin}: its labels are numbers, which mean nothing as text. Use data.labels_as=clustering, or "
                "name a column of class names with data.source.columns.label=COLUMN."
            )
        if len(classes if is_classification else texts) == 1:
            raise UserError(f"{self.origin}: all its rows have one label, so none has a negative. Add other classes.")

        own = sorted(texts)
        for number, row in _labelled(self.inner, columns, advance):
            if isinstance(row, BadRow):
                yield number, row
            elif is_classification:
                drawn = rng.sample(classes, _MOST_CLASSES) if len(classes) > _MOST_CLASSES else classes
                negatives = [name for name in drawn if name != row["category"]]
                yield number, row | {"type": CLASS.name, "pos": [row["category"]], "neg": negatives}
            else:
                yield (
                    number,
                    _clustered(row if are_names else row | {"category": None}, row["category"], own, texts, rng),
                )

    def settings(self) -> Any:
        return self.labels_as


def _clustered(
    row: Row, label: str, classes: list[str], texts: dict[str, list[str]], rng: random.Random
) -> Row | BadRow:
    drawn = rng.sample(texts[label], min(len(texts[label]), _POSITIVES + 1))
    if not (positives := [text for text in dict.fromkeys(drawn) if text != row["query"]][:_POSITIVES]):
        return UnwantedRow("no other text has its label.", "alone_in_its_class")
    # From all classes but the last, which stands in for the row's own.
    others = (classes[rng.randrange(len(classes) - 1)] for _ in range(_NEGATIVES))
    drawn = [rng.choice(texts[classes[-1] if name == label else name]) for name in others]
    negatives = [text for text in dict.fromkeys(drawn) if text != row["query"] and text not in positives]
    return row | {"type": CLUSTERING.name, "pos": positives, "neg": negatives}


def _labelled(item: Input, columns: ColumnMap, advance: Advance = unreported) -> Iterator[tuple[int, Row | BadRow]]:
    """Each row with its text as `query`, and its class as `category`."""
    names = cache(item.class_names)
    return converted(item.all_rows(columns, advance), lambda row: _with_class(row, names))


def _with_class(row: Row, class_names: Callable[[str], Sequence[str]]) -> Row:
    text, label = label_columns(row)
    text, label = text or "text", label or "label"
    value = row.get(label)
    if isinstance(value, int) and (names := class_names(mapped_fields(row).get(label, label))):
        if not 0 <= value < len(names):
            raise UnwantedRow("it has no label.", "unlabelled")
        value = names[value]
    elif (number := fields.as_number(value)) is not None and number.is_integer():
        value = int(number)
    name = (
        str(int(value)) if isinstance(value, bool) else fields.text(row if label not in row else {label: value}, label)
    )
    return row | {"query": fields.text(row, text), "category": name.strip(), LABELLED: (text, label)}
