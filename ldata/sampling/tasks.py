"""Tasks: the named groups of rows that samplers work with."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import ClassVar

from ldata.ragged import Array


@dataclass(frozen=True, kw_only=True)
class Task:
    """The rows of one file or dataset split, and what they need of a batch.

    Attributes:
        kind: None for rows that can share a batch with any others. Otherwise the task has batches of its own, and
            joins tasks of an equal kind only where the user asks for it.
        batch_size: Takes the place of the sampler's.
        symmetric: Whether the sampler's `symmetric_batch_size` applies.
        needs_company: Whether a row is useless alone in its batch.
        max_rows: A cap on its training rows.
    """

    _is_shard: ClassVar[bool] = False  # a piece of one corpus, rather than a job of its own

    name: str
    kind: Hashable = None
    batch_size: int | None = None
    symmetric: bool = False
    needs_company: bool = False
    max_rows: int | None = None


TaskRows = Mapping[Task, Array]
"""The ascending row ids of each task that has rows in a split."""
