"""From a data module's options and hooks to the rows of each batch: source -> store -> splits -> plans."""

import copy
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

from ldata.common import resume
from ldata.common.cached_properties import forget_cached_properties
from ldata.common.errors import UserError, some, warn
from ldata.common.hooks import hooks_of
from ldata.common.replicas import Replicas
from ldata.common.split_names import HELD_OUT_SPLITS, SPLITS
from ldata.pipeline.counts import warn_about_inputs
from ldata.pipeline.prepared import Prepared
from ldata.pipeline.recipe import EvaluationSpec, Recipe, RecipeSettings
from ldata.sampling.plan import BasePlan, PoolPlan, with_defaults
from ldata.sampling.rows import GlobalBatch, Rows
from ldata.sampling.split_rows import check_for_training, check_store_has_rows, for_evaluation, split_rows
from ldata.sampling.tasks import TaskOptions, is_within
from ldata.sources.derived import WithFields
from ldata.sources.source import Listing
from ldata.store.build import open_store, reopen_store
from ldata.store.input_format import input_format_of, parses_as_declared
from ldata.store.source_index import SourceIndex
from ldata.store.store import Store
from ldata.store.upkeep import blame_damage
from ldata.store.user_code import CODE, IMPORTS_AND_OBJECTS, code_settings

_ENCODING_HOOKS = ("unpack", "parse", "split_key", "encode")
_VERSION = "data.encoding_version"


class Pipeline:
    """The machinery behind a data module, which `ldata.pipeline_of` returns. Each stage is computed on first use.

    Args:
        recipe: The data module.
        task_options: Its checked entries of `data.tasks`.
        only_evaluates: Whether nothing is trained, so that no training rows are needed.

    Attributes:
        has_checked_state: Whether a checkpoint's record has been compared with this data.
    """

    def __init__(
        self, recipe: Recipe, task_options: Mapping[str, TaskOptions], *, only_evaluates: bool = False
    ) -> None:
        self.recipe = recipe
        self.task_options = task_options
        self.only_evaluates = only_evaluates
        self.has_checked_state = False
        self._encoding_version: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        # These hold arrays that are mapped from the cache. Another process maps them too, rather than getting copies.
        if "prepared" in state and self.prepared.cache.folder:
            for stage in ("prepared", "context", "plans"):
                state.pop(stage, None)
        return state

    def for_copy(self, recipe: Recipe) -> "Pipeline":
        """Returns the pipeline of a copy of the data module, with the stages that are computed already."""
        pipeline = copy.copy(self)
        pipeline.recipe = recipe
        return pipeline

    # What the recipe declares

    @cached_property
    def settings(self) -> RecipeSettings:
        """The result of the hook `recipe_settings`."""
        return hooks_of(self.recipe).recipe_settings()

    @property
    def evaluation(self) -> EvaluationSpec:
        """The result of the hook `evaluation_spec`."""
        return hooks_of(self.recipe).evaluation_spec()

    @property
    def reads_source(self) -> bool:
        """False where only the recipe's own evaluation sets are scored. Nothing is prepared then."""
        return not (self.only_evaluates and self.evaluation.has_own_sets)

    @property
    def validates(self) -> bool:
        """Whether there is anything to validate on."""
        return self.evaluation.has_own_sets or self.steps("validation") > 0

    # The version of the recipe's encoding

    @property
    def encoding_version(self) -> int:
        """The one of the recipe's `encoding_versions` that is in use.

        It is the first, unless only the data of another is prepared and the source is gone, or a checkpoint needs it.
        """
        if self._encoding_version is None:
            return self._choose_encoding_version()
        return self._encoding_version

    def follow_checkpoint(self, saved: Mapping[str, Any]) -> None:
        """Goes over to the version of the encoding that a checkpoint was trained with, given its record of the data."""
        version = saved["settings"].get(_VERSION, 1)
        if version == self.encoding_version:
            return
        if version not in hooks_of(self.recipe).encoding_versions():
            raise UserError(
                f"The checkpoint was made with {_VERSION}={version}. Set that, and leave out the options that it did "
                f"not have. {resume.START_AFRESH}"
            )
        if version < self.encoding_version:
            warn(
                f"The checkpoint was made with {_VERSION}={version}, so the run goes on with that, and without the "
                "corrections made since. To get those, pass init_from=CHECKPOINT instead of resume."
            )
        self._use_encoding_version(version)

    def follow_weights(self, saved: Mapping[str, Any]) -> None:
        """Goes over to the encoding of a checkpoint that is evaluated or exported, unless the options forbid it."""
        version = saved["settings"].get(_VERSION, 1)
        if version != self.encoding_version and version in hooks_of(self.recipe).encoding_versions():
            self._use_encoding_version(version)

    def _choose_encoding_version(self) -> int:
        preferred, *earlier = hooks_of(self.recipe).encoding_versions()
        self._encoding_version = preferred
        if not earlier or self._is_prepared_in_place_of_source():
            return preferred
        for version in earlier:
            self._use_encoding_version(version)
            if self._is_prepared_in_place_of_source():
                warn(
                    f"The data was prepared with {_VERSION}={version}, and is used as it is, without the corrections "
                    "made since. To get those, prepare it again from its source."
                )
                return version
        self._use_encoding_version(preferred)
        return preferred

    def _is_prepared_in_place_of_source(self) -> bool:
        listing = self._source_index.listing_in_place_of_source()
        if not listing:
            return False
        store = reopen_store(self.recipe.cache_dir, self._encoding, listing, self.recipe)
        return store is not None or self._store_keyed_by_code_alone(listing) is not None

    def _store_keyed_by_code_alone(self, listing: Listing) -> Store | None:
        """Returns the store of an ldata whose keys did not cover a subclass's imports and objects, if there is one."""
        if IMPORTS_AND_OBJECTS not in self._encoding:
            return None
        return reopen_store(self.recipe.cache_dir, self._encoding_by_code_alone(), listing, self.recipe)

    def _use_encoding_version(self, version: int) -> None:
        self._encoding_version = version
        forget_cached_properties(self)

    # From the source to the store

    def check_inputs(self) -> None:
        """Refuses a wrong path, tokenizer or option without preparing anything."""
        if self.reads_source:
            _ = self._listing
        _ = self._encoding

    def scan(self) -> Listing:
        """Looks at the source anew, and returns inputs whose rows can be read."""
        input_format = input_format_of(self.recipe)
        with self._source_index.scanning():
            listing = self.recipe.source.scan(
                known=input_format.known_columns,
                text_files=input_format.reads_text_files,
                adapt=input_format.adapt,
                cache_dir=self.recipe.cache_dir,
            )
        inputs = []
        for item in listing.inputs:
            values = self._options_of(item.task).row_fields()
            inputs.append(WithFields.of(item, values=values) if values else item)
        return replace(listing, inputs=inputs)

    @cached_property
    def store(self) -> Store:
        """The encoded rows. Whatever the cache lacks is prepared first."""
        listing = self._listing  # first, so that a wrong path is reported before a tokenizer downloads
        if listing.is_recalled:
            if store := reopen_store(self.recipe.cache_dir, self._encoding, listing, self.recipe):
                self._source_index.warn_if_gone()
                return store
            if self._source_index.listing_in_place_of_source() and (store := self._store_keyed_by_code_alone(listing)):
                warn(
                    "The data was prepared by an earlier ldata, and is used as it is. ldata cannot tell whether the "
                    f"{IMPORTS_AND_OBJECTS} have changed since. To be sure, prepare it again from its source."
                )
                return store
            self._source_index.check_source_is_there()
            listing = self._listing = self.scan()
        store = open_store(self.recipe.cache_dir, self._encoding, listing, self.recipe)
        self._source_index.keep(listing, [stored.manifest.digest for stored in store.inputs])
        return store

    @cached_property
    def _source_index(self) -> SourceIndex:
        input_format = input_format_of(self.recipe)
        row_fields = {key: entry.row_fields() for key, entry in self.task_options.items() if entry.row_fields()}
        settings = [
            input_format.name,
            input_format.reads_text_files,
            parses_as_declared(self.recipe),
            row_fields,
            dict(input_format.adapt_settings),
        ]
        return SourceIndex(self.recipe.source, self.recipe.cache_dir, settings, input_format.known_columns)

    @cached_property
    def _listing(self) -> Listing:
        listing = self._source_index.listing() or self.scan()
        names = list(dict.fromkeys(item.task for item in listing.inputs))
        for key in self.task_options:
            if not any(is_within(name, key) for name in names):
                raise UserError(f"data.tasks.{key} names no task. Choose from: {some(names, 40)}.")
        return listing

    @cached_property
    def _encoding(self) -> dict[str, Any]:
        """All but the inputs that decides what is stored. Its digest is the store's key, so no name here may change."""
        return {
            **(self._named_version if self.settings.version_in_store_key else {}),
            "recipe": input_format_of(self.recipe).name,
            **code_settings(self.recipe, _ENCODING_HOOKS),
            "data.tokenizer": self.recipe.tokenizer.digest,
            "data.source.columns": dict(self.recipe.source.columns),
            **self.settings.encoding,
            **self.recipe.encoding_settings(),
        }

    def _encoding_by_code_alone(self) -> dict[str, Any]:
        return {name: value for name, value in self._encoding.items() if name != IMPORTS_AND_OBJECTS}

    @property
    def _named_version(self) -> dict[str, int]:
        """Stores and checkpoints of the first version do not name it."""
        return {_VERSION: self.encoding_version} if self.encoding_version > 1 else {}

    def _options_of(self, task: str) -> TaskOptions:
        return hooks_of(self.recipe).task_options_type().of_task(task, self.task_options)

    # From the store to batches

    @cached_property
    def prepared(self) -> Prepared:
        """The stored rows with their splits and tasks."""
        recipe, store, evaluation = self.recipe, self.store, self.evaluation
        warn_about_inputs(store)
        check_store_has_rows(store, input_format_of(recipe).advice_for_dropped)
        options = {name: self._options_of(name) for name in store.tasks}
        tasks = {}
        for task in hooks_of(recipe).make_tasks(store, options):
            task = options[task.name].apply(task)
            tasks[replace(task, max_rows=task.max_rows or recipe.max_example_num_per_dataset)] = store.tasks[task.name]
        splits = split_rows(store, tasks, recipe.split, evaluation.loader_splits, recipe.seed)
        if self.only_evaluates:
            splits = for_evaluation(splits, recipe.split, generates=evaluation.generates)
        else:
            check_for_training(splits, self._listing, recipe.split, evaluation.train_split_option)
        return Prepared(store, splits)

    @cached_property
    def context(self) -> Any:
        """The result of the hook `batch_context`."""
        return hooks_of(self.recipe).batch_context(self.prepared)

    @cached_property
    def plans(self) -> dict[str, BasePlan]:
        """The plan of each split that has a loader."""
        if not self.reads_source:
            return {split: PoolPlan([], seed=None) for split in HELD_OUT_SPLITS}
        _ = self.context  # now, so that no loader worker has to compute it
        splits = HELD_OUT_SPLITS if self.only_evaluates else SPLITS
        plans = {split: with_defaults(self.recipe.plan(split, self.prepared.rows(split))) for split in splits}
        if not self.only_evaluates:
            if not len(plans["train"]):
                raise self._no_batch_error()
            hooks_of(self.recipe).check_plans(self.prepared, plans)
        return plans

    def steps(self, split: str) -> int:
        """Returns the number of batches in an epoch of that split."""
        return len(self.plans[split])

    def rows_at(self, split: str, epoch: int, step: int, replicas: Replicas | None = None) -> Rows:
        """Returns one replica's share of a batch, or by default all of it. Evaluation ignores the epoch."""
        plan = self.plans[split]
        if not 0 <= step < len(plan):
            message = f"Step {step} is outside the {len(plan)} steps of a {split} epoch."
            if split == "train":
                message += " For a run's global step, use `epoch, step = divmod(global_step, steps_per_epoch)`."
            raise UserError(message)
        batch = GlobalBatch(
            store=self.prepared.store,
            splits=self.prepared.splits,
            tokenizer=self.recipe.tokenizer,
            context=self.context,
            plan=plan,
            seed=self.recipe.seed,
            split=split,
            epoch=int(epoch) if split == "train" else 0,
            step=int(step),
        )
        return batch.share(replicas or Replicas(), hooks_of(self.recipe).row_costs)

    def rows_by_source(self, global_step: int, replicas: Replicas) -> Counter[str]:
        """Returns how many rows each source of the mixture gives to a replica in a training step."""
        epoch, step = divmod(global_step, self.steps("train"))
        rows = self.rows_at("train", epoch, step, replicas)
        task_of_input = self.prepared.splits.task_of_input
        tasks = (task_of_input[index] for index in self.store.input_of(rows.stored_ids[rows.is_real]).tolist())
        return Counter(task.source for task in tasks if task)

    def _no_batch_error(self) -> UserError:
        sampler = self.recipe.sampler
        options = "data.sampler.batch_size"
        if hasattr(sampler, "drop_threshold"):
            options += " or data.sampler.drop_threshold"
        return UserError(
            f"The {self.prepared.splits.count('train')} training rows make no batch under {sampler}. "
            f"Set data.sampler.drop_last=false, or lower {options}."
        )

    # What checkpoints and ranks compare

    def fingerprint(self) -> dict[str, Any]:
        """Returns everything that decides the training batches, by the names that a message shows."""
        settings = {
            **self._settings_of_splits(),
            **resume.settings_of("data.sampler", self.recipe.sampler),
            **resume.settings_of("data.collator", self.recipe.collator),
            "weights, caps and batch sizes in data.tasks": {
                key: [entry.weight, entry.max_example_num_per_dataset, entry.batch_size]
                for key, entry in self.task_options.items()
            },
            "training rows": self.prepared.splits.count("train"),
            "steps per epoch": self.steps("train"),
        }
        return hooks_of(self.recipe).checkpoint_settings(settings)

    def fingerprint_for_ranks(self) -> dict[str, Any]:
        """Returns what all ranks of a job must agree on, which includes the lengths of their evaluation loaders."""
        steps = {f"{split} steps": len(plan) for split, plan in self.plans.items()}
        if not self.only_evaluates:
            return self.fingerprint() | steps
        if self.reads_source:
            return steps | self._settings_of_splits()
        return steps

    def _settings_of_splits(self) -> dict[str, Any]:
        inputs = defaultdict(list)
        for stored in self.store.inputs:
            inputs[stored.input.task].append(f"{stored.input.split or 'content'} {stored.manifest.digest[:16]}")
        return {
            "seed": self.recipe.seed,
            "data.source": inputs,
            "task order": list(inputs),
            "data.max_example_num_per_dataset": self.recipe.max_example_num_per_dataset,
            **self._named_version,
            **self._encoding_with_stated_version(),
            **resume.settings_of("data.split", self.recipe.split),
        }

    def _encoding_with_stated_version(self) -> dict[str, Any]:
        """Returns what is stored, with a subclass's `code_version` in place of the digests of its code."""
        version = hooks_of(cast(Any, self.recipe)).code_version()
        if version is None:
            return self._encoding
        return self._encoding_by_code_alone() | {CODE: str(version)}


def blame_damaged_store(pipeline: Pipeline, error: Exception) -> None:
    """Raises `UserError` if the pipeline has opened a store, and a damaged file of that may have caused the error."""
    if "store" in vars(pipeline) and not isinstance(error, UserError):
        blame_damage(pipeline.store, error)


def check_checkpoint(pipeline: Pipeline, saved: Mapping[str, Any]) -> None:
    """Raises `UserError` if a checkpoint's record shows other data or settings. For other code, it shows a way on."""
    before = saved["settings"]
    now = pipeline.fingerprint()
    digests_in_both = {CODE, IMPORTS_AND_OBJECTS} & before.keys() & now.keys()
    if before.get(CODE) is not None and any(before[name] != now[name] for name in digests_in_both):
        raise UserError(
            f"The checkpoint was made with other data or settings:\n{resume.changes(saved, now)}\nA moved project or "
            "another version of Python also counts as other code. If it encodes rows as it did, say so in "
            f"{type(pipeline.recipe).__name__}:\n"
            f'  @ldata.hook\n  def code_version(self):\n      return "{before[CODE]}"\n'
            f"Otherwise restore it. {resume.START_AFRESH}"
        )
    resume.check_same(saved, now)
