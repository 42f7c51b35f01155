"""Trains a few rows of a vocabulary head while it stays a frozen `nn.Linear`, which the chunked loss needs.

peft's layer for that copies the whole matrix in each call, and gives it a whole gradient. Here the matrix gets one more
column for each trained row, which is 1 in that row and else 0. The input gets one more feature for each, which is what
training has added to that row's logit. So with `W` frozen, and `D` the change of the rows,

    logits = [h, h @ D.T] @ [W, one_hot].T

and the rows get their gradient through the input.
"""

from typing import Any

import torch
from torch import Tensor, nn

_ALIGNMENT = 8  # tensor cores want widths that are multiples of this


def widened_head(token_adapter: Any) -> nn.Linear:
    """Returns a plain linear layer that computes what that `TrainableTokensLayer` of peft does, with its parameters."""
    head = token_adapter.base_layer
    ids = token_adapter.token_indices["default"]
    width = head.in_features
    wide = head.weight.new_zeros(head.out_features, width + len(ids) + -len(ids) % _ALIGNMENT)
    wide[:, :width] = head.weight.data
    wide[ids, range(width, width + len(ids))] = 1
    head.weight.data = wide[:, :width]  # so that the matrix is held once

    linear = nn.Linear(wide.shape[1], head.out_features, bias=False, device="meta")
    linear.weight = nn.Parameter(wide, requires_grad=False)
    linear.bias = head.bias
    linear.token_adapter = token_adapter  # under peft's own name, so that a checkpoint's keys are the same either way
    linear.register_buffer("trained_ids", torch.tensor(ids, device=wide.device), persistent=False)
    linear.register_forward_pre_hook(_with_changes_of_logits)
    return linear


def _with_changes_of_logits(linear: Any, arguments: tuple[Tensor]) -> Tensor:
    [hidden] = arguments
    adapter = linear.token_adapter
    change = adapter.trainable_tokens_delta["default"] - adapter.base_layer.weight.index_select(0, linear.trained_ids)
    if adapter.disable_adapters:
        change = torch.zeros_like(change)
    added = nn.functional.linear(hidden, change.to(hidden.dtype)).to(hidden.dtype)
    unused_columns = linear.in_features - hidden.shape[-1] - len(change)
    return torch.cat([hidden, nn.functional.pad(added, (0, unused_columns))], dim=-1)
