"""The data module of `+data=instruct`."""

import json
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ldata.common.errors import BadRow, UserError, check_choice, check_int, warn
from ldata.common.files import digest_of
from ldata.common.ragged import Array, Ragged
from ldata.common.randomness import Randomness
from ldata.common.split_names import SPLITS
from ldata.datamodule.base import Collator, DataModule
from ldata.datamodule.views import RowView
from ldata.pipeline.counts import warn_about_unknown_tokens
from ldata.recipes.instruct.collator import (
    InstructBatch,
    InstructTask,
    PackCollator,
    PackedCollator,
    PaddedCollator,
)
from ldata.recipes.instruct.columns import InstructRecord, Limits, encode_records, stored_prompt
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
from ldata.sampling.packing import PackPlan, Packs
from ldata.sampling.plan import Plan
from ldata.sampling.rows import Rows
from ldata.sampling.samplers import SameTaskSampler
from ldata.sampling.tasks import Task, TaskRows
from ldata.sources import fields
from ldata.sources.inputs import Row
from ldata.sources.source import Locations, Source
from ldata.store.derived_cache import DerivedCache
from ldata.text.masking import IGNORED
from ldata.text.padding import pad
from ldata.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_SHORTEST = 8
_FEWEST_PACKED_TOGETHER = 1024  # rows; fewer would leave packs emptier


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
    _generates = True
    _from_memo = (*DataModule._from_memo, "_examples")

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
        self._renderer = Renderer(
            Template(template, chat_template, system_prompt, special_tokens_in_text), self.tokenizer
        )
        self._limits = Limits(max_length, min_document_length, max_document_length)
        self._stated_encoder_decoder = encoder_decoder

    def unpack(self, row: Row) -> Iterable[Row]:
        return instances(row)

    def parse(self, row: Row) -> InstructRecord:
        row = as_mapped(row, self._renderer.template.columns)
        if is_tokenized(row):
            return self._tokenized(row)
        parsed = parse_row(row, self._renderer.template.columns)
        if isinstance(parsed, str):
            if self._encoder_decoder:
                raise BadRow("a plain document has no input for an encoder-decoder. Use a causal model.", "document")
            return InstructRecord(parsed.strip(), [self._renderer.document(parsed)])
        others = [
            replace(parsed, turns=[*parsed.turns[:-1], Turn("assistant", text)]) for text in parsed.references[1:]
        ]
        renderings = [self._renderer.render(each, end_of_turn=not self._encoder_decoder) for each in (parsed, *others)]
        requests = [turn.content for turn in parsed.turns if turn.role == "user"] or [parsed.turns[0].content]
        key = f"{requests[0]} {parsed.input * (len(requests) == 1)}"
        identity = None if row.get("id") is None else str(row["id"])
        return InstructRecord(" ".join(key.casefold().split()), renderings, parsed.references, identity)

    def split_key(self, record: InstructRecord) -> str:
        return record.key

    def encode(self, records: Sequence[InstructRecord]) -> dict[str, Any]:
        return encode_records(records, self.tokenizer, self._limits, encoder_decoder=self._encoder_decoder)

    def plan(self, split: str, tasks: TaskRows) -> Plan:
        if split == "test":
            return super().plan(split, {task: ids for task in tasks if len(ids := self._examples[0][task])})
        if not isinstance(self.collator, PackCollator) or not tasks:
            return super().plan(split, tasks)
        return self._pack_plan(self.collator, split, tasks)

    def collate(self, rows: Rows, rng: Randomness) -> Mapping[str, Any]:
        return self._generation_batch(rows) if rows.split == "test" else super().collate(rows, rng)

    def report(self) -> dict[str, Any]:
        """Here `rows` counts source rows. `chunks`, `tokens` and `labels` count the sequences that they become."""
        report = super().report() | self._count_chunks()
        report["labels"] = {split: self._sum("_labels", split) for split in SPLITS}
        if isinstance(plan := self._plans["train"], PackPlan) and isinstance(self.collator, PackCollator):
            size, packed = self.collator.chunk_size or self._limits.max_length, int(plan.packs.tokens.sum())
            left_out = report["tokens"][self._division.stages["train"]] - packed
            fill = round(packed / (len(plan.packs) * size), 4)
            report |= {"packs": len(plan.packs), "pack_fill": fill, "tokens_in_packs_without_label": left_out}
        return report

    def _tokenized(self, row: Row) -> InstructRecord:
        if self._encoder_decoder:
            raise BadRow("a tokenised row has no input for an encoder-decoder. Use a causal model.", "tokenized")
        ids = np.array(fields.token_ids(row, "input_ids", len(self.tokenizer.is_ordinary)), self.tokenizer.dtype)
        masks = {"labels": IGNORED, "completion_mask": 0, "assistant_masks": 0}
        trained = np.all([fields.flags(row, name, len(ids), off) for name, off in masks.items()], axis=0)
        is_token = np.array(fields.flags(row, "attention_mask", len(ids)))
        ids, trained = ids[is_token], trained[is_token]
        prompt = ids[: int(trained.argmax()) or None] if len(ids) else ids
        return InstructRecord(prompt.tobytes().hex(), [], tokens=(ids, trained))

    def _known_columns(self) -> Collection[str]:
        return (*KNOWN_COLUMNS, *self.fields, *self._renderer.template.columns)

    def _view(self, batch: Mapping[str, Any], rows: Rows) -> list[RowView]:
        return view_instructions(batch, rows, has_target=self._encoder_decoder or rows.split == "test")

    def _shape(self, row: Row) -> str:
        return describe(as_mapped(row, self._renderer.template.columns), self._renderer.template.columns)

    @cached_property
    def _encoder_decoder(self) -> bool:
        stated = self._stated_encoder_decoder
        return self.tokenizer.belongs_to_encoder_decoder() if stated is None else stated

    @property
    def _prompt_limit(self) -> int:
        longest = self._limits.max_length
        return longest if self._encoder_decoder else max(longest - self.max_new_tokens, longest // 2)

    def _pack_plan(self, collator: PackCollator, split: str, tasks: TaskRows) -> PackPlan:
        keeps_apart = isinstance(self.sampler, SameTaskSampler) or self.sampler.mixes(tasks)
        groups = [[task] for task in tasks] if keeps_apart else [list(tasks)]
        stretch = self.sampler.block_size and max(self.sampler.block_size, _FEWEST_PACKED_TOGETHER)

        def pack() -> dict[str, Any]:
            rows = (np.concatenate([tasks[task] for task in group]) for group in groups)
            parts = [collator._pack(ids, self._store.read, self._limits.max_length, self.seed, stretch) for ids in rows]
            packs = Packs.stack(parts)
            return {"packs": packs.as_arrays(), "numbers": np.arange(len(packs)), "counts": list(map(len, parts))}

        shuffled_by = self.seed if isinstance(collator, PackedCollator) else None
        memo = self._memo_for(split, tasks).depending_on_options_of(collator).depending_on(keeps_apart, stretch, shuffled_by)
        found = memo("packs", pack)
        numbers = zip(groups, Ragged.from_lengths(found["numbers"], found["counts"]), strict=True)
        order = super().plan(split, {group[0]: own for group, own in numbers})
        of_order = memo.depending_on_options_of(self.sampler).depending_on(self.seed, [[task.weight, task.batch_size] for task in tasks])
        return PackPlan(Packs.from_arrays(found["packs"]), order, of_order)

    def _memo_for(self, split: str, tasks: TaskRows) -> DerivedCache:
        """A subclass may plan other rows than the split's own, and those have no key."""
        is_own = tasks is self._division.read_by(split)
        return (
            self._division.cache.depending_on(self._division.stages[split], list(map(len, tasks.values())))
            if is_own
            else DerivedCache(None)
        )

    @cached_property
    def _examples(self) -> tuple[dict[Task, Array], dict[str, list[int]]]:
        """The test rows to generate from, and for some the later rows that only add references to them."""
        tasks = self._division.read_by("test")
        chosen, repeats = self._memo_for("test", tasks)("examples", lambda: self._find_examples(tasks))
        return dict(zip(tasks, chosen, strict=True)), repeats

    def _find_examples(self, tasks: TaskRows) -> list[Any]:
        chosen, repeats = [], dict[str, list[int]]()
        for ids in tasks.values():
            ids = ids[self._store.read("_references", ids) != ""]
            firsts: dict[int, int] = {}
            for row, example in zip(ids.tolist(), self._store.read("_example", ids).tolist(), strict=True):
                if example and (first := firsts.setdefault(example, row)) != row:
                    repeats.setdefault(str(first), []).append(row)
            chosen.append(ids)
        later = [row for rows in repeats.values() for row in rows]
        return [[ids[~np.isin(ids, later)] for ids in chosen], repeats]

    def _generation_batch(self, rows: Rows) -> InstructBatch:
        bos = self.tokenizer.pretrained.bos_token_id
        prompts = [
            stored_prompt(*stored) for stored in zip(rows["input_ids"], rows["_prompt"], rows["_places"], strict=True)
        ]
        cut = Ragged.from_lists(
            [prompt.cut(self._prompt_limit, int(prompt.ids[0] == bos)).tolist() for prompt in prompts], np.int64
        )
        inputs = pad(cut, self.tokenizer.pad_id, side="right" if self._encoder_decoder else "left")
        references = []
        for row, own in zip(rows.ids.tolist(), rows["_references"], strict=True):
            more = self._store.read("_references", np.array(self._examples[1].get(str(row), []), np.int64))
            references.append([text for stored in (own, *more) for text in json.loads(stored)])
        answers = self.tokenizer.encode([texts[0] for texts in references]).only(rows.is_real)
        return InstructBatch(
            input_ids=inputs["input_ids"],
            attention_mask=inputs["attention_mask"],
            labels=pad(answers, IGNORED)["input_ids"],
            references=references,
        )

    def _recipe_settings(self) -> dict[str, Any]:
        if self._encoder_decoder and isinstance(self.collator, PackCollator):
            raise UserError("Packing needs a causal model, and this is an encoder-decoder. Use data/collator=padded.")
        if not self._encoder_decoder:  # those are often run beyond their stated length
            self.tokenizer.warn_if_too_long("data.max_length", self._limits.max_length)
        loaded = self.tokenizer.pretrained
        settings = asdict(self._renderer.template) | asdict(self._limits) | {"encoder_decoder": self._encoder_decoder}
        # The tokenizer's digest covers what gives ids, and not these.
        named = {"chat template": loaded.chat_template, "tokens": loaded.special_tokens_map}
        return {f"data.{name}": value for name, value in settings.items()} | {
            "data.tokenizer's template": digest_of(named)
        }

    def _task(self, name: str) -> Task:
        return InstructTask(name=name, max_length=self._limits.max_length, encoder_decoder=self._encoder_decoder)

    def _check_plans(self, plans: Mapping[str, Plan]) -> None:
        warn_about_unknown_tokens(self._store, self.tokenizer)
        if unscored := [task.name for task, ids in self._examples[0].items() if not len(ids)]:
            warn(f"The test rows of {', '.join(unscored)} have no answer to generate, and are not scored.")
