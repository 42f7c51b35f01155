"""Looks into a cache, and clears it out."""

import glob
import json
import shlex
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

import xxhash

from ldata.common import cache_layout
from ldata.common.cache_layout import ENCODING_FILE, INPUTS, PARTS
from ldata.common.errors import UserError
from ldata.common.files import DAY
from ldata.store.derived_cache import is_intact
from ldata.store.manifest import Manifest, decode
from ldata.store.source_index import records_in
from ldata.store.store import Store

_MOST_BYTES_CHECKED = 2 << 30  # after an error, which should be shown within seconds


def manifests_in(store: Path, kind: str = INPUTS) -> dict[Path, Manifest]:
    """Returns a store's manifests of inputs or of parts, by path. Damaged ones are left out."""
    manifests = {}
    for path in cache_layout.manifest_paths(store, kind):
        if manifest := decode(path, Manifest):
            manifests[path] = manifest
    return manifests


def sources_by_input(cache_dir: Path) -> dict[str, set[str]]:
    """Returns the locations at which each input's content was last found, by the input's digest."""
    places = defaultdict(set)
    for record in records_in(cache_dir):
        for entry in record.inputs:
            places[entry["known_digest"]].update(record.locations)
    return places


def recipe_of(store: Path) -> str:
    """Returns the name of the recipe that a store was prepared for."""
    try:
        return json.loads((store / ENCODING_FILE).read_bytes())["recipe"]
    except (OSError, ValueError):
        return "unknown recipe"


def size_of(folder: Path) -> int:
    """Returns the bytes of all files under a folder."""
    return sum(file.stat().st_size for file in _files(folder))


def last_use(store: Path) -> float:
    """Returns the time at which a run last opened the store, to within a day."""
    paths = cache_layout.manifest_paths(store, INPUTS) + cache_layout.derived_paths(store)
    times = [path.stat().st_mtime for path in paths]
    return max(times, default=store.stat().st_mtime)


def faults_in(store: Path) -> Iterator[str]:
    """Yields a sentence for each missing or damaged file of a store, and removes the damaged ones.

    It reads every shard and every derived result, whereas opening a store checks only sizes.
    """
    manifests = manifests_in(store).values()
    shard_names = {shard.name for manifest in manifests for shard in manifest.shards + manifest.text_shards}
    for name in sorted(shard_names):
        path = cache_layout.shard_folder(store) / name
        if not path.exists():
            yield f"{path} is missing."
        elif not _has_its_content(path):
            path.unlink()
            yield f"{path} was damaged, and is removed."
    for path in cache_layout.derived_paths(store):
        if not is_intact(path):
            path.unlink()
            yield f"{path} was damaged, and is removed."


def blame_damage(store: Store, error: Exception) -> None:
    """Raises `UserError` if a file of the store is damaged, which then is the likely cause of the error.

    A changed byte can show as any error, in a collator or in the model. Hashing the shards only once one has occurred
    costs a sound run nothing. If they are too large for that, the error gets a note on how to check them.
    """
    command = (
        f"python -m ldata.stores check {store.folder.name} --cache-dir {shlex.quote(str(store.folder.parents[1]))}"
    )
    shards = {shard for stored in store.inputs for shard in stored.manifest.shards + stored.manifest.text_shards}
    derived = cache_layout.derived_paths(store.folder)
    if sum(shard.size for shard in shards) + sum(path.stat().st_size for path in derived) > _MOST_BYTES_CHECKED:
        note = f"Prepared data that is damaged on its disk can cause any error. To rule that out, run: {command}"
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)
        return
    paths = sorted(cache_layout.shard_folder(store.folder) / shard.name for shard in shards)
    damaged = [path for path in paths if path.exists() and not _has_its_content(path)]
    damaged += [path for path in derived if not is_intact(path)]
    if damaged:
        raise UserError(
            f"{damaged[0]} is damaged: its bytes have changed since it was written. Remove what is damaged with "
            f"`{command}`. The next run prepares it again, and can resume."
        ) from error


def _has_its_content(shard: Path) -> bool:
    return xxhash.xxh3_128_hexdigest(shard.read_bytes()) == shard.stem


def lost_sources(store: Path, sources: Mapping[str, set[str]]) -> list[str]:
    """Returns the local paths of those inputs of a store that are at none of their known locations any more.

    `sources` is the result of `sources_by_input`.
    """

    @cache  # many inputs share a location
    def is_there(place: str) -> bool:
        return "://" in place or Path(place).exists() or any(glob.iglob(place))  # noqa: PTH207

    lost: set[str] = set()
    for manifest in manifests_in(store).values():
        places = sources.get(manifest.digest, set())
        if not any(is_there(place) for place in places):
            lost |= places
    return sorted(lost)


def remove(folder: Path, unused_days: float | None) -> int:
    """Removes a store or the downloads, and returns the bytes freed.

    With `unused_days`, it keeps the files that are newer than that, and all that the inputs opened since then need.
    """
    size_before = size_of(folder)
    since = time.time() - (unused_days or 0) * DAY
    old_files = [file for file in _files(folder) if unused_days is None or file.stat().st_mtime < since]
    if len(old_files) == len(_files(folder)):
        shutil.rmtree(folder)
        return size_before
    needed = _names_needed(folder, since)
    for file in old_files:
        if file.name not in needed:
            file.unlink()
    return size_before - size_of(folder)


def _names_needed(store: Path, since: float) -> set[str]:
    """Returns the names of the files that are needed by the manifests in use since that time."""
    input_manifests = manifests_in(store)
    part_manifests = manifests_in(store, PARTS)
    needed = {ENCODING_FILE}
    for path, manifest in (input_manifests | part_manifests).items():
        if path.stat().st_mtime >= since:
            needed |= _names_listed_in(manifest)
    # Opening a store does not touch the manifests of parts, so one is kept if all the files that it lists are.
    kept_parts = {path.name for path, manifest in part_manifests.items() if _names_listed_in(manifest) <= needed}
    return needed | kept_parts


def _names_listed_in(manifest: Manifest) -> set[str]:
    shard_names = {shard.name for shard in manifest.shards + manifest.text_shards}
    return shard_names | set(manifest.rejected)


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("**/*") if path.is_file()]
