"""Hard negatives, and teacher scores, for rows of pairs."""

import logging
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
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
from ldata.recipes.embed_same_task.reading.joins import JoinedIds, passage_of
from ldata.recipes.embed_same_task.records import EmbedRecord
from ldata.sources import Input
from ldata.store import column_map_of, parse_rows, sound_rows, split_keys

log = logging.getLogger(__name__)

_ROWS_AT_ONCE, _PASSAGES_AT_ONCE = 512, 16384


@dataclass(frozen=True)
class Mining:
    """
    Args:
        output: A `.jsonl` file for one input; else a folder, which gets a file for each task and split.
        negatives: How many to add to each row.
        range_min, range_max: Candidates are those from and before these ranks, counted from 0 without the positives.
        margin: A negative's similarity is at least this far below that of the row's least similar positive.
        sampling: "top" takes the first candidates, "random" any.
        corpus: A source of further passages.
        cross_encoder: A model that gives every text of a row a teacher score.
        teacher_margin: The same as `margin`, for those scores.
    """

    output: str | None = None
    negatives: int = 7
    range_min: int = 0
    range_max: int = 100
    margin: float | None = 0.0
    sampling: str = "top"
    corpus: Any = field(default=None, repr=False)
    cross_encoder: str | None = None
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
        """Names from which a source reads the same tasks and splits."""
        output, targets = local_folder("mine.output", self.output), defaultdict(list)
        for item in inputs:
            targets[output / (f"{item.task}/{item.split}.jsonl" if item.split else f"{item.task}.jsonl")].append(item)
        if output.suffix in (".jsonl", ".json"):
            if len(targets) > 1:
                raise UserError(
                    f"mine.output is one file, and there are {len(targets)} tasks or splits. Give a folder."
                )
            targets = defaultdict(list, {output: list(inputs)})
        if taken := [path for path in targets if path.exists()]:
            raise UserError(f"mine.output: {taken[0]} exists. Remove it, or choose another place.")
        if not next(folder for folder in next(iter(targets)).absolute().parents if folder.exists()).is_dir():
            raise UserError(f"mine.output: a file is in the way of {output}. Choose another place.")
        return targets


class Miner:
    """Holds the rows of one task and split, and the embeddings of its passages. Scores are held block by block."""

    def __init__(self, options: Mining, data: EmbedSameTaskDataModule, encoder: Encoder, device: torch.device) -> None:
        self._options = options
        self._data = data
        self._texts = hooks_of(data).text_encoder()
        self._searcher = Searcher(encoder.to(device).eval().embed)
        self._device = device
        self._teacher = None if options.cross_encoder is None else CrossEncoder(options.cross_encoder, device)
        self._more_passages = list(self._read_corpus())

    def write(self, path: Path, inputs: Sequence[Input]) -> None:
        records, added = [record for item in inputs for record in self._records(item)], list[int]()
        with open_whole(path) as file, tqdm(desc="Mining", total=len(records), unit="row") as bar:
            for before, after in self._mined(records, inputs):
                file.write(msgspec.json.encode(_as_row(after)) + b"\n")
                added += [len(after.neg) - len(before.neg)] * _takes_negatives(before)
                bar.update()
        log.info("%s: %s rows, with %s new negatives", path, f"{len(records):,}", f"{sum(added):,}")
        if short := sum(count < self._options.negatives for count in added):
            warn(f"{short:,} rows got fewer than {self._options.negatives}. Raise mine.range_max, or lower the margin.")
        if self._teacher is None and any(record.scores and _takes_negatives(record) for record in records):
            warn("Rows that got negatives have lost their teacher scores. Set mine.cross_encoder to score them anew.")

    def _mined(
        self, records: Sequence[EmbedRecord], inputs: Sequence[Input]
    ) -> Iterator[tuple[EmbedRecord, EmbedRecord]]:
        known: dict[str, set[str]] = defaultdict(set)
        for record in records:
            known[record.query].update(record.pos, [record.query])
        # What only held-out rows have comes last, and is no candidate for a training row.
        trains = self._trains(records, inputs)
        own = (text for record in compress(records, trains) for text in record.pos + record.neg)
        joined = (text for item in inputs if isinstance(item, JoinedIds) for text in item.corpus().values())
        for_training = dict.fromkeys([*own, *joined, *self._more_passages])
        texts = list(for_training | dict.fromkeys(text for record in records for text in record.pos + record.neg))
        places = {text: index for index, text in enumerate(texts)}
        searches = self._options.negatives and any(map(_takes_negatives, records))
        embeddings = self._embed_passages(texts, records[0]).to(self._device) if searches else None
        for block in blocks(len(records), _ROWS_AT_ONCE):
            rows, candidates = records[block], dict[int, list[str]]()
            for side, count in ((True, len(for_training)), (False, len(texts))):
                if embeddings is not None and (chosen := np.flatnonzero(trains[block] == side).tolist()):
                    found = self._candidates(
                        [rows[index] for index in chosen], known, places, texts, embeddings[:count]
                    )
                    candidates |= dict(zip(chosen, found, strict=True))
            yield from zip(
                rows, self._completed(rows, [candidates.get(index, []) for index in range(len(rows))]), strict=True
            )

    def _trains(self, records: Sequence[EmbedRecord], inputs: Sequence[Input]) -> Array:
        """A hash split goes by the query alone, so it will divide the mined file as it does these rows."""
        if inputs[0].split or not isinstance(self._data.split, HashSplit):
            return np.ones(len(records), bool)
        keys = split_keys(map(self._data.split_key, records))
        return self._data.split.assign(keys, np.full(len(records), UNPUBLISHED, np.int8)) == TRAIN

    def _embed_passages(self, texts: list[str], first: EmbedRecord) -> Tensor:
        log.info("Embedding %s passages", f"{len(texts):,}")
        encoder = self._texts
        is_like_query = first.type and first.type.templated_passages
        ids = encoder.queries(texts, [first.prompt] * len(texts)) if is_like_query else encoder.passages(texts)
        return self._searcher.embed_all(ids)

    def _candidates(
        self,
        rows: Sequence[EmbedRecord],
        known: dict[str, set[str]],
        places: dict[str, int],
        texts: list[str],
        corpus: Tensor,
    ) -> list[list[str]]:
        """For each row, in the order in which they are to be taken."""
        options = self._options
        ids = self._texts.queries([row.query for row in rows], [row.prompt for row in rows])
        queries = self._searcher.embed_all(ids).to(self._device)
        pieces = zip(torch.arange(len(corpus)).split(_PASSAGES_AT_ONCE), corpus.split(_PASSAGES_AT_ONCE), strict=True)
        found = top_matches(queries, pieces, options.range_max + max(len(known[row.query]) for row in rows))
        candidates = []
        for row, query, scores, indices in zip(rows, queries, *(part.tolist() for part in found), strict=True):
            least = float((corpus[[places[text] for text in row.pos]] @ query).min())
            ranked = [(texts[index], score) for index, score in zip(indices, scores, strict=True)]
            in_range = [pair for pair in ranked if pair[0] not in known[row.query]][
                options.range_min : options.range_max
            ]
            own = [text for text, score in in_range if options.margin is None or score < least - options.margin]
            if options.sampling == "random":
                random.Random(f"{self._data.seed} {row.query} {row.pos[0]}").shuffle(own)
            candidates.append([text for text in own if text not in row.neg and _takes_negatives(row)])
        return candidates

    def _completed(self, rows: Sequence[EmbedRecord], candidates: Sequence[list[str]]) -> list[EmbedRecord]:
        wanted, margin = self._options.negatives, self._options.teacher_margin
        if self._teacher is None:
            pairs = zip(rows, candidates, strict=True)
            return [replace(row, neg=row.neg + own[:wanted], scores=[]) if own else row for row, own in pairs]
        scores = self._teacher.score([(row.query, row.pos + row.neg) for row in rows])
        new: list[list[str]] = [[] for _ in rows]
        waiting = list(map(list, candidates))
        # Round by round, so that no more candidates are scored than it takes.
        while any(tried := [own[: wanted - len(kept)] for own, kept in zip(waiting, new, strict=True)]):
            results = self._teacher.score([(row.query, own) for row, own in zip(rows, tried, strict=True)])
            for index, (own, values) in enumerate(zip(tried, results, strict=True)):
                del waiting[index][: len(own)]
                least = min(scores[index][: len(rows[index].pos)])
                for text, value in zip(own, values, strict=True):
                    if margin is None or value < least - margin:
                        new[index].append(text)
                        scores[index].append(value)
        return [
            replace(row, neg=row.neg + own, scores=values) for row, own, values in zip(rows, new, scores, strict=True)
        ]

    def _records(self, item: Input) -> Iterator[EmbedRecord]:
        source = self._data.source
        parsed = parse_rows(item, item.all_rows(column_map_of(self._data)), self._data)
        return sound_rows(item, ((each.number, each.record) for each in parsed), source.on_bad_row)

    def _read_corpus(self) -> Iterator[str]:
        if self._options.corpus is None:
            return
        source = self._data.source
        for place, row in source.rows_at(
            self._options.corpus, "mine.corpus", ("title", "text"), self._data.cache_dir, {}
        ):
            try:
                yield from filter(None, [passage_of(row)])
            except BadRow as fault:
                raise UserError(f"mine.corpus: {place}: {fault}") from None


def _takes_negatives(record: EmbedRecord) -> bool:
    """In a task of classes, another row's positive may well be this row's too."""
    return record.type is None or record.type.in_batch_negatives


def _as_row(record: EmbedRecord) -> dict[str, Any]:
    row: dict[str, Any] = {"query": record.query, "pos": record.pos, "neg": record.neg}
    if record.scores:
        row |= {"pos_scores": record.scores[: len(record.pos)], "neg_scores": record.scores[len(record.pos) :]}
    optional = {name: getattr(record, name) for name in ("prompt", "category", "batch_size", "train_group_size")}
    optional["type"] = record.type and record.type.name
    return row | {name: value for name, value in optional.items() if value is not None}
