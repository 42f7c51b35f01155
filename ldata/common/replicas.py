"""A replica is one copy of the model: the unit that gets its own data."""

import torch

from ldata.common.errors import UserError, check_int


def replica_of(rank: int | None, world_size: int | None, n_shards: int = 1) -> tuple[int, int]:
    """The index and the count of replicas, each of `n_shards` consecutive ranks. By default, of the process group."""
    check_int("n_shards", n_shards)
    if rank is None and world_size is None:
        has_group = torch.distributed.is_available() and torch.distributed.is_initialized()
        rank, world_size = (torch.distributed.get_rank(), torch.distributed.get_world_size()) if has_group else (0, 1)
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise UserError(
            f"rank={rank} and world_size={world_size} name no replica. Give both, with 0 <= rank < world_size."
        )
    if world_size % n_shards:
        raise UserError(f"n_shards={n_shards} does not divide the {world_size} ranks. Give the ranks of one model.")
    return rank // n_shards, world_size // n_shards
