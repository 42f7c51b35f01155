"""The data module of `+data=embed_same_task`."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np

from ldata.datamodule import Collator, DataModule
from ldata.errors import UserError, check_choice, check_number
from ldata.ragged import Array
from ldata.recipes.embed_same_task import recognition
from ldata.recipes.embed_same_task.checks import check_collator, check_company, count_task
from ldata.recipes.embed_same_task.collator import ContrastiveCollator, InContextCollator
from ldata.recipes.embed_same_task.columns import encode_records
from ldata.recipes.embed_same_task.labelled_texts import LABELS_AS
from ldata.recipes.embed_same_task.records import FIELDS, EmbedRecord, parse_record
from ldata.recipes.embed_same_task.shapes import as_query_pos_neg
from ldata.recipes.embed_same_task.tasks import GroupSizes, TaskOptions, describe_task
from ldata.recipes.embed_same_task.template import Renderer, Template
from ldata.sampling.plan import Plan
from ldata.sampling.samplers import SameTaskSampler, Sampler
from ldata.sampling.tasks import Task
from ldata.sources.columns import ColumnMap
from ldata.sources.inputs import Input, Row
from ldata.sources.source import Locations, Source
from ldata.store.store import StoredInput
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
        tasks: Options for single tasks by name: `batch_size`, `train_group_size`, `no_in_batch_neg`,
            `max_example_num_per_dataset`.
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
        tasks: Mapping[str, Mapping[str, Any]] | None = None,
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
        self._task_options = {str(name): TaskOptions.checked(name, entry) for name, entry in (tasks or {}).items()}

    def parse(self, row: Row) -> EmbedRecord:
        return parse_record(as_query_pos_neg(row, self._positive_score))

    def split_key(self, record: EmbedRecord) -> str:
        return " ".join(record.query.casefold().split())

    def encode(self, records: Sequence[EmbedRecord]) -> dict[str, Any]:
        return encode_records(records, self._renderer)

    def report(self) -> dict[str, Any]:
        report: dict[str, Any] = super().report() | {"texts_stored": len(self._store.texts)}
        if isinstance(self.collator, ContrastiveCollator):
            for task in self._division.tasks:
                row_ids = np.concatenate([rows[task] for rows in self._division.rows.values() if task in rows])
                report["tasks"][task.name] |= count_task(self.collator, task, row_ids, self._store)
        return report

    def _recipe_settings(self) -> dict[str, Any]:
        stated = {} if self._positive_score is None else {"data.positive_score": self._positive_score}
        return {f"data.{name}": value for name, value in asdict(self._renderer.template).items()} | stated

    def _known_columns(self) -> Collection[str]:
        return (*self.fields, *recognition.KNOWN_COLUMNS)

    def _adapt(self, inputs: list[Input]) -> list[Input]:
        if not self._reads_as_shipped:  # a subclass gets the rows as they are
            return inputs
        columns = ColumnMap(self.source.columns, self._known_columns())
        return recognition.adapt(inputs, columns, self._positive_score, self._labels_as)

    def _shape(self, row: Row) -> str:
        return recognition.describe(row)

    def _prompts(self) -> dict[str, str | None]:
        """For each trained task, the instruction of its first row."""
        first_rows = {
            stored.input.task: stored.first_row for stored in reversed(self._store.inputs) if stored.manifest.rows
        }
        names = [task.name for task in self._division.rows["train"]]
        return {name: self._store.read("instruction", np.array([first_rows[name]]))[0] or None for name in names}

    def _task(self, name: str, inputs: Sequence[StoredInput], row_ids: Array) -> Task:
        options = self._task_options.get(name, TaskOptions())
        return describe_task(name, inputs, row_ids, self._store, options, self._group_sizes, self._renderer)

    def _check_plans(self, plans: Mapping[str, Plan]) -> None:
        names = [task.name for task in self._division.tasks]
        if unknown := [name for name in self._task_options if name not in names]:
            raise UserError(f"data.tasks.{unknown[0]} names no task. Choose from: {', '.join(names)}.")
        check_company(plans)
        if isinstance(self.collator, ContrastiveCollator):
            check_collator(self.collator, self._division.rows, self._store)

    def _run_settings(self) -> dict[str, Any]:
        tasks = {
            task.name: {"kind": str(task.kind), "batch_size": task.batch_size, "cap": task.max_rows}
            for task in self._division.tasks
        }
        sizes = {f"data.{name}": size for name, size in asdict(self._group_sizes).items()}
        return super()._run_settings() | sizes | {"data.tasks": tasks}
