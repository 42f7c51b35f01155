"""Adds hard negatives and teacher scores to rows, for `python -m ldata.mine`."""

import logging
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ldata import BadRow, HashSplit, UserError, hooks_of
from ldata.common import (
    TRAIN,
    UNPUBLISHED,
    Array,
    blocks,
    check_choice,
    check_int,
    check_number,
    local_folder,
    open_whole,
    warn,
)
from ldata.recipes.embed_same_task.cross_encoder import CrossEncoder
from ldata.recipes.embed_same_task.datamodule import EmbedSameTaskDataModule
from ldata.recipes.embed_same_task.encoder import Encoder
from ldata.recipes.embed_same_task.evaluation.search import Searcher, top_matches
from ldata.recipes.embed_same_task.loss_names import GRADED_LOSSES
from ldata.recipes.embed_same_task.reading.joins import JoinedIds, passage_of
from ldata.recipes.embed_same_task.records import EmbedRecord
from ldata.recipes.embed_same_task.similarities import similarity_matrix
from ldata.sources import Input
from ldata.store import column_map_of, parse_rows, sound_rows, split_keys

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 512
_PASSAGES_AT_ONCE = 16384


@dataclass(frozen=True)
class Mining:
    """The options under `mine`: which negatives to add, and where to write the rows.

    Args:
        output: A `.jsonl` file for one input; else a folder, which gets a file for each task and split.
        negatives: How many to add to each row.
        range_min: The first rank that is a candidate. Ranks count from 0, and leave out the query's positives.
        range_max: Candidates end before this rank.
        margin: A negative's similarity is at least this far below that of the row's least similar positive.
        sampling: "top" takes the first candidates, "random" any.
        corpus: A source of further passages.
        cross_encoder: A model that gives every text of a row a teacher score. It is a name, or a mapping of `name`,
            `revision`, `trust_remote_code` and `from_pretrained`.
        teacher_margin: The same as `margin`, for those scores.
    """

    output: str | None = None
    negatives: int = 7
    range_min: int = 0
    range_max: int = 100
    margin: float | None = 0.0
    sampling: str = "top"
    corpus: Any = field(default=None, repr=False)
    cross_encoder: str | dict[str, Any] | None = None
    teacher_margin: float | None = None

    def __post_init__(self) -> None:
        check_int("mine.negatives", self.negatives, 0)
        check_int("mine.range_min", self.range_min, 0)
        check_int("mine.range_max", self.range_max, self.range_min + max(self.negatives, 1))
        check_choice("mine.sampling", self.sampling, ("top", "random"))
        for name in ("margin", "teacher_margin"):
            if getattr(self, name) is not None:
                check_number(f"mine.{name}", getattr(self, name))
        if self.output is None:
            raise UserError("mine.output is not set. Set it to a .jsonl file, or for several inputs to a folder.")
        if self.cross_encoder is None and (self.teacher_margin is not None or not self.negatives):
            raise UserError("mine.teacher_margin and mine.negatives=0 are for teacher scores. Set mine.cross_encoder.")

    def targets(self, inputs: Sequence[Input]) -> dict[Path, list[Input]]:
        """Returns the files to write, each with its inputs. A source reads the same tasks and splits from their names.

        Raises `UserError` if one of the files exists or cannot be made.
        """
        output = local_folder("mine.output", self.output)
        targets: dict[Path, list[Input]] = {}
        for item in inputs:
            name = f"{item.task}/{item.split}.jsonl" if item.split else f"{item.task}.jsonl"
            targets.setdefault(output / name, []).append(item)
        if output.suffix in (".jsonl", ".json"):
            if len(targets) > 1:
                raise UserError(
                    f"mine.output is one file, and there are {len(targets)} tasks or splits. Give a folder."
                )
            targets = {output: list(inputs)}
        for path in targets:
            if path.exists():
                raise UserError(f"mine.output: {path} exists. Remove it, or choose another place.")
        first_path = next(iter(targets))
        nearest_existing = next(parent for parent in first_path.absolute().parents if parent.exists())
        if not nearest_existing.is_dir():
            raise UserError(f"mine.output: a file is in the way of {output}. Choose another place.")
        return targets


@dataclass(frozen=True)
class _Corpus:
    """The passages that are searched for one task and split.

    Attributes:
        texts: The distinct passages. Those that only held-out rows have come last.
        for_training: How many of the first are candidates for a training row.
        index_of: The index of each passage in `texts`.
        embeddings: [texts, width].
        known_positives: For each query, the texts that are never its negatives: its positives, and itself.
    """

    texts: list[str]
    for_training: int
    index_of: dict[str, int]
    embeddings: Tensor
    known_positives: dict[str, set[str]]


class Miner:
    """Searches for each row's hard negatives, and writes the rows with them.

    It holds the rows of one task and split, and the embeddings of its passages. Scores are held block by block.
    """

    def __init__(self, options: Mining, data: EmbedSameTaskDataModule, encoder: Encoder, device: torch.device) -> None:
        if any(loss in GRADED_LOSSES for loss in hooks_of(data).loss_names()):
            raise UserError("ldata.mine needs positives, and a graded loss has none. Mine without a `loss` option.")
        self._options = options
        self._data = data
        self._text_encoder = hooks_of(data).text_encoder()
        self._searcher = Searcher(encoder.to(device).eval().embed, similarity=encoder.output.similarity)
        self._device = device
        self._teacher = None if options.cross_encoder is None else CrossEncoder(options.cross_encoder, device)
        self._extra_passages = list(self._read_extra_passages())

    def write(self, path: Path, inputs: Sequence[Input]) -> None:
        """Mines the inputs of one task and split, and writes their rows to `path` as JSON Lines."""
        records = [record for item in inputs for record in self._read_records(item)]
        added_counts = []
        with open_whole(path) as file, tqdm(desc="Mining", total=len(records), unit="row") as bar:
            for record, mined in zip(records, self._mine(records, inputs), strict=True):
                file.write(msgspec.json.encode(_as_row(mined)) + b"\n")
                if _takes_negatives(record):
                    added_counts.append(len(mined.neg) - len(record.neg))
                bar.update()
        log.info("%s: %s rows, with %s new negatives", path, f"{len(records):,}", f"{sum(added_counts):,}")
        short = sum(count < self._options.negatives for count in added_counts)
        if short:
            warn(f"{short:,} rows got fewer than {self._options.negatives}. Raise mine.range_max, or lower the margin.")
        if self._teacher is None and any(record.scores and _takes_negatives(record) for record in records):
            warn("Rows that got negatives have lost their teacher scores. Set mine.cross_encoder to score them anew.")

    def _mine(self, records: Sequence[EmbedRecord], inputs: Sequence[Input]) -> Iterator[EmbedRecord]:
        """Yields each record with its new negatives and scores."""
        is_training = self._is_training(records, inputs)
        texts, for_training = self._collect_passages(records, is_training, inputs)
        corpus = None
        if self._options.negatives and any(map(_takes_negatives, records)):
            corpus = self._build_corpus(records, texts, for_training)
        for block in blocks(len(records), _ROWS_AT_ONCE):
            rows = records[block]
            candidates = self._candidates(rows, is_training[block], corpus)
            if self._teacher is None:
                yield from self._add_unscored(rows, candidates)
            else:
                yield from self._add_scored(rows, candidates, self._teacher)

    def _is_training(self, records: Sequence[EmbedRecord], inputs: Sequence[Input]) -> Array:
        """Returns for each record whether it is a training row. All are, unless a hash split will divide them.

        A hash split goes by the query alone, so it will divide the mined file as it does these rows.
        """
        if inputs[0].split or not isinstance(self._data.split, HashSplit):
            return np.ones(len(records), bool)
        keys = split_keys(map(self._data.split_key, records))
        return self._data.split.assign(keys, np.full(len(records), UNPUBLISHED, np.int8)) == TRAIN

    def _collect_passages(
        self, records: Sequence[EmbedRecord], is_training: Array, inputs: Sequence[Input]
    ) -> tuple[list[str], int]:
        """Returns the distinct passages, and how many of the first are candidates for a training row."""
        passages = dict.fromkeys(_passages_of(compress(records, is_training)))  # as an ordered set
        for item in inputs:
            if isinstance(item, JoinedIds):
                passages |= dict.fromkeys(text for _, text in item.corpus())
        passages |= dict.fromkeys(self._extra_passages)
        # What only held-out rows have comes last, and is no candidate for a training row.
        for_training = len(passages)
        passages |= dict.fromkeys(_passages_of(records))
        return list(passages), for_training

    def _build_corpus(self, records: Sequence[EmbedRecord], texts: list[str], for_training: int) -> _Corpus:
        known_positives: dict[str, set[str]] = defaultdict(set)
        for record in records:
            known_positives[record.query].update(record.pos, [record.query])
        index_of = {text: index for index, text in enumerate(texts)}
        embeddings = self._embed_passages(texts, records[0]).to(self._device)
        return _Corpus(texts, for_training, index_of, embeddings, known_positives)

    def _embed_passages(self, texts: list[str], first_record: EmbedRecord) -> Tensor:
        log.info("Embedding %s passages", f"{len(texts):,}")
        if first_record.type and first_record.type.templated_passages:
            ids = self._text_encoder.queries(texts, [first_record.prompt] * len(texts), symmetric=True)
        else:
            ids = self._text_encoder.passages(texts)
        return self._searcher.embed_all(ids)

    def _candidates(self, rows: Sequence[EmbedRecord], is_training: Array, corpus: _Corpus | None) -> list[list[str]]:
        """Returns for each row the texts that may become its negatives, in the order in which they are to be taken."""
        candidates: list[list[str]] = [[] for _ in rows]
        if corpus is None:
            return candidates
        for is_chosen, searched in ((is_training, corpus.for_training), (~is_training, len(corpus.texts))):
            indices = np.flatnonzero(is_chosen).tolist()
            if not indices:
                continue
            results = self._search([rows[index] for index in indices], corpus, searched)
            for index, texts in zip(indices, results, strict=True):
                candidates[index] = texts
        return candidates

    def _search(self, rows: Sequence[EmbedRecord], corpus: _Corpus, searched: int) -> list[list[str]]:
        """Returns each row's candidates among the first `searched` passages of the corpus."""
        symmetric = bool(rows[0].type and rows[0].type.templated_passages)
        ids = self._text_encoder.queries([row.query for row in rows], [row.prompt for row in rows], symmetric=symmetric)
        similarity = self._searcher.similarity
        queries = self._searcher.embed_all(ids).to(self._device)
        index_blocks = torch.arange(searched).split(_PASSAGES_AT_ONCE)
        embedding_blocks = corpus.embeddings[:searched].split(_PASSAGES_AT_ONCE)
        # Known positives take no rank, so the search goes that much deeper.
        depth = self._options.range_max + max(len(corpus.known_positives[row.query]) for row in rows)
        scores, indices = top_matches(queries, zip(index_blocks, embedding_blocks, strict=True), depth, similarity)

        candidates = []
        for row, query, row_scores, row_indices in zip(rows, queries, scores.tolist(), indices.tolist(), strict=True):
            known = corpus.known_positives[row.query]
            matches = [(corpus.texts[index], score) for index, score in zip(row_indices, row_scores, strict=True)]
            ranked = [(text, score) for text, score in matches if text not in known]
            positives = corpus.embeddings[[corpus.index_of[text] for text in row.pos]]
            least_positive = float(similarity_matrix(query[None], positives, similarity).min())
            candidates.append(self._select(row, ranked, least_positive))
        return candidates

    def _select(self, row: EmbedRecord, ranked: list[tuple[str, float]], least_positive: float) -> list[str]:
        """Returns the texts of the `ranked` (text, similarity) pairs that lie in the range and keep the margin."""
        if not _takes_negatives(row):
            return []
        options = self._options
        in_range = ranked[options.range_min : options.range_max]
        texts = [text for text, score in in_range if _keeps_margin(score, least_positive, options.margin)]
        if options.sampling == "random":
            random.Random(f"{self._data.seed} {row.query} {row.pos[0]}").shuffle(texts)
        return [text for text in texts if text not in row.neg]

    def _add_unscored(self, rows: Sequence[EmbedRecord], candidates: Sequence[list[str]]) -> Iterator[EmbedRecord]:
        """Yields the rows with their first candidates as negatives. A row that gets any loses its teacher scores."""
        for row, texts in zip(rows, candidates, strict=True):
            if texts:
                yield replace(row, neg=row.neg + texts[: self._options.negatives], scores=[])
            else:
                yield row

    def _add_scored(
        self, rows: Sequence[EmbedRecord], candidates: Sequence[list[str]], teacher: CrossEncoder
    ) -> Iterator[EmbedRecord]:
        """Yields the rows with their first candidates that keep the teacher's margin, and with every text's score."""
        wanted = self._options.negatives
        scores = teacher.score([(row.query, row.pos + row.neg) for row in rows])
        accepted: list[list[str]] = [[] for _ in rows]
        waiting = [list(texts) for texts in candidates]
        # Round by round, so that no more candidates are scored than it takes.
        while True:
            trials = [texts[: wanted - len(kept)] for texts, kept in zip(waiting, accepted, strict=True)]
            if not any(trials):
                break
            trial_scores = teacher.score([(row.query, texts) for row, texts in zip(rows, trials, strict=True)])
            for index, row in enumerate(rows):
                del waiting[index][: len(trials[index])]
                least_positive = min(scores[index][: len(row.pos)])
                for text, score in zip(trials[index], trial_scores[index], strict=True):
                    if _keeps_margin(score, least_positive, self._options.teacher_margin):
                        accepted[index].append(text)
                        scores[index].append(score)
        for row, negatives, row_scores in zip(rows, accepted, scores, strict=True):
            yield replace(row, neg=row.neg + negatives, scores=row_scores)

    def _read_records(self, item: Input) -> Iterator[EmbedRecord]:
        parsed_rows = parse_rows(item, item.all_rows(column_map_of(self._data)), self._data)
        numbered = ((parsed.number, parsed.record) for parsed in parsed_rows)
        return sound_rows(item, numbered, self._data.source.on_bad_row)

    def _read_extra_passages(self) -> Iterator[str]:
        """Yields the passages of `mine.corpus` that are not blank."""
        location = self._options.corpus
        if location is None:
            return
        rows = self._data.source.rows_at(location, "mine.corpus", ("title", "text"), self._data.cache_dir, {})
        for place, row in rows:
            try:
                passage = passage_of(row)
            except BadRow as fault:
                raise UserError(f"mine.corpus: {place}: {fault}") from None
            if passage:
                yield passage


def _passages_of(records: Iterable[EmbedRecord]) -> Iterator[str]:
    for record in records:
        yield from record.pos + record.neg


def _keeps_margin(score: float, least_positive: float, margin: float | None) -> bool:
    return margin is None or score < least_positive - margin


def _takes_negatives(record: EmbedRecord) -> bool:
    """Returns False in a task of classes, where another row's positive may well be this row's too."""
    return record.type is None or record.type.in_batch_negatives


def _as_row(record: EmbedRecord) -> dict[str, Any]:
    row: dict[str, Any] = {"query": record.query, "pos": record.pos, "neg": record.neg}
    if record.scores:
        row["pos_scores"] = record.scores[: len(record.pos)]
        row["neg_scores"] = record.scores[len(record.pos) :]
    optional = {name: getattr(record, name) for name in ("prompt", "category", "batch_size", "train_group_size")}
    optional["type"] = record.type.name if record.type else None
    return row | {name: value for name, value in optional.items() if value is not None}
