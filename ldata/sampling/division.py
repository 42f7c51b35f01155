"""Divides a store's rows by split and task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ldata.errors import UserError, warn
from ldata.ragged import Array
from ldata.sampling.randomness import derive_key, permute
from ldata.sampling.tasks import Task
from ldata.sources.inputs import Input
from ldata.sources.source import Listing
from ldata.splits import SPLITS, TRAIN, UNPUBLISHED, NoSplit, Split, count_overlap
from ldata.store.store import KEY, Store


@dataclass(frozen=True)
class Division:
    """
    Attributes:
        rows: For each split, the row ids of the tasks that have any there.
        over_cap: For each capped task, the training rows that it lost.
        overlap: See `count_overlap`.
    """

    tasks: list[Task]
    rows: dict[str, dict[Task, Array]]
    over_cap: dict[Task, int]
    overlap: dict[str, int]
    task_of_input: list[Task | None]

    def count(self, split: str) -> int:
        return sum(map(len, self.rows[split].values()))

    def tasks_of(self, inputs: Array) -> tuple[Task, ...]:
        tasks = dict.fromkeys(self.task_of_input[index] for index in np.unique(inputs))
        return tuple(filter(None, tasks))


def divide(store: Store, listing: Listing, tasks: Mapping[Task, Array], split: Split, seed: int) -> Division:
    if not len(store):
        origins = ", ".join(stored.input.origin for stored in store.inputs[:5])
        read = sum(stored.manifest.rows_read for stored in store.inputs)
        fix = "Set data.source.on_bad_row=error to see why." if read else "Point data.source.path at data."
        raise UserError(f"The training split is empty: {read} rows were read from {origins}, and none was kept. {fix}")

    keys = store.read(KEY, np.arange(len(store)))
    published = _published_splits(listing.inputs)
    sides = split.assign(keys, np.repeat(np.array(published, np.int8), [item.manifest.rows for item in store.inputs]))
    rows = {
        name: {task: chosen for task, ids in tasks.items() if len(chosen := ids[sides[ids] == index])}
        for index, name in enumerate(SPLITS)
    }
    if not rows["train"]:
        raise UserError(
            f"The training split is empty: {split} holds out all {len(store)} rows of data.source.path. "
            "Lower data.split.validation and data.split.test, add training data, or use data/split=none."
        )

    over_cap = {}
    for task, ids in rows["train"].items():
        if task.max_rows and len(ids) > task.max_rows:
            over_cap[task] = len(ids) - task.max_rows
            kept = permute(derive_key(seed, "cap", task.name), len(ids), np.arange(task.max_rows))
            rows["train"][task] = ids[np.sort(kept)]

    by_name = {task.name: task for task in tasks}
    task_of_input = [by_name.get(stored.input.task) for stored in store.inputs]
    division = Division(list(tasks), rows, over_cap, count_overlap(keys, sides), task_of_input)
    _warn_about(division, listing, split, publishes_splits=max(published) > TRAIN)
    return division


def _published_splits(inputs: Sequence[Input]) -> list[int]:
    """An input called "train" is a published split only beside held-out data: its task's own, or some for all tasks."""
    held_out = {item.task for item in inputs if item.split in SPLITS[1:]}
    for_all_tasks = bool(held_out - {item.task for item in inputs if item.split not in SPLITS[1:]})
    return [
        SPLITS.index(item.split) if item.split and (for_all_tasks or item.task in held_out) else UNPUBLISHED
        for item in inputs
    ]


def _warn_about(division: Division, listing: Listing, split: Split, *, publishes_splits: bool) -> None:
    if not division.rows["validation"] and not isinstance(split, NoSplit):
        fix = (
            "use data/split=hash with data.split.from_train=true" if publishes_splits else "raise data.split.validation"
        )
        warn(f"The validation split is empty, so validation is skipped. To get one, {fix}.")
    for pair, count in division.overlap.items():
        first, second = pair.split("/")
        warn(f"{count} {second} rows have a key that is also in the {first} split. Published splits stay as they are.")
    untrained = [task.name for task in division.tasks if task not in division.rows["train"]]
    if untrained and not listing.splits_are_stated:
        hint = " If their names only look like splits, set data.source.splits_from_names=false." * publishes_splits
        warn(f"These tasks have held-out rows only, and are not trained on: {', '.join(untrained)}.{hint}")
