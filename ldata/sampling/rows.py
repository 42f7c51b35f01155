"""A global batch, and one replica's share of it. The rows of other replicas are worked out only if a collator asks."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from ldata.common.errors import UserError
from ldata.common.ragged import Array, spans
from ldata.common.randomness import Randomness, derive_key, scramble
from ldata.common.replicas import Replicas
from ldata.sampling.balancing import RANKS_BALANCED_TOGETHER, balance_across_ranks
from ldata.sampling.packing import Packs
from ldata.sampling.plan import BasePlan, PlannedBatch
from ldata.sampling.split_rows import SplitRows
from ldata.sampling.tasks import Task
from ldata.store.store import Store
from ldata.store.texts import Texts
from ldata.text.tokenizer import Tokenizer

FILLER = -1
Context = TypeVar("Context")


@dataclass(frozen=True, eq=False, kw_only=True)
class GlobalBatch:
    """The batch of one step, over all replicas. What they share out are its units: rows, or else packs of rows."""

    store: Store
    splits: SplitRows
    tokenizer: Tokenizer
    context: Any
    plan: BasePlan
    seed: int
    split: str
    epoch: int
    step: int

    @cached_property
    def planned(self) -> PlannedBatch:
        """The batch as the plan gives it, before any of its ids is computed."""
        return self.plan.batch(self.epoch, self.step)

    @cached_property
    def whole(self) -> "Rows":
        """All its rows."""
        return self.rows_at(np.arange(self.planned.size))

    @cached_property
    def tasks(self) -> tuple[Task, ...]:
        """The tasks that its rows belong to."""
        row_of_only_task = self.planned.row_of_only_task
        row_ids = self.whole.stored_ids if row_of_only_task is None else np.array([row_of_only_task])
        return self.splits.tasks_of(self.store.input_of(row_ids))

    def rows_at(self, places: Array) -> "Rows":
        """Returns the units at those places of the batch."""
        return Rows(self, places, np.ones(len(places), bool))

    def share(self, replicas: Replicas, row_costs: Callable[["Rows"], Array | None]) -> "Rows":
        """Returns one replica's units. All get equally many, so the last ones may get filler.

        Of 5 units, three replicas get the places [0, 1], [2, 3] and [4, filler]. Training rows are then exchanged so
        that the replicas' costs match.
        """
        if replicas.count == 1:
            return self.whole
        size = self.planned.size
        share_size = math.ceil(size / replicas.count)
        places = np.arange(replicas.index * share_size, (replicas.index + 1) * share_size)
        is_real = places < size
        if self.split == "train" and share_size > 1 and is_real[0] and self.plan.packs is None:
            balanced_places = self._balanced_places(replicas.index, share_size, row_costs)
            if balanced_places is not None:
                places[is_real] = balanced_places
        return Rows(self, np.minimum(places, size - 1), is_real)

    def _balanced_places(
        self, replica: int, share_size: int, row_costs: Callable[["Rows"], Array | None]
    ) -> Array | None:
        """Returns the places of a replica's real rows once its group is balanced, or None if rows have no costs."""
        first_replica = replica - replica % RANKS_BALANCED_TOGETHER
        group_stop = min((first_replica + RANKS_BALANCED_TOGETHER) * share_size, self.planned.size)
        group_places = np.arange(first_replica * share_size, group_stop)
        is_whole_batch = len(group_places) == self.planned.size  # whose ids then need no second look-up
        costs = row_costs(self.whole if is_whole_batch else self.rows_at(group_places))
        if costs is None:
            return None
        rows_per_replica = np.bincount(group_places // share_size - first_replica).tolist()
        replica_of_row = first_replica + balance_across_ranks(np.asarray(costs), rows_per_replica)
        return group_places[replica_of_row == replica]


@dataclass(frozen=True, eq=False)
class Rows:
    """The rows that a collator turns into a batch.

    `rows["name"]` reads a stored column: an array with one value a row, or a `Ragged`. Iterating gives a dict a row.

    All replicas get equally many rows, or packs. Filler evens them out: it repeats a real one, so a collator need not
    tell it apart, and a loss must give it no weight.
    """

    _batch: GlobalBatch
    _places: Array  # among the batch's units
    _are_real: Array

    def __len__(self) -> int:
        return len(self.stored_ids) if self.packs else len(self._places)

    def __getitem__(self, column: str) -> Any:
        return self._batch.store.read(column, self.stored_ids)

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
        """Whether the batch is for training."""
        return self.split == "train"

    @property
    def epoch(self) -> int:
        """The training epoch, counted from 0. It is 0 in evaluation, whose batches never change."""
        return self._batch.epoch

    @property
    def step(self) -> int:
        """The batch's place in its epoch, counted from 0."""
        return self._batch.step

    @property
    def global_step(self) -> int:
        """The number of training batches before this one, over all epochs. It is 0 in evaluation."""
        if not self.training:
            return 0
        return self.epoch * len(self._batch.plan) + self.step

    @property
    def tasks(self) -> tuple[Task, ...]:
        """The tasks that the global batch draws on."""
        return self._batch.tasks

    @property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer that the rows were encoded with."""
        return self._batch.tokenizer

    @property
    def texts(self) -> Texts:
        """Resolves the references that a `SharedTexts` column holds."""
        return self._batch.store.texts

    @property
    def ids(self) -> Array:
        """Each row's id in the store, or -1 for filler."""
        return np.where(self.is_real, self.stored_ids, FILLER)

    @cached_property
    def stored_ids(self) -> Array:
        """Each row's id in the store. Filler has that of the row which it repeats."""
        if self.packs:
            return self.packs.rows.flat()
        whole = vars(self._batch).get("whole")
        if whole is not None and "stored_ids" in vars(whole):  # which spares looking them up again
            return whole.stored_ids[self._places]
        return self._batch.planned.ids_at(self._places)

    @cached_property
    def is_real(self) -> Array:
        """For each row, whether it is no filler."""
        return self._are_real.repeat(self.packs.rows.lengths) if self.packs else self._are_real

    @cached_property
    def positions(self) -> Array:
        """Where each row stands in the global batch."""
        if not self.packs or not self.global_batch.packs:
            return self._places
        rows_per_pack = self.global_batch.packs.rows.lengths
        first_rows = np.cumsum(rows_per_pack) - rows_per_pack
        return spans(first_rows[self._places], rows_per_pack[self._places])

    @cached_property
    def packs(self) -> Packs | None:
        """How the rows form packs, or None if the plan does not pack."""
        packs = self._batch.plan.packs
        return None if packs is None else packs.take(self._batch.planned.ids_at(self._places))

    @property
    def global_batch(self) -> "Rows":
        """The rows of all replicas, without filler. Whatever looks across rows must look at these."""
        return self._batch.whole

    @property
    def rng(self) -> Randomness:
        """The random streams of these rows, which a collator gets as its second argument."""
        return _RowRandomness(self, self._batch.seed)

    def of_global_batch(self, positions: Array) -> "Rows":
        """Returns the rows at those positions of the global batch, and looks up no others. Packed, these are packs."""
        return self._batch.rows_at(positions)

    def context(self, expected: type[Context], recipe: str | None = None) -> Context:
        """Returns the result of the data module's `batch_context`.

        Args:
            expected: Its class. Any other is refused, since the collator then belongs to another recipe.
            recipe: The recipe that the collator is for, for that message.
        """
        if isinstance(self._batch.context, expected):
            return self._batch.context
        fix = f"+data={recipe}" if recipe else f"a data module whose batch_context gives a {expected.__name__}"
        raise UserError(f"This data/collator is for another recipe. Use it with {fix}.")

    def units(self) -> tuple[Array, Array]:
        """Returns the place in the global batch of each row, or if packed of each pack, and whether it is no filler."""
        return self._places, self._are_real


class _RowRandomness(Randomness):
    """Training rows draw by their place in the epoch; others by their id, so that the batch size changes no draw."""

    def __init__(self, rows: Rows, seed: int) -> None:
        self._rows = rows
        self._seed = seed

    @property
    def global_batch(self) -> Randomness:
        return self._rows.global_batch.rng

    @cached_property
    def row_keys(self) -> Array:  # type: ignore[override]
        rows = self._rows
        if rows.training:
            return scramble(derive_key(self._seed, rows.split, rows.epoch, rows.step), rows.positions)
        return scramble(derive_key(self._seed, rows.split), rows.stored_ids)
