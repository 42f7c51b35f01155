"""The collators of `+data=instruct`, which pad rows, pack them whole, or cut them from one stream of tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor

from ldata import Packs, Prepared, Ragged, Randomness, Rows, UserError, hook, pack_as_stream, pack_whole_rows, pad
from ldata.common import MAY_CHANGE, Array, blocks, check_int, derive_key, scramble
from ldata.text import IGNORED

_ROWS_AT_ONCE = 1 << 14


@dataclass(frozen=True)
class InstructContext:
    """What the collators must know of the data module's options."""

    max_length: int
    encoder_decoder: bool
    is_weighted: bool  # whether any row has a label with a weight other than 1


class InstructBatch(TypedDict):
    """A batch of `+data=instruct`, as int64 tensors.

    `labels` is not shifted, and is -100 over prompts, padding and filler. This is a pack of two rows:

    input_ids        Q    A  EOS     Q    Q    A  EOS   PAD
    labels        -100    A  EOS  -100 -100    A  EOS  -100
    position_ids     0    1    2     0    1    2    3     0

    Attributes:
        labels: For an encoder-decoder, and in a test batch, the answer alone, with a length of its own.
        label_weights: In the shape of `labels`, and float32. Every batch has it if any label's weight is not 1.
        attention_mask: Absent from whole-row packs, where it would let rows attend to one another.
        use_cache: False in whole-row packs, for the same reason.
        row_ids: One for each row, or for each segment of each pack in turn.
        is_continued: In a stream, whether a segment's row is in an earlier chunk too.
        references: In a test batch, the original texts of each row's answers.
    """

    input_ids: Tensor
    labels: Tensor
    label_weights: NotRequired[Tensor]
    attention_mask: NotRequired[Tensor]
    position_ids: NotRequired[Tensor]
    use_cache: NotRequired[bool]
    is_continued: NotRequired[Tensor]
    references: NotRequired[list[list[str]]]
    row_ids: NotRequired[Tensor]


def _context(rows: Rows) -> InstructContext:
    return rows.context(InstructContext, "instruct")


def ids_and_labels(rows: Rows) -> tuple[Ragged, Ragged]:
    """Returns each row's ids, and the same with -100 for every token that is not trained, as all of filler's are."""
    stored_ids = rows["input_ids"]
    lengths = stored_ids.lengths
    ids = stored_ids.flat().astype(np.int64)
    is_label = rows["trained"].flat().astype(bool) & rows.is_real.repeat(lengths)
    labels = np.where(is_label, ids, IGNORED)
    return Ragged.from_lengths(ids, lengths), Ragged.from_lengths(labels, lengths)


def _with_label_weights(batch: InstructBatch, rows: Rows, lay_out: Callable[[Ragged], Tensor]) -> InstructBatch:
    """Adds `label_weights` if the data has any. `lay_out` gives a whole number for each token the labels' shape."""
    if not _context(rows).is_weighted:
        return batch
    lengths = rows["input_ids"].lengths
    stored = rows["_weights"]
    weights = np.ones(lengths.sum(), np.float32)
    weights[(stored.lengths > 0).repeat(lengths)] = stored.flat()
    token_numbers = lay_out(Ragged.from_lengths(np.arange(len(weights)), lengths))
    batch["label_weights"] = torch.from_numpy(weights)[token_numbers] * (batch["labels"] != IGNORED)
    return batch


@dataclass(frozen=True)
class PaddedCollator:
    """Makes a sequence of each row, padded on the right.

    Args:
        pad_to_multiple_of: Rounds the length up, though not past `max_length`.
    """

    pad_to_multiple_of: int = field(default=1, metadata=MAY_CHANGE)

    def __post_init__(self) -> None:
        check_int("data.collator.pad_to_multiple_of", self.pad_to_multiple_of)

    def __call__(self, rows: Rows, rng: Randomness) -> InstructBatch:
        """Returns `input_ids`, `attention_mask` and `labels`, with a sequence for each row."""
        context = _context(rows)
        ids, labels = ids_and_labels(rows)
        input_lengths = None
        if context.encoder_decoder:  # a stored row is the input followed by the target
            input_lengths = ids.lengths - rows["_labels"]
            ids = ids.head(input_lengths)
        pad_options: Any = {"multiple_of": self.pad_to_multiple_of, "limit": context.max_length}

        def like_labels(values: Ragged, padding: int = 0) -> Tensor:
            if input_lengths is not None:
                values = values.skip(input_lengths)
            return pad(values, padding, **pad_options)["input_ids"]

        batch = InstructBatch(**pad(ids, rows.tokenizer.pad_id, **pad_options), labels=like_labels(labels, IGNORED))
        return _with_label_weights(batch, rows, like_labels)


@dataclass(frozen=True)
class PackCollator(ABC):
    """The base of the collators that put several rows into one sequence.

    Args:
        chunk_size: The tokens in a pack; by default the data module's `max_length`.
    """

    chunk_size: int | None = None

    def __post_init__(self) -> None:
        check_int("data.collator.chunk_size", self.chunk_size, 2, optional=True)

    @abstractmethod
    def make_packs(self, prepared: Prepared, row_ids: Array, size: int, seed: int, neighbours: int | None) -> Packs:
        """Returns packs of `size` tokens for those rows. The rows of a pack must lie within so many `neighbours`."""


@dataclass(frozen=True)
class PackedCollator(PackCollator):
    """Packs whole rows by best fit. Positions restart with each row, and rows do not attend to one another."""

    @hook
    def make_packs(self, prepared: Prepared, row_ids: Array, size: int, seed: int, neighbours: int | None) -> Packs:
        parts = []
        for block in blocks(len(row_ids), neighbours or len(row_ids)):
            # Shuffled, or rows of equal length would share a pack with their neighbours in the file.
            order = np.argsort(scramble(derive_key(seed, "packs"), row_ids[block]))
            shuffled = row_ids[block][order]
            parts.append(pack_whole_rows(shuffled, prepared.read("_length", shuffled), size))
        return Packs.stack(parts)

    def __call__(self, rows: Rows, rng: Randomness) -> InstructBatch:
        """Returns `input_ids`, `labels` and `position_ids`, each [packs, chunk size], and `use_cache`."""
        packs, size = _packs_and_size(rows, self.chunk_size)
        ids, labels = ids_and_labels(rows)
        batch = InstructBatch(
            input_ids=packs.lay_out(ids, rows.tokenizer.pad_id, size),
            labels=packs.lay_out(labels, IGNORED, size),
            position_ids=packs.position_ids(ids.lengths, size),
            use_cache=False,
        )
        return _with_label_weights(batch, rows, lambda values: packs.lay_out(values, 0, size))


@dataclass(frozen=True)
class StreamCollator(PackCollator):
    """Joins all rows in file order, and cuts them every `chunk_size` tokens. Rows see one another."""

    @hook
    def make_packs(self, prepared: Prepared, row_ids: Array, size: int, seed: int, neighbours: int | None) -> Packs:
        is_label = (prepared.read("trained", row_ids[block]).flat() for block in blocks(len(row_ids), _ROWS_AT_ONCE))
        return pack_as_stream(row_ids, prepared.read("_length", row_ids), size, is_label)

    def __call__(self, rows: Rows, rng: Randomness) -> InstructBatch:
        """Returns `input_ids`, `labels` and `attention_mask`, each [packs, chunk size], and `is_continued`."""
        packs, size = _packs_and_size(rows, self.chunk_size)
        ids, labels = ids_and_labels(rows)
        # Only the first row of a pack can have begun in the pack before.
        first_rows = np.cumsum(packs.rows.lengths) - packs.rows.lengths
        is_continued = np.zeros(len(rows), bool)
        is_continued[first_rows] = packs.continues
        batch = InstructBatch(
            input_ids=packs.lay_out(ids, rows.tokenizer.pad_id, size),
            labels=packs.lay_out(labels, IGNORED, size),
            attention_mask=(torch.arange(size) < torch.from_numpy(packs.tokens)[:, None]).long(),
            is_continued=torch.from_numpy(is_continued),
        )
        return _with_label_weights(batch, rows, lambda values: packs.lay_out(values, 0, size))


def _packs_and_size(rows: Rows, chunk_size: int | None) -> tuple[Packs, int]:
    """Returns the packs that the rows are in, and the tokens in a pack."""
    max_length = _context(rows).max_length
    if rows.packs is None:
        raise UserError("A packing collator needs packs. Let `plan` return what the data module's own does.")
    return rows.packs, chunk_size or max_length
