"""Looks into a cache, and clears it out."""

import glob
import json
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import filterfalse
from pathlib import Path

import xxhash

from ldata.common.files import DAY
from ldata.store.derived_cache import is_intact
from ldata.store.manifest import INPUTS, PARTS, Manifest, decode, shard_folder
from ldata.store.source_index import records_in


def stores_in(cache_dir: Path) -> list[Path]:
    return sorted(filter(Path.is_dir, cache_dir.glob("stores/*")))


def manifests_in(store: Path, kind: str = INPUTS) -> dict[Path, Manifest]:
    return {path: manifest for path in store.glob(f"{kind}/*.json") if (manifest := decode(path, Manifest))}


def sources_by_input(cache_dir: Path) -> dict[str, set[str]]:
    """Where each input's content was last found, by its digest."""
    places = defaultdict(set)
    for record in records_in(cache_dir):
        for entry in record.inputs:
            places[entry["known_digest"]].update(record.locations)
    return places


def recipe_of(store: Path) -> str:
    try:
        return json.loads((store / "encoding.json").read_bytes())["recipe"]
    except (OSError, ValueError):
        return "unknown recipe"


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in _files(folder))


def last_use(store: Path) -> float:
    return max((path.stat().st_mtime for path in store.glob(f"{INPUTS}/*.json")), default=store.stat().st_mtime)


def faults_in(store: Path) -> Iterator[str]:
    """Reads all of it, and removes the files whose content has changed. Opening a store checks only sizes."""
    manifests = manifests_in(store).values()
    for name in sorted({shard.name for each in manifests for shard in each.shards + each.text_shards}):
        if not (path := shard_folder(store) / name).exists():
            yield f"{path} is missing."
        elif xxhash.xxh3_128_hexdigest(path.read_bytes()) != path.stem:
            path.unlink()
            yield f"{path} was damaged, and is removed."
    for path in filterfalse(is_intact, sorted(store.glob("derived/*.arrow"))):
        path.unlink()
        yield f"{path} was damaged, and is removed."


def lost_sources(store: Path, sources: Mapping[str, set[str]]) -> list[str]:
    """The local paths of its inputs of which none is left."""
    known = (sources.get(each.digest, set()) for each in manifests_in(store).values())
    is_there = cache(lambda place: "://" in place or Path(place).exists() or any(glob.iglob(place)))  # noqa: PTH207
    return sorted({place for places in known if not any(map(is_there, places)) for place in places})


def remove(folder: Path, unused_days: float | None) -> int:
    """All of it, or what only such inputs need as no run has opened for so long. Returns the bytes freed."""
    size, since = size_of(folder), time.time() - (unused_days or 0) * DAY
    old = [file for file in _files(folder) if unused_days is None or file.stat().st_mtime < since]
    if len(old) == len(_files(folder)):
        shutil.rmtree(folder)
        return size
    manifests = manifests_in(folder) | manifests_in(folder, PARTS)
    used = [manifest for path, manifest in manifests.items() if path.stat().st_mtime >= since]
    needed = {"encoding.json", *(name for manifest in used for name in _names(manifest))}
    needed |= {path.name for path, each in manifests.items() if path.parent.name == PARTS and _names(each) <= needed}
    for file in old:
        if file.name not in needed:
            file.unlink()
    return size - size_of(folder)


def _names(manifest: Manifest) -> set[str]:
    return {*(shard.name for shard in manifest.shards + manifest.text_shards), *manifest.rejected}


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("**/*") if path.is_file()]
