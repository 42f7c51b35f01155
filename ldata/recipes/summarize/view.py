"""Describes the rows of a summarisation batch for the preview."""

from collections.abc import Mapping
from typing import Any

from ldata import Rows
from ldata.datamodule import RowView, TextView, target_view
from ldata.recipes.summarize.collator import BatchShape


def view_summaries(batch: Mapping[str, Any], rows: Rows, *, stops: bool) -> list[RowView]:
    """Returns a view of each row's context and reference. `stops` says whether a reference ends with a stop token."""
    shape = rows.context(BatchShape, "summarize")
    uncut_reference_lengths = rows.tokenizer.encode(batch["reference"]["text"]).lengths
    if stops:
        uncut_reference_lengths = uncut_reference_lengths + 1

    views = []
    for row, (length, lost) in enumerate(zip(rows["_length"].tolist(), rows["_lost"].tolist(), strict=True)):
        ids = batch["context"]["tokens"][row].numpy()
        context = TextView("context", ids, len(ids), lost=lost, option="data.query.length")
        if shape.masked:
            context.ids = ids[batch["context"]["attention_mask"][row].numpy() > 0]
        else:
            padding = slice(len(ids) - length) if shape.pads_left else slice(length, None)
            context.marked = ("padding", padding)

        reference = target_view("reference", batch["reference"]["tokens"][row].numpy(), option="data.response.length")
        reference.lost = max(int(uncut_reference_lengths[row]) - len(reference.ids), 0)
        views.append(RowView([context, reference]))
    return views
