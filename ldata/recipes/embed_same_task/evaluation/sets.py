"""The entries of `data.eval`: files that are scored whole, and never trained on."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from ldata import Source, UserError
from ldata.common import SPLITS, check_choice, warn
from ldata.recipes.embed_same_task.evaluation.benchmarks import PLAIN, WITH_EXAMPLES, Benchmark, Retrieval, Similarity
from ldata.recipes.embed_same_task.reading import recognition
from ldata.recipes.embed_same_task.reading.joins import JoinedIds
from ldata.recipes.embed_same_task.reading.scored_pairs import ScoredPairs
from ldata.recipes.embed_same_task.reading.shapes import as_query_pos_neg
from ldata.recipes.embed_same_task.records import CLASS, CLUSTERING, EmbedRecord, parse_record
from ldata.recipes.embed_same_task.texts import TextEncoder
from ldata.sources import ColumnMap, Input, Row, converted, split_named
from ldata.store import sound_rows


@dataclass(frozen=True)
class RetrievalOptions:
    """The data module's `eval` and `retrieval_eval_rows`."""

    sets: Sequence["EvaluationSet"]
    held_out_rows: int


@dataclass(frozen=True)
class EvaluationSet:
    """An entry of `data.eval`.

    Args:
        source: Built from the entry's options that are not named here, such as `path` and `columns`.
        split: The published split to score, where the source has several.
        prompt: The instruction, in place of the rows' own.
        examples: A file of rows to put before each query, for a second set of scores.
    """

    name: str
    source: Source
    split: str | None = None
    prompt: str | None = None
    examples: str | None = None
    positive_score: float | None = None
    expects_instruction: bool = False  # whether the model is trained with one in every task

    @staticmethod
    def from_entry(name: str, entry: Any, like: Source) -> "EvaluationSet":
        options: dict[str, Any] = dict(entry) if isinstance(entry, Mapping) else {"path": entry}
        own = {key: options.pop(key) for key in ("split", "prompt", "examples", "positive_score") if key in options}
        allowed = [option.name for option in fields(Source)]
        if "path" not in options or not set(options) <= set(allowed):
            raise UserError(
                f"data.eval.{name} has {list(options)}. Give it a path, and any of split, prompt, examples, "
                "positive_score and the options of data.source."
            )
        if "split" in own:
            own["split"] = split_named(str(own["split"])) or own["split"]
            check_choice(f"data.eval.{name}.split", own["split"], (*SPLITS, None))
        options.setdefault("storage_options", like.storage_options)
        return EvaluationSet(name, Source(**options), **own)

    def load(self, encoder: TextEncoder, cache_dir: Path) -> Benchmark:
        if self.prompt is not None and not encoder.renderer.template.use_prompts:
            raise UserError(f"data.eval.{self.name}.prompt is not used under data.use_prompts=false. Remove one.")
        try:
            return self._load(encoder, cache_dir)
        except UserError as error:
            message = str(error).replace("data.source.", f"data.eval.{self.name}.")
            raise UserError(message.replace("data.positive_score", f"data.eval.{self.name}.positive_score")) from None

    def _load(self, encoder: TextEncoder, cache_dir: Path) -> Benchmark:
        inputs = self._inputs(self.source, cache_dir, self.split)
        examples = None if self.examples is None else self._examples(cache_dir)
        if len(inputs) > 1 and any(isinstance(item, ScoredPairs | JoinedIds) for item in inputs):
            raise UserError(
                f"data.source.path reaches {len(inputs)} inputs. Give scored pairs and qrels an entry each."
            )
        if isinstance(inputs[0], ScoredPairs):
            pairs = [
                pair for pair in self._sound(inputs[0], inputs[0].pairs(self._columns)) if not math.isnan(pair.score)
            ]
            self._check_filled(pairs)
            prompts = [self.prompt or pair.row.get("prompt") for pair in pairs]
            firsts = self._forms(encoder, [pair.query for pair in pairs], prompts, examples)
            seconds = encoder.queries([pair.passage for pair in pairs], prompts)
            return Similarity(firsts, seconds, np.array([pair.score for pair in pairs]))
        if isinstance(inputs[0], JoinedIds):
            corpus, judged = inputs[0].judgements(self._columns)
            asked = list(self._sound(inputs[0], judged))
            queries = [((text, self.prompt), grades) for text, grades in asked]
            return self._retrieval(encoder, queries, corpus, examples, None)

        records = list(self._records(inputs))
        grades: dict[tuple[str, str | None], dict[str, float]] = defaultdict(dict)
        for record in records:
            grades[record.query, self.prompt or record.prompt] |= dict.fromkeys(record.pos, 1.0)
        texts = {text: text for record in records for text in record.pos + record.neg}
        return self._retrieval(encoder, list(grades.items()), texts, examples, records[0] if records else None)

    def _retrieval(
        self,
        encoder: TextEncoder,
        queries: Sequence[Any],
        corpus: Mapping[str, str],
        examples: Any,
        first: EmbedRecord | None,
    ) -> Retrieval:
        """`queries` has ((text, prompt), grades by key), and `corpus` the text of each key."""
        self._check_filled(queries)
        texts, prompts = zip(*(asked for asked, _ in queries), strict=True)
        by_key, by_text = ({value: index for index, value in enumerate(values)} for values in (corpus, corpus.values()))
        if first and first.type and first.type.templated_passages:
            passages = encoder.queries(list(corpus.values()), [prompts[0]] * len(corpus))
        else:
            passages = encoder.passages(list(corpus.values()))
        grades = [{by_key[key]: grade for key, grade in own.items()} for _, own in queries]
        is_class = first is not None and first.type == CLASS
        itself = [-1 if is_class else by_text.get(text, -1) for text in texts]
        return Retrieval(self._forms(encoder, texts, prompts, examples), passages, grades, itself, is_class)

    def _forms(
        self, encoder: TextEncoder, texts: Sequence[str], prompts: Sequence[Any], examples: Any
    ) -> dict[str, Any]:
        if self.expects_instruction and encoder.renderer.template.instruction(prompts[0]) is None:
            warn(f"The model is trained with instructions, and data.eval.{self.name} has none. Set its prompt.")
        forms = {PLAIN: encoder.queries(texts, prompts)}
        return forms if examples is None else forms | {WITH_EXAMPLES: encoder.queries(texts, prompts, examples)}

    def _examples(self, cache_dir: Path) -> list[tuple[str, str]]:
        source = replace(self.source, path=str(self.examples), split_column=None)
        records = list(self._records(self._inputs(source, cache_dir, None)))
        self._check_filled(records)
        return [(item.query, (item.type == CLUSTERING and item.category) or item.pos[0]) for item in records]

    @property
    def _columns(self) -> ColumnMap:
        return ColumnMap(self.source.columns, recognition.KNOWN_COLUMNS)

    def _inputs(self, source: Source, cache_dir: Path, split: str | None) -> list[Input]:
        def adapt(inputs: list[Input]) -> list[Input]:
            return recognition.adapt(inputs, self._columns, self.positive_score, "auto")

        inputs = source.scan(known=recognition.KNOWN_COLUMNS, adapt=adapt, cache_dir=cache_dir).inputs
        splits = list(dict.fromkeys(item.split for item in inputs if item.split))
        if (split is None and len(splits) > 1) or split not in (None, *splits):
            raise UserError(f"data.source.path has the splits {splits}. Choose one with data.source.split, if any.")
        return [item for item in inputs if split in (None, item.split)]

    def _records(self, inputs: Sequence[Input]) -> Iterator[EmbedRecord]:
        def parsed(row: Row) -> EmbedRecord:
            return parse_record(as_query_pos_neg(row, self.positive_score))

        for item in inputs:
            yield from self._sound(item, converted(item.all_rows(self._columns), parsed))

    def _sound(self, item: Input, rows: Iterator[tuple[int, Any]]) -> Iterator[Any]:
        return sound_rows(item, rows, self.source.on_bad_row)

    def _check_filled(self, rows: Sequence[Any]) -> None:
        if not rows:
            raise UserError(f"data.eval.{self.name} has no row to score, or no example. Correct its files.")
