"""Keeps packed rows from attending to one another. A model that lets them gives no sign, so it is tested."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ldata.common.errors import UserError
from ldata.common.ragged import Array, spans
from ldata.modeling.devices import tf32, to_device
from ldata.modeling.models import evaluating

Isolation = Callable[[Any, Tensor], dict[str, Any]]
_TOKENS = 6


def find_isolation(model: Any, ids: Tensor, longest_row: int) -> Isolation:
    """The cheapest inputs, given the model and a batch's position ids, under which each row computes as if alone."""
    config = model.config.get_text_config()
    window = getattr(config, "sliding_window", None) or longest_row
    has_window = getattr(config, "use_sliding_window", True) and window < longest_row
    for isolation in (_by_positions,) if has_window else (_by_positions, _by_mask):  # a mask would replace the window
        if isolates(model, lambda lengths, own=isolation: own(model, _positions(lengths)), ids):  # type: ignore[misc]
            return isolation
    raise UserError(
        f"model.name: in {type(model).__name__}, packed rows would attend to one another or lose their positions. "
        "Use data/collator=padded, which groups rows by length and so computes little padding."
    )


def _by_positions(model: Any, positions: Tensor) -> dict[str, Any]:
    return {"position_ids": positions}


def _by_mask(model: Any, positions: Tensor) -> dict[str, Any]:
    """Additive and of four dimensions, which is the one form that every attention implementation reads alike."""
    segments = (positions == 0).cumsum(dim=1)
    hidden = ~(segments[:, :, None] == segments[:, None, :]).tril()
    mask = torch.zeros_like(hidden, dtype=model.dtype).masked_fill_(hidden, torch.finfo(model.dtype).min)
    return {"position_ids": positions, "attention_mask": mask[:, None]}


def _positions(lengths: Array) -> Tensor:
    return torch.from_numpy(spans(np.zeros_like(lengths), lengths))[None]


@torch.no_grad()
def isolates(model: Any, inputs_for: Callable[[Array], dict[str, Any]], ids: Tensor) -> bool:
    """Whether a text between two others in one sequence computes as if alone. `ids` are 30 different tokens or more."""
    row, *neighbours = ids[: 5 * _TOKENS].view(5, 1, -1).to(model.device)
    with evaluating(model), tf32(model.device, False):
        try:
            alone = model(input_ids=row, use_cache=False)[0].float()
            inputs = to_device(inputs_for(np.full(3, _TOKENS)), model.device) | {"use_cache": False}
            one, other = (
                model(input_ids=torch.cat([before, row, after], dim=1), **inputs)[0][:, _TOKENS:-_TOKENS].float()
                for before, after in (neighbours[:2], neighbours[2:])
            )
        except torch.OutOfMemoryError:
            raise
        except (TypeError, ValueError, RuntimeError, IndexError, KeyError):
            return False
    # Against other neighbours there is next to no rounding, so that a faint leak shows too; unless they choose other
    # experts, which then get other batches.
    eps, scale = torch.finfo(model.dtype).eps, alone.abs().max()
    has_experts = any("expert" in name for name, _ in model.named_modules())
    between = 16 * (eps if has_experts else torch.finfo(torch.float32).eps)
    return bool(
        (one - other).abs().max() <= between * scale and (one - alone).abs().max() <= max(1e-4, 16 * eps) * scale
    )
