"""The checks behind `ldata.testing.check_datamodule`. Each yields a sentence for every fault that it finds."""

import copy
import io
import math
import pickle
import random
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice, product
from typing import Any
from unittest import mock

import numpy as np
import torch

from ldata.common.errors import BadRow, DataWarning, first_line
from ldata.common.replicas import Replicas
from ldata.common.split_names import SPLITS
from ldata.datamodule.base import DataModule, pipeline_of
from ldata.datamodule.comparing import difference, row_difference
from ldata.store.encode import DROP_REASONS, RECORD_INDEX
from ldata.store.input_format import column_map_of, input_format_of
from ldata.store.texts import SharedTexts

_ROWS_READ = 5000  # from the start of the source
_ROWS_ENCODED = 24  # picked evenly among those
_STEPS_BUILT = 4  # the training batches that are collated
_STEPS_PLANNED = 2000  # the steps of each plan whose row ids are looked at
_REPEATS = 8  # how often a special token is spelled in a text, so that it stands out from those of a template
_GLOBAL_GENERATOR_STATES: dict[str, Callable[[], Any]] = {
    "Python's": random.getstate,
    "NumPy's": np.random.get_state,
    "PyTorch's": torch.get_rng_state,
}


def check_datamodule(data: DataModule) -> None:
    """Checks that a data module keeps ldata's guarantees.

    It prepares the data, and then looks at its first rows and at a few batches, so a small source will do. That should
    hold each kind of row, and fill a few batches of each split.

    Raises:
        AssertionError: If it breaks any. The message says what is wrong, and how to mend it.
    """
    __tracebackhide__ = True
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        fresh_copy = _copier(data)
        data.prepare_data()
        data.setup()
        rows = _sample_rows(data)
        faults = [
            *_check_encoding(fresh_copy, rows),
            *_check_text_stays_text(fresh_copy, rows),
            *_check_splits(data),
            *_check_state_dict(data),
            *_first_fault_of_batches(data),
        ]
    if faults:
        listed = "".join(f"\n- {fault}" for fault in faults)
        raise AssertionError(f"{type(data).__name__} breaks ldata's guarantees:{listed}")


def _first_fault_of_batches(data: DataModule) -> Iterator[str]:
    """Yields one fault at most, since a batch that does not repeat would fail every later check too."""
    for check in (_check_plans, _check_batches_repeat, _check_shares_of_ranks, _check_loaders, _check_pickling):
        for fault in check(data):
            yield fault
            return


def _copier(data: DataModule) -> Callable[[], DataModule]:
    """Returns a function that makes copies whose lists, dicts and sets are as they were before any hook ran."""
    containers = {name: copy.copy(value) for name, value in vars(data).items() if isinstance(value, list | dict | set)}

    def fresh_copy() -> DataModule:
        duplicate = copy.copy(data)
        vars(duplicate).update({name: copy.copy(value) for name, value in containers.items()})
        return duplicate

    return fresh_copy


def _why_unrepeatable(compute: Callable[[], Any]) -> str | None:
    """Returns why the result of `compute` would differ in another process, as the end of a sentence, or None."""
    states_before = {owner: get_state() for owner, get_state in _GLOBAL_GENERATOR_STATES.items()}
    first_result = copy.deepcopy(compute())
    for owner, get_state in _GLOBAL_GENERATOR_STATES.items():
        if difference(states_before[owner], get_state()):
            return f"draws from {owner} global generator"
    if place := difference(first_result, compute()):
        return f"gives another {place} the second time, so it keeps state or uses a generator or clock of its own"

    real_hash = hash

    def salted_hash(value: Any) -> int:
        is_for_a_dict = sys._getframe(1).f_code.co_name == "__hash__"  # noqa: SLF001
        if is_for_a_dict or isinstance(value, int | float):  # a number has the same hash in every process
            return real_hash(value)
        return real_hash((value, "salt"))

    with mock.patch("builtins.hash", salted_hash):
        place = difference(first_result, compute())
    if place:
        return f"takes its {place} from Python's hash(), which differs in each process"
    return None


def _sample_rows(data: DataModule) -> list[Any]:
    """Returns a few raw rows, from all over the start of the source."""
    columns = column_map_of(data)
    inputs = pipeline_of(data).scan().inputs[:_ROWS_ENCODED]
    rows = []
    for item in inputs:
        for _, row in islice(item.all_rows(columns), _ROWS_READ // len(inputs)):
            if not isinstance(row, BadRow):
                rows.append(row)
    stride = math.ceil(len(rows) / _ROWS_ENCODED)
    return rows[::stride]


def _stored_columns(data: DataModule, rows: Sequence[Any]) -> dict[str, list[Any]]:
    """Returns the columns that raw rows become, as lists with an entry for each stored row, and their split keys."""
    records = []
    for row in copy.deepcopy(rows):
        with suppress(BadRow):
            for unpacked in data.unpack(row):
                with suppress(BadRow):
                    records.append(data.parse(unpacked))
    encoded = data.encode(records) if records else {}

    columns = {}
    for name, values in encoded.items():
        if name in (RECORD_INDEX, DROP_REASONS):
            continue
        entries = values.rows if isinstance(values, SharedTexts) else values
        columns[name] = [entry.tolist() if hasattr(entry, "tolist") else entry for entry in entries]
    columns["split_key"] = [data.split_key(record) for record in records]
    return columns


def _check_encoding(fresh_copy: Callable[[], DataModule], rows: Sequence[Any]) -> Iterator[str]:
    """Checks that what is stored for a record depends on that record alone."""
    _stored_columns(fresh_copy(), rows[:1])  # so that whatever it loads on first use is loaded
    if fault := _why_unrepeatable(lambda: _stored_columns(fresh_copy(), rows)):
        yield (
            f"Preparing rows {fault}. Let unpack, parse, split_key and encode depend on their argument alone, and draw "
            "at random in collate."
        )
        return

    data = fresh_copy()
    together = _stored_columns(data, rows)
    one_by_one = [_stored_columns(fresh_copy(), [row]) for row in rows]
    for name in together.keys() - set(input_format_of(data).columns_across_records):
        joined = [entry for columns in one_by_one for entry in columns.get(name, ())]
        if difference(together[name], joined):
            yield (
                f"A record's {name!r} depends on the records that are prepared with it, and so on files, parts and "
                "processes. Treat each alone: fix label ids in the constructor, and pad in collate."
            )


def _check_text_stays_text(fresh_copy: Callable[[], DataModule], rows: Sequence[Any]) -> Iterator[str]:
    """Checks that spelling a special token in a field of the first row does not store that token."""
    data = fresh_copy()
    tokens = data.tokenizer.special_tokens
    name = next((name for name in ("mask_token", "eos_token", "sep_token") if name in tokens), None)
    if name is None or pipeline_of(data).settings.template.get("special_tokens_in_text"):
        return
    spelling = tokens[name]
    token_id = tokens[f"{name}_id"]

    row = rows[0]
    for field, text in row.items():
        if not isinstance(text, str):
            continue
        try:
            count_with = _count_stored_token(fresh_copy(), row | {field: spelling * _REPEATS + text}, token_id)
            count_without = _count_stored_token(fresh_copy(), row, token_id)
        except Exception:  # not every string is free text
            continue
        if count_with - count_without >= _REPEATS:
            yield (
                f"{spelling} in a row's {field!r} becomes that special token. Tokenise with "
                "self.tokenizer.encode, which keeps text as text, and then self.tokenizer.framed."
            )


def _count_stored_token(data: DataModule, row: Any, token_id: int) -> int:
    count = 0
    for entries in _stored_columns(data, [row]).values():
        for entry in entries:
            values = np.asarray(entry)
            if values.dtype.kind == "i" and values.max(initial=0) > 1:  # ids, rather than flags
                count += int((values == token_id).sum())
    return count


def _check_splits(data: DataModule) -> Iterator[str]:
    """Checks that no key is in two splits."""
    prepared = pipeline_of(data).prepared
    if any(stored.input.split for stored in prepared.store.inputs):  # published splits stay as they are
        return
    keys = {}
    for split, tasks in prepared.splits.rows.items():
        if tasks:
            keys[split] = np.concatenate([prepared.split_keys(row_ids) for row_ids in tasks.values()])
    for first, second in product(keys, keys):
        if first >= second:  # each pair counts once
            continue
        shared = len(np.intersect1d(keys[first], keys[second]))
        if shared:
            yield f"{shared} keys are in both the {first} and the {second} split. Assign rows by their key alone."


def _check_state_dict(data: DataModule) -> Iterator[str]:
    """Checks that the data module's part of a checkpoint loads again, with `weights_only`."""
    file = io.BytesIO()
    try:
        torch.save(data.state_dict(), file)
        data.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    except Exception as error:
        yield (
            f"Its state_dict does not load again ({type(error).__name__}). Add only built-in types to what the base "
            "class returns."
        )
    finally:
        pipeline_of(data).has_checked_state = False


def _check_plans(data: DataModule) -> Iterator[str]:
    for split in SPLITS:
        yield from _check_plan(data, split)


def _check_plan(data: DataModule, split: str) -> Iterator[str]:
    """Checks that a plan repeats, holds only its split's rows, and in evaluation holds each of them once."""
    pipeline = pipeline_of(data)
    plan = pipeline.plans[split]

    def plan_again() -> list[Any]:
        new_plan = data.plan(split, pipeline.prepared.rows(split))
        first_steps = range(min(len(new_plan), _STEPS_BUILT))
        return [len(new_plan), [np.array(new_plan.row_ids(1, step)) for step in first_steps]]

    no_ids = np.empty(0, np.int64)  # a split may have no rows, and a plan no steps
    split_ids = np.concatenate([no_ids, *pipeline.prepared.rows(split).values()])
    if fault := _why_unrepeatable(plan_again):
        yield f"The {split} plan {fault}. Seed it with self.seed and epoch."

    batches = [np.asarray(plan.row_ids(0, step)) for step in range(min(len(plan), _STEPS_PLANNED))]
    if any(len(batch) == 0 for batch in batches):
        yield f"The {split} plan has a step without rows. Leave such steps out."
    planned_ids = np.concatenate([no_ids, *batches])
    foreign = int((~np.isin(planned_ids, split_ids)).sum())
    if foreign:
        yield f"The {split} plan has {foreign} rows of other splits. Use only the row ids that `plan` is given."

    # Packs may hold pieces of rows, and a test may have only those to generate from, or only its first ones.
    evaluation = pipeline.evaluation
    is_selection = split == "test" and (evaluation.generates or evaluation.max_test_rows is not None)
    if split == "train" or len(batches) < len(plan) or plan.packs is not None or is_selection:
        return
    distinct = len(np.unique(planned_ids))
    left_out = len(split_ids) - distinct
    repeated = len(planned_ids) - distinct
    if left_out or repeated:
        yield (
            f"The {split} plan leaves out {left_out} of {len(split_ids)} rows, and repeats {repeated}. "
            "Let it hold each once: leave evaluation to super().plan."
        )


def _sample_steps(data: DataModule) -> Iterator[tuple[str, int]]:
    """Yields (split, step) for the first and the last step of each split, and for some between them in training."""
    for split in SPLITS:
        steps = data.steps_per_epoch(split)
        if not steps:
            continue
        count = _STEPS_BUILT if split == "train" else 2
        evenly_spaced = np.linspace(0, steps - 1, count).astype(int).tolist()
        for step in sorted(set(evenly_spaced)):
            yield split, step


def _check_batches_repeat(data: DataModule) -> Iterator[str]:
    """Checks that a step's batch would be the same in any process."""
    for split, step in _sample_steps(data):
        if fault := _why_unrepeatable(partial(data.batch_at, step, split=split)):
            yield (
                f"The {split} batch at step {step} {fault}. Workers would repeat one another, and a resumed run would "
                "differ. Let the collator take (rows, rng), and draw from rng."
            )


def _check_shares_of_ranks(data: DataModule) -> Iterator[str]:
    """Checks that each of two or three ranks gets its part of the batch that a single rank gets."""
    for (split, step), world_size in product(_sample_steps(data), (2, 3)):
        whole = data.batch_at(step, split=split)
        for rank in range(world_size):
            rows = pipeline_of(data).rows_at(split, 0, step, Replicas(rank, world_size))
            share = data.batch_at(step, split=split, rank=rank, world_size=world_size)
            if place := row_difference(whole, rows.global_batch, share, rows):
                yield (
                    f"On rank {rank} of {world_size}, {place} of the {split} batch at step {step} is not what one rank "
                    "gets. Whatever looks across rows must use rows.global_batch and rng.global_batch, and a row's "
                    "place is rows.positions."
                )


def _check_loaders(data: DataModule) -> Iterator[str]:
    """Checks that the loaders yield what `batch_at` gives, also when training resumes at the end of an epoch."""
    steps = data.steps_per_epoch()
    without_workers = copy.copy(data)
    without_workers.num_workers = 0
    try:
        loader = without_workers.train_dataloader(rank=1, world_size=2, start_step=2 * steps - 1)
    except TypeError:
        yield "Its train_dataloader takes no start_step, so it cannot resume. Override plan or collate instead."
        return
    batches = list(loader)  # the rest of epoch 1, which is its last batch
    batches.append(next(iter(loader)))
    expected = [
        data.batch_at(steps - 1, epoch=1, rank=1, world_size=2),
        data.batch_at(0, epoch=2, rank=1, world_size=2),
    ]
    if difference(expected, batches):
        yield "Its train_dataloader does not yield what batch_at gives. Override plan or collate instead."

    for split, method in (("validation", "val_dataloader"), ("test", "test_dataloader")):
        if not data.steps_per_epoch(split):
            continue
        expected_batch = data.batch_at(0, split=split)
        loader = getattr(without_workers, method)()
        if difference(expected_batch, next(iter(loader), None)):
            yield f"Its {method} does not yield the {split} batches. Override plan or collate instead."


def _check_pickling(data: DataModule) -> Iterator[str]:
    """Checks that a pickled copy gives the same first batch. One that cannot be pickled only gives a warning."""
    try:
        received = pickle.loads(pickle.dumps(data))
    except Exception as error:
        advice = "Define classes and functions at the top of a module"
        warnings.warn(f"Spawned workers, as on macOS, cannot get it ({first_line(error)}). {advice}.", stacklevel=4)
        return
    if place := difference(data.batch_at(0), received.batch_at(0)):
        yield f"After pickling, as for a spawned worker, its first batch has another {place}."
