"""Describes a contrastive batch for the preview."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ldata import Rows, hooks_of
from ldata.common import Array
from ldata.datamodule import RowView, TextView
from ldata.recipes.embed_same_task.collator import ContrastiveCollator, draw_group
from ldata.recipes.embed_same_task.tasks import kind_of

_ADVICE_FOR_EXAMPLES = (
    "Raise data.collator.query_max_len, or lower data.collator.example_query_max_len and example_passage_max_len."
)


def view_contrastive(batch: Mapping[str, Any], rows: Rows, collator: ContrastiveCollator) -> list[RowView]:
    """Returns a view of each row: its query with the examples marked, and then its passages with notes.

    The batch shows neither where examples end nor what was cut off, so the collator's draws are repeated.
    """
    kind = kind_of(rows.tasks[0])
    rng = rows.rng
    group_size = kind.group_size
    queries = _text_views(batch["query"], rows, rows["query"].flat(), collator, "query_max_len")
    references = draw_group(collator, rows, rng, group_size).references.ravel()
    passages = _text_views(batch["passage"], rows, references, collator, "passage_max_len")
    examples = hooks_of(collator).draw_examples(rows, rng, kind)

    views = []
    for row, query in enumerate(queries):
        view = RowView([query])
        if examples:
            opening, _ = kind.renderer.frame
            query.marked = "example", slice(len(opening), len(opening) + examples.ids.lengths[row])
            view.values = {"examples drawn": int(examples.drawn[row]), "examples used": int(examples.used[row])}
            view.advice_for_examples = _ADVICE_FOR_EXAMPLES
        annotate = _annotate_grades if kind.is_graded else _annotate_group
        view.texts.extend(annotate(batch, passages, row, group_size))
        views.append(view)
    return views


def _annotate_grades(batch: Mapping[str, Any], passages: list[TextView], row: int, group_size: int) -> list[TextView]:
    """Returns the passages in the filled slots of one row of a graded task, each with its grade."""
    filled = [index for index in range(row * group_size, (row + 1) * group_size) if batch["passage_mask"][index]]
    for index in filled:
        passages[index].role = "passage"
        passages[index].note = f"grade {batch['teacher_scores'][index]:.3g}"
    return [passages[index] for index in filled]


def _annotate_group(batch: Mapping[str, Any], passages: list[TextView], row: int, group_size: int) -> list[TextView]:
    """Returns the passages in the filled slots of one row, each with its role and its note."""
    known_positives = batch["known_positives"][row].tolist()
    has_teacher = batch["teacher_mask"] is not None and batch["teacher_mask"][row]
    first = row * group_size
    group = []
    seen = set()
    for index in range(first, first + group_size):
        if not batch["passage_mask"][index]:
            continue
        identity = int(batch["passage_ids"][index])
        is_negative = index > first
        notes = []
        if is_negative and identity in known_positives:
            notes.append("a known positive")
        elif identity in seen:
            notes.append("a repeat")
        if has_teacher:
            notes.append(f"teacher {batch['teacher_scores'][index]:.3g}")
        passage = passages[index]
        passage.role = "negative" if is_negative else "positive"
        passage.note = ", ".join(notes)
        group.append(passage)
        seen.add(identity)
    return group


def _text_views(
    inputs: Any, rows: Rows, references: Array, collator: ContrastiveCollator, option: str
) -> list[TextView]:
    """Returns a view of each text in padded `inputs`, with the number of tokens that the length `option` cut off."""
    room = kind_of(rows.tasks[0]).renderer.room(getattr(collator, option))
    lost_tokens = np.maximum(rows.texts.lengths(references) - room, 0).tolist()
    sub_batches = inputs if isinstance(inputs, list) else [inputs]
    padded_rows: list[tuple[Array, Array]] = []
    for sub_batch in sub_batches:
        padded_rows.extend(zip(sub_batch["input_ids"].numpy(), sub_batch["attention_mask"].numpy(), strict=True))
    return [
        TextView("query", ids[mask > 0], len(ids), lost=lost, option=f"data.collator.{option}")
        for (ids, mask), lost in zip(padded_rows, lost_tokens, strict=True)
    ]
