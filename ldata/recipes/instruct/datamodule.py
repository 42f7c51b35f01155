"""The data module of `+data=instruct`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ldata import (
    BadRow,
    BasePlan,
    DataModule,
    EvaluationSpec,
    InputFormat,
    PackPlan,
    Packs,
    Plan,
    Prepared,
    Ragged,
    Randomness,
    RecipeSettings,
    Rows,
    SameTaskSampler,
    Source,
    Summary,
    Tokenizer,
    UserError,
    hook,
    hooks_of,
    pipeline_of,
)
from ldata.common import SPLITS, check_choice, check_int, digest_of, warn
from ldata.datamodule import Collator, RowView
from ldata.pipeline import count_chunks, describe_chunks, warn_about_unknown_tokens
from ldata.recipes.instruct.collator import (
    InstructContext,
    PackCollator,
    PackedCollator,
    PaddedCollator,
)
from ldata.recipes.instruct.columns import InstructRecord, Limits, encode_records
from ldata.recipes.instruct.prompts import Prompts
from ldata.recipes.instruct.records import (
    FIELDS,
    KNOWN_COLUMNS,
    Turn,
    as_mapped,
    describe,
    instances,
    is_tokenized,
    parse_row,
)
from ldata.recipes.instruct.template import Renderer, Template
from ldata.recipes.instruct.view import view_instructions
from ldata.sampling import TaskRows
from ldata.sources import Locations, Row, fields
from ldata.text import IGNORED

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_SHORTEST = 8
_FEWEST_PACKED_TOGETHER = 1024  # rows; fewer would leave packs emptier


@dataclass(frozen=True)
class InstructFormat:
    """How rows become tokens. The objective needs it to generate from a prompt, and to export the model."""

    renderer: Renderer
    limits: Limits
    encoder_decoder: bool
    max_new_tokens: int

    @property
    def longest_prompt(self) -> int:
        """The most tokens in a test row's prompt. A causal model needs room for the answer behind it."""
        max_length = self.limits.max_length
        if self.encoder_decoder:
            return max_length
        return max(max_length - self.max_new_tokens, max_length // 2)


@dataclass(frozen=True)
class _Context(InstructContext):
    prompts: Prompts


class InstructDataModule(DataModule):
    """Instructions, chats and long documents, with labels on the answers alone. Batches are `InstructBatch`es.

    Training and validation batches come from the collator. Test batches hold prompts to generate from.

    Args:
        collator: By default `PaddedCollator()`. One of your own reads the columns `input_ids` and `trained`.
        template: "alpaca", "chat", or a format string for the prompt. "auto" takes the tokenizer's chat template if
            it has one and else Alpaca's, and leaves the prompt of a prompt/completion row as it is.
        chat_template: A Jinja template that replaces the tokenizer's.
        system_prompt: For rows that have none.
        special_tokens_in_text: Reads special tokens in the rows as such, for files that are templated already.
        max_length: The most tokens in a row; for an encoder-decoder, in its input and in its target.
        max_new_tokens: The most tokens to generate for a test row. Its prompt is cut to leave room for them.
        min_document_length: A plain document with fewer tokens is dropped.
        max_document_length: A plain document is cut to this many tokens, before it is divided into rows.
        encoder_decoder: By default what the model config beside the tokenizer says.
        **options: See `DataModule`.
    """

    fields = FIELDS

    def __init__(
        self,
        source: Source | Locations,
        tokenizer: "Tokenizer | str | os.PathLike[str] | PreTrainedTokenizerFast",
        *,
        collator: Collator | None = None,
        template: str = "auto",
        chat_template: str | None = None,
        system_prompt: str | None = None,
        special_tokens_in_text: bool = False,
        max_length: int = 1024,
        max_new_tokens: int = 128,
        min_document_length: int | None = None,
        max_document_length: int | None = None,
        encoder_decoder: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(source, tokenizer, collator=collator or PaddedCollator(), **options)
        check_int("data.max_length", max_length, _SHORTEST)
        check_int("data.max_new_tokens", max_new_tokens)
        check_int("data.min_document_length", min_document_length, optional=True)
        check_int("data.max_document_length", max_document_length, 2, optional=True)
        check_choice("data.encoder_decoder", encoder_decoder, (True, False, None))
        if isinstance(collator, PackedCollator) and (collator.chunk_size or max_length) < max_length:
            raise UserError(
                f"data.collator.chunk_size={collator.chunk_size} cannot hold a row of data.max_length={max_length}. "
                "Raise the one or lower the other."
            )
        self.max_new_tokens = max_new_tokens
        options_of_template = Template(template, chat_template, system_prompt, special_tokens_in_text)
        self.__renderer = Renderer(options_of_template, self.tokenizer)
        self.__limits = Limits(max_length, min_document_length, max_document_length)
        self.__encoder_decoder = encoder_decoder

    @hook
    def instruct_format(self) -> InstructFormat:
        """Returns the template and the lengths that the options come to."""
        return InstructFormat(self.__renderer, self.__limits, self.__is_for_encoder_decoder(), self.max_new_tokens)

    # Preparing

    @hook
    def input_format(self) -> InputFormat:
        return InputFormat(
            name="InstructDataModule",
            known_columns=(*KNOWN_COLUMNS, *self.fields, *self.__renderer.template.columns),
            describe_row=self.__describe_row,
            advice_for_dropped={"no_label": "Raise data.max_length."},
        )

    def unpack(self, row: Row) -> Iterable[Row]:
        return instances(row)

    def parse(self, row: Row) -> InstructRecord:
        renderer = self.__renderer
        row = as_mapped(row, renderer.template.columns)
        if is_tokenized(row):
            if self.__is_for_encoder_decoder():
                raise BadRow("a tokenised row has no input for an encoder-decoder. Use a causal model.", "tokenized")
            return _parse_tokenized(row, self.tokenizer)
        parsed = parse_row(row, renderer.template.columns)
        if isinstance(parsed, str):
            if self.__is_for_encoder_decoder():
                raise BadRow("a plain document has no input for an encoder-decoder. Use a causal model.", "document")
            return InstructRecord(parsed.strip(), [renderer.document(parsed)])

        # Each further reference makes a row of its own, in which it is the last answer.
        chats = [parsed]
        for reference in parsed.references[1:]:
            chats.append(replace(parsed, turns=[*parsed.turns[:-1], Turn("assistant", reference)]))
        renderings = [renderer.render(chat, end_of_turn=not self.__is_for_encoder_decoder()) for chat in chats]
        requests = [turn.content for turn in parsed.turns if turn.role == "user"] or [parsed.turns[0].content]
        key = f"{requests[0]} {parsed.input}" if len(requests) == 1 else requests[0]
        identity = None if row.get("id") is None else str(row["id"])
        return InstructRecord(" ".join(key.casefold().split()), renderings, parsed.references, identity)

    def split_key(self, record: InstructRecord) -> str:
        return record.key

    def encode(self, records: Sequence[InstructRecord]) -> dict[str, Any]:
        return encode_records(records, self.tokenizer, self.__limits, encoder_decoder=self.__is_for_encoder_decoder())

    @hook
    def recipe_settings(self) -> RecipeSettings:
        encoder_decoder = self.__is_for_encoder_decoder()
        if encoder_decoder and isinstance(self.collator, PackCollator):
            raise UserError("Packing needs a causal model, and this is an encoder-decoder. Use data/collator=padded.")
        if not encoder_decoder:  # those are often run beyond their stated length
            self.tokenizer.warn_if_too_long("data.max_length", self.__limits.max_length)
        options = asdict(self.__renderer.template) | asdict(self.__limits) | {"encoder_decoder": encoder_decoder}
        encoding = {f"data.{name}": value for name, value in options.items()}
        # The tokenizer's digest covers what gives ids, and not these.
        loaded = self.tokenizer.pretrained
        of_template = {"chat template": loaded.chat_template, "tokens": loaded.special_tokens_map}
        encoding["data.tokenizer's template"] = digest_of(of_template)
        return RecipeSettings(encoding=encoding, template=options)

    # Batches

    @hook
    def evaluation_spec(self) -> EvaluationSpec:
        return EvaluationSpec(generates=True)

    @hook
    def batch_context(self, prepared: Prepared) -> InstructContext:
        return _Context(self.__limits.max_length, self.__is_for_encoder_decoder(), Prompts.find(prepared))

    def plan(self, split: str, tasks: TaskRows) -> Plan:
        if split == "test":
            answered = self.__prompts().rows
            return super().plan(split, {task: answered[task] for task in tasks if len(answered[task])})
        if isinstance(self.collator, PackCollator) and tasks:
            return self.__plan_packs(self.collator, split, tasks)
        return super().plan(split, tasks)

    @hook
    def check_plans(self, prepared: Prepared, plans: Mapping[str, BasePlan]) -> None:
        warn_about_unknown_tokens(prepared.store, self.tokenizer)
        if unscored := [task.name for task, row_ids in self.__prompts().rows.items() if not len(row_ids)]:
            warn(f"The test rows of {', '.join(unscored)} have no answer to generate, and are not scored.")

    def collate(self, rows: Rows, rng: Randomness) -> Mapping[str, Any]:
        if rows.split != "test":
            return super().collate(rows, rng)
        form = hooks_of(self).instruct_format()
        return self.__prompts().batch(rows, form.longest_prompt, "right" if form.encoder_decoder else "left")

    # The summary and the preview

    def report(self) -> dict[str, Any]:
        """Here `rows` counts source rows. `chunks`, `tokens` and `labels` count the sequences that they become."""
        pipeline = pipeline_of(self)
        report = super().report() | count_chunks(pipeline.prepared)
        report["labels"] = {split: pipeline.prepared.total("_labels", split) for split in SPLITS}
        packs = pipeline.plans["train"].packs
        if packs is not None and isinstance(self.collator, PackCollator):
            packed_tokens = int(packs.tokens.sum())
            report["packs"] = len(packs)
            report["pack_fill"] = round(packed_tokens / (len(packs) * self.__pack_size(self.collator)), 4)
            report["tokens_in_packs_without_label"] = report["tokens"]["train"] - packed_tokens
        return report

    @hook
    def describe_report(self, report: Mapping[str, Any]) -> Summary:
        line = f"{describe_chunks(report)}; {sum(report['labels'].values()):,} tokens are labels"
        if "packs" in report:
            line += f"; training has {report['packs']:,} packs, {report['pack_fill']:.1%} full"
        return Summary([line], unit="chunks")

    @hook
    def view_batch(self, batch: Mapping[str, Any], rows: Rows) -> list[RowView]:
        return view_instructions(batch, rows, has_target=self.__is_for_encoder_decoder() or rows.split == "test")

    def __is_for_encoder_decoder(self) -> bool:
        if self.__encoder_decoder is None:  # only now, since the constructor reads nothing
            self.__encoder_decoder = self.tokenizer.belongs_to_encoder_decoder()
        return self.__encoder_decoder

    def __describe_row(self, row: Row) -> str:
        columns = self.__renderer.template.columns
        return describe(as_mapped(row, columns), columns)

    def __prompts(self) -> Prompts:
        return pipeline_of(self).context.prompts

    def __pack_size(self, collator: PackCollator) -> int:
        return collator.chunk_size or self.__limits.max_length

    def __plan_packs(self, collator: PackCollator, split: str, tasks: TaskRows) -> PackPlan:
        prepared, sampler = pipeline_of(self).prepared, self.sampler
        keeps_tasks_apart = isinstance(sampler, SameTaskSampler) or sampler.mixes(tasks)
        groups = [[task] for task in tasks] if keeps_tasks_apart else [list(tasks)]
        neighbours = max(sampler.block_size, _FEWEST_PACKED_TOGETHER) if sampler.block_size else None

        def pack() -> dict[str, Any]:
            make_packs, size = hooks_of(collator).make_packs, self.__pack_size(collator)
            parts = []
            for group in groups:
                row_ids = np.concatenate([tasks[task] for task in group])
                parts.append(make_packs(prepared, row_ids, size, self.seed, neighbours))
            packs = Packs.stack(parts)
            return {"packs": packs.as_arrays(), "numbers": np.arange(len(packs)), "counts": list(map(len, parts))}

        shuffled_by = self.seed if isinstance(collator, PackedCollator) else None
        cache = prepared.cache_for(split, tasks).depending_on_options_of(collator)
        cache = cache.depending_on(keeps_tasks_apart, neighbours, shuffled_by)
        found = cache.get("packs", pack)

        # The sampler orders the packs as if they were rows.
        packs_of_groups = Ragged.from_lengths(found["numbers"], found["counts"])
        order = super().plan(split, {group[0]: packs for group, packs in zip(groups, packs_of_groups, strict=True)})
        cache = cache.depending_on_options_of(sampler)
        cache = cache.depending_on(self.seed, [[task.weight, task.batch_size] for task in tasks])
        return PackPlan(Packs.from_arrays(found["packs"]), order, cache)


def _parse_tokenized(row: Row, tokenizer: Tokenizer) -> InstructRecord:
    """A token is trained unless one of the row's masks says otherwise. The key is all before the first such token."""
    ids = np.array(fields.token_ids(row, "input_ids", len(tokenizer.is_ordinary)), tokenizer.dtype)
    untrained_values = {"labels": IGNORED, "completion_mask": 0, "assistant_masks": 0}
    trained = np.all([fields.flags(row, name, len(ids), value) for name, value in untrained_values.items()], axis=0)
    is_token = np.array(fields.flags(row, "attention_mask", len(ids)))
    ids, trained = ids[is_token], trained[is_token]
    first_trained = int(trained.argmax()) if len(ids) else 0
    prompt = ids[:first_trained] if first_trained else ids
    return InstructRecord(prompt.tobytes().hex(), [], tokens=(ids, trained))
