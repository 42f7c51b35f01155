"""Divides a store's rows by split and task."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ldata.common.errors import UserError, some, warn
from ldata.common.ragged import Array, Ragged
from ldata.common.randomness import derive_key, permute
from ldata.common.split_names import SPLITS, TRAIN, UNPUBLISHED
from ldata.sampling.splits import NoSplit, Split, count_overlap
from ldata.sampling.tasks import Task
from ldata.sources.inputs import Input
from ldata.sources.source import Listing
from ldata.store.derived_cache import DerivedCache
from ldata.store.store import Store, StoredInput


@dataclass(frozen=True)
class SplitRows:
    """
    Attributes:
        rows: For each split, the ids of the stored rows of the tasks that have any there.
        records: How many source records those come from. A chunked record has several stored rows.
        stages: The split that each loader reads.
        over_cap: For each capped task, the training records that it lost.
        overlap: See `count_overlap`.
        cache: For whatever is computed from these rows.
    """

    tasks: list[Task]
    rows: dict[str, dict[Task, Array]]
    records: dict[str, dict[Task, int]]
    stages: Mapping[str, str]
    over_cap: dict[Task, int]
    overlap: dict[str, int]
    task_of_input: list[Task | None]
    cache: DerivedCache

    def read_by(self, stage: str) -> dict[Task, Array]:
        return self.rows[self.stages[stage]]

    def count(self, stage: str) -> int:
        return sum(map(len, self.read_by(stage).values()))

    def tasks_of(self, inputs: Array) -> tuple[Task, ...]:
        tasks = dict.fromkeys(self.task_of_input[index] for index in sorted(set(inputs.tolist())))
        return tuple(filter(None, tasks))


def check_store_has_rows(store: Store, advice_for_dropped: Mapping[str, str]) -> None:
    """Refuses a store without any row, and says why none was kept."""
    if len(store):
        return
    origins = ", ".join(stored.input.origin for stored in store.inputs[:5])
    read = sum(stored.manifest.rows_read for stored in store.inputs)
    dropped = {reason: entry for stored in store.inputs for reason, entry in stored.manifest.dropped.items()}
    sentences = [f"The training split is empty: {read} rows were read from {origins}, and none was kept."]
    sentences.append(f"The reasons: {', '.join(dropped)}." if dropped else "Point data.source.path at data.")
    sentences += [advice_for_dropped[reason] for reason in dropped if reason in advice_for_dropped]
    if any(entry.is_fault for entry in dropped.values()):
        sentences.append("Set data.source.on_bad_row=error to see why.")
    raise UserError(" ".join(sentences))


def split_rows(
    store: Store, tasks: Mapping[Task, Sequence[StoredInput]], split: Split, stages: Mapping[str, str], seed: int
) -> SplitRows:
    """Divides the stored rows. Splits and caps count source records, whose rows stay together."""
    published = _published_splits(store.listing.inputs, are_shards=_are_shards(tasks))
    caps = [[task.name, task.max_rows, stages["train"], seed] for task in tasks if task.max_rows]
    cache = store.cache.depending_on_options_of(split).depending_on(published, caps)
    found = cache.get("division", lambda: _assign(store, tasks, split, published, stages["train"], seed))

    rows: dict[str, dict[Task, Array]] = {}
    records: dict[str, dict[Task, int]] = {}
    for name, (ids, sizes, counts) in found["splits"].items():
        by_task = zip(tasks, Ragged.from_lengths(ids, sizes), counts, strict=True)
        rows[name] = {task: own for task, own, count in by_task if count}
        records[name] = {task: count for task, count in zip(tasks, counts, strict=True) if count}
    by_name = {task.name: task for task in tasks}
    over_cap = {by_name[name]: count for name, count in found["over_cap"].items()}
    task_of_input = [by_name.get(stored.input.task) for stored in store.inputs]
    return SplitRows(list(tasks), rows, records, stages, over_cap, found["overlap"], task_of_input, cache)


def _assign(
    store: Store,
    tasks: Mapping[Task, Sequence[StoredInput]],
    split: Split,
    published: list[int],
    capped: str,
    seed: int,
) -> dict[str, Any]:
    """For each split its row ids, task after task, with each task's number of rows and of records."""
    is_first = store.starts_record()
    sides, overlap = _sides(store, is_first, split, published)
    splits, over_cap = {}, {}
    for index, name in enumerate(SPLITS):
        ids, filled, sizes, counts = np.empty(np.count_nonzero(sides == index), np.int64), 0, [], []
        for task, inputs in tasks.items():
            chosen = np.concatenate([np.flatnonzero(sides[each.rows] == index) + each.first_row for each in inputs])
            count = int(np.count_nonzero(is_first[chosen]))
            if name == capped and task.max_rows and count > task.max_rows:
                kept = permute(derive_key(seed, "cap", task.name), count, np.arange(task.max_rows))
                chosen = chosen[np.isin(np.cumsum(is_first[chosen]) - 1, kept)]
                over_cap[task.name], count = count - task.max_rows, task.max_rows
            ids[filled : filled + len(chosen)], filled = chosen, filled + len(chosen)
            sizes.append(len(chosen))
            counts.append(count)
        splits[name] = [ids[:filled], sizes, counts]
    return {"splits": splits, "over_cap": over_cap, "overlap": overlap}


def _sides(store: Store, is_first: Array, split: Split, published: list[int]) -> tuple[Array, dict[str, int]]:
    """Each stored row's index into `SPLITS`, and the overlap among those."""
    keys = store.keys(is_first)
    counts = [np.count_nonzero(is_first[item.rows]) for item in store.inputs]
    sides = split.assign(keys, np.repeat(np.array(published, np.int8), counts))
    overlap = count_overlap(keys, sides) if max(published) > TRAIN else {}  # a drawn split has none
    del keys
    return sides[np.cumsum(is_first) - 1] if len(sides) < len(is_first) else sides, overlap


def _are_shards(tasks: Iterable[Task]) -> bool:
    return all(task.is_shard for task in tasks)


def for_evaluation(splits: SplitRows, split: Split, *, generates: bool) -> SplitRows:
    """Without a split, all rows are evaluated. Without test rows, generation takes the validation rows."""
    stages = dict(splits.stages)
    if isinstance(split, NoSplit):
        stages["validation"] = "train"
    if generates and not splits.rows[stages["test"]]:
        stages["test"] = stages["validation"]
    if not (splits.rows[stages["validation"]] or splits.rows[stages["test"]]):
        raise UserError(f"{split} holds out no row to evaluate. To evaluate all rows, use data/split=none.")
    return replace(splits, stages=stages)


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


def check_for_training(splits: SplitRows, listing: Listing, split: Split, train_split_option: str) -> None:
    held_out = [item.origin for item in listing.inputs if item.split in SPLITS[1:]]
    by_name = " If their names only look like splits, set data.source.splits_from_names=false." * (
        bool(held_out) and not listing.splits_are_stated
    )
    if not splits.read_by("train"):
        if (name := splits.stages["train"]) != "train":
            raise UserError(f"{train_split_option}: the {name} split is empty. Choose another, or raise its share.")
        if len(held_out) == len(listing.inputs):
            raise UserError(
                f"The training split is empty: {some(held_out)} are all held out. Add training data.{by_name}"
            )
        rows = sum(sum(counts.values()) for counts in splits.records.values())
        raise UserError(
            f"The training split is empty: {split} holds out all {rows} rows of data.source.path. "
            "Lower data.split.validation and data.split.test, add training data, or use data/split=none."
        )
    for stage, name in splits.stages.items():
        if stage != "train" and name == splits.stages["train"]:
            warn(f"The {stage} loader reads the {name} split, which is trained on. Its figures are not held-out ones.")
        is_expected = stage != name or (stage == "validation" and not isinstance(split, NoSplit))
        if is_expected and not splits.rows[name]:
            fix = "use data/split=hash with data.split.from_train=true" * bool(held_out) or f"raise data.split.{name}"
            warn(f"The {name} split is empty, so {stage} is skipped. To get one, {fix}.")
    for pair, count in splits.overlap.items():
        first, second = pair.split("/")
        warn(
            f"{count} {second} rows have a key that is also in the {first} split. Published splits stay as they are; "
            "for one without a leak, leave the held-out files out of data.source.path and use data/split=hash."
        )
    untrained = [task.name for task in splits.tasks if task not in splits.read_by("train")]
    if _are_shards(splits.tasks):  # a small shard may be drawn whole, and that is no fault
        named = [item.origin for item in listing.inputs if item.split in SPLITS[1:] and item.task in untrained]
        if named and by_name:
            warn(f"These files are held out because of their names: {some(named)}.{by_name}")
    elif untrained and not listing.splits_are_stated:
        warn(f"These tasks have held-out rows only, and are not trained on: {some(untrained)}.{by_name}")
