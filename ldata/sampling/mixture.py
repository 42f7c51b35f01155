"""Mixtures: how many rows each task gives to an epoch, and which."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ldata.common.ragged import Array
from ldata.common.randomness import derive_key
from ldata.sampling.tasks import Task, TaskRows


def quotas(tasks: TaskRows, temperature: float) -> dict[Task, int]:
    """The temperature shares all rows out anew, in proportion to size ** (1 / temperature). Weights then multiply."""
    sizes: Counter[str] = Counter()
    for task, rows in tasks.items():
        sizes[task.source] += len(rows) * bool(task.weight)
    largest = max(*sizes.values(), 1)
    shares = {source: (size / largest) ** (1 / temperature) for source, size in sizes.items() if size}
    scale = sizes.total() / (sum(shares.values()) or 1)
    return {
        task: max(round(task.weight * scale * shares[task.source] * len(rows) / sizes[task.source]), 1)
        for task, rows in tasks.items()
        if task.weight
    }


@dataclass(frozen=True)
class Streams:
    """The tasks of a pool, each as its rows in one order after another without end. An epoch takes the next `quotas`.

    So a task that gives fewer rows than it has shows them all in turn, and one that gives more repeats them evenly.
    """

    names: tuple[str, ...]
    sizes: Array
    quotas: Array

    def indices(
        self, positions: Array, epoch: int, seed: int | None, permute: Callable[[int, int, Array], Array]
    ) -> Array:
        """Into the pool's rows, for positions in an epoch's share."""
        ends = np.cumsum(self.quotas)
        tasks = np.searchsorted(ends, positions, side="right")
        passes, places = np.divmod(positions - ends[tasks] + (epoch + 1) * self.quotas[tasks], self.sizes[tasks])
        for task, number in set(zip(tasks.tolist(), passes.tolist(), strict=True)) if seed is not None else ():
            own, key = (tasks == task) & (passes == number), derive_key(seed or 0, "stream", self.names[task], number)
            places[own] = permute(key, int(self.sizes[task]), places[own])
        return (np.cumsum(self.sizes) - self.sizes)[tasks] + places
