"""Takes mining through its stages: read the rows, embed the passages, mine blocks of rows, and write them."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ldata import Replicas, UserError, hooks_of, pipeline_of
from ldata.common import open_whole, warn
from ldata.recipes.embed_same_task.cross_encoder import CrossEncoder
from ldata.recipes.embed_same_task.datamodule import EmbedSameTaskDataModule
from ldata.recipes.embed_same_task.embedder import Embedder
from ldata.recipes.embed_same_task.evaluation.search import Searcher
from ldata.recipes.embed_same_task.loss_names import GRADED_LOSSES
from ldata.recipes.embed_same_task.mining.candidates import Candidates, CandidateSearch
from ldata.recipes.embed_same_task.mining.embeddings import embed_passages, forget_embeddings
from ldata.recipes.embed_same_task.mining.negatives import MinedBlock, mine_block
from ldata.recipes.embed_same_task.mining.options import Mining, exists_error
from ldata.recipes.embed_same_task.mining.rows import MiningRows, read_rows, scan_corpus
from ldata.recipes.embed_same_task.mining.work import Work
from ldata.recipes.embed_same_task.model_digests import model_digest
from ldata.sources import Input
from ldata.store import ResultStore

log = logging.getLogger(__name__)

_VERSION = 1  # of what is kept; raise it when any piece would come out differently
_ROWS_AT_ONCE = 512
_BLOCKS = "mined rows"
_KEYED_APART = ("output", "corpus", "cross_encoder")  # these options count by what they name


@dataclass(frozen=True)
class _Mined:
    """The rows of one task and split, all of whose blocks are kept."""

    work: Work
    rows: int
    block_count: int

    def blocks(self) -> Iterator[MinedBlock]:
        for number in range(self.block_count):
            yield self.work.read([_BLOCKS, number])

    def write(self, path: Path) -> None:
        try:
            with open_whole(path) as file:
                for block in self.blocks():
                    file.write(block["lines"].data)
        except OSError as error:
            raise UserError(
                f"mine.output: {path} cannot be written ({error}). A rerun keeps the work, if it has the same output."
            ) from error

    def is_content_of(self, path: Path) -> bool:
        with path.open("rb") as file:
            starts_alike = all(file.read(len(block["lines"])) == block["lines"].tobytes() for block in self.blocks())
            return starts_alike and not file.read(1)


class Miner:
    """Searches for each row's hard negatives, and writes the rows with them.

    Rows, texts and embeddings lie in the data module's `cache_dir` until the output is written. A miner with the same
    options, data and weights goes on from there.

    Args:
        replicas: The ranks that share the work, all of which must make the same calls. The first writes the output.
            Their process group must let one wait for hours.
    """

    def __init__(
        self,
        options: Mining,
        data: EmbedSameTaskDataModule,
        embedder: Embedder,
        device: torch.device,
        replicas: Replicas | None = None,
    ) -> None:
        if any(loss in GRADED_LOSSES for loss in hooks_of(data).loss_names()):
            raise UserError("ldata.mine needs positives, and a graded loss has none. Mine without a `loss` option.")
        encoder, self._text_encoder = hooks_of(embedder).encoders()
        self._options = options
        self._data = data
        self._device = device
        self._replicas = replicas or Replicas()
        self._encoder = encoder
        self._searcher = Searcher(encoder.to(device).eval().embed, similarity=encoder.output.similarity)
        self._teacher = None if options.cross_encoder is None else CrossEncoder(options.cross_encoder, device)
        self._corpus = scan_corpus(data, options.corpus)

    def write(self, path: Path, inputs: Sequence[Input]) -> None:
        """Mines the inputs of one task and split, and writes their rows to `path` as JSON Lines."""
        self.write_all({path: inputs}, overwrite=True)

    def write_all(self, files: Mapping[Path, Sequence[Input]], *, overwrite: bool = False) -> None:
        """Mines and writes each of the files that `Mining.files` has given.

        Unless it is to `overwrite`, it raises `UserError` at a file that exists and is not its own from an earlier
        start. All work is kept until the last file is written, so that it can tell.
        """
        settings = self._settings()
        stores = {path: self._store_for(path, inputs, settings) for path, inputs in files.items()}
        for path, store in stores.items():
            if path.exists() and not overwrite and not store.folder.exists():
                raise exists_error(path)
        for path, store in stores.items():
            mined = self._mine(store, files[path])
            if self._replicas.index == 0:
                if overwrite or not path.exists():
                    mined.write(path)
                elif not mined.is_content_of(path):
                    raise exists_error(path)
                self._report(path, mined)
            mined.work.wait_for_all()
        if self._replicas.index == 0:
            for store in stores.values():
                store.remove()

    def _settings(self) -> dict[str, Any]:
        """Returns all that decides the output, but for the inputs and for what `_read` adds."""
        data, encoder = self._data, self._encoder
        names = [field.name for field in fields(Mining) if field.name not in _KEYED_APART]
        return {
            "version": _VERSION,
            **{f"mine.{name}": getattr(self._options, name) for name in names},
            "mine.cross_encoder": None if self._teacher is None else self._teacher.digest(),
            "model": [model_digest(encoder), encoder.pooling, repr(encoder.output)],
            "seed": data.seed,
            "data.source.columns": dict(data.source.columns),
            "data.source.on_bad_row": data.source.on_bad_row,
            "how rows are read": dict(pipeline_of(data).settings.encoding),
            **self._text_encoder.settings(),
        }

    def _store_for(self, path: Path, inputs: Sequence[Input], settings: Mapping[str, Any]) -> ResultStore:
        # The path is in the key, so that no job removes the work of one that writes elsewhere.
        purpose = f"unfinished mining for {path.absolute()}"
        settings = {**settings, "inputs of mine.corpus": len(self._corpus)}
        return ResultStore(self._data.cache_dir, purpose, [*inputs, *self._corpus], settings)

    def _mine(self, store: ResultStore, inputs: Sequence[Input]) -> _Mined:
        """Mines this rank's share of the blocks that are not kept yet, and waits for the other ranks."""
        work = Work(store.open(), self._replicas)
        work.check_is_shared()
        rows = self._read(work, store, inputs)
        work = work.depending_on(rows.digest)
        blocks = [range(start, min(start + _ROWS_AT_ONCE, len(rows))) for start in range(0, len(rows), _ROWS_AT_ONCE)]
        if unfinished := work.unfinished(_BLOCKS, len(blocks)):
            share = work.share_of(unfinished)
            found = self._candidates(work, rows, [blocks[number] for number in share])
            for number, candidates in work.progress(zip(share, found, strict=True), "Mining", len(share)):
                block = blocks[number]
                records = rows.records(slice(block.start, block.stop))
                texts = [candidates.get(row, iter(())) for row in block]
                work.keep([_BLOCKS, number], partial(mine_block, records, texts, self._options, self._teacher))
            work.wait_for_all()
        if self._replicas.index == 0:
            forget_embeddings(work, rows)
        return _Mined(work, len(rows), len(blocks))

    def _read(self, work: Work, store: ResultStore, inputs: Sequence[Input]) -> MiningRows:
        """Returns the rows, which one rank reads and keeps.

        A user's data module or split may have been edited since, so with one of those each rank reads them at each
        start. Their digest then decides whether the later work still holds.
        """

        def read() -> dict[str, Any]:
            kept = read_rows(self._data, inputs, self._corpus)
            store.check_inputs()
            return kept

        return MiningRows(work.cache.depending_on_options_of(self._data, self._data.split).get("rows", read))

    def _candidates(self, work: Work, rows: MiningRows, blocks: Sequence[range]) -> Iterator[Candidates]:
        """Embeds the passages if any are needed, and returns an iterator over the candidates of each block."""
        if not self._options.negatives or not rows.any_takes_negatives:
            return ({} for _ in blocks)
        encoder, searcher = self._text_encoder, self._searcher
        embeddings = embed_passages(work, rows, encoder, searcher)
        search = CandidateSearch(self._options, self._data.seed, rows, embeddings, encoder, searcher, self._device)
        return search.of_blocks(blocks)

    def _report(self, path: Path, mined: _Mined) -> None:
        counts: Counter[str] = Counter()
        for block in mined.blocks():
            counts.update(block["counts"])
        log.info("%s: %s rows, with %s new negatives", path, f"{mined.rows:,}", f"{counts['added']:,}")
        if short := counts["short"]:
            warn(f"{short:,} rows got fewer than {self._options.negatives}. Raise mine.range_max, or lower the margin.")
        if counts["lost scores"]:
            warn("Rows that got negatives have lost their teacher scores. Set mine.cross_encoder to score them anew.")
