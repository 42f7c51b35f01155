"""From rows of token ids to the tensors that a Hugging Face model takes."""

from typing import NotRequired, TypedDict

import numpy as np
import torch

from ldata.ragged import Ragged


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
    # Each row of the mask is a copy of one window over ones and zeros.
    edge = np.repeat(np.array([1, 0] if side == "right" else [0, 1], np.int64), width)
    windows = np.ndarray((width + 1, width), np.int64, edge, strides=edge.strides * 2)
    mask = windows[width - rows.lengths if side == "right" else rows.lengths]
    ids = np.full(mask.shape, pad_id, np.int64)
    rows.copy_to(ids.ravel(), np.arange(len(rows)) * width + (width - rows.lengths) * (side != "right"))
    inputs = ModelInputs(input_ids=torch.from_numpy(ids), attention_mask=torch.from_numpy(mask))
    if side == "left":
        inputs["position_ids"] = (inputs["attention_mask"].cumsum(dim=1) - 1).clamp_(min=0)
    return inputs
