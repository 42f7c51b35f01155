"""Joining equally shaped tensors of all ranks, in rank order."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ldata.common.ranks import are_joined


def gather(tensor: Tensor) -> Tensor:
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor.contiguous())
    return torch.cat(parts)


def gather_with_gradient(tensor: Tensor) -> Tensor:
    """In the backward pass, a rank's rows receive the gradient from the losses of all ranks."""
    return _Gather.apply(tensor)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return gather(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.chunk(dist.get_world_size())[dist.get_rank()]


def summed(tensor: Tensor) -> Tensor:
    """Over all ranks. Lightning's own reduction starts with a barrier, at which the host waits for the device."""
    if are_joined():
        dist.all_reduce(tensor := tensor.clone())
    return tensor
