"""Looks into a cache, and clears it out."""

import glob
import json
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

import xxhash

from ldata.common import cache_layout
from ldata.common.cache_layout import ENCODING_FILE, INPUTS, PARTS
from ldata.common.files import DAY
from ldata.store.derived_cache import is_intact
from ldata.store.manifest import Manifest, decode
from ldata.store.source_index import records_in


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
    times = [path.stat().st_mtime for path in cache_layout.manifest_paths(store, INPUTS)]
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
        elif xxhash.xxh3_128_hexdigest(path.read_bytes()) != path.stem:
            path.unlink()
            yield f"{path} was damaged, and is removed."
    for path in cache_layout.derived_paths(store):
        if not is_intact(path):
            path.unlink()
            yield f"{path} was damaged, and is removed."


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
