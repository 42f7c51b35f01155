"""Packs: several rows in one sequence. They are planned once, and an epoch only changes their order."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ldata.common.errors import UserError
from ldata.common.ragged import Array, Ragged, spans
from ldata.text.padding import pad


@dataclass(frozen=True)
class Packs:
    """Says which rows lie end to end in each pack. `pack_whole_rows` and `pack_as_stream` make them.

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

    def lay_out(self, values: Ragged, padding: int, size: int) -> Tensor:
        """Returns int64 [packs, size], given a value for each token of each of the packs' rows.

        With two rows in the first pack and a padding of 0, [[5, 6], [7], [8, 9]] becomes [[5, 6, 7], [8, 9, 0]].
        """
        first_rows = np.cumsum(self.rows.lengths) - self.rows.lengths
        packed = Ragged.from_lengths(values.flat(), np.add.reduceat(values.lengths, first_rows))
        return pad(packed.skip(self.skips).head(size), padding, multiple_of=size)["input_ids"]

    def position_ids(self, lengths: Array, size: int) -> Tensor:
        """Returns int64 [packs, size] that start at 0 in each row, which keeps the rows from seeing one another."""
        return self.lay_out(Ragged.from_lengths(spans(np.zeros_like(lengths), lengths), lengths), 0, size)

    def as_arrays(self) -> list[Array]:
        """Returns flat arrays that a cache can keep, and from which `from_arrays` makes the packs again."""
        starts, lengths = self.rows.starts, self.rows.lengths
        return [self.rows.values, starts, lengths, self.skips, self.tokens, self.continues]

    @staticmethod
    def from_arrays(arrays: list[Array]) -> "Packs":
        return Packs(Ragged(*arrays[:3]), *arrays[3:])

    @staticmethod
    def stack(parts: "list[Packs]") -> "Packs":
        arrays = (np.concatenate([getattr(part, name) for part in parts]) for name in ("skips", "tokens", "continues"))
        return Packs(Ragged.stack([part.rows for part in parts]), *arrays)


def pack_whole_rows(row_ids: Array, lengths: Array, size: int) -> Packs:
    """Packs whole rows by best fit: the longest first, each into the fullest pack that has room for it.

    Rows of equal length keep their order. With a `size` of 6, lengths of 2, 5, 1 and 3 make 5 + 1 and 3 + 2.
    """
    if len(lengths) and lengths.max() > size:
        raise UserError(f"A row of {lengths.max()} tokens does not fit a pack of {size}. Cut or divide it in `encode`.")
    lengths = lengths.astype(np.int64, copy=False)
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


def pack_as_stream(row_ids: Array, lengths: Array, size: int, is_label: Iterable[Array]) -> Packs:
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
