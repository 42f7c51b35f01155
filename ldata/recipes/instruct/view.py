"""An instruction batch, for the preview."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ldata import Packs, Rows
from ldata.datamodule import RowView, TextView, target_view, view_any


def view_instructions(batch: Mapping[str, Any], rows: Rows, *, has_target: bool) -> list[RowView]:
    """With `has_target`, the labels are a text of their own."""
    if rows.packs:
        views = list(_unpacked(batch, rows.packs, rows["_length"]))
    else:
        views = view_any({key: value for key, value in batch.items() if not (has_target and key == "labels")}, rows)
    for row, (view, lost) in enumerate(zip(views, rows["_lost"].tolist(), strict=True)):
        for text in view.texts[:1]:
            text.lost, text.option = lost, "data.max_length"
        if has_target and "labels" in batch:
            view.texts.append(target_view("answer", batch["labels"][row].numpy()))
    return views


def _unpacked(batch: Mapping[str, Any], packs: Packs, lengths: np.ndarray) -> Iterator[RowView]:
    for pack, own in enumerate(np.split(lengths, np.cumsum(packs.rows.lengths)[:-1])):
        ids, labels = batch["input_ids"][pack].numpy(), batch["labels"][pack].numpy()
        ends = np.minimum(np.cumsum(own) - packs.skips[pack], packs.tokens[pack]).tolist()
        for start, stop in zip([0, *ends], ends, strict=False):
            width = (len(ids) if stop == ends[-1] else stop) - start
            yield RowView([TextView("input", ids[start:stop], width, labels[start:stop])], {"pack": pack})
