"""Decides which rows are for training, validation and test. Rows with equal keys always land together."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from ldata.common.errors import UserError, check_flag, check_int, check_number, warn
from ldata.common.hooks import hook, hooks_of
from ldata.common.ragged import Array, blocks
from ldata.common.randomness import derive_key, scramble, to_unit
from ldata.common.split_names import SPLITS, TEST, TRAIN, UNPUBLISHED, VALIDATION


class Split(ABC):
    """Assigns each record of the source to the training, validation or test split."""

    @abstractmethod
    def assign(self, keys: Array, published: Array) -> Array:
        """Returns each record's split, as an index into `SPLITS`.

        Args:
            keys: The hash of each record's split key.
            published: The index of the split that the source puts each record in, or `UNPUBLISHED`.
        """


@dataclass(frozen=True)
class NoSplit(Split):
    """Trains on every row, and holds none out."""

    def assign(self, keys: Array, published: Array) -> Array:
        held_out = int((published > TRAIN).sum())
        if held_out:
            warn(
                f"data/split=none trains on {held_out} rows that the source publishes for validation or test. "
                "Use data/split=given to hold them out."
            )
        return np.full_like(published, TRAIN)


@dataclass(frozen=True)
class GivenSplit(Split):
    """Keeps the source's own splits, and draws no others. Rows outside them train."""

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
        is_fixed = (published > TRAIN) if self.from_train else (published >= TRAIN)
        splits = published.copy()
        if not is_fixed.any():
            splits[:] = hooks_of(self).draw_splits(keys)
            return splits
        splits[~is_fixed] = hooks_of(self).draw_splits(keys[~is_fixed])
        # A free row whose key is in a published split follows it there, or the draw itself would leak.
        for split in (TRAIN, VALIDATION, TEST):
            published_keys = keys[is_fixed & (published == split)]
            splits[(published == UNPUBLISHED) & np.isin(keys, published_keys)] = split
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
        _, key_of_row, rows_per_key = np.unique(hashes, return_inverse=True, return_counts=True)
        split_of_key = np.full(len(rows_per_key), TRAIN)
        for split, count in ((VALIDATION, self.validation), (TEST, self.test)):
            free_keys = np.flatnonzero(split_of_key == TRAIN)
            chosen = _subset_with_sum(rows_per_key[free_keys], count)
            if chosen is None:
                raise UserError(
                    f"data.split.{SPLITS[split]}={count} cannot be met exactly, because rows with equal keys stay "
                    "together. Choose another count, or use data/split=hash."
                )
            split_of_key[free_keys[chosen]] = split
        return split_of_key[key_of_row]


def _subset_with_sum(sizes: Array, total: int) -> Array | None:
    """Returns the indices of sizes that add up to `total`, early ones preferred, or None if there are none."""
    # Take a plain prefix up to near the total, then search for the rest; search everything only if that fails.
    for left_to_search in (1024, total):
        prefix = int(np.searchsorted(np.cumsum(sizes), total - left_to_search, side="right"))
        rest = _search_subset(sizes[prefix:], total - int(sizes[:prefix].sum()))
        if rest is not None:
            return np.array([*range(prefix), *(prefix + index for index in rest)], np.int64)
    return None


def _search_subset(sizes: Array, total: int) -> list[int] | None:
    """Returns the indices of such a subset, the last one first, or None. It looks at as few sizes as it can."""
    reachable = [1]  # bit n of entry i: whether n is a sum of some of the first i sizes
    bits_up_to_total = (2 << total) - 1
    for size in sizes:
        sums = reachable[-1]
        if _has_bit(sums, total):
            break
        reachable.append((sums | (sums << int(size))) & bits_up_to_total)
    if not _has_bit(reachable[-1], total):
        return None

    chosen = []
    missing = total
    for index in reversed(range(len(reachable) - 1)):
        if not _has_bit(reachable[index], missing):  # the sizes before this one cannot make up what is missing
            chosen.append(index)
            missing -= int(sizes[index])
    return chosen


def _has_bit(bits: int, index: int) -> bool:
    return bool((bits >> index) & 1)


def count_overlap(keys: Array, splits: Array) -> dict[str, int]:
    """Returns, for each two splits that share keys, how many rows of the second have a key of the first.

    For example, {"train/test": 3} says that three test rows have a key that is also trained on.
    """
    overlap = {}
    for first, second in ((TRAIN, VALIDATION), (TRAIN, TEST), (VALIDATION, TEST)):
        shared = int(np.isin(keys[splits == second], keys[splits == first]).sum())
        if shared:
            overlap[f"{SPLITS[first]}/{SPLITS[second]}"] = shared
    return overlap
