"""A pool holds the rows that are cut into batches together: those of one task, or of several."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ldata.common.ragged import Array
from ldata.sampling.mixture import Streams
from ldata.sampling.tasks import Task
from ldata.store.shards import gather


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

    @cached_property
    def row_of_only_task(self) -> int | None:
        """The id of one of its rows if it has a single task, else None."""
        return int(self.row_ids[np.zeros(1, np.int64)][0]) if len(self.tasks) == 1 else None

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
