"""The order of an epoch, computed one step at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ldata.ragged import Array
from ldata.sampling.mixture import Streams
from ldata.sampling.randomness import derive_key, permute
from ldata.sampling.tasks import Task


class Plan(Protocol):
    """Says which rows make each global batch. It reads no rows, and its length is the same in every epoch."""

    def __len__(self) -> int: ...

    def row_ids(self, epoch: int, step: int) -> Array: ...


@dataclass(frozen=True)
class Pool:
    """Rows that are cut into batches together."""

    tasks: tuple[Task, ...]
    row_ids: Array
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


class PoolPlan:
    """Batches that each come from one pool. A seed shuffles the rows of each pool, and all batches, every epoch."""

    def __init__(self, pools: Sequence[Pool], seed: int | None) -> None:
        self.pools = list(pools)
        self._seed = seed
        self._first_batch = np.cumsum([0, *(pool.steps for pool in pools)])

    def __len__(self) -> int:
        return int(self._first_batch[-1])

    def row_ids(self, epoch: int, step: int) -> Array:
        [batch] = self._shuffle(np.array([step]), len(self), "batches", epoch)
        index = int(np.searchsorted(self._first_batch, batch, side="right")) - 1
        pool, within = self.pools[index], int(batch - self._first_batch[index])
        positions = np.arange(pool.boundary(within), pool.boundary(within + 1))
        if pool.streams is None or len(pool.tasks) > 1:  # one stream is shuffled already, with its repeats far apart
            positions = self._shuffle(positions, pool.size, "rows", epoch, index)
        return pool.row_ids[pool.streams.indices(positions, epoch, self._seed) if pool.streams else positions]

    def rows_per_epoch(self) -> int:
        return sum(pool.boundary(pool.steps) for pool in self.pools)

    def is_whole(self, rows: int) -> bool:
        """Whether an epoch holds each of that many rows once."""
        return self.rows_per_epoch() == rows and not any(pool.streams for pool in self.pools)

    def _shuffle(self, positions: Array, size: int, *purpose: int | str) -> Array:
        return positions if self._seed is None else permute(derive_key(self._seed, *purpose), size, positions)
