"""Turns rows of token ids into the tensors that a Hugging Face model takes."""

import math
from typing import NotRequired, TypedDict

import numpy as np
import torch

from ldata.common.ragged import Array, Ragged


class ModelInputs(TypedDict):
    """The tensors to pass as `model(**inputs)`. Each is int64 [rows, length]."""

    input_ids: torch.Tensor
    attention_mask: torch.Tensor
    position_ids: NotRequired[torch.Tensor]


def pad(rows: Ragged, pad_id: int, *, side: str = "right", multiple_of: int = 1, limit: int = 0) -> ModelInputs:
    """Returns the rows as a model's inputs, padded to the longest of them.

    With a `pad_id` of 0, [[5, 6], [7]] gives the ids [[5, 6], [7, 0]] and the mask [[1, 1], [1, 0]].

    Args:
        side: "right" or "left". Padding on the left comes with `position_ids`, without which a model with absolute
            positions would count it.
        multiple_of: Rounds the width up to a multiple of this.
        limit: If it is not 0, rounding up stops at this width. No row is ever cut.
    """
    longest = int(rows.lengths.max())
    width = math.ceil(longest / multiple_of) * multiple_of
    if limit:
        width = max(longest, min(width, limit))
    is_token = real_tokens(rows.lengths, width, side)
    ids = fill(is_token, rows, pad_id)
    mask = is_token.astype(np.int64)
    inputs = ModelInputs(input_ids=torch.from_numpy(ids), attention_mask=torch.from_numpy(mask))
    if side == "left":
        inputs["position_ids"] = (inputs["attention_mask"].cumsum(dim=1) - 1).clamp_(min=0)
    return inputs


def real_tokens(lengths: Array, width: int, side: str = "right") -> Array:
    """Returns bool [rows, width] that is false where rows of those lengths are padded."""
    # Each row is a copy of one window over the same flags. For a width of 3 and padding on the right those are
    # [1, 1, 1, 0, 0, 0], and a row of 2 tokens is the window that starts at 3 - 2.
    if side == "right":
        flags = np.repeat([True, False], width)
        window_starts = width - lengths
    else:
        flags = np.repeat([False, True], width)
        window_starts = lengths
    windows = np.ndarray((width + 1, width), bool, flags, strides=(1, 1))
    return windows[window_starts]


def fill(is_token: Array, rows: Ragged, filler: int) -> Array:
    """Returns int64 in the shape of `is_token`, with the rows' items where that is true and `filler` elsewhere."""
    values = np.full(is_token.shape, filler, np.int64)
    values[is_token] = rows.flat()
    return values
