"""Packs several rows into one sequence. Packs are planned once, and an epoch only changes their order."""

import math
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
        """Returns the packs with those indices."""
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
        return [self.rows.values, self.rows.starts, self.rows.lengths, self.skips, self.tokens, self.continues]

    @staticmethod
    def from_arrays(arrays: list[Array]) -> "Packs":
        """Returns the packs that `as_arrays` made those arrays of."""
        row_ids, starts, lengths, skips, tokens, continues = arrays
        return Packs(Ragged(row_ids, starts, lengths), skips, tokens, continues)

    @staticmethod
    def stack(parts: "list[Packs]") -> "Packs":
        """Returns the packs of the first part, then those of the second, and so on."""
        return Packs(
            rows=Ragged.stack([part.rows for part in parts]),
            skips=np.concatenate([part.skips for part in parts]),
            tokens=np.concatenate([part.tokens for part in parts]),
            continues=np.concatenate([part.continues for part in parts]),
        )


def pack_whole_rows(row_ids: Array, lengths: Array, size: int) -> Packs:
    """Packs whole rows by best fit: the longest first, each into the fullest pack that has room for it.

    Rows of equal length keep their order. With a `size` of 6, lengths of 2, 5, 1 and 3 make 5 + 1 and 3 + 2.

    Raises:
        UserError: If a row is longer than `size`.
    """
    if len(lengths) and lengths.max() > size:
        raise UserError(f"A row of {lengths.max()} tokens does not fit a pack of {size}. Cut or divide it in `encode`.")
    lengths = lengths.astype(np.int64, copy=False)
    longest_first = np.argsort(-lengths, kind="stable")
    pack_of_row = _best_fit(lengths[longest_first], size)

    rows_per_pack = np.bincount(pack_of_row)
    pack_after_pack = longest_first[np.argsort(pack_of_row, kind="stable")]
    return Packs(
        rows=Ragged.from_lengths(row_ids[pack_after_pack], rows_per_pack),
        skips=np.zeros(len(rows_per_pack), np.int64),
        tokens=np.bincount(pack_of_row, lengths[longest_first]).astype(np.int64),
        continues=np.zeros(len(rows_per_pack), bool),
    )


def _best_fit(lengths: Array, size: int) -> Array:
    """Returns the index of each row's pack, where the rows are placed in the given order."""
    packs_by_room: list[list[int]] = [[] for _ in range(size + 1)]
    room_bits = 0  # bit n: whether a pack has room for exactly n more tokens
    pack_count = 0
    pack_of_row = []
    for length in lengths.tolist():
        spare_bits = room_bits >> length  # bit n: whether a pack would have n tokens to spare after this row
        if spare_bits:
            least_spare = (spare_bits & -spare_bits).bit_length() - 1  # the lowest bit that is set
            room = length + least_spare
            pack = packs_by_room[room].pop()
            if not packs_by_room[room]:
                room_bits ^= 1 << room
        else:
            room = size
            pack = pack_count
            pack_count += 1
        packs_by_room[room - length].append(pack)
        room_bits |= 1 << (room - length)
        pack_of_row.append(pack)
    return np.array(pack_of_row, np.int64)


def pack_as_stream(row_ids: Array, lengths: Array, size: int, is_label: Iterable[Array]) -> Packs:
    """Lays all rows end to end, and cuts them into a pack every `size` tokens.

    With a `size` of 4, lengths of 3 and 5 make 3 + 1 and 4. The second pack skips one token of its only row.

    Args:
        is_label: A flag for each token, in blocks of any length. A pack in which no token predicts a label is left out.
    """
    row_ends = np.cumsum(lengths, dtype=np.int64)
    total_tokens = row_ends[-1]
    has_label = np.zeros(math.ceil(total_tokens / size), bool)
    offset = 0
    for block in is_label:
        packs, columns = np.divmod(np.flatnonzero(block) + offset, size)
        has_label[packs[columns > 0]] = True  # nothing predicts a pack's first token
        offset += len(block)

    starts = np.flatnonzero(has_label) * size
    stops = np.minimum(starts + size, total_tokens)
    first_rows = np.searchsorted(row_ends, starts, side="right")
    last_rows = np.searchsorted(row_ends, stops, side="left")
    return Packs(
        rows=Ragged(row_ids, first_rows, last_rows - first_rows + 1),
        skips=starts - (row_ends - lengths)[first_rows],
        tokens=stops - starts,
        continues=first_rows == np.append(-1, last_rows[:-1]),
    )
