"""What the ranks of a job tell one another. It goes over the host, so that no device has to be waited for."""

import weakref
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
_meeting: list[weakref.WeakMethod[Callable[[], None]]] = []  # at most one


def are_joined() -> bool:
    """Returns whether this process is in a process group of several ranks."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def precede_collectives_with(method: Callable[[], None]) -> None:
    """Makes `meet` call that method, for as long as its object lives."""
    _meeting[:] = [weakref.WeakMethod(method)]


def meet() -> None:
    """Comes before any collective call. Where weights are sharded, another rank may still need this one's part."""
    method = _meeting[0]() if _meeting else None
    if method and are_joined():
        method()


def highest(value: int) -> int:
    """Returns the highest of all ranks' values."""
    if not are_joined():
        return value
    meet()
    tensor = torch.tensor([value])
    dist.all_reduce(tensor, dist.ReduceOp.MAX, _host_group(dist.group.WORLD, None))
    return int(tensor)


def of_all(values: Array) -> Array:
    """Returns [ranks, values]: the one-dimensional array of every rank, in order."""
    if not are_joined():
        return values[None]
    meet()
    parts = [torch.empty(len(values), dtype=torch.float64) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, torch.from_numpy(values).double(), _host_group(dist.group.WORLD, None))
    return torch.stack(parts).numpy()


def from_rank(rank: int, compute: Callable[[], Value]) -> Value:
    """Calls `compute` on one rank, and returns its result on all. A `UserError` is raised on all as well."""
    if not are_joined():
        return compute()
    meet()
    group = _host_group(dist.group.WORLD, PATIENCE)
    box: list[Any] = [None]  # the broadcast fills it in place
    if dist.get_rank() == rank:
        try:
            box[0] = compute()
        except UserError as error:
            box[0] = error
    meet()  # again, since `compute` may run the model
    dist.broadcast_object_list(box, rank, group)
    result = box[0]
    if isinstance(result, UserError):
        raise result
    return result


def check_agreement(describe: Callable[[], Mapping[str, Any]]) -> None:
    """Waits until all ranks have described their data, however long that takes, and stops all if they differ."""
    meet()
    group = _host_group(dist.group.WORLD, PATIENCE)
    settings = resume.record(describe())["settings"]
    digests = [""] * dist.get_world_size()
    dist.all_gather_object(digests, digest_of(settings), group)
    differing_ranks = [rank for rank, digest in enumerate(digests) if digest != digests[0]]
    if not differing_ranks:
        return
    other_rank = differing_ranks[0]
    first_settings = from_rank(0, lambda: settings)
    other_settings = from_rank(other_rank, lambda: settings)
    lines = resume.differences(first_settings, other_settings, form=f"{{}} on rank 0, {{}} on rank {other_rank}")
    listed = "".join(f"  {line}\n" for line in lines[:_DIFFERENCES_SHOWN])
    raise UserError(
        f"These ranks see other data or settings than rank 0: {some(list(map(str, differing_ranks)))}.\n{listed}"
        "Give every node the same files, tokenizer, code and command."
    )


@cache
def _host_group(world: Any, timeout: timedelta | None) -> Any:
    """Returns a gloo group of all ranks. `world` only keys the cache, so that a new job gets a new group."""
    return dist.new_group(backend="gloo", timeout=timeout)
