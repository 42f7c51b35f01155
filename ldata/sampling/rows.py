"""A global batch, and one rank's share of it. The rows of other ranks are worked out only if a collator asks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from ldata.common.errors import UserError
from ldata.common.ragged import Array, spans
from ldata.common.randomness import Randomness, derive_key, scramble
from ldata.sampling.balancing import RANKS_BALANCED_TOGETHER, deal
from ldata.sampling.packing import PackPlan, Packs
from ldata.sampling.plan import BatchOfPool, Plan, PoolPlan
from ldata.sampling.split_rows import SplitRows
from ldata.sampling.tasks import Task
from ldata.store.store import Store
from ldata.store.texts import Texts
from ldata.text.tokenizer import Tokenizer

FILLER = -1
OwnTask = TypeVar("OwnTask", bound=Task)


@dataclass(frozen=True, eq=False)
class GlobalBatch:
    """Its units, which are what ranks share out, are rows or packs."""

    store: Store
    division: SplitRows
    tokenizer: Tokenizer
    plan: Plan
    seed: int
    split: str
    epoch: int
    step: int
    costs: Callable[["Rows"], Array | None]  # the tokens of each row, where they are known

    @cached_property
    def units(self) -> BatchOfPool | Array:
        order = self.plan.order if isinstance(self.plan, PackPlan) else self.plan
        if type(order) is PoolPlan:
            return order.batch(self.epoch, self.step)
        return np.asarray(order.row_ids(self.epoch, self.step), np.int64)

    @cached_property
    def whole(self) -> "Rows":
        return Rows(self, np.arange(len(self.units)), np.ones(len(self.units), bool))

    @cached_property
    def tasks(self) -> tuple[Task, ...]:
        if isinstance(self.plan, PoolPlan) and isinstance(self.units, BatchOfPool) and len(self.units.pool.tasks) == 1:
            return self.division.tasks_of(self.store.input_of(self.units.pool.row_ids[np.zeros(1, np.int64)]))
        return self.division.tasks_of(self.store.input_of(self.whole._stored_ids))

    def share(self, rank: int, world_size: int) -> "Rows":
        if world_size == 1:
            return self.whole
        count = len(self.units)
        each = -(-count // world_size)
        places = np.arange(rank * each, (rank + 1) * each)
        if self.split == "train" and each > 1 and places[0] < count and not isinstance(self.plan, PackPlan):
            first = rank - rank % RANKS_BALANCED_TOGETHER
            near = np.arange(first * each, min((first + RANKS_BALANCED_TOGETHER) * each, count))
            if (costs := self.costs(Rows(self, near, np.ones(len(near), bool)))) is not None:
                places[places < count] = near[deal(costs, np.bincount(near // each - first).tolist()) == rank - first]
        return Rows(self, np.minimum(places, count - 1), places < count)


@dataclass(frozen=True, eq=False)
class Rows:
    """`rows["name"]` reads a stored column: an array of one value a row, or a `Ragged`. Iterating gives a dict a row.

    All ranks get equally many rows, or packs. Filler evens them out: it repeats a real one, so a collator need not tell
    it apart, and a loss must give it no weight.
    """

    _batch: GlobalBatch
    _places: Array  # among the batch's units
    _are_real: Array

    def __len__(self) -> int:
        return len(self._stored_ids if self.packs else self._places)

    def __getitem__(self, column: str) -> Any:
        return self._batch.store.read(column, self._stored_ids)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        names = [name for name in self._batch.store.columns if not name.startswith("_")]
        for values in zip(*(self[name] for name in names), strict=True):
            yield {
                name: value if isinstance(value, str) else value.tolist()
                for name, value in zip(names, values, strict=True)
            }

    @property
    def split(self) -> str:
        """The loader that the batch is for: "train", "validation" or "test"."""
        return self._batch.split

    @property
    def training(self) -> bool:
        return self.split == "train"

    @property
    def tasks(self) -> tuple[Task, ...]:
        """Those that the global batch draws on."""
        return self._batch.tasks

    @property
    def tokenizer(self) -> Tokenizer:
        """The one that the rows were encoded with."""
        return self._batch.tokenizer

    @property
    def texts(self) -> Texts:
        """Resolves the references that a `SharedTexts` column holds."""
        return self._batch.store.texts

    @property
    def ids(self) -> Array:
        return np.where(self.is_real, self._stored_ids, FILLER)

    @cached_property
    def is_real(self) -> Array:
        """False for filler."""
        return self._are_real.repeat(self.packs.rows.lengths) if self.packs else self._are_real

    @cached_property
    def positions(self) -> Array:
        """Where each row stands in the global batch."""
        if (packs := self.packs and self.global_batch.packs) is None:
            return self._places
        sizes = packs.rows.lengths
        return spans((np.cumsum(sizes) - sizes)[self._places], sizes[self._places])

    @cached_property
    def packs(self) -> Packs | None:
        """Under a packing collator, how the rows form packs."""
        plan = self._batch.plan
        return plan.packs.take(self._batch.units[self._places]) if isinstance(plan, PackPlan) else None

    @property
    def global_batch(self) -> "Rows":
        """The rows of all ranks, without filler. Whatever looks across rows must look at these."""
        return self._batch.whole

    @cached_property
    def _stored_ids(self) -> Array:
        if self.packs:
            return self.packs.rows.flat()
        known = vars(self._batch.whole).get("_stored_ids") if "whole" in vars(self._batch) else None
        return self._batch.units[self._places] if known is None else known[self._places]

    def _others(self, positions: Array) -> "Rows":
        """Those rows of a global batch that is not packed."""
        return Rows(self._batch, positions, np.ones(len(positions), bool))


class RowRandomness(Randomness):
    """Training rows draw by their place in the epoch; others by their id, so that the batch size changes no draw."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    @property
    def global_batch(self) -> Randomness:
        return RowRandomness(self._rows.global_batch)

    @cached_property
    def _keys(self) -> Array:  # type: ignore[override]
        rows, batch = self._rows, self._rows._batch
        if rows.training:
            return scramble(derive_key(batch.seed, batch.split, batch.epoch, batch.step), rows.positions)
        return scramble(derive_key(batch.seed, batch.split), rows._stored_ids)


def task_of(rows: Rows, cls: type[OwnTask], recipes: str) -> OwnTask:
    """For a collator that only some recipes can use, and in which all tasks have the same options."""
    [task] = rows._batch.division.tasks_of(rows._batch.store.input_of(rows._stored_ids[:1]))
    if not isinstance(task, cls):
        raise UserError(f"This data/collator is for another recipe. Use it with +data={recipes}.")
    return task
