"""The data module of `+data=embed_same_task`."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ldata import (
    BasePlan,
    DataModule,
    EvaluationSpec,
    InputFormat,
    Prepared,
    RecipeSettings,
    Rows,
    SameTaskSampler,
    Sampler,
    Source,
    Summary,
    Task,
    Tokenizer,
    UserError,
    hook,
    pipeline_of,
)
from ldata.common import SPLITS, Array, check_choice, check_int, check_number, warn
from ldata.datamodule import Collator, RowView
from ldata.modeling import RANKING_METRICS, deepest_rank
from ldata.recipes.embed_same_task.checks import check_collator, check_company, count_tasks
from ldata.recipes.embed_same_task.collator import (
    LENGTH_OPTIONS,
    ContrastiveCollator,
    EmbedBatch,
    InContextCollator,
    count_tokens,
)
from ldata.recipes.embed_same_task.columns import encode_records
from ldata.recipes.embed_same_task.evaluation.sets import EvaluationSet, RetrievalOptions
from ldata.recipes.embed_same_task.known_positives import EmbedContext
from ldata.recipes.embed_same_task.reading import recognition
from ldata.recipes.embed_same_task.reading.labelled_texts import LABELS_AS
from ldata.recipes.embed_same_task.reading.shapes import as_query_pos_neg
from ldata.recipes.embed_same_task.records import FIELDS, EmbedRecord, parse_record
from ldata.recipes.embed_same_task.tasks import (
    EmbedTaskOptions,
    GroupSizes,
    describe_task,
    read_row_facts,
)
from ldata.recipes.embed_same_task.template import Renderer, Template
from ldata.recipes.embed_same_task.texts import TextEncoder
from ldata.recipes.embed_same_task.view import view_contrastive
from ldata.sources import Input, Locations, Row
from ldata.store import DerivedCache, Store, column_map_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_TASK_COLUMNS = {
    "type": "type",
    "group_size": "group",
    "in_batch_negatives": "in-batch",
    "examples": "examples",
    "queries_cut": "cut queries",
    "passages_cut": "cut passages",
}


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
        retrieval_metrics: What is measured of each ranking, such as `["ndcg@10", "map@100"]`. By default nDCG and MRR
            at 10, and recall at 10 and 100.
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
        query_prefix: A plain text before every query, such as e5's "query: ". It replaces the template, the rows'
            prompts and, unless the collator's `max_examples` is set, the in-context examples.
        passage_prefix: The same for the passages that are not templated like queries.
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
        max_stored_negatives: int | None = None,
        eval: Mapping[str, Any] | None = None,
        retrieval_eval_rows: int = 1000,
        retrieval_metrics: Sequence[str] | None = None,
        positive_score: float | None = None,
        labels_as: str = "auto",
        use_prompts: bool = True,
        use_special_tokens: bool = True,
        query_instruction_for_retrieval: str | None = None,
        query_instruction_format: str | None = None,
        icl_suffix_str: str | None = None,
        passage_instruction_for_retrieval: str | None = None,
        passage_instruction_format: str = "{}{}",
        query_prefix: str | None = None,
        passage_prefix: str | None = None,
        **options: Any,
    ) -> None:
        sampler, collator = sampler or SameTaskSampler(), collator or InContextCollator()
        if query_prefix is not None and isinstance(collator, InContextCollator) and collator.max_examples is None:
            collator = replace(collator, max_examples=0)
        super().__init__(source, tokenizer, sampler=sampler, collator=collator, **options)
        template = Template.from_options(
            use_prompts,
            use_special_tokens,
            query_prefix,
            passage_prefix,
            query_instruction_for_retrieval=query_instruction_for_retrieval,
            query_instruction_format=query_instruction_format,
            icl_suffix_str=icl_suffix_str,
            passage_instruction_for_retrieval=passage_instruction_for_retrieval,
            passage_instruction_format=passage_instruction_format,
        )
        self.tokenizer = self.tokenizer.with_markers(template.markers)
        if positive_score is not None:
            check_number("data.positive_score", positive_score, -math.inf)
        check_choice("data.labels_as", labels_as, LABELS_AS)
        check_int("data.max_stored_negatives", max_stored_negatives, 0, optional=True)
        check_int("data.retrieval_eval_rows", retrieval_eval_rows, 0)
        if not isinstance(eval, Mapping | None):
            raise UserError("data.eval holds sets by name. Give this one a name, as in data.eval.NAME=PATH.")
        sets = [EvaluationSet.from_entry(str(name), entry, self.source) for name, entry in (eval or {}).items()]
        metrics = RANKING_METRICS if retrieval_metrics is None else retrieval_metrics
        deepest_rank(metrics, "data.retrieval_metrics")  # which checks them
        self.__retrieval = RetrievalOptions(sets, retrieval_eval_rows, tuple(dict.fromkeys(metrics)))
        self.__renderer = Renderer(template, self.tokenizer)
        self.__group_sizes = GroupSizes(train_group_size, symmetric_train_group_size, max_class_neg)
        self.__query_prefix = query_prefix
        self.__positive_score = positive_score
        self.__labels_as = labels_as
        self.__max_stored_negatives = max_stored_negatives

    # What objectives and evaluators need

    @hook
    def text_encoder(self) -> TextEncoder:
        """Returns what gives new queries and passages the ids that training would give them."""
        if not isinstance(self.collator, ContrastiveCollator):
            raise UserError("The embedder needs +data=embed_same_task, with data/collator=in_context or contrastive.")
        return TextEncoder(self.__renderer, self.collator)

    @hook
    def task_prompts(self) -> dict[str, str | None]:
        """Returns the instruction of each trained task's first row, or None where that has none."""
        prepared = pipeline_of(self).prepared
        prompts = {}
        for task in prepared.splits.rows["train"]:
            first_row = next(stored.first_row for stored in prepared.store.tasks[task.name] if stored.manifest.rows)
            prompts[task.name] = prepared.read("instruction", np.array([first_row]))[0] or None
        return prompts

    @hook
    def retrieval_options(self) -> RetrievalOptions:
        """Returns what a `RetrievalEvaluator` is to score."""
        return self.__retrieval

    # Preparing

    @hook
    def input_format(self) -> InputFormat:
        return InputFormat(
            name="EmbedSameTaskDataModule",
            known_columns=(*self.fields, *recognition.KNOWN_COLUMNS),
            adapt=self.__adapt,
            adapt_settings={"positive_score": self.__positive_score, "labels_as": self.__labels_as},
            describe_row=recognition.describe,
            columns_across_records=("instruction",),
        )

    def parse(self, row: Row) -> EmbedRecord:
        return parse_record(as_query_pos_neg(row, self.__positive_score))

    def split_key(self, record: EmbedRecord) -> str:
        return " ".join(record.query.casefold().split())

    def encode(self, records: Sequence[EmbedRecord]) -> dict[str, Any]:
        return encode_records(records, self.__renderer, self.__max_stored_negatives)

    @hook
    def recipe_settings(self) -> RecipeSettings:
        options = asdict(self.__renderer.template)
        if self.__positive_score is not None:
            options["positive_score"] = self.__positive_score
        if self.__max_stored_negatives is not None:
            options["max_stored_negatives"] = self.__max_stored_negatives
        lengths = {f"collator.{name}": getattr(self.collator, name, None) for name in LENGTH_OPTIONS}
        encoding = {f"data.{name}": value for name, value in options.items()}
        return RecipeSettings(encoding=encoding, template=options | lengths)

    # Batches

    @hook
    def task_options_type(self) -> type[EmbedTaskOptions]:
        return EmbedTaskOptions

    @hook
    def make_tasks(self, store: Store, options: Mapping[str, Any]) -> list[Task]:
        prompted = [name for name in options if options[name].prompt is not None]
        if prompted and not self.__renderer.template.use_prompts:
            warn(f"data.tasks.{prompted[0]}.prompt is not used under data.use_prompts=false or data.query_prefix.")
        facts, sizes = read_row_facts(store), self.__group_sizes
        return [describe_task(name, facts[name], store, options[name], sizes, self.__renderer) for name in options]

    @hook
    def evaluation_spec(self) -> EvaluationSpec:
        return EvaluationSpec(has_own_sets=bool(self.__retrieval.sets))

    @hook
    def batch_context(self, prepared: Prepared) -> EmbedContext:
        return EmbedContext.of(prepared)

    @hook
    def check_plans(self, prepared: Prepared, plans: Mapping[str, BasePlan]) -> None:
        check_company(plans)
        if isinstance(self.collator, ContrastiveCollator):
            check = partial(check_collator, self.collator, prepared.splits.rows, prepared.store)
            self.__cache_for_collator(prepared).get("checks", check)

    @hook
    def checkpoint_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        added: dict[str, Any] = {f"data.{name}": size for name, size in asdict(self.__group_sizes).items()}
        added["data.max_stored_negatives"] = self.__max_stored_negatives
        added["data.tasks"] = {
            task.name: {"kind": str(task.kind), "batch_size": task.batch_size, "cap": task.max_rows}
            for task in pipeline_of(self).prepared.tasks
        }
        return settings | added

    @hook
    def row_costs(self, rows: Rows) -> Array | None:
        return count_tokens(self.collator, rows) if isinstance(self.collator, ContrastiveCollator) else None

    # The summary and the preview

    def report(self) -> dict[str, Any]:
        prepared = pipeline_of(self).prepared
        report = super().report()
        report["texts_stored"] = len(prepared.store.texts)
        if self.__max_stored_negatives is not None:
            report["negatives_left_out"] = sum(prepared.total("_negatives_left_out", split) for split in SPLITS)
        if isinstance(self.collator, ContrastiveCollator):
            count = partial(count_tasks, self.collator, prepared)
            for name, counts in self.__cache_for_collator(prepared).get("task counts", count).items():
                report["tasks"][name] |= counts
        return report

    @hook
    def describe_report(self, report: Mapping[str, Any]) -> Summary:
        lines = []
        if self.__query_prefix is not None:
            lines.append(f"data.query_prefix puts {self.__query_prefix!r} before every query, in place of any prompt")
        if report.get("negatives_left_out"):
            lines.append(f"data.max_stored_negatives leaves out {report['negatives_left_out']:,} negatives")
        return Summary(lines, _TASK_COLUMNS)

    @hook
    def view_batch(self, batch: Mapping[str, Any], rows: Rows) -> list[RowView]:
        if isinstance(self.collator, ContrastiveCollator) and EmbedBatch.__required_keys__ <= batch.keys():
            return view_contrastive(batch, rows, self.collator)
        return super().view_batch(batch, rows)

    def __adapt(self, inputs: list[Input]) -> list[Input]:
        return recognition.adapt(inputs, column_map_of(self), self.__positive_score, self.__labels_as)

    def __cache_for_collator(self, prepared: Prepared) -> DerivedCache:
        kinds = [str(task.kind) for task in prepared.tasks]
        return prepared.cache.depending_on_options_of(self.collator).depending_on(kinds)
