"""How many tokens a training pass can hold."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

import torch

_COPIES_OF_A_WEIGHT = 4  # itself, its gradient and AdamW's two moments
_ACTIVATION_SHARE = 0.5  # of what the weights leave; the rest is for the backward pass and for fragmentation
# A CPU gains from a larger pass only until the work on the weights, once in each pass, no longer counts.
_CPU_SHARE, _CPU_BYTES = 1 / 3, 256 << 20


def tokens_that_fit(
    model: torch.nn.Module, forward: Callable[[int], int], local_ranks: int, *, splits_freely: bool = False
) -> int:
    """Measures what the real model keeps for its backward pass. `forward(rows)` runs it and returns its tokens.

    Goes by the device's total memory rather than what is free, so that a rerun cuts its batches in the same places.
    `splits_freely` says that micro-batches cost no second forward pass.
    """
    (small, few), (large, many) = (_saved_bytes(forward, rows) for rows in (1, 2))
    per_token = max((large - small) / (many - few), 1)  # the difference leaves out the weights that are saved too
    weights = sum(weight.nbytes * (_COPIES_OF_A_WEIGHT if weight.requires_grad else 1) for weight in model.parameters())
    device = next(model.parameters()).device
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    else:
        total = _host_memory() // local_ranks
    room = (total - weights) * _ACTIVATION_SHARE
    if splits_freely and device.type == "cpu":
        return max(int(min(room, max(weights * _CPU_SHARE, _CPU_BYTES)) / per_token), 1)
    return max(int(room / per_token), few)


def _saved_bytes(forward: Callable[[int], int], rows: int) -> tuple[int, int]:
    sizes: list[int] = []
    # The hook counts each tensor in place of keeping it, so the measurement itself takes no memory to speak of.
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.nbytes), lambda packed: packed):
        tokens = forward(rows)
    return sum(sizes), tokens


def _host_memory() -> int:
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with contextlib.suppress(OSError, ValueError):  # no container, or one without a limit
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
