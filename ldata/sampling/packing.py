"""Packs: several rows in one sequence. They are planned once, and an epoch only changes their order."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ldata.common.ragged import Array, Ragged
from ldata.sampling.plan import Plan, PoolPlan
from ldata.store.derived_cache import DerivedCache


@dataclass(frozen=True)
class Packs:
    """
    Attributes:
        rows: The row ids of each pack.
        skips: For each pack, the tokens of its first row that an earlier pack holds.
        tokens: The tokens in each pack.
        continues: Whether its first row is also the last of the pack before.
    """

    rows: Ragged
    skips: Array
    tokens: Array
    continues: Array

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, packs: Array) -> "Packs":
        return Packs(self.rows.take(packs), self.skips[packs], self.tokens[packs], self.continues[packs])

    def as_arrays(self) -> list[Array]:
        starts, lengths = self.rows.starts, self.rows.lengths
        return [self.rows.values, starts, lengths, self.skips, self.tokens, self.continues]

    @staticmethod
    def from_arrays(arrays: list[Array]) -> "Packs":
        return Packs(Ragged(*arrays[:3]), *arrays[3:])

    @staticmethod
    def stack(parts: "list[Packs]") -> "Packs":
        arrays = (np.concatenate([getattr(part, name) for part in parts]) for name in ("skips", "tokens", "continues"))
        return Packs(Ragged.stack([part.rows for part in parts]), *arrays)


def best_fit(row_ids: Array, lengths: Array, size: int) -> Packs:
    """Whole rows, longest first, each into the fullest pack that has room. Equal rows keep their order."""
    order = np.argsort(-lengths, kind="stable")
    with_room: list[list[int]] = [[] for _ in range(size + 1)]
    rooms = 0  # bit n: whether a pack has room for exactly n more tokens
    pack_of, count = [], 0
    for length in lengths[order].tolist():
        if enough := rooms >> length:
            room = length + (enough & -enough).bit_length() - 1
            pack = with_room[room].pop()
            if not with_room[room]:
                rooms ^= 1 << room
        else:
            room, pack, count = size, count, count + 1
        with_room[room - length].append(pack)
        rooms |= 1 << (room - length)
        pack_of.append(pack)
    packs = np.array(pack_of, np.int64)
    rows = Ragged.from_lengths(row_ids[order[np.argsort(packs, kind="stable")]], np.bincount(packs))
    return Packs(
        rows, np.zeros(count, np.int64), np.bincount(packs, lengths[order]).astype(np.int64), np.zeros(count, bool)
    )


def stream(row_ids: Array, lengths: Array, size: int, is_label: Iterable[Array]) -> Packs:
    """All rows end to end, cut every `size` tokens. A chunk in which no token predicts a label is left out.

    `is_label` has a flag for each token, in blocks of any length.
    """
    ends = np.cumsum(lengths, dtype=np.int64)
    has_label, offset = np.zeros(-(-ends[-1] // size), bool), 0
    for block in is_label:
        chunks, columns = np.divmod(np.flatnonzero(block) + offset, size)
        has_label[chunks[columns > 0]] = True
        offset += len(block)
    starts = np.flatnonzero(has_label) * size
    stops = np.minimum(starts + size, ends[-1])
    first, last = np.searchsorted(ends, starts, side="right"), np.searchsorted(ends, stops, side="left")
    rows, continues = Ragged(row_ids, first, last - first + 1), first == np.append(-1, last[:-1])
    return Packs(rows, starts - (ends - lengths)[first], stops - starts, continues)


@dataclass(frozen=True)
class PackPlan:
    """Batches of packs. `order` is a plan over the packs' indices, and `memo` is for what follows from both."""

    packs: Packs
    order: Plan
    memo: DerivedCache

    def __len__(self) -> int:
        return len(self.order)

    def row_ids(self, epoch: int, step: int) -> Array:
        return self.packs.rows.take(self.order.row_ids(epoch, step)).flat()

    def rows_per_epoch(self) -> int:
        """In the first epoch, where `drop_last` leaves packs out."""
        return self.memo("rows per epoch", self._count_rows)

    def _count_rows(self) -> int:
        if isinstance(self.order, PoolPlan) and self.order.is_whole(len(self.packs)):
            return len(self.packs.rows.flat()) - int(self.packs.continues.sum())
        return len(np.unique(np.concatenate([self.row_ids(0, step) for step in range(len(self))])))
