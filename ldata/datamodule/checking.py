"""The checks behind `ldata.testing.check_datamodule`. Each yields a sentence for every fault that it finds."""

import copy
import io
import pickle
import random
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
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

_ROWS_READ, _ROWS_ENCODED, _STEPS_BUILT, _STEPS_PLANNED, _REPEATS = 5000, 24, 4, 2000, 8
_GENERATORS: dict[str, Callable[[], Any]] = {
    "Python's": random.getstate,
    "NumPy's": np.random.get_state,
    "PyTorch's": torch.get_rng_state,
}


def check_datamodule(data: DataModule) -> None:
    """Raises an `AssertionError` that says what is wrong, and how to mend it.

    It prepares the data, and then looks at its first rows and at a few batches, so a small source will do. That should
    hold each kind of row, and fill a few batches of each split.
    """
    __tracebackhide__ = True
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        unused = _copier(data)
        data.prepare_data()
        data.setup()
        rows = _some_rows(data)
        # A batch that does not repeat would fail every later check too.
        batch_checks = (_plans, _repeatable_batches, _shares_of_ranks, _loader, _pickling)
        faults = [*_encoding(unused, rows), *_text(unused, rows), *_splits(data), *_checkpoint(data)]
        faults += islice((fault for check in batch_checks for fault in check(data)), 1)
    if faults:
        raise AssertionError(f"{type(data).__name__} breaks ldata's guarantees:" + "".join(f"\n- {x}" for x in faults))


def _copier(data: DataModule) -> Callable[[], DataModule]:
    """Makes copies whose lists, dicts and sets are as they are now, before any hook has added to them."""
    held = {name: copy.copy(value) for name, value in vars(data).items() if isinstance(value, list | dict | set)}

    def make() -> DataModule:
        vars(other := copy.copy(data)).update({name: copy.copy(value) for name, value in held.items()})
        return other

    return make


def _unrepeatable(compute: Callable[[], Any]) -> str | None:
    """Why its result would differ in another process."""
    states, first, original = {name: get() for name, get in _GENERATORS.items()}, copy.deepcopy(compute()), hash
    for name, get in _GENERATORS.items():
        if difference(states[name], get()):
            return f"draws from {name} global generator"
    if place := difference(first, compute()):
        return f"gives another {place} the second time, so it keeps state or uses a generator or clock of its own"

    def salted(value: Any) -> int:
        is_for_a_dict = sys._getframe(1).f_code.co_name == "__hash__"  # noqa: SLF001
        return original(value if is_for_a_dict or isinstance(value, int | float) else (value, "salt"))

    with mock.patch("builtins.hash", salted):
        place = difference(first, compute())
    return place and f"takes its {place} from Python's hash(), which differs in each process"


def _some_rows(data: DataModule) -> list[Any]:
    """Raw rows, from all over the start of the source."""
    columns = column_map_of(data)
    inputs = pipeline_of(data).scan().inputs[:_ROWS_ENCODED]
    read = (row for item in inputs for _, row in islice(item.all_rows(columns), _ROWS_READ // len(inputs)))
    rows = [row for row in read if not isinstance(row, BadRow)]
    return rows[:: -(-len(rows) // _ROWS_ENCODED)]


def _stored(data: DataModule, rows: Sequence[Any]) -> dict[str, list[Any]]:
    """The columns that raw rows become, with an entry for each stored row."""
    records = []
    for row in copy.deepcopy(rows):
        with suppress(BadRow):
            for inner in data.unpack(row):
                with suppress(BadRow):
                    records.append(data.parse(inner))
    encoded = data.encode(records) if records else {}
    columns = {name: values for name, values in encoded.items() if name not in (RECORD_INDEX, DROP_REASONS)}
    plain = {name: values.rows if isinstance(values, SharedTexts) else values for name, values in columns.items()}
    listed = {name: [x.tolist() if hasattr(x, "tolist") else x for x in values] for name, values in plain.items()}
    return listed | {"split_key": list(map(data.split_key, records))}


def _encoding(unused: Callable[[], DataModule], rows: Sequence[Any]) -> Iterator[str]:
    _stored(unused(), rows[:1])  # whatever it loads on first use
    if fault := _unrepeatable(lambda: _stored(unused(), rows)):
        yield (
            f"Preparing rows {fault}. Let unpack, parse, split_key and encode depend on their argument alone, and draw "
            "at random in collate."
        )
        return
    together, alone = _stored(data := unused(), rows), [_stored(unused(), [row]) for row in rows]
    for name in together.keys() - set(input_format_of(data).columns_across_records):
        if difference(together[name], [value for each in alone for value in each.get(name, ())]):
            yield (
                f"A record's {name!r} depends on the records that are prepared with it, and so on files, parts and "
                "processes. Treat each alone: fix label ids in the constructor, and pad in collate."
            )


def _text(unused: Callable[[], DataModule], rows: Sequence[Any]) -> Iterator[str]:
    tokens = (data := unused()).tokenizer.special_tokens
    name = next((name for name in ("mask_token", "eos_token", "sep_token") if name in tokens), None)
    if name is None or pipeline_of(data).settings.template.get("special_tokens_in_text"):
        return

    def count(row: Any) -> int:
        columns = (np.asarray(entry) for entries in _stored(unused(), [row]).values() for entry in entries)
        ids = (each for each in columns if each.dtype.kind == "i" and each.max(initial=0) > 1)  # rather than flags
        return sum(int((each == tokens[f"{name}_id"]).sum()) for each in ids)

    for field in (field for field, value in rows[0].items() if isinstance(value, str)):
        try:
            more = count(rows[0] | {field: tokens[name] * _REPEATS + rows[0][field]}) - count(rows[0])
        except Exception:  # not every string is free text
            continue
        if more >= _REPEATS:
            yield (
                f"{tokens[name]} in a row's {field!r} becomes that special token. Tokenise with "
                "self.tokenizer.encode, which keeps text as text, and then self.tokenizer.framed."
            )


def _splits(data: DataModule) -> Iterator[str]:
    prepared = pipeline_of(data).prepared
    if any(stored.input.split for stored in prepared.store.inputs):  # published splits stay as they are
        return
    keys = {
        split: np.concatenate([prepared.split_keys(ids) for ids in tasks.values()])
        for split, tasks in prepared.splits.rows.items()
        if tasks
    }
    for first, second in product(keys, keys):
        if first < second and (shared := len(np.intersect1d(keys[first], keys[second]))):
            yield f"{shared} keys are in both the {first} and the {second} split. Assign rows by their key alone."


def _checkpoint(data: DataModule) -> Iterator[str]:
    try:
        torch.save(data.state_dict(), file := io.BytesIO())
        data.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    except Exception as error:
        yield (
            f"Its state_dict does not load again ({type(error).__name__}). Add only built-in types to what the base "
            "class returns."
        )
    finally:
        pipeline_of(data).has_checked_state = False


def _plans(data: DataModule) -> Iterator[str]:
    pipeline = pipeline_of(data)
    for split in SPLITS:
        plan, own = pipeline.plans[split], np.concatenate([[-1], *pipeline.prepared.rows(split).values()])
        steps = range(min(len(plan), _STEPS_PLANNED))

        def remade(split: str = split) -> list[Any]:
            again = data.plan(split, pipeline.prepared.rows(split))
            return [len(again), [np.array(again.row_ids(1, step)) for step in range(min(len(again), _STEPS_BUILT))]]

        if fault := _unrepeatable(remade):
            yield f"The {split} plan {fault}. Seed it with self.seed and epoch."
        batches = [np.asarray(plan.row_ids(0, step)) for step in steps]
        if not all(map(len, batches)):
            yield f"The {split} plan has a step without rows. Leave such steps out."
        ids = np.concatenate([own[:0], *batches])
        if foreign := int((~np.isin(ids, own[1:])).sum()):
            yield f"The {split} plan has {foreign} rows of other splits. Use only the row ids that `plan` is given."
        # Packs may hold pieces of rows, and a test may have only those to generate from, or only its first ones.
        evaluation = pipeline.evaluation
        is_selection = split == "test" and (evaluation.generates or evaluation.max_test_rows is not None)
        is_whole = split != "train" and len(steps) == len(plan) and plan.packs is None and not is_selection
        if is_whole and not len(ids) == (distinct := len(np.unique(ids))) == len(own) - 1:
            yield (
                f"The {split} plan leaves out {len(own) - 1 - distinct} of {len(own) - 1} rows, and repeats "
                f"{len(ids) - distinct}. Let it hold each once: leave evaluation to super().plan."
            )


def _some_steps(data: DataModule) -> Iterator[tuple[str, int]]:
    for split in SPLITS:
        if steps := data.steps_per_epoch(split):
            count = _STEPS_BUILT if split == "train" else 2
            yield from ((split, step) for step in sorted(set(np.linspace(0, steps - 1, count).astype(int).tolist())))


def _repeatable_batches(data: DataModule) -> Iterator[str]:
    for split, step in _some_steps(data):
        if fault := _unrepeatable(lambda split=split, step=step: data.batch_at(step, split=split)):  # type: ignore[misc]
            yield (
                f"The {split} batch at step {step} {fault}. Workers would repeat one another, and a resumed run would "
                "differ. Let the collator take (rows, rng), and draw from rng."
            )


def _shares_of_ranks(data: DataModule) -> Iterator[str]:
    for (split, step), world_size in product(_some_steps(data), (2, 3)):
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


def _loader(data: DataModule) -> Iterator[str]:
    steps, other = data.steps_per_epoch(), copy.copy(data)
    other.num_workers = 0
    try:
        loader = other.train_dataloader(rank=1, world_size=2, start_step=2 * steps - 1)
    except TypeError:
        yield "Its train_dataloader takes no start_step, so it cannot resume. Override plan or collate instead."
        return
    batches = [*loader, next(iter(loader))]
    expected = [data.batch_at(step, epoch=epoch, rank=1, world_size=2) for epoch, step in ((1, steps - 1), (2, 0))]
    if difference(expected, batches):
        yield "Its train_dataloader does not yield what batch_at gives. Override plan or collate instead."
    for split, name in (("validation", "val_dataloader"), ("test", "test_dataloader")):
        if data.steps_per_epoch(split) and difference(
            data.batch_at(0, split=split), next(iter(getattr(other, name)()), None)
        ):
            yield f"Its {name} does not yield the {split} batches. Override plan or collate instead."


def _pickling(data: DataModule) -> Iterator[str]:
    try:
        received = pickle.loads(pickle.dumps(data))
    except Exception as error:
        advice = "Define classes and functions at the top of a module"
        warnings.warn(f"Spawned workers, as on macOS, cannot get it ({first_line(error)}). {advice}.", stacklevel=4)
        return
    if place := difference(data.batch_at(0), received.batch_at(0)):
        yield f"After pickling, as for a spawned worker, its first batch has another {place}."
