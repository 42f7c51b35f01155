"""Prepares what a store does not hold yet. Ranks and jobs that share a cache share the work, part by part."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from ldata.common import cache_layout
from ldata.common.cache_layout import PARTS
from ldata.common.errors import UserError
from ldata.common.files import digest_of, remove_old_drafts, write_json
from ldata.common.launch import Launch
from ldata.common.progress import progress_bar
from ldata.sources.columns import check_mapped_columns
from ldata.sources.inputs import PART_BYTES, Advance, Input, Part
from ldata.sources.source import Listing
from ldata.store import processes
from ldata.store.encode import PartWriter
from ldata.store.input_format import Recipe, column_map_of, input_format_of
from ldata.store.manifest import Manifest, read_manifest
from ldata.store.parsing import find_faults
from ldata.store.rejections import FAULTS_SHOWN, Faults, faults_error, write_rejected
from ldata.store.relayed_parts import expected_size, parts_of
from ldata.store.shards import Shard
from ldata.store.store import Store
from ldata.store.texts import TextWriter

Item = TypeVar("Item")

# Indexing a stored text takes about as long as preparing this many bytes, and indexing so many is always quick.
_BYTES_PER_KNOWN_TEXT = 8
_FEW_KNOWN_TEXTS = 1 << 20


def open_store(cache_dir: Path, encoding: Mapping[str, Any], listing: Listing, recipe: Recipe) -> Store:
    """Opens the store for `encoding`, after preparing the inputs that it lacks.

    `encoding` must describe everything but the inputs that decides what is stored.
    """
    build = _Build(cache_dir, encoding, listing, recipe)
    with _disk_errors(cache_dir):
        if missing := build.missing():
            write_json(build.folder / cache_layout.ENCODING_FILE, encoding)
            remove_old_drafts(build.folder)
            # First the parts that are free, and then those that other processes were working on.
            build.prepare(missing, wait=False)
            build.prepare(build.missing(), wait=True)
            recipe.tokenizer.forget_words()
    return build.store()


def reopen_store(cache_dir: Path, encoding: Mapping[str, Any], listing: Listing, recipe: Recipe) -> Store | None:
    """Opens the store for `encoding`, or returns None if any input is unprepared."""
    build = _Build(cache_dir, encoding, listing, recipe)
    with _disk_errors(cache_dir):
        return None if build.missing() else build.store()


@contextmanager
def _disk_errors(cache_dir: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot prepare the data: {error}. Check that the inputs are readable, and that data.cache_dir "
            f"({cache_dir}) is a writable folder with room to spare. A rerun keeps what is finished."
        ) from error


def _this_ranks_share_first(items: Sequence[Item]) -> list[Item]:
    """Rotates the items, so that each rank starts elsewhere: rank 1 of 2 turns [a, b, c, d] into [c, d, a, b].

    With a shared cache, a rank then finds the rest done by the others.
    """
    launch = Launch.detect_with_arrays()
    start = len(items) * launch.rank // launch.world_size
    return [*items[start:], *items[:start]]


class _Job(NamedTuple):
    """One part to prepare. `is_last` says that it ends its input."""

    input_digest: str
    part: Part
    is_last: bool


class _Build:
    """Finds out which of a listing's inputs a store lacks, and prepares them."""

    def __init__(self, cache_dir: Path, encoding: Mapping[str, Any], listing: Listing, recipe: Recipe) -> None:
        self.folder = cache_layout.store_folder(cache_dir, digest_of(encoding))
        self.digest_memo = cache_layout.digest_folder(cache_dir)
        self.listing = listing
        self.recipe = recipe
        self.manifests: dict[str, Manifest] = {}  # of the inputs that are known to be prepared, by digest

    @cached_property
    def digests(self) -> list[str]:
        """The digest of each input, in the listing's order."""
        inputs = self.listing.inputs
        digests = [""] * len(inputs)
        for index in _this_ranks_share_first(range(len(inputs))):
            digests[index] = inputs[index].digest(self.digest_memo)
        return digests

    def missing(self) -> dict[str, Input]:
        """Returns the inputs that are not prepared, by digest."""
        inputs = zip(self.digests, self.listing.inputs, strict=True)
        return {digest: item for digest, item in inputs if not self._is_prepared(digest)}

    def store(self) -> Store:
        """Returns the store. No input may be missing."""
        manifests = [self.manifests[digest] for digest in self.digests]
        columns_seen = {name for manifest in manifests for name in manifest.columns}
        check_mapped_columns(self.recipe.source.columns, columns_seen)
        rejected = write_rejected(self.folder, self.listing.inputs, manifests)
        return Store(self.folder, self.listing, manifests, rejected, input_format_of(self.recipe).advice_for_columns)

    def prepare(self, inputs: Mapping[str, Input], *, wait: bool) -> None:
        """Prepares the inputs, which are given by digest.

        Unless it is to `wait`, it passes over the parts that another process is at, and their inputs stay missing.
        """
        if not inputs:
            return
        expected_bytes = sum(map(expected_size, inputs.values()))
        known_texts = self._known_texts(expected_bytes)
        work = _PartWork(self.folder, self.digest_memo, inputs, self.recipe, known_texts, wait)
        ordered_inputs = dict(_this_ranks_share_first(list(inputs.items())))
        total_bytes = sum(item.size for item in inputs.values())
        is_compressed = any(item.is_compressed for item in inputs.values())
        expected_parts = expected_bytes // PART_BYTES + 1
        launch = Launch.detect()
        process_count = processes.count(self.recipe.num_proc, expected_parts, launch.local_world_size)
        self.recipe.tokenizer.encode([])  # sets it up, so that the processes need not each do so
        with progress_bar(
            desc="Waiting for other processes" if wait else "Preparing",
            total=None if is_compressed else total_bytes,
            unit="B",
            unit_scale=True,
            is_first_rank=launch.rank == 0,
        ) as bar:
            jobs = self._jobs(ordered_inputs, bar.update)
            with closing(processes.in_order(work, jobs, process_count, bar.update)) as results:
                self._publish_inputs(ordered_inputs, results)

    def _known_texts(self, new_bytes: int) -> list[Shard]:
        """Returns the shards of texts that new inputs are to share, which is none if the index would take too long."""
        shards = list(dict.fromkeys(shard for manifest in self.manifests.values() for shard in manifest.text_shards))
        most_texts = max(_FEW_KNOWN_TEXTS, new_bytes // _BYTES_PER_KNOWN_TEXT)
        return shards if sum(shard.rows for shard in shards) <= most_texts else []

    def _is_prepared(self, digest: str) -> bool:
        manifest = self.manifests.get(digest) or read_manifest(self.folder, digest)
        if manifest and manifest.serves(self.recipe.source.on_bad_row):
            self.manifests[digest] = manifest
        return digest in self.manifests

    def _jobs(self, inputs: Mapping[str, Input], advance: Advance) -> Iterator[_Job]:
        for digest, item in inputs.items():
            if self._is_prepared(digest):  # by another process, meanwhile
                advance(item.size)
                continue
            parts = parts_of(item, digest, column_map_of(self.recipe))
            for part, next_part in pairwise(chain(parts, [None])):
                yield _Job(digest, cast(Part, part), is_last=next_part is None)

    def _publish_inputs(self, inputs: Mapping[str, Input], results: Iterator[tuple[_Job, Manifest | None]]) -> None:
        """Writes each input's manifest as soon as its last part arrives. Raises `UserError` at bad rows."""
        unfinished = dict(inputs)
        part_manifests: list[Manifest | None] = []
        try:
            for job, manifest in results:
                part_manifests.append(manifest)
                if job.is_last:
                    self._publish(job.input_digest, part_manifests)
                    del unfinished[job.input_digest]
                    part_manifests = []
        except Faults as faults:
            unprepared = [item for digest, item in unfinished.items() if digest not in self.manifests]
            later_inputs = unprepared[1:]  # the first is the one with these faults
            raise _error_with_later_faults(list(faults.args), later_inputs, self.recipe) from None

    def _publish(self, digest: str, part_manifests: Sequence[Manifest | None]) -> None:
        if all(part_manifests):  # else another process is still at one of the parts
            self.manifests[digest] = Manifest.join(digest, cast(Sequence[Manifest], part_manifests))
            self.manifests[digest].write(self.folder)


def _error_with_later_faults(faults: list[tuple[str, str]], later_inputs: Sequence[Input], recipe: Recipe) -> UserError:
    with suppress(Exception):  # whatever else is wrong comes up once these are mended
        faults.extend(islice(find_faults(later_inputs, recipe), FAULTS_SHOWN - len(faults)))
    return faults_error(faults, recipe.source.columns)


@dataclass
class _PartWork:
    """What a process does with each part. It has its own index of texts, so processes do not share those."""

    folder: Path
    digest_memo: Path
    inputs: Mapping[str, Input]
    recipe: Recipe
    known_texts: Sequence[Shard]
    wait: bool

    @cached_property
    def _texts(self) -> TextWriter:
        return TextWriter(cache_layout.shard_folder(self.folder), self.recipe.tokenizer, self.known_texts)

    def __call__(self, job: _Job, advance: Advance) -> Manifest | None:
        """Returns the part's manifest, after preparing it if need be, or None if another process is at it."""
        with cache_layout.part_lock(self.folder, job.part.digest, wait=self.wait) as is_free:
            manifest = read_manifest(self.folder, job.part.digest, PARTS)
            if manifest and not manifest.serves(self.recipe.source.on_bad_row):
                manifest = None
            if is_free and not manifest:
                return self._write(job, advance)
        advance(job.part.size)
        if job.is_last:
            self._check_unchanged(job)
        return manifest

    def _write(self, job: _Job, advance: Advance) -> Manifest:
        item = self.inputs[job.input_digest]
        manifest = PartWriter(self.folder, item, job.part, self.recipe, self._texts, advance).write()
        self._check_unchanged(job)
        manifest.write(self.folder, PARTS)
        return manifest

    def _check_unchanged(self, job: _Job) -> None:
        item = self.inputs[job.input_digest]
        if item.digest(self.digest_memo) != job.input_digest:
            raise item.changed_error()
