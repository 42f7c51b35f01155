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
    columns = np.arange(width, dtype=np.int32)
    mask = (columns if side == "right" else columns[::-1]) < rows.lengths.astype(np.int32)[:, None]
    ids = np.full(mask.shape, pad_id, np.int64)
    ids[mask] = rows.flat()
    inputs = ModelInputs(input_ids=torch.from_numpy(ids), attention_mask=torch.from_numpy(mask.astype(np.int64)))
    if side == "left":
        inputs["position_ids"] = (inputs["attention_mask"].cumsum(dim=1) - 1).clamp_(min=0)
    return inputs
