"""Describes the rows of an instruction batch for the preview."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ldata import Packs, Rows
from ldata.datamodule import RowView, TextView, target_view, view_any


def view_instructions(batch: Mapping[str, Any], rows: Rows, *, has_target: bool) -> list[RowView]:
    """Returns a view of each row of the batch. With `has_target`, the labels are shown as a text of their own."""
    if rows.packs:
        views = list(_view_packed_rows(batch, rows.packs, rows["_length"]))
    elif has_target:
        views = view_any({key: value for key, value in batch.items() if key != "labels"}, rows)
    else:
        views = view_any(batch, rows)

    for row, (view, lost) in enumerate(zip(views, rows["_lost"].tolist(), strict=True)):
        if view.texts:
            view.texts[0].lost = lost
            view.texts[0].option = "data.max_length"
        if has_target and "labels" in batch:
            view.texts.append(target_view("answer", batch["labels"][row].numpy()))
    return views


def _view_packed_rows(batch: Mapping[str, Any], packs: Packs, lengths: np.ndarray) -> Iterator[RowView]:
    """Yields a view of each row's segment of its pack. A pack's padding is counted with its last segment."""
    lengths_by_pack = np.split(lengths, np.cumsum(packs.rows.lengths)[:-1])
    for pack, row_lengths in enumerate(lengths_by_pack):
        ids = batch["input_ids"][pack].numpy()
        labels = batch["labels"][pack].numpy()
        # In a stream, the first row may have begun in an earlier pack, and the last may go on in the next.
        stops = np.minimum(np.cumsum(row_lengths) - packs.skips[pack], packs.tokens[pack]).tolist()
        start = 0
        for stop in stops:
            padded_stop = len(ids) if stop == stops[-1] else stop
            text = TextView("input", ids[start:stop], padded_stop - start, labels[start:stop])
            yield RowView([text], {"pack": pack})
            start = stop
