"""The base of every data module: source -> records -> store -> split -> plan -> batch."""

import inspect
import os
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader

from ldata.common import ranks, resume
from ldata.common.errors import UserError, check_choice, check_int, some
from ldata.common.files import cache_folder
from ldata.common.ragged import Array, blocks
from ldata.common.randomness import Randomness
from ldata.common.replicas import replica_of
from ldata.common.split_names import SPLITS
from ldata.datamodule.loader import make_loader
from ldata.datamodule.views import RowView, view_any
from ldata.pipeline.counts import build_report, warn_about_inputs
from ldata.sampling.packing import PackPlan
from ldata.sampling.plan import Plan
from ldata.sampling.rows import FILLER, GlobalBatch, RowRandomness, Rows
from ldata.sampling.samplers import Sampler, ShuffleSampler
from ldata.sampling.split_rows import SplitRows, check_for_training, divide, for_evaluation
from ldata.sampling.splits import HashSplit, Split
from ldata.sampling.tasks import Task, TaskOptions, TaskRows, is_within
from ldata.sources.derived import WithFields
from ldata.sources.inputs import Input, Row
from ldata.sources.source import Listing, Locations, Source
from ldata.store.build import open_store, reopen_store
from ldata.store.source_index import SourceIndex
from ldata.store.store import Store
from ldata.store.user_code import user_code_digest
from ldata.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

Collator = Callable[[Rows, Randomness], Mapping[str, Any]] | Callable[[list[Any]], Mapping[str, Any]]


if TYPE_CHECKING or not find_spec("lightning"):
    _Base = LightningDataModule
else:  # its Trainer takes only data modules of its own copy of Lightning
    _Base = type("_Base", (LightningDataModule, import_module("lightning.pytorch").LightningDataModule), {})


class DataModule(_Base, ABC):
    """Batches that are a pure function of data, settings, seed, epoch and step.

    A recipe supplies `parse`, `split_key` and `encode`, which run once when the data is prepared, and a collator.
    The constructor reads nothing. An instance looks at its source once; make a new one to see changed files.

    Args:
        source: A `Source`, or just its path.
        tokenizer: A Hub id, a folder, or a loaded fast tokenizer.
        split: By default `HashSplit()`.
        sampler: By default `ShuffleSampler()`.
        collator: Makes a batch from `(rows, rng)`. One that takes a single argument gets a list with a dict for each
            row, and whatever it draws at random is outside ldata's guarantees.
        seed: Decides the order and every draw, but not the split.
        max_example_num_per_dataset: A task with more training rows keeps a random subset of this size.
        tasks: Options for single tasks, or folders of them, by name: `weight`, `max_example_num_per_dataset` and
            `batch_size`.
        cache_dir: Where prepared data is kept; by default `$LDATA_CACHE`, else `ldata` in the user's cache folder.
        num_workers: Loader processes for each rank. They never change a batch. None is the configs' default, which
            the runner replaces with 1 on a GPU, and which otherwise means 0.
        num_proc: Processes that prepare the data, which never change a batch either. None: one for each core.
    """

    fields: tuple[str, ...] = ()
    """The fields that `parse` reads. If given, `source.columns` is checked against them."""
    _options_class: ClassVar[type[Any]] = TaskOptions
    _reads_text_files = False
    _generates: ClassVar[bool] = False  # whether its test batches are prompts
    _from_memo: ClassVar[tuple[str, ...]] = ("_division", "_plans")
    _columns_across_records: ClassVar[tuple[str, ...]] = ()  # which `encode` may fill by looking at other records

    def __init__(
        self,
        source: Source | Locations,
        tokenizer: "Tokenizer | str | os.PathLike[str] | PreTrainedTokenizerFast",
        *,
        split: Split | None = None,
        sampler: Sampler | None = None,
        collator: Collator | None = None,
        seed: int = 42,
        max_example_num_per_dataset: int | None = None,
        tasks: Mapping[str, Mapping[str, Any]] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        num_workers: int | None = 0,
        num_proc: int | None = 1,
    ) -> None:
        super().__init__()
        check_int("seed", seed, 0)
        check_int("data.max_example_num_per_dataset", max_example_num_per_dataset, optional=True)
        check_int("data.num_workers", num_workers, 0, optional=True)
        check_int("data.num_proc", num_proc, optional=True)
        self.source = source if isinstance(source, Source) else Source(source)
        self.tokenizer = tokenizer if isinstance(tokenizer, Tokenizer) else Tokenizer(tokenizer)
        self.split = split or HashSplit()
        self.sampler = sampler or ShuffleSampler()
        if isinstance(collator, type):
            raise UserError(f"The collator is the class {collator.__name__}. Pass an instance: {collator.__name__}().")
        self.collator = collator
        self.seed = seed
        self.max_example_num_per_dataset = max_example_num_per_dataset
        self._task_options = {str(key): self._options_class.checked(key, entry) for key, entry in (tasks or {}).items()}
        self.cache_dir = cache_folder(cache_dir)
        self.num_workers = num_workers or 0
        self.num_proc = num_proc
        self._stages = {split: split for split in SPLITS}
        self._only_evaluates = False
        self._state_was_loaded = False
        self._inspected_collator: Collator | None = None
        for field, column in self.source.columns.items() if self.fields else ():
            if field not in self.fields and column is not None:
                raise UserError(f"data.source.columns.{field} is no field. Choose from: {', '.join(self.fields)}.")

    def __getstate__(self) -> dict[str, Any]:
        # A spawned process needs no trainer, nor the model that hangs from it. It maps a memo's arrays for itself.
        has_memo = "_division" in vars(self) and self._division.memo.folder
        mapped = self._from_memo if has_memo else ()
        return {name: value for name, value in vars(self).items() if name not in mapped} | {"trainer": None}

    # Hooks

    def unpack(self, row: Row) -> Iterable[Row]:
        """The rows that a raw row holds, such as one for each of its questions. Each is parsed and counted alone."""
        return (row,)

    @abstractmethod
    def parse(self, row: Row) -> Any:
        """A raw row as a record of any type. Raise `BadRow` to reject it."""

    @abstractmethod
    def split_key(self, record: Any) -> str:
        """Records with equal keys land in the same split."""

    @abstractmethod
    def encode(self, records: Sequence[Any]) -> Mapping[str, Any]:
        """The columns to store, with an entry for each record: arrays or lists, `Ragged`, or `SharedTexts`.

        To store several rows for a record, add a column "record_index" with the index of each row's record. A record
        without a row is counted as blank.
        """

    def encoding_settings(self) -> dict[str, Any]:
        """JSON values that `parse` and `encode` depend on. When one changes, the data is prepared again."""
        return {}

    def plan(self, split: str, tasks: TaskRows) -> Plan:
        """The global batches of a split, given the row ids of each of its tasks."""
        if split == "train":
            return self.sampler.plan_training(tasks, self.seed)
        return self.sampler.plan_evaluation(tasks, split)

    def collate(self, rows: Rows, rng: Randomness) -> Mapping[str, Any]:
        """One rank's batch, to which `row_ids` is added. Take all randomness from `rng`."""
        if self.collator is None:
            raise UserError(f"{type(self).__name__} has no collator. Pass one, or override `collate`.")
        collator: Any = self.collator
        if self._inspected_collator is not collator:  # reading a signature would be a tenth of a batch's time
            self._collator_takes_rng, self._inspected_collator = _takes_rng(collator), collator
        return collator(rows, rng) if self._collator_takes_rng else collator(self._as_list(rows))

    def _as_list(self, rows: Rows) -> list[dict[str, Any]]:
        return list(rows)

    def _view(self, batch: Mapping[str, Any], rows: Rows) -> list[RowView]:
        """A global batch, for the preview."""
        return view_any(batch, rows)

    # Looking at the data

    def batch_at(
        self, step: int, *, epoch: int = 0, split: str = "train", rank: int = 0, world_size: int = 1
    ) -> dict[str, Any]:
        """Exactly what the loader of that rank yields at that step of that epoch. Evaluation ignores the epoch."""
        replica_of(rank, world_size)
        rows = self._global_batch(_split_name(split), epoch, step).share(rank, world_size)
        batch = self.collate(rows, RowRandomness(rows))
        if not isinstance(batch, Mapping):
            raise UserError(f"The collator returned a {type(batch).__name__}. Return a dict, which gets `row_ids` too.")
        return {**batch, "row_ids": torch.from_numpy(rows.ids)}

    def steps_per_epoch(self, split: str = "train") -> int:
        """The same in every epoch and on any number of ranks."""
        return len(self._plans[_split_name(split)])

    def report(self) -> dict[str, Any]:
        """Counts, as JSON values. `rows_read` is the sum of `rows` and `rows_dropped`."""
        return build_report(self._store, self._division, self._plans)

    def dataloader(
        self,
        split: str,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        n_shards: int = 1,
        start_step: int | None = None,
    ) -> DataLoader:
        """Yields whole batches.

        Args:
            rank: The replica's index. Ranks that must see the same data, as under model parallelism, share one.
            world_size: The number of replicas. Both default to the trainer's layout, or else the process group's.
            n_shards: Makes each replica of this many consecutive ranks, which `rank` and `world_size` then count.
            start_step: For your own training loop, the steps done so far, over all epochs. Each finished pass over
                the loader moves it on to the next epoch.
        """
        replica = None if (rank, world_size, n_shards) == (None, None, 1) else replica_of(rank, world_size, n_shards)
        check_int("start_step", start_step, 0, optional=True)
        return make_loader(self, _split_name(split), replica, start_step)

    # Lightning

    def prepare_data(self) -> None:
        # Lightning would have the other ranks wait here, until they time out. They share the work in `setup` instead.
        if self._reads_source and not self._has_other_ranks:
            _ = self._store

    def setup(self, stage: str | None = None) -> None:
        if self._has_other_ranks:
            ranks.check_agreement(self._settings_of_all_ranks)
        _ = self._plans

    def train_dataloader(self, **options: Any) -> DataLoader:
        """This and the next two take the options of `dataloader`."""
        return self.dataloader("train", **options)

    def val_dataloader(self, **options: Any) -> Any:
        return self.dataloader("validation", **options) if self.steps_per_epoch("validation") else []

    def test_dataloader(self, **options: Any) -> Any:
        return self.dataloader("test", **options) if self.steps_per_epoch("test") else []

    def state_dict(self) -> dict[str, Any]:
        return resume.record(self._run_settings())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Evaluating a checkpoint on other data is fine; only training must go on with the same.
        if self.trainer is None or self.trainer.state.fn == "fit":
            resume.check_same(state_dict, self._run_settings())
            self._state_was_loaded = True

    def _check_state_was_loaded(self) -> None:
        # Lightning files a data module's state under its class name, and says nothing when it finds none.
        if self.trainer is not None and self.trainer.ckpt_path is not None and not self._state_was_loaded:
            raise resume.other_class_error(type(self).__qualname__)

    @property
    def _has_other_ranks(self) -> bool:
        """Whether a running trainer calls each hook on several."""
        return self.trainer is not None and self.trainer.state.status == "running" and ranks.are_joined()

    def _settings_of_all_ranks(self) -> dict[str, Any]:
        steps = {f"{split} steps": len(plan) for split, plan in self._plans.items()}
        if self._only_evaluates:
            return steps | (self._data_settings() if self._reads_source else {})
        return self._run_settings() | steps

    @property
    def _validates(self) -> bool:
        return self.steps_per_epoch("validation") > 0

    def _evaluates_each_row(self, split: str) -> bool:
        """Rather than only those to generate from, or pieces of rows."""
        return not (split == "test" and self._generates) and not isinstance(self._plans[split], PackPlan)

    @property
    def _reads_source(self) -> bool:
        return True

    def _global_batch(self, split: str, epoch: int, step: int) -> GlobalBatch:
        plan, epoch = self._plans[split], int(epoch) if split == "train" else 0
        if not 0 <= step < len(plan):
            raise UserError(
                f"Step {step} is outside the {len(plan)} steps of a {split} epoch."
                + " For a run's global step, use `epoch, step = divmod(global_step, steps_per_epoch)`."
                * (split == "train")
            )
        stages = self._store, self._division, self.tokenizer, plan
        return GlobalBatch(*stages, self.seed, split, epoch, int(step), self._costs)

    def _costs(self, rows: Rows) -> Array | None:
        """The tokens that the model will see of each row, by which rows are dealt to ranks."""
        return rows["_length"] if "_length" in self._store.columns else None

    def _sources_at(self, global_step: int, rank: int, world_size: int) -> Counter[str]:
        """The rows that each source of the mixture gives to a rank in a training step."""
        ids = self._global_batch("train", *divmod(global_step, self.steps_per_epoch())).share(rank, world_size).ids
        inputs = self._store.input_of(ids[ids != FILLER])
        return Counter(task.source for index in inputs.tolist() if (task := self._division.task_of_input[index]))

    def _sum(self, column: str, split: str, add: Callable[[Array], Any] = np.sum) -> int:
        pieces = (ids[block] for ids in self._division.rows[split].values() for block in blocks(len(ids)))
        key = ["sum", column, split, add.__name__]
        return self._division.memo(key, lambda: sum(int(add(self._store.read(column, ids))) for ids in pieces))

    def _count_chunks(self) -> dict[str, Any]:
        """For the report of a recipe that stores each row's `_length`, and the tokens that it has `_lost`."""
        return {
            "chunks": {split: sum(map(len, tasks.values())) for split, tasks in self._division.rows.items()},
            "tokens": {split: self._sum("_length", split) for split in SPLITS},
            "rows_truncated": sum(self._sum("_lost", split, np.count_nonzero) for split in SPLITS),
            "tokens_lost": sum(self._sum("_lost", split) for split in SPLITS),
        }

    def _data_settings(self) -> dict[str, Any]:
        """Everything that decides the rows of each split."""
        inputs = defaultdict(list)
        for stored in self._store.inputs:
            inputs[stored.input.task].append(f"{stored.input.split or 'content'} {stored.manifest.digest[:16]}")
        return {
            "seed": self.seed,
            "data.source": inputs,
            "task order": list(inputs),
            "data.max_example_num_per_dataset": self.max_example_num_per_dataset,
            **self._encoding,
            **resume.settings_of("data.split", self.split),
        }

    def _run_settings(self) -> dict[str, Any]:
        """Everything that decides the training batches."""
        return {
            **self._data_settings(),
            **resume.settings_of("data.sampler", self.sampler),
            **resume.settings_of("data.collator", self.collator),
            "weights, caps and batch sizes in data.tasks": {
                key: [entry.weight, entry.max_example_num_per_dataset, entry.batch_size]
                for key, entry in self._task_options.items()
            },
            "training rows": self._division.count("train"),
            "steps per epoch": self.steps_per_epoch(),
        }

    # The stages, each computed on first use

    @cached_property
    def _recall(self) -> SourceIndex:
        given = {key: values for key, entry in self._task_options.items() if (values := entry.row_fields())}
        settings = [self._recipe_name, self._reads_text_files, self._reads_as_shipped, given, self._listing_settings()]
        return SourceIndex(self.source, self.cache_dir, settings, self._known_columns())

    @cached_property
    def _listing(self) -> Listing:
        listing = self._recall.listing() or self._scan()
        names = list(dict.fromkeys(item.task for item in listing.inputs))
        if unknown := [key for key in self._task_options if not any(is_within(name, key) for name in names)]:
            raise UserError(f"data.tasks.{unknown[0]} names no task. Choose from: {some(names, 40)}.")
        return listing

    def _scan(self) -> Listing:
        known, text_files = self._known_columns(), self._reads_text_files
        with self._recall.scanning():
            listing = self.source.scan(known=known, text_files=text_files, adapt=self._adapt, cache_dir=self.cache_dir)
        given = ((item, self._options_of(item.task).row_fields()) for item in listing.inputs)
        inputs = [WithFields.of(item, values=values) if values else item for item, values in given]
        return replace(listing, inputs=inputs)

    def _options_of(self, task: str) -> Any:
        return self._options_class.of_task(task, self._task_options)

    def _known_columns(self) -> Collection[str]:
        """The names that `parse` looks for. They are found whatever a column's letter case and spacing."""
        return self.fields

    def _adapt(self, inputs: list[Input]) -> list[Input]:
        """A recipe replaces the inputs whose rows cannot be read one by one."""
        return inputs

    def _listing_settings(self) -> dict[str, Any]:
        """The options that `_adapt` depends on."""
        return {}

    @property
    def _recipe_name(self) -> str:
        """Recipes that inherit their encoding from one class share a store."""
        return next(
            cls.__name__ for cls in type(self).__mro__ if cls.__module__.startswith("ldata.") and "encode" in vars(cls)
        )

    @property
    def _reads_as_shipped(self) -> bool:
        return all(getattr(hook, "__module__", "").startswith("ldata.") for hook in (self.unpack, self.parse))

    def _describe(self, row: Row) -> str:
        if not self._reads_as_shipped:
            return "what your own code makes of them"
        mapped = [f"{field} from {column}" for field, column in self.source.columns.items() if column and field in row]
        return self._shape(row) + f" ({', '.join(mapped)})" * bool(mapped)

    def _shape(self, row: Row) -> str:
        """What a recipe takes a sound row to be, for the summary."""
        return ""

    @cached_property
    def _encoding(self) -> dict[str, Any]:
        hooks = ("unpack", "parse", "split_key", "encode")
        return {
            "recipe": self._recipe_name,
            "code of parse, split_key and encode": user_code_digest(self, hooks),
            "data.tokenizer": self.tokenizer.digest,
            "data.source.columns": dict(self.source.columns),
            **self._recipe_settings(),
            **self.encoding_settings(),
        }

    def _recipe_settings(self) -> dict[str, Any]:
        """A recipe's own encoding options, kept out of the hook so that overriding it cannot drop them."""
        return {}

    def _template(self) -> dict[str, Any]:
        """The options under `data` that are part of a trained model."""
        return {name.removeprefix("data."): value for name, value in self._recipe_settings().items()}

    @cached_property
    def _store(self) -> Store:
        listing = self._listing  # first, so that a wrong path is reported before a tokenizer downloads
        if listing.is_recalled:
            if store := reopen_store(self.cache_dir, self._encoding, listing, self):
                self._recall.warn_if_gone()
                return store
            self._recall.check_source_is_there()
            listing = self._listing = self._scan()
        store = open_store(self.cache_dir, self._encoding, listing, self)
        self._recall.keep(listing, [stored.manifest.digest for stored in store.inputs])
        return store

    @cached_property
    def _division(self) -> SplitRows:
        warn_about_inputs(self._store)
        tasks = {}
        for name, inputs in self._store.tasks.items():
            task = self._options_of(name).apply(self._task(name))
            tasks[replace(task, max_rows=task.max_rows or self.max_example_num_per_dataset)] = inputs
        division = divide(self._store, tasks, self.split, self._stages, self.seed)
        if self._only_evaluates:
            return for_evaluation(division, self.split, generates=self._generates)
        check_for_training(division, self._listing, self.split)
        return division

    def _task(self, name: str) -> Task:
        """A recipe adds what the task's stored rows say about it."""
        return Task(name=name)

    @cached_property
    def _plans(self) -> dict[str, Plan]:
        return self._make_plans()

    def _make_plans(self) -> dict[str, Plan]:
        plans = {stage: self.plan(stage, self._division.read_by(stage)) for stage in SPLITS[self._only_evaluates :]}
        if self._only_evaluates:
            return plans
        if not len(plans["train"]):
            rows = self._division.count("train")
            raise UserError(
                f"The {rows} training rows make no batch under {self.sampler}. Set data.sampler.drop_last=false, "
                "or lower data.sampler.batch_size"
                + " or data.sampler.drop_threshold" * hasattr(self.sampler, "drop_threshold")
                + "."
            )
        self._check_plans(plans)
        return plans

    def _check_plans(self, plans: Mapping[str, Plan]) -> None:
        """A recipe refuses, or warns about, batches that would teach nothing."""


def _takes_rng(collator: Callable[..., Any]) -> bool:
    # Not by count alone: the collators of transformers have a second, optional argument.
    second = list(inspect.signature(collator).parameters.values())[1:2]
    return any(
        item.name == "rng" or (item.default is item.empty and item.kind <= item.POSITIONAL_OR_KEYWORD)
        for item in second
    )


def _split_name(split: str) -> str:
    split = "validation" if split in ("val", "valid") else split
    check_choice("split", split, SPLITS)
    return split
