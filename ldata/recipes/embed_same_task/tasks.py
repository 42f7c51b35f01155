"""Works out each task's settings from its rows, its name and the options. None of them is stored."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ldata import Task, UserError
from ldata.common import Array, check_choice, check_flag, check_int, warn
from ldata.recipes.embed_same_task.columns import NO_TYPE
from ldata.recipes.embed_same_task.records import CLASS, NORMAL, ONLY_1NEG, TASK_TYPES, TaskType
from ldata.recipes.embed_same_task.template import Renderer
from ldata.sampling import TaskOptions
from ldata.sources import Input
from ldata.store import Store, StoredInput

_NO_IN_BATCH = "no_in_batch_neg"
_LIKE_NEGATIVES = re.compile("negative|hard_neg|^negs$", re.IGNORECASE)


@dataclass(frozen=True)
class EmbedKind:
    """What all rows of a batch have in common."""

    type: TaskType
    group_size: int
    in_batch_negatives: bool
    renderer: Renderer = field(compare=False, repr=False)

    def passage_ending(self, instructed: Array) -> tuple[Array, Array]:
        """The ids that close a passage, and which rows' passages have them, given which queries have an instruction."""
        if self.type.templated_passages:
            return self.renderer.query.ending, instructed
        has_instruction = self.renderer.template.passage_instruction_for_retrieval is not None
        return self.renderer.passage.ending, np.full(len(instructed), has_instruction)

    def __str__(self) -> str:
        negatives = "in-batch negatives" if self.in_batch_negatives else "no in-batch negatives"
        return f"{self.type.name}, groups of {self.group_size}, {negatives}"


@dataclass(frozen=True)
class EmbedTaskOptions(TaskOptions):
    """They override both the general options and the task's rows."""

    train_group_size: int | None = None
    no_in_batch_neg: bool | None = None
    prompt: str | None = None
    type: str | None = None

    def row_fields(self) -> dict[str, Any]:
        return {name: value for name in ("prompt", "type") if (value := getattr(self, name)) is not None}

    @classmethod
    def check_option(cls, name: str, option: str, value: Any) -> None:
        if name == _NO_IN_BATCH:
            check_flag(option, value)
        elif name == "type":
            check_choice(option, value, [task_type.name for task_type in TASK_TYPES])
        elif name != "prompt":
            super().check_option(name, option, value)
        elif not isinstance(value, str):
            raise UserError(f"{option} is {value!r}. Make it a string, quoted as '{option}=\"...\"'.")


@dataclass(frozen=True)
class GroupSizes:
    train_group_size: int
    symmetric_train_group_size: int
    max_class_neg: int

    def __post_init__(self) -> None:
        for option in fields(self):
            check_int(f"data.{option.name}", getattr(self, option.name))

    def of(self, task_type: TaskType) -> int:
        if task_type == CLASS:
            return self.max_class_neg + 1
        if task_type == ONLY_1NEG:
            return 2
        return self.symmetric_train_group_size if task_type.symmetric else self.train_group_size


class RowFacts(NamedTuple):
    """What a task's rows say about it."""

    type: int  # its index in `TASK_TYPES`
    is_typed: bool  # whether any row names it
    batch_size: int | None
    group_size: int | None
    most_negatives: int
    fewest_negatives: int
    row_with_fewest: int


def read_row_facts(store: Store) -> dict[str, RowFacts]:
    found = store.cache.get(
        "row facts", lambda: {name: _row_facts(store, inputs) for name, inputs in store.tasks.items()}
    )
    return {name: RowFacts(*facts) for name, facts in found.items()}


def describe_task(
    name: str,
    facts: RowFacts,
    store: Store,
    options: EmbedTaskOptions,
    sizes: GroupSizes,
    renderer: Renderer,
) -> Task:
    inputs, task_type = store.tasks[name], TASK_TYPES[facts.type]
    unread = [column for stored in inputs for column in stored.manifest.columns if _LIKE_NEGATIVES.search(column)]
    if unread and not facts.most_negatives:
        warn(f"Task {name} has no negatives. If its column {unread[0]!r} holds them, set data.source.columns.neg.")
    if facts.batch_size and not options.batch_size:
        warn(
            f"Task {name} takes a batch size of {facts.batch_size}, over all ranks, from its rows rather than from "
            f"data.sampler. Set data.tasks.{name}.batch_size to confirm or change it."
        )
    if facts.group_size and facts.is_typed and not options.train_group_size:
        warn(
            f"Task {name} gives a train_group_size in its rows, which holds only for rows without a type. "
            f"Set data.tasks.{name}.train_group_size={facts.group_size} to use it."
        )
    group_size = options.train_group_size or (not facts.is_typed and facts.group_size) or sizes.of(task_type)
    # Other types repeat their negatives to fill the group; repeating a few labels up to a thousand would be waste.
    if task_type == CLASS or not facts.most_negatives:
        group_size = min(group_size, facts.most_negatives + 1)

    in_batch = task_type.in_batch_negatives and not any(_is_named_no_in_batch(stored.input) for stored in inputs)
    if options.no_in_batch_neg is not None:
        in_batch = not options.no_in_batch_neg

    is_lacking = not facts.fewest_negatives or group_size == 1
    if is_lacking and not in_batch:
        raise UserError(
            f"{store.place(facts.row_with_fewest)}: the query has no negative at all, because task {name} has no "
            f"in-batch negatives and {_why_lacking(facts.fewest_negatives)}, or set "
            f"data.tasks.{name}.no_in_batch_neg=false."
        )
    return Task(
        name=name,
        kind=EmbedKind(task_type, group_size, in_batch, renderer),
        batch_size=facts.batch_size,
        symmetric=task_type.symmetric,
        needs_company=is_lacking,
    )


def kind_of(task: Task) -> EmbedKind:
    if not isinstance(task.kind, EmbedKind):
        raise UserError("This data/collator makes contrastive batches. Use it with +data=embed_same_task.")
    return task.kind


def _why_lacking(negatives: int) -> str:
    return "its group size is 1. Raise the group size" if negatives else "field 'neg' is empty. Give it negatives"


def _row_facts(store: Store, inputs: Sequence[StoredInput]) -> RowFacts:
    row_ids = np.concatenate([stored.row_ids for stored in inputs])
    negatives = store.read("negatives", row_ids)
    sizes = _rows_setting(store, row_ids, "batch_size"), _rows_setting(store, row_ids, "train_group_size")
    extremes = int(negatives.max()), int(negatives.min()), int(row_ids[negatives.argmin()])
    return RowFacts(*_task_type(store, row_ids), *sizes, *extremes)


def _task_type(store: Store, row_ids: Array) -> tuple[int, bool]:
    """The type that all rows share, and whether any of them names it."""
    given = store.read("type", row_ids)
    types = np.where(given == NO_TYPE, TASK_TYPES.index(NORMAL), given)
    if len(others := np.flatnonzero(types != types[0])):
        raise UserError(
            f"{store.place(row_ids[others[0]])}: field 'type' makes this row {TASK_TYPES[types[others[0]]].name}, but "
            f"the task starts as {TASK_TYPES[types[0]].name}. Give each type a file of its own."
        )
    return int(types[0]), bool((given != NO_TYPE).any())


def _rows_setting(store: Store, row_ids: Array, column: str) -> int | None:
    """A setting of the whole task that is written in one or more of its rows."""
    values = store.read(column, row_ids)
    given = np.flatnonzero(values)
    if not len(given):
        return None
    if len(others := given[values[given] != values[given[0]]]):
        raise UserError(
            f"{store.place(row_ids[others[0]])}: field {column!r} is {values[others[0]]}, but an earlier row of the "
            f"task says {values[given[0]]}. Keep one value for each file."
        )
    return int(values[given[0]])


def _is_named_no_in_batch(item: Input) -> bool:
    return any(name.endswith(_NO_IN_BATCH) for name in (*item.task.split("/"), *Path(item.full_name).parts))
