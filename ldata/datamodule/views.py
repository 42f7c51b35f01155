"""A batch taken apart into what the model sees of each row."""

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
    """
    Attributes:
        role: Texts of one role are counted together.
        ids: Without padding that the model does not see.
        width: With it.
        labels: For each token, the id that is predicted there, or `IGNORED`.
        has_classes: Whether those are no token ids, as in tagging.
        marked: The tokens of a kind, "example" or "padding", which are not the row's own.
        lost: The tokens that cutting took, which `option` would restore. Without one, that is not known.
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
        """Before cutting."""
        return len(self.ids) - (len(self.ids[self.marked[1]]) if self.marked else 0) + self.lost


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
    """Goes by Hugging Face's names, at any depth: `input_ids`, with an `attention_mask` and `labels` beside it."""
    views, leaves = [RowView() for _ in range(len(rows))], dict(_leaves(batch))
    del leaves["row_ids"]
    for prefix in [key.removesuffix("input_ids") for key in leaves if key.endswith("input_ids")]:
        ids, mask, labels = (leaves.get(prefix + name) for name in ("input_ids", "attention_mask", "labels"))
        if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or len(ids) % len(rows):
            continue
        mask, labels = (each.numpy() if getattr(each, "shape", None) == ids.shape else None for each in (mask, labels))  # type: ignore[union-attr]
        # A language model's labels repeat some of its inputs, or stand at a mask.
        inputs = [] if labels is None else [labels, rows.tokenizer.special_tokens.get("mask_token_id")]
        has_classes = not any(((ids.numpy() == each) & (labels != IGNORED)).any() for each in inputs)
        for index, own in enumerate(ids.numpy()):
            seen = slice(None) if mask is None else mask[index] > 0
            text = TextView(prefix.rstrip("._") or "input", own[seen], len(own), has_classes=has_classes)
            text.labels = None if labels is None else labels[index][seen]
            views[index // (len(ids) // len(rows))].texts.append(text)
    for key, value in leaves.items():
        if isinstance(value, torch.Tensor | np.ndarray) and value.shape == (len(rows),):
            value = value.tolist()
        if isinstance(value, list) and len(value) == len(rows) and isinstance(value[0], str | int | float):
            for view, own in zip(views, value, strict=True):
                view.values[key] = own
    return views


def target_view(role: str, padded: Array, **more: Any) -> TextView:
    """A text that is all labels, from a row whose padding is negative."""
    return TextView(role, padded[padded >= 0], len(padded), padded[padded >= 0], **more)


def is_label(text: TextView) -> Array:
    return np.zeros(len(text.ids), bool) if text.labels is None else text.labels != IGNORED


def _leaves(node: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        yield from _leaves(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [(f"{prefix}{key}", value)]
