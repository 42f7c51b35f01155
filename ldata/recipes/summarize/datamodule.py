"""The data module of `+data=summarize`."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ldata.common.errors import BadRow, UserError, check_choice, check_flag, check_int, warn
from ldata.common.files import digest_of
from ldata.common.ragged import Array
from ldata.common.split_names import SPLITS
from ldata.datamodule.base import Collator, DataModule
from ldata.datamodule.views import RowView
from ldata.recipes.summarize.collator import FixedLengthCollator, Layout, SummarizeBatch, SummarizeTask
from ldata.recipes.summarize.columns import Encoder
from ldata.recipes.summarize.news import STYLES
from ldata.recipes.summarize.options import QueryOptions, ResponseOptions, options_from
from ldata.recipes.summarize.records import KNOWN_COLUMNS, RowReader, SummaryRecord
from ldata.recipes.summarize.view import view_summaries
from ldata.sampling.plan import Plan
from ldata.sampling.rows import Rows
from ldata.sampling.tasks import Task, TaskRows
from ldata.sources.inputs import Row
from ldata.sources.source import Locations, Source
from ldata.store.store import KEY, split_keys
from ldata.text.templates import FormatString
from ldata.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_PADDING_OPTIONS = ("query.masked", "query.pad_side", "query.padding")  # applied to batches, not to what is stored
_AFTER_AN_EXAMPLE = "\n\n=====\n\n"


class SummarizeDataModule(DataModule):
    """Texts and their summaries, as contexts and references of fixed lengths. Batches are `SummarizeBatch`es.

    Args:
        collator: By default `FixedLengthCollator()`.
        query: How a row becomes a context: any of the options of `QueryOptions`, by name.
        response: The same for its reference, from `ResponseOptions`.
        news: Cleans up CNN and Daily Mail stories, and joins their highlights as "sentences" or as "bullets".
        all_fields: Adds each raw row, without its reference, to batches and sample files.
        num_queries: Generates for the first test rows only.
        **options: See `DataModule`.
    """

    _generates = True

    def __init__(
        self,
        source: Source | Locations,
        tokenizer: "Tokenizer | str | os.PathLike[str] | PreTrainedTokenizerFast",
        *,
        collator: Collator | None = None,
        query: Mapping[str, Any] | None = None,
        response: Mapping[str, Any] | None = None,
        news: str | None = None,
        all_fields: bool = False,
        num_queries: int | None = None,
        **options: Any,
    ) -> None:
        self._query = options_from(QueryOptions, "query", query)
        self._response = options_from(ResponseOptions, "response", response)
        self.fields = tuple(dict.fromkeys([*self._query.fields, *self._response.fields]))
        super().__init__(source, tokenizer, collator=collator or FixedLengthCollator(), **options)
        check_choice("data.news", news, (None, *STYLES))
        check_flag("data.all_fields", all_fields)
        check_int("data.num_queries", num_queries, optional=True)
        self.all_fields = all_fields
        self.num_queries = num_queries
        self._reads_text_files = news is not None
        self._reader = RowReader(self._query, self._response, news)
        self._encoder = Encoder(self._query, self._response, self.tokenizer)

    def parse(self, row: Row) -> SummaryRecord:
        return self._reader.read(row)

    def split_key(self, record: SummaryRecord) -> str:
        field = self._query.cut_field
        return " ".join((record.values[field] if field else " ".join(record.values.values())).casefold().split())

    def encode(self, records: Sequence[SummaryRecord]) -> dict[str, Any]:
        return self._encoder.encode(records, self._shortest_context, all_fields=self.all_fields)

    def plan(self, split: str, tasks: TaskRows) -> Plan:
        if split != "train" and self._examples:
            self._warn_about_leaks(split, tasks)
        if split == "test" and self.num_queries is not None:
            before = np.cumsum([0, *map(len, tasks.values())]).tolist()
            firsts = (
                ids[: max(self.num_queries - count, 0)] for ids, count in zip(tasks.values(), before, strict=False)
            )
            tasks = {task: ids for task, ids in zip(tasks, firsts, strict=True) if len(ids)}
        return super().plan(split, tasks)

    def report(self) -> dict[str, Any]:
        return super().report() | {
            "context_tokens": {split: self._sum("_length", split) for split in SPLITS},
            "contexts_cut": sum(self._sum("_lost", split, np.count_nonzero) for split in SPLITS),
            "tokens_lost": sum(self._sum("_lost", split) for split in SPLITS),
            "references_cut": sum(self._sum("_references_cut", split) for split in SPLITS),
        }

    def _known_columns(self) -> Collection[str]:
        return (*KNOWN_COLUMNS, *self.fields)

    def _costs(self, rows: Rows) -> Array | None:
        return rows["_length"] * self._query.masked + rows["reference"].lengths // rows["reference_lengths"].lengths

    def _view(self, batch: Mapping[str, Any], rows: Rows) -> list[RowView]:
        if SummarizeBatch.__required_keys__ <= batch.keys():
            return view_summaries(batch, rows, stops=self._encoder.stop_id is not None)
        return super()._view(batch, rows)

    def _shape(self, row: Row) -> str:
        return self._reader.describe(row)

    @cached_property
    def _examples(self) -> list[SummaryRecord]:
        records, option = [], "data.query.padding_examples"
        if location := self._query.padding_examples:
            for place, row in self.source.rows_at(location, option, self._known_columns(), self.cache_dir):
                try:
                    records.append(self.parse(row))
                except BadRow as fault:
                    raise UserError(f"{option}: {place}: {fault}") from None
        return records

    def _padding_text(self, mark: Callable[[str], str] = str) -> str | None:
        if self._query.padding_examples is None:
            return self._query.padding and mark(self._query.padding)
        context = FormatString(self._query.format_str, mark)
        return "".join(
            f"{context.fill(item.values)} {item.references[0]}{_AFTER_AN_EXAMPLE}" for item in self._examples
        )

    def _warn_about_leaks(self, split: str, tasks: TaskRows) -> None:
        keys = split_keys(map(self.split_key, self._examples))
        if leaked := sum(int(np.isin(self._store.read(KEY, ids), keys).sum()) for ids in tasks.values()):
            warn(f"{leaked} {split} rows are in data.query.padding_examples too, and so may be shown their answer.")

    @cached_property
    def _padding(self) -> Array:
        """Up to a context's length of ids."""
        if self._query.masked or self._query.pad_side is None:
            return np.full(self._query.length * bool(self._query.pad_side), self.tokenizer.pad_id)
        if (text := self._padding_text(self.tokenizer.mark)) is None:
            return self._encoder.space_ids()
        ids = self.tokenizer.encode([text])[0]
        return ids[-self._query.length :] if self._query.pad_side == "left" else ids[: self._query.length]

    @property
    def _shortest_context(self) -> int:
        return self._query.length - len(self._padding)

    def _task_settings(self) -> dict[str, Any]:
        """With the padding's text and the stop id, so that they stand without this tokenizer and any other file."""
        query = asdict(self._query) | {"padding": self._padding_text()}
        del query["padding_examples"]
        response = asdict(self._response) | {"truncate_token": self._encoder.stop_id}
        return {"query": query, "response": response, "news": self._reader.news}

    def _template(self) -> dict[str, Any]:
        options = self._task_settings()
        flat = {f"{group}.{name}": value for group in ("query", "response") for name, value in options[group].items()}
        return flat | {"news": options["news"]}

    def _recipe_settings(self) -> dict[str, Any]:
        self._encoder.check_template_fits()
        bos, opening = self.tokenizer.pretrained.bos_token, self.tokenizer.frame[0].tolist()
        if opening == [self.tokenizer.pretrained.bos_token_id] and not self._query.format_str.startswith(bos):
            warn(
                f"{self.tokenizer} starts texts with {bos}, and contexts get none. Begin data.query.format_str with it."
            )
        stored = {name: value for name, value in self._template().items() if name not in _PADDING_OPTIONS}
        return {f"data.{name}": value for name, value in stored.items()} | {
            "data.all_fields": self.all_fields,
            "the shortest context that can be padded": self._shortest_context,
        }

    def _run_settings(self) -> dict[str, Any]:
        return super()._run_settings() | {
            "data.query.masked": self._query.masked,
            "data.query.pad_side": self._query.pad_side,
            "data.query.padding": digest_of(self._padding.tolist())[:16],
        }

    def _task(self, name: str) -> Task:
        pads_left = self._query.pad_side != "right"
        unused = (self._shortest_context, 0) if pads_left else (0, self._shortest_context)
        padding = np.pad(self._padding.astype(np.int64), unused)
        lengths = (self._query.length, self._response.length)
        return SummarizeTask(
            name=name, layout=Layout(*lengths, padding, pads_left, self._query.masked, self.all_fields)
        )
