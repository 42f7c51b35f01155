"""What the ranks of a job tell one another. It goes over the host, so that no device has to be waited for."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ldata.common import resume
from ldata.common.errors import UserError, some
from ldata.common.files import digest_of
from ldata.common.ragged import Array

Value = TypeVar("Value")

PATIENCE = timedelta(days=30)  # preparing may take any time; a rank that dies is still noticed at once
_DIFFERENCES_SHOWN = 8


def are_joined() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def highest(value: int) -> int:
    if not are_joined():
        return value
    dist.all_reduce(tensor := torch.tensor([value]), dist.ReduceOp.MAX, _host_group(dist.group.WORLD, None))
    return int(tensor)


def of_all(values: Array) -> Array:
    """[ranks, values]"""
    if not are_joined():
        return values[None]
    parts = [torch.empty(len(values), dtype=torch.float64) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, torch.from_numpy(values).double(), _host_group(dist.group.WORLD, None))
    return torch.stack(parts).numpy()


def from_rank(rank: int, compute: Callable[[], Value]) -> Value:
    """What that rank computes, or the mistake that it finds, on all."""
    if not are_joined():
        return compute()
    group = _host_group(dist.group.WORLD, PATIENCE)
    try:
        box: list[Any] = [compute() if dist.get_rank() == rank else None]
    except UserError as error:
        box = [error]
    dist.broadcast_object_list(box, rank, group)
    if isinstance(box[0], UserError):
        raise box[0]
    return box[0]


def check_agreement(describe: Callable[[], Mapping[str, Any]]) -> None:
    """Waits until all ranks have described their data, however long that takes, and stops all if they differ."""
    group = _host_group(dist.group.WORLD, PATIENCE)
    own, digests = resume.record(describe())["settings"], [""] * dist.get_world_size()
    dist.all_gather_object(digests, digest_of(own), group)
    if others := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
        first, other = from_rank(0, lambda: own), from_rank(others[0], lambda: own)
        lines = resume.differences(first, other, form=f"{{}} on rank 0, {{}} on rank {others[0]}")[:_DIFFERENCES_SHOWN]
        listed = "".join(f"  {line}\n" for line in lines)
        raise UserError(
            f"These ranks see other data or settings than rank 0: {some(list(map(str, others)))}.\n{listed}"
            "Give every node the same files, tokenizer, code and command."
        )


@cache
def _host_group(world: Any, timeout: timedelta | None) -> Any:
    return dist.new_group(backend="gloo", timeout=timeout)
