"""Keeps packed rows from attending to one another. A model that lets them gives no sign, so it is tested."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ldata.common.errors import UserError
from ldata.common.ragged import Array, spans
from ldata.modeling.devices import tf32, to_device
from ldata.modeling.models import evaluating
from ldata.modeling.probes import MODEL_ERRORS
from ldata.modeling.routers import routed_stacks, taking_router_logits

# Given the model and a batch's position ids, it returns the inputs under which each packed row computes as if alone.
Isolation = Callable[[Any, Tensor], dict[str, Any]]

_TOKENS_PER_TEXT = 6  # in the test


def find_isolation(model: Any, ids: Tensor, longest_row: int) -> Isolation:
    """Returns the cheapest `Isolation` that works for the model. Raises a `UserError` if none does.

    Args:
        ids: Tokens to test with, as for `isolates`.
        longest_row: The most tokens in a row, which decides whether the model's sliding window matters.
    """
    config = model.config.get_text_config()
    window = getattr(config, "sliding_window", None) or longest_row
    has_window = getattr(config, "use_sliding_window", True) and window < longest_row
    candidates = [_by_positions]
    if not has_window:  # a mask would replace the window
        candidates.append(_by_mask)
    for isolation in candidates:
        if isolates(model, partial(_inputs_for_lengths, model, isolation), ids):
            return isolation
    raise UserError(
        f"model.name: in {type(model).__name__}, packed rows would attend to one another or lose their positions. "
        "Use data/collator=padded, which groups rows by length and so computes little padding."
    )


def _by_positions(model: Any, positions: Tensor) -> dict[str, Any]:
    return {"position_ids": positions}


def _by_mask(model: Any, positions: Tensor) -> dict[str, Any]:
    """Returns the positions with a causal mask that hides the other rows.

    The mask is additive and has four dimensions, which is the one form that every attention implementation reads alike.
    """
    row_numbers = (positions == 0).cumsum(dim=1)
    is_hidden = ~(row_numbers[:, :, None] == row_numbers[:, None, :]).tril()
    mask = torch.zeros_like(is_hidden, dtype=model.dtype).masked_fill_(is_hidden, torch.finfo(model.dtype).min)
    return {"position_ids": positions, "attention_mask": mask[:, None]}


def _inputs_for_lengths(model: Any, isolation: Isolation, lengths: Array) -> dict[str, Any]:
    positions = torch.from_numpy(spans(np.zeros_like(lengths), lengths))[None]  # [3, 2] gives [[0, 1, 2, 0, 1]]
    return isolation(model, positions)


@torch.no_grad()
def isolates(model: Any, inputs_for: Callable[[Array], dict[str, Any]], ids: Tensor) -> bool:
    """Returns whether a text between two others in one sequence computes as if it were alone.

    Args:
        inputs_for: Returns the model's inputs but the ids, for texts of the given lengths that lie end to end.
        ids: At least 30 different tokens, which make the text and two pairs of neighbours for it.
    """
    text, *neighbours = ids[: 5 * _TOKENS_PER_TEXT].view(5, 1, -1).to(model.device)

    def output_for(ids: Tensor, **inputs: Any) -> Tensor:
        output = model(input_ids=ids, **inputs)
        return (output.logits if hasattr(output, "logits") else output[0]).float()  # a loss may come before them

    def output_between(before: Tensor, after: Tensor, inputs: dict[str, Any]) -> Tensor:
        return output_for(torch.cat([before, text, after], dim=1), **inputs)[:, _TOKENS_PER_TEXT:-_TOKENS_PER_TEXT]

    with evaluating(model), tf32(model.device, False), taking_router_logits(routed_stacks(model)):
        try:
            alone = output_for(text, use_cache=False)
            inputs = to_device(inputs_for(np.full(3, _TOKENS_PER_TEXT)), model.device) | {"use_cache": False}
            first = output_between(neighbours[0], neighbours[1], inputs)
            second = output_between(neighbours[2], neighbours[3], inputs)
        except torch.OutOfMemoryError:
            raise
        except MODEL_ERRORS:
            return False
    eps = torch.finfo(model.dtype).eps
    scale = alone.abs().max()
    # Against other neighbours there is next to no rounding, so that a faint leak shows too; unless they choose other
    # experts, which then get other batches.
    has_experts = any("expert" in name for name, _ in model.named_modules())
    neighbour_tolerance = 16 * (eps if has_experts else torch.finfo(torch.float32).eps)
    ignores_neighbours = (first - second).abs().max() <= neighbour_tolerance * scale
    matches_alone = (first - alone).abs().max() <= max(1e-4, 16 * eps) * scale
    return bool(ignores_neighbours and matches_alone)
