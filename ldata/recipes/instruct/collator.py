"""The collators of `+data=instruct`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor

from ldata.common.errors import UserError, check_int
from ldata.common.ragged import Array, Ragged, blocks, spans
from ldata.common.randomness import Randomness, derive_key, scramble
from ldata.common.resume import MAY_CHANGE
from ldata.sampling import packing
from ldata.sampling.rows import Rows, task_of
from ldata.sampling.tasks import Task
from ldata.text.masking import IGNORED
from ldata.text.padding import pad

_ROWS_AT_ONCE = 1 << 14
Read = Callable[[str, Array], Any]


@dataclass(frozen=True, kw_only=True)
class InstructTask(Task):
    max_length: int
    encoder_decoder: bool


class InstructBatch(TypedDict):
    """int64 tensors. `labels` is not shifted, and is -100 over prompts, padding and filler. Two packed rows:

    input_ids        Q    A  EOS     Q    Q    A  EOS   PAD
    labels        -100    A  EOS  -100 -100    A  EOS  -100
    position_ids     0    1    2     0    1    2    3     0

    Attributes:
        labels: For an encoder-decoder, and in a test batch, the answer alone, with a length of its own.
        attention_mask: Absent from whole-row packs, where it would let rows attend to one another.
        use_cache: False in whole-row packs, for the same reason.
        row_ids: One for each row, or for each segment of each pack in turn.
        is_continued: In a stream, whether a segment's row is in an earlier chunk too.
        references: In a test batch, the original texts of each row's answers.
    """

    input_ids: Tensor
    labels: Tensor
    attention_mask: NotRequired[Tensor]
    position_ids: NotRequired[Tensor]
    use_cache: NotRequired[bool]
    is_continued: NotRequired[Tensor]
    references: NotRequired[list[list[str]]]
    row_ids: NotRequired[Tensor]


def _task(rows: Rows) -> InstructTask:
    return task_of(rows, InstructTask, "instruct")


def ids_and_labels(rows: Rows) -> tuple[Ragged, Ragged]:
    stored = rows["input_ids"]
    ids = stored.flat().astype(np.int64)
    is_label = rows["trained"].flat().astype(bool) & rows.is_real.repeat(stored.lengths)
    labels = np.where(is_label, ids, IGNORED)
    return Ragged.from_lengths(ids, stored.lengths), Ragged.from_lengths(labels, stored.lengths)


@dataclass(frozen=True)
class PaddedCollator:
    """A sequence for each row, padded on the right.

    Args:
        pad_to_multiple_of: Rounds the length up, though not past `max_length`.
    """

    pad_to_multiple_of: int = field(default=1, metadata=MAY_CHANGE)

    def __post_init__(self) -> None:
        check_int("data.collator.pad_to_multiple_of", self.pad_to_multiple_of)

    def __call__(self, rows: Rows, rng: Randomness) -> InstructBatch:
        task = _task(rows)
        ids, labels = ids_and_labels(rows)
        if task.encoder_decoder:
            source = ids.lengths - rows["_labels"]
            ids, labels = ids.head(source), labels.skip(source)
        options: Any = {"multiple_of": self.pad_to_multiple_of, "limit": task.max_length}
        inputs = pad(ids, rows.tokenizer.pad_id, **options)
        return InstructBatch(**inputs, labels=pad(labels, IGNORED, **options)["input_ids"])


@dataclass(frozen=True)
class PackCollator(ABC):
    """
    Args:
        chunk_size: The tokens in a pack; by default the data module's `max_length`.
    """

    chunk_size: int | None = None

    def __post_init__(self) -> None:
        check_int("data.collator.chunk_size", self.chunk_size, 2, optional=True)

    @abstractmethod
    def _pack(self, row_ids: Array, read: Read, max_length: int, seed: int, stretch: int | None) -> packing.Packs:
        """`stretch` keeps the rows of a pack within so many neighbours."""

    def _lay_out(self, rows: Rows, values: Ragged, filler: int) -> Tensor:
        """[packs, chunk_size], from a value for each token of each row."""
        size = self.chunk_size or _task(rows).max_length
        if rows.packs is None:
            raise UserError("A packing collator needs packs. Let `plan` return what the data module's own does.")
        lengths = np.add.reduceat(values.lengths, np.cumsum(rows.packs.rows.lengths) - rows.packs.rows.lengths)
        packed = Ragged.from_lengths(values.flat(), lengths).skip(rows.packs.skips).head(size)
        return pad(packed, filler, multiple_of=size)["input_ids"]


@dataclass(frozen=True)
class PackedCollator(PackCollator):
    """Whole rows, packed by best fit. Positions restart with each row, and rows do not attend to one another."""

    def _pack(self, row_ids: Array, read: Read, max_length: int, seed: int, stretch: int | None) -> packing.Packs:
        parts = []
        for block in blocks(len(row_ids), stretch or len(row_ids)):
            # Shuffled, or rows of equal length would share a pack with their neighbours in the file.
            ids = row_ids[block][np.argsort(scramble(derive_key(seed, "packs"), row_ids[block]))]
            parts.append(packing.best_fit(ids, read("_length", ids), self.chunk_size or max_length))
        return packing.Packs.stack(parts)

    def __call__(self, rows: Rows, rng: Randomness) -> InstructBatch:
        _task(rows)
        ids, labels = ids_and_labels(rows)
        positions = Ragged.from_lengths(spans(np.zeros_like(ids.lengths), ids.lengths), ids.lengths)
        return InstructBatch(
            input_ids=self._lay_out(rows, ids, rows.tokenizer.pad_id),
            labels=self._lay_out(rows, labels, IGNORED),
            position_ids=self._lay_out(rows, positions, 0),
            use_cache=False,
        )


@dataclass(frozen=True)
class StreamCollator(PackCollator):
    """All rows end to end in file order, cut every `chunk_size` tokens. Rows straddle chunks and see one another."""

    def _pack(self, row_ids: Array, read: Read, max_length: int, seed: int, stretch: int | None) -> packing.Packs:
        is_label = (read("trained", row_ids[block]).flat() for block in blocks(len(row_ids), _ROWS_AT_ONCE))
        return packing.stream(row_ids, read("_length", row_ids), self.chunk_size or max_length, is_label)

    def __call__(self, rows: Rows, rng: Randomness) -> InstructBatch:
        _task(rows)
        tokens, labels = ids_and_labels(rows)
        ids = self._lay_out(rows, tokens, rows.tokenizer.pad_id)
        assert rows.packs is not None
        sizes = rows.packs.rows.lengths
        is_continued = np.zeros(len(rows), bool)
        is_continued[np.cumsum(sizes) - sizes] = rows.packs.continues
        return InstructBatch(
            input_ids=ids,
            labels=self._lay_out(rows, labels, IGNORED),
            attention_mask=(torch.arange(ids.shape[1]) < torch.from_numpy(rows.packs.tokens)[:, None]).long(),
            is_continued=torch.from_numpy(is_continued),
        )
