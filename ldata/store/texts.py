"""Texts that many rows share, such as mined negatives: each is tokenised and stored once, and rows refer to it.

A reference is an int64 with the index of a text shard in its high half and a row of that shard in its low half.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from ldata.common.disk_map import DiskMap
from ldata.common.ragged import Array, Ragged
from ldata.store.shards import Shard, ShardReader, ShardWriter, gather
from ldata.store.tails import Tail
from ldata.text.tokenizer import Tokenizer

_ROW_BITS = 32
_ROW_MASK = (1 << _ROW_BITS) - 1


@dataclass(frozen=True)
class SharedTexts:
    """A column for `DataModule.encode` to return: the texts of each row. It reads back as references to them.

    Attributes:
        tails: For each row, None or a list of further texts that it shares with many others. Such a list is stored
            once, and reads back after the row's own texts.
    """

    rows: Sequence[Sequence[str]]
    tails: Sequence[Tail | None] | None = None


def identities_of(texts: Iterable[str]) -> Array:
    """Returns for each text the int64 that `Texts.identities` gives once it is stored."""
    low_halves = b"".join(xxhash.xxh3_128_digest(text.encode())[8:] for text in texts)
    return np.frombuffer(low_halves, ">i8").astype(np.int64)


def renumber(references: Ragged, shard_numbers: Array) -> Ragged:
    """Returns the same references, with shard `i` called `shard_numbers[i]`."""
    if len(shard_numbers) == 1 and shard_numbers[0] == 0:
        return references
    flat = references.flat()
    renumbered = (shard_numbers[flat >> _ROW_BITS] << _ROW_BITS) | (flat & _ROW_MASK)
    return Ragged.from_lengths(renumbered, references.lengths)


class Texts:
    """Reads a store's shared texts. Each method takes a one-dimensional array of references."""

    def __init__(self, folder: Path, shards: Sequence[Shard]) -> None:
        self._reader = ShardReader(folder, shards)

    def __len__(self) -> int:
        return sum(shard.rows for shard in self._reader.shards)

    def tokens(self, references: Array) -> Ragged:
        """Returns the token ids of each text."""
        return self._gather(references, lambda shard, rows: self._reader.read(shard, "ids", rows))

    def lengths(self, references: Array) -> Array:
        """Returns the number of tokens in each text."""
        return self._gather(references, lambda shard, rows: self._reader.read(shard, "ids", rows).lengths)

    def identities(self, references: Array) -> Array:
        """Returns an int64 for each text that is equal for equal texts, on any machine."""
        return self._gather(references, lambda shard, rows: self._reader.read(shard, "digest_low", rows))

    def _gather(self, references: Array, read: Any) -> Any:
        rows = references & _ROW_MASK
        return gather(references >> _ROW_BITS, lambda shard, selection: read(shard, rows[selection]))


class TextWriter:
    """Stores the texts that none of the `known` shards and no earlier call holds."""

    def __init__(self, folder: Path, tokenizer: Tokenizer, known: Iterable[Shard]) -> None:
        self._tokenizer = tokenizer
        self._writer = ShardWriter(folder)
        self._shards = list(dict.fromkeys(known))
        self._references = DiskMap()  # by a text's digest; these count in `_shards`
        # By an index into `_shards`, that shard's number in the current part. A part numbers the shards that it refers
        # to from 0, so it stands on its own.
        self._numbers_in_part: dict[int, int] = {}
        for number, shard in enumerate(self._shards):
            reader = ShardReader(folder, [shard])
            rows = np.arange(shard.rows)
            halves = np.stack([reader.read(0, name, rows) for name in ("digest_high", "digest_low")], axis=1)
            digests = halves.astype(">i8").view("V16").ravel().tolist()
            references = (number << _ROW_BITS) | rows
            self._references.add(sorted(zip(digests, references.tolist(), strict=True)))

    def add(self, rows: Sequence[Sequence[str]]) -> Ragged:
        """Tokenises and stores the texts that are new, and returns each row's references to its texts."""
        digests = [xxhash.xxh3_128_digest(text.encode()) for text in chain.from_iterable(rows)]
        texts = dict(zip(digests, chain.from_iterable(rows), strict=True))
        reference_of = self._references.look_up(sorted(texts))  # in order, which touches each page of the map once
        new_texts = {digest: text for digest, text in texts.items() if digest not in reference_of}
        first_free = (len(self._shards) << _ROW_BITS) | self._writer.rows
        new_references = {digest: first_free + index for index, digest in enumerate(new_texts)}
        self._references.add(sorted(new_references.items()))
        reference_of |= new_references
        references = [reference_of[digest] for digest in digests]
        if new_texts:
            high, low = np.frombuffer(b"".join(new_texts), ">i8").astype(np.int64).reshape(-1, 2).T
            ids = self._tokenizer.encode(list(new_texts.values()))
            self._writer.add({"ids": ids, "digest_high": high, "digest_low": low})
        if self._writer.is_full:
            self._shards.append(self._writer.flush())
        flat = np.array(references, np.int64)
        numbers = np.zeros(len(self._shards) + 1, np.int64)  # the last is for the shard that is being filled
        for shard in np.unique(flat >> _ROW_BITS).tolist():
            numbers[shard] = self._numbers_in_part.setdefault(shard, len(self._numbers_in_part))
        return renumber(Ragged.from_lengths(flat, [len(row) for row in rows]), numbers)

    def finish_part(self) -> list[Shard]:
        """Writes the pending texts, and returns the shards that the references since the last call count in."""
        if self._writer.rows:
            self._shards.append(self._writer.flush())
        used_shards = [self._shards[index] for index in self._numbers_in_part]
        self._numbers_in_part = {}
        return used_shards
