"""Finds out before training whether an optimiser can update sharded weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, ones

from ldata.common.errors import UserError, first_line


def check_takes_shards(make: Callable[[list[dict[str, Any]]], torch.optim.Optimizer], mesh: DeviceMesh) -> None:
    """Refuses an optimiser that cannot take a step on a small sharded matrix. `make` is given the groups of weights."""
    weight = torch.nn.Parameter(ones(64, 64, device_mesh=mesh, placements=[*[Replicate()] * (mesh.ndim - 1), Shard(0)]))
    weight.grad = torch.ones_like(weight)
    optimizer = make([{"params": [weight], "weight_decay": 0.0}])
    try:
        optimizer.step()
    except (NotImplementedError, RuntimeError) as error:
        raise UserError(
            f"{type(optimizer).__name__} cannot update sharded weights ({first_line(error)[:200]}). Use "
            "optimizer=adamw, or trainer=ddp."
        ) from error
