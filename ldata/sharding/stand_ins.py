"""Puts whole weights in the place of a module's shards for a while."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ldata.modeling.deferred import Deferred, computed, places_of_weights
from ldata.sharding.units import local, own_part


@contextmanager
def standing_in(root: nn.Module, wholes: Mapping[DTensor, Tensor], *, keeps_changes: bool) -> Iterator[None]:
    """Replaces each shard with its whole, which may be deferred.

    Args:
        keeps_changes: Whether what is written to a whole goes into its shard afterwards.
    """
    stand_ins: dict[Tensor, Tensor] = {
        shard: nn.Parameter(whole, shard.requires_grad) for shard, whole in wholes.items()
    }
    before = {shard: _way_to(stand_in) for shard, stand_in in stand_ins.items()}
    places = [(module, name, weight) for module, name, weight in places_of_weights(root) if weight in stand_ins]
    for module, name, shard in places:
        setattr(module, name, stand_ins[shard])
    try:
        yield
    finally:
        for module, name, shard in places:
            setattr(module, name, shard)
    if keeps_changes:
        for sharded in wholes:
            way = _way_to(stand_ins[sharded])
            if way is None or way is not before[sharded]:
                local(sharded).copy_(own_part(sharded, computed(stand_ins[sharded].detach())))


def _way_to(weight: Tensor) -> object:
    """Returns how a deferred weight is computed, which is another object after any change. A real one gives None."""
    return weight.storage_of_values.compute if isinstance(weight, Deferred) else None
