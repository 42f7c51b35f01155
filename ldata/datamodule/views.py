"""Takes a batch apart into what the model sees of each row, for the preview."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ldata.common.ragged import Array
from ldata.sampling.rows import Rows
from ldata.text.masking import IGNORED


@dataclass
class TextView:
    """What the preview shows of one text of a row, such as its query.

    Attributes:
        role: What the text is to its row. Texts of one role are counted together.
        ids: Its tokens, without padding that the model does not see.
        width: Its length with that padding.
        labels: For each token, the id that is predicted there, or `IGNORED`.
        has_classes: Whether the labels are classes rather than token ids, as in tagging.
        marked: A kind, "example" or "padding", and the tokens of that kind, which are not the row's own.
        lost: The number of tokens that cutting took.
        option: The setting that would restore them. Without one, `lost` is not known.
        note: A remark to show beside the text.
        visible: Makes the matrix of the positions that each position sees.
    """

    role: str
    ids: Array
    width: int
    labels: Array | None = None
    has_classes: bool = False
    marked: tuple[str, slice] | None = None
    lost: int = 0
    option: str | None = None
    note: str = ""
    visible: Callable[[], Array] | None = None

    @property
    def own_length(self) -> int:
        """The number of the row's own tokens in this text, before cutting."""
        length = len(self.ids) + self.lost
        if self.marked:
            _, marked_tokens = self.marked
            length -= len(self.ids[marked_tokens])
        return length


@dataclass
class RowView:
    """What the preview shows of one row.

    Attributes:
        values: Single values to show beside the row's place. The preview averages "examples drawn" and "examples used".
        advice_for_examples: A sentence that says how to make more of the row's in-context examples fit.
    """

    texts: list[TextView] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)
    advice_for_examples: str = ""


def view_any(batch: Mapping[str, Any], rows: Rows) -> list[RowView]:
    """Returns a view of each row of any recipe's batch.

    It finds texts by Hugging Face's names, at any depth: `input_ids`, with an `attention_mask` and `labels` beside it.
    Any entry with one number or string for each row is shown as a value.
    """
    views = [RowView() for _ in range(len(rows))]
    entries = dict(_flattened(batch))
    del entries["row_ids"]

    for key, ids in entries.items():
        is_matrix_of_ids = key.endswith("input_ids") and isinstance(ids, torch.Tensor) and ids.ndim == 2
        if is_matrix_of_ids and len(ids) % len(rows) == 0:
            texts_per_row = len(ids) // len(rows)
            for index, text in enumerate(_text_views(entries, key.removesuffix("input_ids"), rows)):
                views[index // texts_per_row].texts.append(text)

    for key, values in entries.items():
        if isinstance(values, torch.Tensor | np.ndarray) and values.shape == (len(rows),):
            values = values.tolist()
        if isinstance(values, list) and len(values) == len(rows) and isinstance(values[0], str | int | float):
            for view, value in zip(views, values, strict=True):
                view.values[key] = value
    return views


def _text_views(entries: Mapping[str, Any], prefix: str, rows: Rows) -> Iterator[TextView]:
    """Yields a view of each text in the entry `<prefix>input_ids`."""
    ids = entries[f"{prefix}input_ids"].numpy()
    mask = _array_if_shaped_like(ids, entries.get(f"{prefix}attention_mask"))
    labels = _array_if_shaped_like(ids, entries.get(f"{prefix}labels"))
    has_classes = labels is None or not _are_token_ids(labels, ids, rows)
    role = prefix.rstrip("._") or "input"
    for index, padded_ids in enumerate(ids):
        seen = slice(None) if mask is None else mask[index] > 0
        seen_labels = None if labels is None else labels[index][seen]
        yield TextView(role, padded_ids[seen], len(padded_ids), seen_labels, has_classes=has_classes)


def _array_if_shaped_like(ids: Array, tensor: Any) -> Array | None:
    return np.asarray(tensor) if getattr(tensor, "shape", None) == ids.shape else None


def _are_token_ids(labels: Array, ids: Array, rows: Rows) -> bool:
    """Returns whether labels are a language model's, which repeat some of its inputs or stand at a mask."""
    mask_id = rows.tokenizer.special_tokens.get("mask_token_id")
    repeats_or_masks = (ids == labels) | (ids == mask_id)
    return bool((repeats_or_masks & (labels != IGNORED)).any())


def target_view(role: str, padded: Array, **attributes: Any) -> TextView:
    """Returns the view of a text that is all labels, given a row whose padding is negative.

    Further keywords set other attributes of the `TextView`.
    """
    is_token = padded >= 0
    return TextView(role, ids=padded[is_token], width=len(padded), labels=padded[is_token], **attributes)


def is_label(text: TextView) -> Array:
    """Returns, for each token of a text, whether it has a label."""
    return np.zeros(len(text.ids), bool) if text.labels is None else text.labels != IGNORED


def _flattened(node: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the values of nested mappings under dotted keys, such as "query.input_ids"."""
    for key, value in node.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
