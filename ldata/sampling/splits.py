"""Which rows are for training, validation and test. Rows with equal keys always land together."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from ldata.common.errors import UserError, check_flag, check_int, check_number, warn
from ldata.common.hooks import hook, hooks_of
from ldata.common.ragged import Array, blocks
from ldata.common.randomness import derive_key, scramble, to_unit
from ldata.common.split_names import SPLITS, TEST, TRAIN, UNPUBLISHED, VALIDATION


class Split(ABC):
    @abstractmethod
    def assign(self, keys: Array, published: Array) -> Array:
        """Each row's index into `SPLITS`, given the hash of its key and its published split (or `UNPUBLISHED`)."""


@dataclass(frozen=True)
class NoSplit(Split):
    """Every row trains."""

    def assign(self, keys: Array, published: Array) -> Array:
        if held_out := int((published > TRAIN).sum()):
            warn(
                f"data/split=none trains on {held_out} rows that the source publishes for validation or test. "
                "Use data/split=given to hold them out."
            )
        return np.full_like(published, TRAIN)


@dataclass(frozen=True)
class GivenSplit(Split):
    """The source's own splits and no others. Rows outside them train."""

    def assign(self, keys: Array, published: Array) -> Array:
        if not (published > TRAIN).any():
            raise UserError(
                "data/split=given needs a source with a validation or test split, and this one has neither. Name them "
                "with 'data.source.path={train: FILE, validation: FILE}', or use data/split=hash."
            )
        return np.maximum(published, TRAIN)


@dataclass(frozen=True, kw_only=True)
class _DrawnSplit(Split):
    """Draws held-out rows by a seeded hash of their keys, leaving published splits as they are.

    Args:
        seed: The split's own, so that runs with different seeds validate on the same rows.
        from_train: Also draw from a published training split that comes with a validation or test split.
    """

    seed: int = 0
    from_train: bool = False

    def __post_init__(self) -> None:
        check_int("data.split.seed", self.seed, 0)
        check_flag("data.split.from_train", self.from_train)

    def assign(self, keys: Array, published: Array) -> Array:
        fixed = published > TRAIN if self.from_train else published >= TRAIN
        splits = published.copy()
        splits[~fixed] = hooks_of(self).draw_splits(keys[~fixed] if fixed.any() else keys)
        # A free row whose key is in a published split follows it there, or the draw itself would leak.
        for split in (TRAIN, VALIDATION, TEST) if fixed.any() else ():
            splits[(published == UNPUBLISHED) & np.isin(keys, keys[fixed & (published == split)])] = split
        return splits

    @abstractmethod
    def draw_splits(self, keys: Array) -> Array:
        """Returns the index of the split that each key is drawn into."""


def _hashes(seed: int, keys: Array) -> Array:
    return scramble(derive_key(seed, "split"), keys)


@dataclass(frozen=True)
class HashSplit(_DrawnSplit):
    """Holds out shares of the keys. A row's side depends on its key alone, so adding data moves no row."""

    validation: float = 0.05
    test: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("data.split.validation", self.validation, 0, 1)
        check_number("data.split.test", self.test, 0, 1)
        check_number("data.split.validation plus data.split.test", self.validation + self.test, 0, 1)

    @hook
    def draw_splits(self, keys: Array) -> Array:
        splits = np.empty(len(keys), np.int8)
        for block in blocks(len(keys)):
            # From opposite ends, so that changing one share leaves the other split alone.
            place = to_unit(_hashes(self.seed, keys[block]))
            splits[block] = np.select([place < self.validation, place >= 1 - self.test], [VALIDATION, TEST], TRAIN)
        return splits


@dataclass(frozen=True)
class CountSplit(_DrawnSplit):
    """Holds out exact numbers of rows."""

    validation: int = 100
    test: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int("data.split.validation", self.validation, 0)
        check_int("data.split.test", self.test, 0)

    @hook
    def draw_splits(self, keys: Array) -> Array:
        hashes = _hashes(self.seed, keys)
        if self.validation + self.test > len(hashes):
            hint = "lower them" if len(hashes) else "set data.split.from_train=true, or use data/split=given"
            raise UserError(
                f"data.split.validation and data.split.test ask for {self.validation + self.test} rows, but only "
                f"{len(hashes)} are outside the source's published splits: {hint}."
            )
        _, key_of_row, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
        splits = np.full(len(sizes), TRAIN)
        for split, count in ((VALIDATION, self.validation), (TEST, self.test)):
            free = np.flatnonzero(splits == TRAIN)
            chosen = _subset_with_sum(sizes[free], count)
            if chosen is None:
                raise UserError(
                    f"data.split.{SPLITS[split]}={count} cannot be met exactly, because rows with equal keys stay "
                    "together. Choose another count, or use data/split=hash."
                )
            splits[free[chosen]] = split
        return splits[key_of_row]


def _subset_with_sum(sizes: Array, total: int) -> Array | None:
    """Indices, early ones preferred, of sizes that add up to `total`."""
    # Take a plain prefix up to near the total, then search for the rest; search everything only if that fails.
    for searched in (1024, total):
        taken = int(np.searchsorted(np.cumsum(sizes), total - searched, side="right"))
        missing = total - int(sizes[:taken].sum())
        reachable = [1]  # bit n of entry i: whether n is a sum of some of the first i sizes after the prefix
        for size in sizes[taken:]:
            if reachable[-1] >> missing:
                break
            reachable.append((reachable[-1] | reachable[-1] << int(size)) & ((2 << missing) - 1))
        if reachable[-1] >> missing:
            chosen = list(range(taken))
            for index in reversed(range(len(reachable) - 1)):
                if not reachable[index] >> missing & 1:
                    chosen.append(taken + index)
                    missing -= int(sizes[taken + index])
            return np.array(chosen, np.int64)
    return None


def count_overlap(keys: Array, splits: Array) -> dict[str, int]:
    """For each two splits that share keys, how many rows of the second have a key of the first."""
    overlap = {}
    for first, second in ((TRAIN, VALIDATION), (TRAIN, TEST), (VALIDATION, TEST)):
        if shared := int(np.isin(keys[splits == second], keys[splits == first]).sum()):
            overlap[f"{SPLITS[first]}/{SPLITS[second]}"] = shared
    return overlap
