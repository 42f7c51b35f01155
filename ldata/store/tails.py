"""Lists of texts that many rows end with, such as the names of all classes. A shard holds each list once.

A column NAME of `SharedTexts` that has tails is stored with three more:

    _NAME_tail       the list's references, in the shard's first row that has the list; empty in all others
    _NAME_holder     how many rows before this one that first row is; 0 for a row without a tail
    _NAME_left_out   the index of the one text that this row's tail lacks, or the list's length
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ldata.common.ragged import Array, Ragged
from ldata.store.shards import Column


class Tail(NamedTuple):
    """The texts that follow a row's own. Rows that share them give the same object as `texts`.

    Attributes:
        left_out: The index of one of the texts that this row does not have, if any.
    """

    texts: Sequence[str]
    left_out: int | None = None


def tail_columns(name: str) -> tuple[str, str, str]:
    """Returns the names of the three columns that hold the tails of a column."""
    return f"_{name}_tail", f"_{name}_holder", f"_{name}_left_out"


class TailWriter:
    """Makes the columns of tails for the rows of one shard."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._rows = 0
        self._holders: dict[bytes, int] = {}  # by the digest of a list's references, the first row that has it

    def columns(self, tails: Sequence[Tail | None], store: Callable[[list[Any]], Ragged]) -> dict[str, Column]:
        """Returns the columns for the next rows. `store` gives the references of each of some lists of texts."""
        lists = {id(tail.texts): tail.texts for tail in tails if tail}
        references = dict(zip(lists, store(list(lists.values())), strict=True))
        digests = {key: xxhash.xxh3_128_digest(values.tobytes()) for key, values in references.items()}
        held = [np.empty(0, np.int64)] * len(tails)
        distances = np.zeros(len(tails), np.int32)
        left_out = np.zeros(len(tails), np.int32)
        for index, tail in enumerate(tails):
            if tail is None:
                continue
            row = self._rows + index
            holder = self._holders.setdefault(digests[id(tail.texts)], row)
            if holder == row:
                held[index] = references[id(tail.texts)]
            distances[index] = row - holder
            left_out[index] = len(tail.texts) if tail.left_out is None else tail.left_out
        self._rows += len(tails)
        values = (Ragged.from_arrays(held, np.int64), distances, left_out)
        return dict(zip(tail_columns(self._name), values, strict=True))


@dataclass(frozen=True)
class TailedRows:
    """Some rows of one shard, as views: their own references, their lists, and what each leaves out of its list."""

    own: Ragged
    lists: Ragged
    left_out: Array

    @staticmethod
    def read(read_column: Callable[[str, Array], Any], name: str, rows: Array) -> "TailedRows":
        """Returns those rows of the column `name`. `read_column` gives some rows of any of the shard's columns."""
        tail, holder, left_out = tail_columns(name)
        lists = read_column(tail, rows - read_column(holder, rows))
        return TailedRows(read_column(name, rows), lists, read_column(left_out, rows))

    def joined(self, most: int | Array | None = None) -> Ragged:
        """Returns each row's references in one piece, or only the first `most` of them."""
        pieces = [self.own, self.lists.head(self.left_out), self.lists.skip(self.left_out + 1)]
        if most is not None:
            for index, piece in enumerate(pieces):
                pieces[index] = piece.head(most)
                most = most - pieces[index].lengths
        return Ragged.join(pieces)

    def counted(self) -> tuple[Array, Array]:
        """Returns references with a count for each. Summed by reference, those are how often the rows have it."""
        has_list = self.lists.lengths > 0
        lists, left_out = self.lists.take(has_list), self.left_out[has_list]
        _, firsts, rows_per_list = np.unique(lists.starts, return_index=True, return_counts=True)
        distinct = lists.take(firsts)
        own, missing = self.own.flat(), lists.skip(left_out).head(1).flat()
        counts = [np.ones(len(own), np.int64), rows_per_list.repeat(distinct.lengths), np.full(len(missing), -1)]
        return np.concatenate([own, distinct.flat(), missing]), np.concatenate(counts)
