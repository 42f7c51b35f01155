"""Divides a store's rows by split and task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ldata.errors import UserError, warn
from ldata.ragged import Array, spans
from ldata.sampling.randomness import derive_key, permute
from ldata.sampling.tasks import Task
from ldata.sources.inputs import Input
from ldata.sources.source import Listing
from ldata.splits import SPLITS, UNPUBLISHED, NoSplit, Split, count_overlap
from ldata.store.manifest import BLANK
from ldata.store.store import KEY, Store


@dataclass(frozen=True)
class Division:
    """
    Attributes:
        rows: For each split, the ids of the stored rows of the tasks that have any there.
        records: How many source records those come from. A chunked record has several stored rows.
        stages: The split that each loader reads.
        over_cap: For each capped task, the training records that it lost.
        overlap: See `count_overlap`.
    """

    tasks: list[Task]
    rows: dict[str, dict[Task, Array]]
    records: dict[str, dict[Task, int]]
    stages: Mapping[str, str]
    over_cap: dict[Task, int]
    overlap: dict[str, int]
    task_of_input: list[Task | None]

    def read_by(self, stage: str) -> dict[Task, Array]:
        return self.rows[self.stages[stage]]

    def count(self, stage: str) -> int:
        return sum(map(len, self.read_by(stage).values()))

    def tasks_of(self, inputs: Array) -> tuple[Task, ...]:
        tasks = dict.fromkeys(self.task_of_input[index] for index in np.unique(inputs))
        return tuple(filter(None, tasks))


def divide(
    store: Store, listing: Listing, tasks: Mapping[Task, Array], split: Split, stages: Mapping[str, str], seed: int
) -> Division:
    """Splits and caps count source records, whose rows stay together."""
    if not len(store):
        origins = ", ".join(stored.input.origin for stored in store.inputs[:5])
        read = sum(stored.manifest.rows_read for stored in store.inputs)
        reasons = sorted({reason for stored in store.inputs for reason in stored.manifest.dropped})
        fix = f"The reasons: {', '.join(reasons)}." if reasons else "Point data.source.path at data."
        fix += " Raise data.max_length." * ("no_label" in reasons)
        fix += " Bad rows are explained under data.source.on_bad_row=error." * bool(set(reasons) - {BLANK, "no_label"})
        raise UserError(f"The training split is empty: {read} rows were read from {origins}, and none was kept. {fix}")

    starts = store.record_starts()
    sizes = np.diff(starts, append=len(store))
    keys = store.read(KEY, starts)
    published = _published_splits(listing.inputs, are_shards=all(task._is_shard for task in tasks))
    sides = split.assign(keys, np.array(published, np.int8)[store.input_of(starts)])
    record_of_row = np.repeat(np.arange(len(starts)), sizes)
    rows: dict[str, dict[Task, Array]] = {name: {} for name in SPLITS}
    records: dict[str, dict[Task, int]] = {name: {} for name in SPLITS}
    over_cap = {}
    for task, ids in tasks.items():
        own = record_of_row[ids]
        own = own[np.diff(own, prepend=-1) != 0]
        for index, name in enumerate(SPLITS):
            chosen = own[sides[own] == index]
            if name == stages["train"] and task.max_rows and len(chosen) > task.max_rows:
                over_cap[task] = len(chosen) - task.max_rows
                kept = permute(derive_key(seed, "cap", task.name), len(chosen), np.arange(task.max_rows))
                chosen = chosen[np.sort(kept)]
            if len(chosen):
                rows[name][task], records[name][task] = spans(starts[chosen], sizes[chosen]), len(chosen)

    by_name = {task.name: task for task in tasks}
    task_of_input = [by_name.get(stored.input.task) for stored in store.inputs]
    return Division(list(tasks), rows, records, stages, over_cap, count_overlap(keys, sides), task_of_input)


def for_evaluation(division: Division, split: Split, *, generates: bool) -> Division:
    """Without a split, all rows are evaluated. Without test rows, generation takes the validation rows."""
    stages = dict(division.stages)
    if isinstance(split, NoSplit):
        stages["validation"] = "train"
    if generates and not division.rows[stages["test"]]:
        stages["test"] = stages["validation"]
    if not (division.rows[stages["validation"]] or division.rows[stages["test"]]):
        raise UserError(f"{split} holds out no row to evaluate. To evaluate all rows, use data/split=none.")
    return replace(division, stages=stages)


def _published_splits(inputs: Sequence[Input], *, are_shards: bool) -> list[int]:
    """An input called "train" is a published split only beside held-out data: its task's own, or some for all tasks.

    The shards of a corpus are no tasks of their own, so any held-out one is for all.
    """
    held_out = {item.task for item in inputs if item.split in SPLITS[1:]}
    for_all_tasks = bool(held_out - {item.task for item in inputs if item.split not in SPLITS[1:] and not are_shards})
    return [
        SPLITS.index(item.split) if item.split and (for_all_tasks or item.task in held_out) else UNPUBLISHED
        for item in inputs
    ]


def check_for_training(division: Division, listing: Listing, split: Split) -> None:
    if not division.read_by("train"):
        rows, name = sum(sum(counts.values()) for counts in division.records.values()), division.stages["train"]
        raise UserError(
            f"The training split is empty: {split} holds out all {rows} rows of data.source.path. "
            "Lower data.split.validation and data.split.test, add training data, or use data/split=none."
            if name == "train"
            else f"data.train_datasets_field: the {name} split is empty. Choose another, or raise its share."
        )
    publishes_splits = any(item.split in SPLITS[1:] for item in listing.inputs)
    for stage, name in division.stages.items():
        if stage != "train" and name == division.stages["train"]:
            warn(f"The {stage} loader reads the {name} split, which is trained on. Its figures are not held-out ones.")
        is_expected = stage != name or (stage == "validation" and not isinstance(split, NoSplit))
        if is_expected and not division.rows[name]:
            fix = "use data/split=hash with data.split.from_train=true" * publishes_splits or f"raise data.split.{name}"
            warn(f"The {name} split is empty, so {stage} is skipped. To get one, {fix}.")
    for pair, count in division.overlap.items():
        first, second = pair.split("/")
        warn(f"{count} {second} rows have a key that is also in the {first} split. Published splits stay as they are.")
    untrained = [task.name for task in division.tasks if task not in division.read_by("train")]
    if untrained and not listing.splits_are_stated:
        hint = " If their names only look like splits, set data.source.splits_from_names=false." * publishes_splits
        warn(f"These tasks have held-out rows only, and are not trained on: {', '.join(untrained)}.{hint}")
