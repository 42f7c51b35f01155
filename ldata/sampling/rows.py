"""One rank's share of a global batch, as a collator sees it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from ldata.errors import UserError
from ldata.ragged import Array, spans
from ldata.sampling.packing import Packs
from ldata.sampling.tasks import Task
from ldata.store.store import Store
from ldata.store.texts import Texts
from ldata.text.tokenizer import Tokenizer

FILLER = -1
OwnTask = TypeVar("OwnTask", bound=Task)


@dataclass(frozen=True, eq=False)
class Rows:
    """`rows["name"]` reads a stored column: an array of one value a row, or a `Ragged`. Iterating gives a dict a row.

    All ranks get equally many rows. Filler evens them out: it repeats a real row, so a collator need not tell it
    apart, and a loss must give it no weight.

    Attributes:
        positions: Where each row stands in the global batch.
        is_real: False for filler.
        tasks: The tasks that the global batch draws on.
        split: The loader that the batch is for: "train", "validation" or "test".
        tokenizer: The one that the rows were encoded with.
        packs: Under a packing collator, how the rows form this rank's packs. It is those that filler evens out.
    """

    _store: Store
    _global_ids: Array
    positions: Array
    is_real: Array
    tasks: tuple[Task, ...]
    split: str
    tokenizer: Tokenizer
    packs: Packs | None = None

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, column: str) -> Any:
        return self._store.read(column, self._global_ids[self.positions])

    def __iter__(self) -> Iterator[dict[str, Any]]:
        names = [name for name in self._store.columns if not name.startswith("_")]
        for values in zip(*(self[name] for name in names), strict=True):
            yield {
                name: value if isinstance(value, str) else value.tolist()
                for name, value in zip(names, values, strict=True)
            }

    @property
    def training(self) -> bool:
        return self.split == "train"

    @property
    def ids(self) -> Array:
        return np.where(self.is_real, self._global_ids[self.positions], FILLER)

    @property
    def texts(self) -> Texts:
        """Resolves the references that a `SharedTexts` column holds."""
        return self._store.texts

    @property
    def global_batch(self) -> "Rows":
        """The rows of all ranks, without filler. Whatever looks across rows must look at these."""
        positions, is_real = share(len(self._global_ids), rank=0, world_size=1)
        return replace(self, positions=positions, is_real=is_real, packs=None)


def task_of(rows: Rows, cls: type[OwnTask], recipes: str) -> OwnTask:
    """For a collator that only some recipes can use."""
    if not isinstance(rows.tasks[0], cls):
        raise UserError(f"This data/collator is for another recipe. Use it with +data={recipes}.")
    return rows.tasks[0]


def share(rows: int, rank: int, world_size: int) -> tuple[Array, Array]:
    """The positions in a global batch that a rank takes, and which of them are real."""
    each = -(-rows // world_size)
    positions = np.arange(rank * each, (rank + 1) * each)
    return np.minimum(positions, rows - 1), positions < rows


def share_packs(packs: Packs, rank: int, world_size: int) -> tuple[Array, Array, Packs]:
    """The same for the rows of a global batch of packs, and the packs that the rank takes."""
    own, is_real = share(len(packs), rank, world_size)
    sizes = packs.rows.lengths
    return spans((np.cumsum(sizes) - sizes)[own], sizes[own]), is_real.repeat(sizes[own]), packs.take(own)
