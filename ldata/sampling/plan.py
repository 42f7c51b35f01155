"""The order of an epoch, computed one step at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from ldata.common.ragged import Array
from ldata.common.randomness import derive_key, permute
from ldata.sampling.blocks import Blocks, interleave
from ldata.sampling.mixture import Streams
from ldata.sampling.tasks import Task
from ldata.store.shards import gather


class Plan(Protocol):
    """Says which rows make each global batch. It reads no rows, and its length is the same in every epoch."""

    def __len__(self) -> int: ...

    def row_ids(self, epoch: int, step: int) -> Array: ...


class Chain:
    """Arrays end to end, without a copy of them."""

    def __init__(self, parts: Sequence[Array]) -> None:
        self._parts = parts
        self._starts = np.cumsum([0, *map(len, parts)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, positions: Array) -> Array:
        owners = np.searchsorted(self._starts, positions, side="right") - 1
        places = positions - self._starts[owners]
        return gather(owners, lambda part, selection: self._parts[part][places[selection]])


@dataclass(frozen=True)
class Pool:
    """Rows that are cut into batches together."""

    tasks: tuple[Task, ...]
    row_ids: Chain
    batch_size: int
    drop_last: bool = False
    task_sizes: tuple[int, ...] = ()
    streams: Streams | None = None  # in a mixture

    @property
    def size(self) -> int:
        """The rows that it gives to an epoch."""
        return len(self.row_ids) if self.streams is None else int(self.streams.quotas.sum())

    @property
    def name(self) -> str:
        return "+".join(task.name for task in self.tasks)

    @property
    def needs_company(self) -> bool:
        return any(task.needs_company for task in self.tasks)

    @property
    def steps(self) -> int:
        full, tail = divmod(self.size, self.batch_size)
        joins_last_batch = self._has_lone_tail and self.batch_size == 2
        return full + bool(tail and not self.drop_last and not joins_last_batch)

    def boundary(self, batch: int) -> int:
        """The position at which a batch starts; for `batch == steps`, the number of rows used in an epoch."""
        if batch == self.steps and not self.drop_last:
            return self.size
        # A last row that needs company takes one from the batch before, or joins it if that holds only two.
        borrows = self._has_lone_tail and self.batch_size > 2 and batch == self.steps - 1
        return batch * self.batch_size - borrows

    @property
    def _has_lone_tail(self) -> bool:
        full, tail = divmod(self.size, self.batch_size)
        return tail == 1 and full > 0 and not self.drop_last and self.needs_company


@dataclass(frozen=True)
class BatchOfPool:
    """The row ids of a global batch, of which only those that are indexed are computed."""

    pool: Pool
    positions: range  # in the pool's order for the epoch
    ids_at: Callable[[Array], Array]

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, places: Array) -> Array:
        return np.asarray(self.ids_at(places + self.positions.start), np.int64)


class PoolPlan:
    """Batches that each come from one pool. A seed shuffles the rows of each pool, and all batches, every epoch."""

    def __init__(self, pools: Sequence[Pool], seed: int | None, blocks: Blocks | None = None) -> None:
        self.pools = list(pools)
        self._seed = seed
        self._blocks = blocks
        self._first_batch = np.cumsum([0, *(pool.steps for pool in pools)])

    def __len__(self) -> int:
        return int(self._first_batch[-1])

    def row_ids(self, epoch: int, step: int) -> Array:
        batch = self.batch(epoch, step)
        return batch[np.arange(len(batch))]

    def batch(self, epoch: int, step: int) -> BatchOfPool:
        index, within = self._place(epoch, step)
        pool = self.pools[index]
        positions = range(pool.boundary(within), pool.boundary(within + 1))
        return BatchOfPool(pool, positions, partial(self._ids_at, epoch, index))

    def rows_per_epoch(self) -> int:
        return sum(pool.boundary(pool.steps) for pool in self.pools)

    def is_whole(self, rows: int) -> bool:
        """Whether an epoch holds each of that many rows once."""
        return self.rows_per_epoch() == rows and not any(pool.streams for pool in self.pools)

    def _place(self, epoch: int, step: int) -> tuple[int, int]:
        """The index of a step's pool, and of its batch there."""
        if self._seed is not None:
            key = derive_key(self._seed, "batches", epoch)
            if self._blocks:
                return interleave(key, np.diff(self._first_batch), step)
            [step] = permute(key, len(self), np.array([step]))
        index = int(np.searchsorted(self._first_batch, step, side="right")) - 1
        return index, int(step - self._first_batch[index])

    def _ids_at(self, epoch: int, index: int, positions: Array) -> Array:
        pool, blocks = self.pools[index], self._blocks
        # One stream is shuffled already, with its repeats far apart.
        if self._seed is not None and (pool.streams is None or len(pool.tasks) > 1 or blocks):
            key = derive_key(self._seed, "rows", epoch, index)
            positions = (blocks.permute if blocks else permute)(key, pool.size, positions)
        if pool.streams:
            positions = pool.streams.indices(positions, epoch, self._seed, blocks.permute_whole if blocks else permute)
        return pool.row_ids[positions]
