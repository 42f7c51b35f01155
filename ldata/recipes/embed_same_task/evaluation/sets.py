"""The entries of `data.eval`: files that are scored whole, and never trained on."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ldata import Ragged, Source, UserError
from ldata.common import SPLITS, DiskMap, check_choice, warn
from ldata.modeling import RANKING_METRICS
from ldata.recipes.embed_same_task.evaluation.benchmarks import PLAIN, WITH_EXAMPLES, Benchmark, Retrieval, Similarity
from ldata.recipes.embed_same_task.reading import recognition
from ldata.recipes.embed_same_task.reading.grades import MATCHES, read_row
from ldata.recipes.embed_same_task.reading.joins import JoinedIds
from ldata.recipes.embed_same_task.reading.scored_pairs import ScoredPairs
from ldata.recipes.embed_same_task.records import CLASS, CLUSTERING, NORMAL, EmbedRecord, TaskType, parse_record
from ldata.recipes.embed_same_task.texts import TextEncoder
from ldata.sources import ColumnMap, Input, Row, converted, split_named
from ldata.store import sound_rows

_Examples = list[tuple[str, str]]  # (query, response) pairs


class _Query(NamedTuple):
    """A query of a set, with the grade of each relevant passage by that passage's key in the corpus."""

    text: str
    prompt: str | None
    grades: Mapping[str, float]
    id: object


@dataclass(frozen=True)
class RetrievalOptions:
    """The data module's `eval`, `retrieval_eval_rows` and `retrieval_metrics`."""

    sets: Sequence["EvaluationSet"]
    held_out_rows: int
    metrics: Sequence[str] = RANKING_METRICS


@dataclass(frozen=True)
class EvaluationSet:
    """An entry of `data.eval`, which `load` turns into a benchmark.

    Args:
        name: The entry's key, which is the prefix of its metrics.
        source: Built from the entry's options that are not named here, such as `path` and `columns`.
        split: The published split to score, where the source has several.
        prompt: The instruction, in place of the rows' own.
        examples: A file of rows to put before each query, for a second set of scores.
        positive_score: The least score of a match, as the data module's option of that name is for its source.
        expects_instruction: Whether the model is trained with an instruction in every task. A set without one warns.
    """

    name: str
    source: Source
    split: str | None = None
    prompt: str | None = None
    examples: str | None = None
    positive_score: float | None = None
    expects_instruction: bool = False

    @staticmethod
    def from_entry(name: str, entry: Any, like: Source) -> "EvaluationSet":
        """Returns the set that an entry describes. Raises `UserError` if it lacks a path or has an unknown option.

        Args:
            entry: A path, or a mapping of options.
            like: The data module's source, whose `storage_options` are the default.
        """
        source_options: dict[str, Any] = dict(entry) if isinstance(entry, Mapping) else {"path": entry}
        set_options = {}
        for key in ("split", "prompt", "examples", "positive_score"):
            if key in source_options:
                set_options[key] = source_options.pop(key)
        allowed = {option.name for option in fields(Source)}
        if "path" not in source_options or not set(source_options) <= allowed:
            raise UserError(
                f"data.eval.{name} has {list(source_options)}. Give it a path, and any of split, prompt, examples, "
                "positive_score and the options of data.source."
            )
        if "split" in set_options:
            set_options["split"] = split_named(str(set_options["split"])) or set_options["split"]
            check_choice(f"data.eval.{name}.split", set_options["split"], (*SPLITS, None))
        source_options.setdefault("storage_options", like.storage_options)
        return EvaluationSet(name, Source(**source_options), **set_options)

    def load(self, encoder: TextEncoder, cache_dir: Path) -> Benchmark:
        """Reads and tokenises the set. Returns a `Similarity` for scored pairs, and a `Retrieval` for anything else."""
        if self.prompt is not None and not encoder.renderer.template.use_prompts:
            raise UserError(
                f"data.eval.{self.name}.prompt is not used under data.use_prompts=false or data.query_prefix. "
                "Remove one."
            )
        try:
            return self._load(encoder, cache_dir)
        except UserError as error:
            # The readers' messages name the options of the training data, where the fix here is one of this set's.
            message = str(error).replace("data.source.", f"data.eval.{self.name}.")
            raise UserError(message.replace("data.positive_score", f"data.eval.{self.name}.positive_score")) from None

    def _load(self, encoder: TextEncoder, cache_dir: Path) -> Benchmark:
        inputs = self._scan(self.source, cache_dir, self.split)
        examples = None if self.examples is None else self._read_examples(cache_dir)
        if len(inputs) > 1 and any(isinstance(item, ScoredPairs | JoinedIds) for item in inputs):
            raise UserError(
                f"data.source.path reaches {len(inputs)} inputs. Give scored pairs and qrels an entry each."
            )
        if isinstance(inputs[0], ScoredPairs):
            return self._from_scored_pairs(encoder, inputs[0], examples)
        if isinstance(inputs[0], JoinedIds):
            return self._from_judgements(encoder, inputs[0], examples)
        return self._from_records(encoder, inputs, examples)

    def _from_scored_pairs(self, encoder: TextEncoder, item: ScoredPairs, examples: _Examples | None) -> Similarity:
        pairs = [pair for pair in self._sound_rows(item, item.pairs(self._column_map())) if not math.isnan(pair.score)]
        self._check_not_empty(pairs)
        prompts = [self.prompt or pair.row.get("prompt") for pair in pairs]
        firsts = self._query_forms(encoder, [pair.query for pair in pairs], prompts, examples, symmetric=True)
        seconds = encoder.queries([pair.passage for pair in pairs], prompts, symmetric=True)
        return Similarity(firsts, seconds, np.array([pair.score for pair in pairs]))

    def _from_judgements(self, encoder: TextEncoder, item: JoinedIds, examples: _Examples | None) -> Retrieval:
        corpus = dict(item.corpus())
        queries = []
        with DiskMap() as passage_ids:
            passage_ids.add((passage_id, True) for passage_id in corpus)
            rows = item.judgements(self._column_map(), passage_ids)
            for number, (query_id, text, grades) in enumerate(self._sound_rows(item, rows)):
                queries.append(_Query(text, self.prompt, grades, number if query_id is None else query_id))
        self._check_not_empty(queries)
        return replace(self._retrieval(encoder, queries, corpus, examples, NORMAL), document_ids=list(corpus))

    def _from_records(self, encoder: TextEncoder, inputs: Sequence[Input], examples: _Examples | None) -> Retrieval:
        records = list(self._read_records(inputs))
        self._check_not_empty(records)
        grades_by_query: dict[tuple[str, str | None], dict[str, float]] = defaultdict(dict)
        for record in records:
            grades_by_query[record.query, self.prompt or record.prompt] |= dict.fromkeys(record.pos, 1.0)
        queries = [_Query(*key, grades, number) for number, (key, grades) in enumerate(grades_by_query.items())]
        corpus = {text: text for record in records for text in record.pos + record.neg}  # each text is its own key
        return self._retrieval(encoder, queries, corpus, examples, records[0].type or NORMAL)

    def _retrieval(
        self,
        encoder: TextEncoder,
        queries: Sequence[_Query],
        corpus: Mapping[str, str],
        examples: _Examples | None,
        task_type: TaskType,
    ) -> Retrieval:
        """Returns the benchmark of the queries against `corpus`, which has each passage's text by its key."""
        texts = [query.text for query in queries]
        prompts = [query.prompt for query in queries]
        if task_type.templated_passages:
            passages = encoder.queries(list(corpus.values()), [prompts[0]] * len(corpus), symmetric=True)
        else:
            passages = encoder.passages(list(corpus.values()))

        index_of_key = {key: index for index, key in enumerate(corpus)}
        index_of_text = {text: index for index, text in enumerate(corpus.values())}
        grades = []
        for query in queries:
            grades.append({index_of_key[key]: grade for key, grade in query.grades.items()})
        is_classification = task_type == CLASS
        itself = [-1 if is_classification else index_of_text.get(text, -1) for text in texts]
        forms = self._query_forms(encoder, texts, prompts, examples, symmetric=task_type.templated_passages)
        return Retrieval(
            forms, passages, grades, itself, [query.id for query in queries], range(len(corpus)), is_classification
        )

    def _query_forms(
        self,
        encoder: TextEncoder,
        texts: Sequence[str],
        prompts: Sequence[str | None],
        examples: _Examples | None,
        *,
        symmetric: bool,
    ) -> dict[str, Ragged]:
        """Returns the ids of the queries without examples, and with them if the set has any."""
        if self.expects_instruction and encoder.renderer.template.instruction(prompts[0]) is None:
            warn(f"The model is trained with instructions, and data.eval.{self.name} has none. Set its prompt.")
        forms = {PLAIN: encoder.queries(texts, prompts, symmetric=symmetric)}
        if examples is not None:
            forms[WITH_EXAMPLES] = encoder.queries(texts, prompts, examples, symmetric=symmetric)
        return forms

    def _read_examples(self, cache_dir: Path) -> _Examples:
        source = replace(self.source, path=str(self.examples), split_column=None)
        records = list(self._read_records(self._scan(source, cache_dir, None)))
        self._check_not_empty(records)
        examples = []
        for record in records:
            response = record.category if record.type == CLUSTERING and record.category else record.pos[0]
            examples.append((record.query, response))
        return examples

    def _column_map(self) -> ColumnMap:
        return ColumnMap(self.source.columns, recognition.KNOWN_COLUMNS)

    def _scan(self, source: Source, cache_dir: Path, split: str | None) -> list[Input]:
        """Returns the source's inputs of that split. None takes all, and suits only a source with at most one split."""

        def adapt(inputs: list[Input]) -> list[Input]:
            return recognition.adapt(inputs, self._column_map(), self.positive_score, "auto")

        inputs = source.scan(known=recognition.KNOWN_COLUMNS, adapt=adapt, cache_dir=cache_dir).inputs
        splits = list(dict.fromkeys(item.split for item in inputs if item.split))
        is_ambiguous = split is None and len(splits) > 1
        is_missing = split is not None and split not in splits
        if is_ambiguous or is_missing:
            raise UserError(f"data.source.path has the splits {splits}. Choose one with data.source.split, if any.")
        return [item for item in inputs if split is None or item.split == split]

    def _read_records(self, inputs: Sequence[Input]) -> Iterator[EmbedRecord]:
        def parse(row: Row) -> EmbedRecord:
            return parse_record(read_row(row, MATCHES, self.positive_score))

        for item in inputs:
            yield from self._sound_rows(item, converted(item.all_rows(self._column_map()), parse))

    def _sound_rows(self, item: Input, rows: Iterator[tuple[int, Any]]) -> Iterator[Any]:
        return sound_rows(item, rows, self.source.on_bad_row)

    def _check_not_empty(self, rows: Sequence[Any]) -> None:
        if not rows:
            raise UserError(f"data.eval.{self.name} has no row to score, or no example. Correct its files.")
