"""A replica is the unit that gets a share of each batch. Under DDP and FSDP, each rank is one."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ldata.common import ranks
from ldata.common.errors import UserError, check_int

Item = TypeVar("Item")


@dataclass(frozen=True)
class Replicas:
    """This process's place among the replicas, and the ways to combine their results. The default is one alone.

    Every replica must make the same calls in the same order.

    Attributes:
        index: Which replica this process belongs to.
        count: How many there are.
        group: The process group that has one rank of each replica. None means all ranks.
    """

    index: int = 0
    count: int = 1
    group: Any = None

    @staticmethod
    def of(module: Any) -> "Replicas":
        """Returns the replicas of the trainer that runs a `LightningModule`, or one alone if it has no trainer."""
        try:
            trainer = module.trainer
        except (RuntimeError, AttributeError):  # the first is how Lightning says that none is attached
            return Replicas()
        return Replicas.of_trainer(trainer)

    @staticmethod
    def of_trainer(trainer: Any) -> "Replicas":
        """Returns the data-parallel layout of a Lightning `Trainer`."""
        layout = trainer.distributed_sampler_kwargs
        if not layout:
            return Replicas()
        group = None
        if layout["num_replicas"] != trainer.world_size and hasattr(trainer.strategy, "device_mesh"):
            group = trainer.strategy.device_mesh["data_parallel"].get_group()
        return Replicas(layout["rank"], layout["num_replicas"], group)

    @staticmethod
    def of_ranks(rank: int | None = None, world_size: int | None = None, n_shards: int = 1) -> "Replicas":
        """Returns replicas of `n_shards` consecutive ranks each. The ranks default to those of the process group."""
        check_int("n_shards", n_shards)
        if rank is None and world_size is None:
            if dist.is_available() and dist.is_initialized():
                rank, world_size = dist.get_rank(), dist.get_world_size()
            else:
                rank, world_size = 0, 1
        if rank is None or world_size is None or not 0 <= rank < world_size:
            raise UserError(
                f"rank={rank} and world_size={world_size} name no replica. Give both, with 0 <= rank < world_size."
            )
        if world_size % n_shards:
            raise UserError(f"n_shards={n_shards} does not divide the {world_size} ranks. Give the ranks of one model.")
        return Replicas(rank // n_shards, world_size // n_shards)

    def sum(self, tensor: Tensor) -> Tensor:
        """Returns the sum of all replicas' tensors, without a gradient.

        Lightning's own reduction starts with a barrier, at which the host would wait for the device.
        """
        if self.count == 1:
            return tensor
        total = tensor.detach().clone(memory_format=torch.contiguous_format)
        ranks.meet()
        dist.all_reduce(total, group=self.group)
        return total

    def gather(self, tensor: Tensor) -> Tensor:
        """Joins the equally shaped tensors of all replicas along their first dimension, in order.

        In the backward pass, a replica's rows receive the gradient from the losses of all replicas.
        """
        if self.count == 1:
            return tensor
        return _Gather.apply(tensor, self)

    def gather_lists(self, items: list[Item]) -> list[Item]:
        """Returns the items of all replicas, in order. They can be anything that pickles."""
        if self.count == 1:
            return items
        lists: list[Any] = [None] * self.count
        ranks.meet()
        dist.all_gather_object(lists, items, self.group)
        return [item for replica_items in lists for item in replica_items]


class _Gather(torch.autograd.Function):
    """An all-gather whose backward pass sums the gradients of all replicas, and keeps this replica's rows."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, replicas: Replicas) -> Tensor:
        ctx.replicas = replicas
        parts = [torch.empty_like(tensor, memory_format=torch.contiguous_format) for _ in range(replicas.count)]
        ranks.meet()
        dist.all_gather(parts, tensor.contiguous(), replicas.group)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        replicas = ctx.replicas
        return replicas.sum(gradient).chunk(replicas.count)[replicas.index], None
