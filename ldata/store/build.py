"""Prepares what a store does not hold yet. Ranks and jobs that share a cache share the work, part by part."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from tqdm import tqdm

from ldata.common.errors import UserError
from ldata.common.files import digest_of, locked, remove_old_drafts, write_json
from ldata.common.launch import Launch
from ldata.sources.columns import check_mapped_columns
from ldata.sources.inputs import PART_BYTES, Advance, Input, Part
from ldata.sources.source import Listing
from ldata.store import processes
from ldata.store.encode import PartWriter
from ldata.store.input_format import Recipe, input_format_of
from ldata.store.manifest import PARTS, Manifest, read_manifest, shard_folder
from ldata.store.parsing import find_faults
from ldata.store.rejections import FAULTS_SHOWN, Faults, faults_error, write_rejected
from ldata.store.shards import Shard
from ldata.store.store import Store
from ldata.store.texts import TextWriter

Item = TypeVar("Item")

_USUAL_EXPANSION = 3


def open_store(cache_dir: Path, encoding: Mapping[str, Any], listing: Listing, recipe: Recipe) -> Store:
    """The store for `encoding`, which must describe everything but the inputs that decides what is stored."""
    build = _Build(cache_dir, encoding, listing, recipe)
    with _disk_errors(cache_dir):
        if missing := build.missing():
            write_json(build.folder / "encoding.json", encoding)
            remove_old_drafts(build.folder)
            build.prepare(missing, wait=False)
            build.prepare(build.missing(), wait=True)
    return build.store()


def reopen_store(cache_dir: Path, encoding: Mapping[str, Any], listing: Listing, recipe: Recipe) -> Store | None:
    """The same, if nothing needs preparing."""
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


def _own_share_first(items: Sequence[Item]) -> list[Item]:
    """Each rank starts elsewhere. With a shared cache, it finds the rest done by the others."""
    launch = Launch.detect()
    start = len(items) * launch.rank // launch.world_size
    return [*items[start:], *items[:start]]


class _Job(NamedTuple):
    input_digest: str
    part: Part
    is_last: bool


class _Build:
    def __init__(self, cache_dir: Path, encoding: Mapping[str, Any], listing: Listing, recipe: Recipe) -> None:
        self.folder = cache_dir / "stores" / digest_of(encoding)
        self.digest_memo = cache_dir / "digests"
        self.listing = listing
        self.recipe = recipe
        self.manifests: dict[str, Manifest] = {}

    @cached_property
    def digests(self) -> list[str]:
        inputs = self.listing.inputs
        found = {index: inputs[index].digest(self.digest_memo) for index in _own_share_first(range(len(inputs)))}
        return [found[index] for index in range(len(inputs))]

    def missing(self) -> dict[str, Input]:
        inputs = zip(self.digests, self.listing.inputs, strict=True)
        return {digest: item for digest, item in inputs if not self._is_prepared(digest)}

    def store(self) -> Store:
        manifests = [self.manifests[digest] for digest in self.digests]
        check_mapped_columns(self.recipe.source.columns, {name for each in manifests for name in each.columns})
        rejected = write_rejected(self.folder, self.listing.inputs, manifests)
        return Store(self.folder, self.listing, manifests, rejected, input_format_of(self.recipe).advice_for_columns)

    def prepare(self, inputs: Mapping[str, Input], *, wait: bool) -> None:
        """Unless it is to `wait`, it passes over the parts that another process is at, and leaves their inputs open."""
        if not inputs:
            return
        known_texts = [shard for manifest in self.manifests.values() for shard in manifest.text_shards]
        work = _PartWork(self.folder, self.digest_memo, inputs, self.recipe, known_texts, wait)
        unread, launch = dict(_own_share_first(list(inputs.items()))), Launch.detect()
        total = sum(item.size for item in inputs.values())
        expands = any(item.is_compressed for item in inputs.values())
        worthwhile = total * (_USUAL_EXPANSION if expands else 1) // PART_BYTES + 1
        count = processes.count(self.recipe.num_proc, worthwhile, launch.local_world_size)
        self.recipe.tokenizer.encode([])  # sets it up, so that the processes need not each do so
        title = "Waiting for other processes" if wait else "Preparing"
        with (
            tqdm(
                desc=title, total=None if expands else total, unit="B", unit_scale=True, disable=launch.rank > 0
            ) as bar,
            closing(processes.in_order(work, self._jobs(dict(unread), bar.update), count, bar.update)) as results,
        ):
            parts: list[Manifest | None] = []
            try:
                for (digest, _, is_last), part in results:
                    parts.append(part)
                    if is_last:
                        self._publish(digest, parts)
                        del unread[digest]
                        parts = []
            except Faults as faults:
                later = [item for digest, item in unread.items() if digest not in self.manifests][1:]
                raise _with_faults_of(later, list(faults.args), self.recipe) from None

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
            for part, following in pairwise(chain(item.parts(digest), [None])):
                yield _Job(digest, cast(Part, part), following is None)

    def _publish(self, digest: str, parts: Sequence[Manifest | None]) -> None:
        if all(parts):
            self.manifests[digest] = Manifest.join(digest, cast(Sequence[Manifest], parts))
            self.manifests[digest].write(self.folder)


def _with_faults_of(inputs: Sequence[Input], faults: list[tuple[str, str]], recipe: Recipe) -> UserError:
    with suppress(Exception):  # whatever else is wrong comes up once these are mended
        faults.extend(islice(find_faults(inputs, recipe), FAULTS_SHOWN - len(faults)))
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
        return TextWriter(shard_folder(self.folder), self.recipe.tokenizer, self.known_texts)

    def __call__(self, job: _Job, advance: Advance) -> Manifest | None:
        """None for a part that another process is at."""
        with locked(self.folder / PARTS / job.part.digest, wait=self.wait) as is_free:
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
        if (item := self.inputs[job.input_digest]).digest(self.digest_memo) != job.input_digest:
            raise item.changed_error()
