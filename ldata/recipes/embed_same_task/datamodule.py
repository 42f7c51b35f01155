"""The data module of `+data=embed_same_task`."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ldata.common.errors import UserError, check_choice, check_int, check_number
from ldata.common.ragged import Array
from ldata.common.split_names import SPLITS
from ldata.datamodule.base import Collator, DataModule
from ldata.datamodule.loader import placeholder_loader
from ldata.datamodule.views import RowView
from ldata.recipes.embed_same_task.checks import check_collator, check_company, count_tasks
from ldata.recipes.embed_same_task.collator import ContrastiveCollator, EmbedBatch, InContextCollator
from ldata.recipes.embed_same_task.columns import encode_records
from ldata.recipes.embed_same_task.evaluation.benchmarks import Benchmark, from_rows
from ldata.recipes.embed_same_task.evaluation.sets import EvaluationSet
from ldata.recipes.embed_same_task.known_positives import KnownPositives
from ldata.recipes.embed_same_task.reading import recognition
from ldata.recipes.embed_same_task.reading.labelled_texts import LABELS_AS
from ldata.recipes.embed_same_task.reading.shapes import as_query_pos_neg
from ldata.recipes.embed_same_task.records import FIELDS, EmbedRecord, parse_record
from ldata.recipes.embed_same_task.tasks import (
    EmbedTaskOptions,
    GroupSizes,
    RowFacts,
    describe_task,
    kind_of,
    read_row_facts,
)
from ldata.recipes.embed_same_task.template import Renderer, Template
from ldata.recipes.embed_same_task.texts import TextEncoder
from ldata.recipes.embed_same_task.view import view_contrastive
from ldata.sampling.plan import Plan, PoolPlan
from ldata.sampling.rows import Rows
from ldata.sampling.samplers import SameTaskSampler, Sampler
from ldata.sampling.tasks import Task
from ldata.sources.columns import ColumnMap
from ldata.sources.inputs import Input, Row
from ldata.sources.source import Locations, Source
from ldata.store.derived_cache import DerivedCache
from ldata.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


class EmbedSameTaskDataModule(DataModule):
    """Contrastive batches whose rows all come from one task, as in bge-en-icl (arXiv:2409.15700).

    A row is `{"query": ..., "pos": [...]}` and may have `neg`, `pos_scores` and `neg_scores`, `prompt`, `type`,
    `category`, `batch_size` and `train_group_size`. A file is a task. Batches are `EmbedBatch`es.

    Args:
        sampler: By default `SameTaskSampler()`.
        collator: By default `InContextCollator()`.
        train_group_size: Passages for each query of a `normal` task, the positive included.
        symmetric_train_group_size: The same for `symmetric_sts` and `symmetric_clustering`.
        max_class_neg: The most negatives for a query of a `symmetric_class` task.
        max_stored_negatives: Keeps only the first so many of each row's negatives, so that the rest are not tokenised.
        tasks: Beside the options of every recipe: `train_group_size`, `no_in_batch_neg`, `prompt` and `type`.
        eval: Sets that are scored whole at each validation, by name: a path, or the options of `EvaluationSet`.
        retrieval_eval_rows: So many of each task's held-out rows are also scored as one corpus.
        positive_score: The least score of a pair that matches; by default 0.8 of a scale that ends at 1 or at 5.
        labels_as: What texts with labels become: "classification" or "clustering"; "auto" takes the first for names.
        use_prompts: Whether a row's `prompt` is its instruction. A query without an instruction goes in bare.
        use_special_tokens: Chooses the template with the new tokens `<instruct>`, `<query>` and `<response>`, rather
            than the one in plain words.
        query_instruction_for_retrieval: The instruction of rows without a prompt.
        query_instruction_format: Replaces the template's `<instruct>{}\\n<query>{}`: instruction, then text.
        icl_suffix_str: Replaces the template's `\\n<response>`.
        passage_instruction_for_retrieval: An instruction for the passages that are not templated like queries.
        passage_instruction_format: Joins that instruction and a passage.
        **options: See `DataModule`.
    """

    fields = FIELDS
    _options_class = EmbedTaskOptions
    _columns_across_records = ("instruction",)
    _from_memo = (*DataModule._from_memo, "_known_positives")

    def __init__(
        self,
        source: Source | Locations,
        tokenizer: "Tokenizer | str | os.PathLike[str] | PreTrainedTokenizerFast",
        *,
        sampler: Sampler | None = None,
        collator: Collator | None = None,
        train_group_size: int = 8,
        symmetric_train_group_size: int = 8,
        max_class_neg: int = 1000,
        max_stored_negatives: int | None = None,
        eval: Mapping[str, Any] | None = None,
        retrieval_eval_rows: int = 1000,
        positive_score: float | None = None,
        labels_as: str = "auto",
        use_prompts: bool = True,
        use_special_tokens: bool = True,
        query_instruction_for_retrieval: str | None = None,
        query_instruction_format: str | None = None,
        icl_suffix_str: str | None = None,
        passage_instruction_for_retrieval: str | None = None,
        passage_instruction_format: str = "{}{}",
        **options: Any,
    ) -> None:
        sampler, collator = sampler or SameTaskSampler(), collator or InContextCollator()
        super().__init__(source, tokenizer, sampler=sampler, collator=collator, **options)
        template = Template.from_options(
            use_prompts,
            use_special_tokens,
            query_instruction_for_retrieval=query_instruction_for_retrieval,
            query_instruction_format=query_instruction_format,
            icl_suffix_str=icl_suffix_str,
            passage_instruction_for_retrieval=passage_instruction_for_retrieval,
            passage_instruction_format=passage_instruction_format,
        )
        self.tokenizer = self.tokenizer.with_markers(template.markers)
        self._renderer = Renderer(template, self.tokenizer)
        if positive_score is not None:
            check_number("data.positive_score", positive_score, -math.inf)
        check_choice("data.labels_as", labels_as, LABELS_AS)
        self._positive_score = positive_score
        self._labels_as = labels_as
        self._group_sizes = GroupSizes(train_group_size, symmetric_train_group_size, max_class_neg)
        check_int("data.max_stored_negatives", max_stored_negatives, 0, optional=True)
        self._max_stored_negatives = max_stored_negatives
        check_int("data.retrieval_eval_rows", retrieval_eval_rows, 0)
        self._retrieval_eval_rows = retrieval_eval_rows
        if not isinstance(eval, Mapping | None):
            raise UserError("data.eval holds sets by name. Give this one a name, as in data.eval.NAME=PATH.")
        self._exported_prompts: Mapping[str, str | None] = {}  # those that the model was trained with before
        self._sets = [EvaluationSet.from_entry(str(name), entry, self.source) for name, entry in (eval or {}).items()]

    def parse(self, row: Row) -> EmbedRecord:
        return parse_record(as_query_pos_neg(row, self._positive_score))

    def split_key(self, record: EmbedRecord) -> str:
        return " ".join(record.query.casefold().split())

    def encode(self, records: Sequence[EmbedRecord]) -> dict[str, Any]:
        return encode_records(records, self._renderer, self._max_stored_negatives)

    def val_dataloader(self, **options: Any) -> Any:
        if self._sets and not self.steps_per_epoch("validation"):  # Lightning validates only where there is a batch
            return placeholder_loader()
        return super().val_dataloader(**options)

    def report(self) -> dict[str, Any]:
        report: dict[str, Any] = super().report() | {"texts_stored": len(self._store.texts)}
        if self._max_stored_negatives is not None:
            report["negatives_left_out"] = sum(self._sum("_negatives_left_out", split) for split in SPLITS)
        if isinstance(self.collator, ContrastiveCollator):
            counts = self._checks_memo("task counts", partial(count_tasks, self.collator, self._division, self._store))
            for name, own in counts.items():
                report["tasks"][name] |= own
        return report

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_benchmarks"}

    @property
    def _validates(self) -> bool:
        return bool(self._sets) or super()._validates

    @property
    def _reads_source(self) -> bool:
        """`ldata.evaluate` scores the evaluation sets alone, if there are any."""
        return not (self._sets and self._only_evaluates)

    def _make_plans(self) -> dict[str, Plan]:
        if not self._reads_source:
            return {split: PoolPlan([], None) for split in SPLITS[1:]}
        for split in SPLITS:
            rows, memo = (
                self._division.read_by(split).values(),
                self._division.cache.depending_on(self._division.stages[split]),
            )
            self._known_positives[split] = KnownPositives(self._store, rows, memo)
        return super()._make_plans()

    @cached_property
    def _texts(self) -> TextEncoder:
        if not isinstance(self.collator, ContrastiveCollator):
            raise UserError("The embedder needs +data=embed_same_task, with data/collator=in_context or contrastive.")
        return TextEncoder(self._renderer, self.collator)

    @cached_property
    def _benchmarks(self) -> dict[str, dict[str, Benchmark]]:
        """For the validation and the test split, by name."""
        found: dict[str, dict[str, Benchmark]] = {split: {} for split in SPLITS[1:]}
        for split in found if self._reads_source and self._retrieval_eval_rows else ():
            trained = {} if self._division.stages[split] == "train" else self._division.rows["train"]
            for task, ids in self._division.read_by(split).items():
                if kind_of(task).in_batch_negatives:
                    rows, examples = ids[: self._retrieval_eval_rows], trained.get(task, ids[:0])
                    found[split][task.name] = from_rows(self._store, task, rows, examples, self._texts.lengths)
        prompts = self._exported_prompts if self._only_evaluates else self._prompts()
        for each in self._sets:
            if each.name in found["validation"]:
                raise UserError(f"data.eval.{each.name} has the name of a task. Give it another.")
            found["validation"][each.name] = each.load(
                self._texts, self.cache_dir, bool(prompts) and all(prompts.values())
            )
        return found

    def _recipe_settings(self) -> dict[str, Any]:
        optional = {
            "data.positive_score": self._positive_score,
            "data.max_stored_negatives": self._max_stored_negatives,
        }
        stated = {name: value for name, value in optional.items() if value is not None}
        return {f"data.{name}": value for name, value in asdict(self._renderer.template).items()} | stated

    def _template(self) -> dict[str, Any]:
        lengths = {
            f"collator.{name}": getattr(self.collator, name, None) for name in ("query_max_len", "passage_max_len")
        }
        return super()._template() | lengths

    def _known_columns(self) -> Collection[str]:
        return (*self.fields, *recognition.KNOWN_COLUMNS)

    def _adapt(self, inputs: list[Input]) -> list[Input]:
        if not self._reads_as_shipped:  # a subclass gets the rows as they are
            return inputs
        columns = ColumnMap(self.source.columns, self._known_columns())
        return recognition.adapt(inputs, columns, self._positive_score, self._labels_as)

    def _listing_settings(self) -> dict[str, Any]:
        return {"positive_score": self._positive_score, "labels_as": self._labels_as}

    def _costs(self, rows: Rows) -> Array | None:
        return self.collator._costs(rows) if isinstance(self.collator, ContrastiveCollator) else None

    def _view(self, batch: Mapping[str, Any], rows: Rows) -> list[RowView]:
        if isinstance(self.collator, ContrastiveCollator) and EmbedBatch.__required_keys__ <= batch.keys():
            return view_contrastive(batch, rows, self.collator)
        return super()._view(batch, rows)

    def _shape(self, row: Row) -> str:
        return recognition.describe(row)

    def _prompts(self) -> dict[str, str | None]:
        """For each trained task, the instruction of its first row."""
        first_rows = {
            stored.input.task: stored.first_row for stored in reversed(self._store.inputs) if stored.manifest.rows
        }
        names = [task.name for task in self._division.rows["train"]]
        return {name: self._store.read("instruction", np.array([first_rows[name]]))[0] or None for name in names}

    @cached_property
    def _row_facts(self) -> dict[str, RowFacts]:
        return read_row_facts(self._store)

    @cached_property
    def _known_positives(self) -> dict[str, KnownPositives]:
        """By split, once it is planned."""
        return {}

    def _task(self, name: str) -> Task:
        shared = self._group_sizes, self._renderer, self._known_positives
        return describe_task(name, self._row_facts[name], self._store, self._options_of(name), *shared)

    @property
    def _checks_memo(self) -> DerivedCache:
        return self._division.cache.depending_on_options_of(self.collator).depending_on([str(task.kind) for task in self._division.tasks])

    def _check_plans(self, plans: Mapping[str, Plan]) -> None:
        check_company(plans)
        if isinstance(self.collator, ContrastiveCollator):
            self._checks_memo("checks", partial(check_collator, self.collator, self._division.rows, self._store))

    def _run_settings(self) -> dict[str, Any]:
        tasks = {
            task.name: {"kind": str(task.kind), "batch_size": task.batch_size, "cap": task.max_rows}
            for task in self._division.tasks
        }
        sizes = {f"data.{name}": size for name, size in asdict(self._group_sizes).items()}
        sizes["data.max_stored_negatives"] = self._max_stored_negatives
        return super()._run_settings() | sizes | {"data.tasks": tasks}
