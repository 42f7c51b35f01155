"""`check_datamodule`: tests a data module against ldata's guarantees, and explains what breaks one."""

import builtins
import copy
import io
import pickle
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice, product
from typing import Any
from unittest import mock

import numpy as np
import torch

from ldata.comparing import difference, row_difference
from ldata.datamodule import DataModule
from ldata.errors import BadRow, DataWarning, first_line
from ldata.sources.columns import ColumnMap
from ldata.splits import SPLITS
from ldata.store.encode import DROP_REASONS, RECORD_INDEX
from ldata.store.parsing import parse_rows
from ldata.store.store import KEY
from ldata.store.texts import SharedTexts

__all__ = ["check_datamodule"]

_ROWS_ENCODED, _STEPS_BUILT, _STEPS_PLANNED, _REPEATS = 24, 4, 2000, 8
_GENERATORS: dict[str, tuple[Callable[[], Any], Callable[[Any], Any], Callable[[int], Any]]] = {
    "Python's": (random.getstate, random.setstate, random.seed),
    "NumPy's": (np.random.get_state, np.random.set_state, np.random.seed),
    "PyTorch's": (torch.get_rng_state, torch.set_rng_state, torch.manual_seed),
}


def check_datamodule(data: DataModule) -> None:
    """Raises an `AssertionError` that says what is wrong, and how to mend it.

    It prepares the data, and then looks at its first rows and at a few batches, so a small source will do. That should
    hold each kind of row, and fill a few batches of each split.
    """
    __tracebackhide__ = True
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        data.prepare_data()
        data.setup()
        # A batch that does not repeat would fail every later check too.
        batch_checks = (_plans, _repeatable_batches, _shares_of_ranks, _loader, _pickling)
        faults = [*_encoding(data), *_text(data), *_splits(data), *_checkpoint(data)]
        faults += islice((fault for check in batch_checks for fault in check(data)), 1)
    if faults:
        raise AssertionError(f"{type(data).__name__} breaks ldata's guarantees:" + "".join(f"\n- {x}" for x in faults))


@contextmanager
def _other_chance(seed: int, generators: Sequence[str] = tuple(_GENERATORS)) -> Iterator[None]:
    """As in another process: global generators in other states, and other values of `hash` for strings."""
    states, original = {name: get() for name, (get, _, _) in _GENERATORS.items()}, builtins.hash
    for name, (_, _, reseed) in _GENERATORS.items():
        reseed(seed * (name in generators))

    def salted(value: Any) -> int:
        return original((value, seed * (len(generators) > 1)) if isinstance(value, str | bytes) else value)

    try:
        with mock.patch("builtins.hash", salted):
            yield
    finally:
        for name, (_, restore, _) in _GENERATORS.items():
            restore(states[name])


def _unrepeatable(compute: Callable[[], Any]) -> tuple[str, str] | None:
    """Where its result changes from call to call, and why."""
    with _other_chance(0):
        first = copy.deepcopy(compute())
    causes = {"it keeps state between calls, or uses a generator or clock of its own": (0, ())}
    causes |= {f"it uses {name} global generator": (1, (name,)) for name in _GENERATORS}  # type: ignore[misc]
    causes |= {"it uses Python's hash(), which differs in each process": (1, tuple(_GENERATORS))}  # type: ignore[dict-item]
    for cause, (seed, generators) in causes.items():
        with _other_chance(seed, generators):
            if place := difference(first, compute()):
                return place, cause
    return None


def _first_rows(data: DataModule) -> list[Any]:
    """Raw rows that parse."""
    columns = ColumnMap(data.source.columns, data._known_columns())
    inputs = data._scan().inputs[:_ROWS_ENCODED]
    each = (islice(parse_rows(item, item.all_rows(columns), data), _ROWS_ENCODED // len(inputs)) for item in inputs)
    return [parsed.row for rows in each for parsed in rows if not isinstance(parsed.record, BadRow)]


def _stored(data: DataModule, rows: Sequence[Any]) -> dict[str, list[Any]]:
    """The columns that raw rows become, with an entry for each stored row."""
    records = [data.parse(copy.deepcopy(row)) for row in rows]
    columns = {
        name: values for name, values in data.encode(records).items() if name not in (RECORD_INDEX, DROP_REASONS)
    }
    plain = {name: values.rows if isinstance(values, SharedTexts) else values for name, values in columns.items()}
    listed = {name: [x.tolist() if hasattr(x, "tolist") else x for x in values] for name, values in plain.items()}
    return listed | {"split_key": list(map(data.split_key, records))}


def _encoding(data: DataModule) -> Iterator[str]:
    rows = _first_rows(data)
    if found := _unrepeatable(lambda: _stored(data, rows)):
        yield (
            f"Preparing the same rows again gives another {found[0]}, because {found[1]}. Let parse, split_key and "
            "encode depend on their argument alone, and draw at random in collate."
        )
        return
    together, alone = _stored(data, rows), [_stored(data, [row]) for row in rows]
    for name in together.keys() - set(data._columns_across_records):
        if difference(together[name], [value for each in alone for value in each.get(name, ())]):
            yield (
                f"A record's {name!r} depends on the records that are encoded with it, and so on the size of files and "
                "parts. Let encode treat each alone: fix label ids in the constructor, and pad in collate."
            )


def _text(data: DataModule) -> Iterator[str]:
    tokens = data.tokenizer.special_tokens
    name = next((name for name in ("mask_token", "eos_token", "sep_token") if name in tokens), None)
    if name is None or data._template().get("special_tokens_in_text"):
        return

    def count(row: Any) -> int:
        columns = (np.asarray(entry) for entries in _stored(data, [row]).values() for entry in entries)
        ids = (each for each in columns if each.dtype.kind == "i" and each.max(initial=0) > 1)  # rather than flags
        return sum(int((each == tokens[f"{name}_id"]).sum()) for each in ids)

    for row in _first_rows(data)[:1]:
        for field in (field for field, value in row.items() if isinstance(value, str)):
            try:
                more = count(row | {field: tokens[name] * _REPEATS + row[field]}) - count(row)
            except Exception:  # not every string is free text
                continue
            if more >= _REPEATS:
                yield (
                    f"{tokens[name]} in a row's {field!r} becomes that special token. Tokenise with "
                    "self.tokenizer.encode, which keeps text as text, and then self.tokenizer.framed."
                )


def _splits(data: DataModule) -> Iterator[str]:
    if any(stored.input.split for stored in data._store.inputs):  # published splits stay as they are
        return
    keys = {
        split: np.concatenate([data._store.read(KEY, ids) for ids in tasks.values()])
        for split, tasks in data._division.rows.items()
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
            f"Its state_dict does not load again ({first_line(error)}). Keep to built-in types, and to what the base "
            "class returns."
        )
    finally:
        data._state_was_loaded = False


def _plans(data: DataModule) -> Iterator[str]:
    for split in SPLITS:
        plan, own = data._plans[split], np.concatenate([[-1], *data._division.read_by(split).values()])
        steps = range(min(len(plan), _STEPS_PLANNED))

        def remade(split: str = split) -> list[Any]:
            again = data.plan(split, data._division.read_by(split))
            return [len(again), [np.array(again.row_ids(1, step)) for step in range(min(len(again), _STEPS_BUILT))]]

        if found := _unrepeatable(remade):
            yield f"The {split} plan differs when made again, because {found[1]}. Seed it with self.seed and epoch."
        batches = [np.asarray(plan.row_ids(0, step)) for step in steps]
        if not all(map(len, batches)):
            yield f"The {split} plan has a step without rows. Leave such steps out."
        ids = np.concatenate([own[:0], *batches])
        if foreign := int((~np.isin(ids, own[1:])).sum()):
            yield f"The {split} plan has {foreign} rows of other splits. Use only the row ids that `plan` is given."
        is_whole = split != "train" and len(steps) == len(plan) and data._evaluates_each_row(split)
        if is_whole and not len(ids) == len(np.unique(ids)) == len(own) - 1:
            yield (
                f"The {split} plan has {len(ids)} entries for {len(np.unique(ids))} of the {len(own) - 1} rows. "
                "Let it hold each once: leave evaluation to super().plan."
            )


def _some_steps(data: DataModule) -> Iterator[tuple[str, int]]:
    for split in SPLITS:
        if steps := data.steps_per_epoch(split):
            count = _STEPS_BUILT if split == "train" else 2
            yield from ((split, step) for step in sorted(set(np.linspace(0, steps - 1, count).astype(int).tolist())))


def _repeatable_batches(data: DataModule) -> Iterator[str]:
    for split, step in _some_steps(data):
        if found := _unrepeatable(lambda split=split, step=step: data.batch_at(step, split=split)):  # type: ignore[misc]
            yield (
                f"The {split} batch at step {step} has another {found[0]} when it is built again, because {found[1]}. "
                "Workers would repeat one another, and a resumed run would differ. Let the collator take (rows, rng), "
                "and draw from rng."
            )


def _shares_of_ranks(data: DataModule) -> Iterator[str]:
    for (split, step), world_size in product(_some_steps(data), (2, 3)):
        whole, planned = data.batch_at(step, split=split), data._global_batch(split, 0, step)
        for rank in range(world_size):
            rows, share = (
                planned.share(rank, world_size),
                data.batch_at(step, split=split, rank=rank, world_size=world_size),
            )
            if place := row_difference(whole, planned.whole, share, rows):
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


def _pickling(data: DataModule) -> Iterator[str]:
    try:
        received = pickle.loads(pickle.dumps(data))
    except Exception as error:
        advice = "Define classes and functions at the top of a module"
        warnings.warn(f"Spawned workers, as on macOS, cannot get it ({first_line(error)}). {advice}.", stacklevel=2)
        return
    if place := difference(data.batch_at(0), received.batch_at(0)):
        yield f"After pickling, as for a spawned worker, its first batch has another {place}."
