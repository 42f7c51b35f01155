"""Prepares what a store does not hold yet."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple, cast

from filelock import FileLock
from tqdm import tqdm

from ldata.errors import UserError
from ldata.sources.columns import check_mapped_columns
from ldata.sources.inputs import PART_BYTES, Advance, Input, Part
from ldata.store import processes
from ldata.store.encode import PartWriter
from ldata.store.files import digest_of, write_json
from ldata.store.manifest import PARTS, Manifest, read_manifest, shard_folder
from ldata.store.parsing import Recipe, find_faults
from ldata.store.rejections import FAULTS_SHOWN, Faults, faults_error, write_rejected
from ldata.store.shards import Shard
from ldata.store.store import Store
from ldata.store.texts import TextWriter

_USUAL_EXPANSION = 3


def open_store(cache_dir: Path, encoding: Mapping[str, Any], inputs: Sequence[Input], recipe: Recipe) -> Store:
    """The store for `encoding`, which must describe everything but the inputs that decides what is stored."""
    folder = cache_dir / "stores" / digest_of(encoding)
    try:
        digests = [item.digest(cache_dir / "digests") for item in inputs]
        manifests = _read_manifests(folder, digests, recipe)
        if not manifests.keys() >= set(digests):
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / "build.lock"):
                write_json(folder / "encoding.json", encoding)
                manifests = _read_manifests(folder, digests, recipe)  # another job may have done the work meanwhile
                missing = {
                    digest: item for digest, item in zip(digests, inputs, strict=True) if digest not in manifests
                }
                try:
                    _prepare(cache_dir, folder, missing, manifests, recipe)
                except Faults as faults:
                    unread = [item for digest, item in missing.items() if digest not in manifests][1:]
                    raise _with_faults_of(unread, list(faults.args), recipe) from None
    except OSError as error:
        raise UserError(
            f"Cannot prepare the data: {error}. Check that the inputs are readable, and that data.cache_dir "
            f"({cache_dir}) is a writable folder with room to spare."
        ) from error
    check_mapped_columns(recipe.source.columns, {name for manifest in manifests.values() for name in manifest.columns})
    ordered = [manifests[digest] for digest in digests]
    return Store(folder, inputs, ordered, write_rejected(folder, inputs, ordered))


def _with_faults_of(inputs: Sequence[Input], faults: list[tuple[str, str]], recipe: Recipe) -> UserError:
    with suppress(Exception):  # whatever else is wrong comes up once these are mended
        faults.extend(islice(find_faults(inputs, recipe), FAULTS_SHOWN - len(faults)))
    return faults_error(faults, recipe.source.columns)


def _read_manifests(folder: Path, digests: Sequence[str], recipe: Recipe) -> dict[str, Manifest]:
    found = {digest: read_manifest(folder, digest) for digest in digests}
    return {digest: item for digest, item in found.items() if item and item.serves(recipe.source.on_bad_row)}


def _prepare(
    cache_dir: Path, folder: Path, missing: Mapping[str, Input], manifests: dict[str, Manifest], recipe: Recipe
) -> None:
    if not missing:
        return
    known_texts = [shard for manifest in manifests.values() for shard in manifest.text_shards]
    work = _PartWork(folder, missing, recipe, known_texts)
    total = sum(item.size for item in missing.values())
    expands = any(item.is_compressed for item in missing.values())
    count = processes.count(recipe.num_proc, worthwhile=total * (_USUAL_EXPANSION if expands else 1) // PART_BYTES + 1)
    recipe.tokenizer.encode([])  # sets it up, so that the processes need not each do so
    with (
        tqdm(desc="Preparing", total=None if expands else total, unit="B", unit_scale=True) as bar,
        closing(processes.in_order(work, _jobs(missing), count, bar.update)) as results,
    ):
        finished: list[Manifest] = []
        for (digest, _, is_last), part in results:
            finished.append(part)
            if is_last:
                if missing[digest].digest(cache_dir / "digests") != digest:
                    raise missing[digest].changed_error()
                manifests[digest], finished = Manifest.join(digest, finished), []
                manifests[digest].write(folder)


class _Job(NamedTuple):
    input_digest: str
    part: Part
    is_last: bool


def _jobs(inputs: Mapping[str, Input]) -> Iterator[_Job]:
    for digest, item in inputs.items():
        for part, following in pairwise(chain(item.parts(digest), [None])):
            yield _Job(digest, cast(Part, part), following is None)


@dataclass
class _PartWork:
    """What a process does with each part. It has its own index of texts, so processes do not share those."""

    folder: Path
    inputs: Mapping[str, Input]
    recipe: Recipe
    known_texts: Sequence[Shard]

    @cached_property
    def _texts(self) -> TextWriter:
        return TextWriter(shard_folder(self.folder), self.recipe.tokenizer, self.known_texts)

    def __call__(self, job: _Job, advance: Advance) -> Manifest:
        manifest = read_manifest(self.folder, job.part.digest, PARTS)
        if manifest and manifest.serves(self.recipe.source.on_bad_row):
            advance(job.part.size)
            return manifest
        writer = PartWriter(self.folder, self.inputs[job.input_digest], job.part, self.recipe, self._texts, advance)
        manifest = writer.write()
        if job.part.start or not job.is_last:  # an only part is recorded by its input's manifest
            manifest.write(self.folder, PARTS)
        return manifest
