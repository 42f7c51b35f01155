"""A contrastive batch, for the preview."""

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
    kind, rng = kind_of(rows.tasks[0]), rows.rng
    renderer, size = kind.renderer, kind.group_size
    queries = _texts(batch["query"], rows, rows["query"].flat(), collator, "query_max_len")
    references = draw_group(collator, rows, rng, size).references.ravel()
    passages = _texts(batch["passage"], rows, references, collator, "passage_max_len")
    ids, is_filled = (batch[key].numpy().reshape(-1, size) for key in ("passage_ids", "passage_mask"))
    examples, views = hooks_of(collator).draw_examples(rows, rng, kind), []
    for row, (query, known) in enumerate(zip(queries, batch["known_positives"].tolist(), strict=True)):
        view, seen = RowView([query]), set()
        if examples:
            first = len(renderer.frame[0])
            query.marked = "example", slice(first, first + examples.ids.lengths[row])
            view.values = {"examples drawn": int(examples.drawn[row]), "examples used": int(examples.used[row])}
            view.advice_for_examples = _ADVICE_FOR_EXAMPLES
        for slot in np.flatnonzero(is_filled[row]).tolist():
            text, identity = passages[row * size + slot], int(ids[row, slot])
            text.role = "negative" if slot else "positive"
            notes = ["a known positive" if identity in known else "a repeat" * (identity in seen)] if slot else []
            if batch["teacher_mask"] is not None and batch["teacher_mask"][row]:
                notes.append(f"teacher {batch['teacher_scores'][row * size + slot]:.3g}")
            text.note = ", ".join(filter(None, notes))
            view.texts.append(text)
            seen.add(identity)
        views.append(view)
    return views


def _texts(inputs: Any, rows: Rows, references: Array, collator: ContrastiveCollator, option: str) -> list[TextView]:
    room = kind_of(rows.tasks[0]).renderer.room(getattr(collator, option))
    lost = np.maximum(rows.texts.lengths(references) - room, 0).tolist()
    padded = (
        pair
        for block in (inputs if isinstance(inputs, list) else [inputs])
        for pair in zip(block["input_ids"].numpy(), block["attention_mask"].numpy(), strict=True)
    )
    return [
        TextView("query", ids[mask > 0], len(ids), lost=own, option=f"data.collator.{option}")
        for (ids, mask), own in zip(padded, lost, strict=True)
    ]
