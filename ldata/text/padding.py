"""From rows of token ids to the tensors that a Hugging Face model takes."""

from typing import NotRequired, TypedDict

import numpy as np
import torch

from ldata.common.ragged import Array, Ragged


class ModelInputs(TypedDict):
    """int64 [rows, length] tensors, to pass as `model(**inputs)`."""

    input_ids: torch.Tensor
    attention_mask: torch.Tensor
    position_ids: NotRequired[torch.Tensor]


def pad(rows: Ragged, pad_id: int, *, side: str = "right", multiple_of: int = 1, limit: int = 0) -> ModelInputs:
    """Pads to the longest row, rounded up to a multiple but not past `limit`.

    Padding on the left comes with `position_ids`, without which a model with absolute positions would count it.
    """
    longest = int(rows.lengths.max())
    width = -(-longest // multiple_of) * multiple_of
    if limit:
        width = max(longest, min(width, limit))
    is_token = real_tokens(rows.lengths, width, side)
    ids, mask = fill(is_token, rows, pad_id), is_token.astype(np.int64)
    inputs = ModelInputs(input_ids=torch.from_numpy(ids), attention_mask=torch.from_numpy(mask))
    if side == "left":
        inputs["position_ids"] = (inputs["attention_mask"].cumsum(dim=1) - 1).clamp_(min=0)
    return inputs


def real_tokens(lengths: Array, width: int, side: str = "right") -> Array:
    """bool [rows, width]: false where a row is padded. Each row is a copy of one window over the same flags."""
    edge = np.repeat([side == "right", side != "right"], width)
    windows = np.ndarray((width + 1, width), bool, edge, strides=(1, 1))
    return windows[width - lengths if side == "right" else lengths]


def fill(is_token: Array, rows: Ragged, filler: int) -> Array:
    """int64, with the rows' items where `is_token`."""
    values = np.full(is_token.shape, filler, np.int64)
    values[is_token] = rows.flat()
    return values
