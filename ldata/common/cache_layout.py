"""The paths and locks of everything under `data.cache_dir`, which holds five caches.

    digests/                the content hash of each input file
    downloads/              copies of remote objects
    sources/                the inputs that each source last held
    stores/KEY/             the prepared data of one encoding
    stores/KEY/derived/     results of passes over all rows of that store; a `ResultStore` has nothing else

These names are part of the store's format. Jobs of different releases may share a cache, so those of the locks are too.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from filelock import BaseFileLock, FileLock, Timeout

DOWNLOADS = "downloads"
ENCODING_FILE = "encoding.json"
INPUTS = "inputs"  # the folder of a store that has the manifests of whole inputs
PARTS = "parts"  # the folder that has the manifests of their parts


def digest_folder(cache_dir: Path) -> Path:
    """Returns the folder in which the hashes of input files are remembered."""
    return cache_dir / "digests"


def digest_path(folder: Path, key: str) -> Path:
    """Returns the file in the `digest_folder` that remembers one hash."""
    return folder / f"{key}.json"


def download_folder(cache_dir: Path) -> Path:
    """Returns the folder of all downloads. It has a subfolder for each endpoint that they come from."""
    return cache_dir / DOWNLOADS


def download_path(endpoint_folder: Path, name: PurePosixPath) -> Path:
    """Returns the copy of a remote object whose name is `/HOST/PATH`."""
    return endpoint_folder / "files" / name.relative_to("/")


def download_record(endpoint_folder: Path, key: str) -> Path:
    """Returns the file that records which version of a remote object was copied."""
    return endpoint_folder / "versions" / f"{key}.json"


def download_draft(record: Path) -> Path:
    """Returns the file that a transfer fills. It has one name, so that a killed transfer leaves nothing for long."""
    return record.with_suffix(".part")


def download_lock(record: Path) -> BaseFileLock:
    """Returns the lock of a download. Unlike `locked`, it is never skipped, since all transfers share one draft."""
    return FileLock(record.with_suffix(".lock"))


def source_record(cache_dir: Path, key: str) -> Path:
    """Returns the file that records what one source held."""
    return cache_dir / "sources" / f"{key}.json"


def source_records(cache_dir: Path) -> list[Path]:
    """Returns the records of all sources, sorted."""
    return sorted(cache_dir.glob("sources/*.json"))


def store_folder(cache_dir: Path, key: str) -> Path:
    """Returns the folder of one store."""
    return cache_dir / "stores" / key


def store_folders(cache_dir: Path) -> list[Path]:
    """Returns the folders of all stores, sorted."""
    return sorted(path for path in cache_dir.glob("stores/*") if path.is_dir())


def manifest_path(store: Path, kind: str, digest: str) -> Path:
    """Returns the manifest of an input or of a part. `kind` is `INPUTS` or `PARTS`."""
    return store / kind / f"{digest}.json"


def manifest_paths(store: Path, kind: str) -> list[Path]:
    """Returns all manifests of that kind, in no particular order."""
    return list(store.glob(f"{kind}/*.json"))


def shard_folder(store: Path) -> Path:
    """Returns the folder of a store's shards, of rows and of texts alike."""
    return store / "shards"


def parts_folder(store: Path) -> Path:
    """Returns the folder that has the manifests of parts, their lists of dropped rows, and their locks."""
    return store / PARTS


def part_rejections(store: Path, part_digest: str) -> Path:
    """Returns the file that lists the dropped rows of a part."""
    return parts_folder(store) / f"{part_digest}.rejected"


def source_rejections(store: Path, key: str) -> Path:
    """Returns the file that lists the dropped rows of a whole source."""
    return store / "rejected" / f"{key}.jsonl"


def part_lock(store: Path, part_digest: str, *, wait: bool) -> contextlib.AbstractContextManager[bool]:
    """Returns the lock that a process holds while it prepares a part. It works as `locked` does."""
    return locked(parts_folder(store) / part_digest, wait=wait)


def derived_folder(store: Path) -> Path:
    """Returns the folder of the results that are derived from a store's rows."""
    return store / "derived"


def derived_path(folder: Path, key: str) -> Path:
    """Returns the file of one result in a `derived_folder`."""
    return folder / f"{key}.arrow"


def derived_paths(store: Path) -> list[Path]:
    """Returns the files of all results that are derived from a store, sorted."""
    return sorted(derived_folder(store).glob("*.arrow"))


@contextlib.contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Takes the lock `PATH.lock`, and yields whether the work on `path` is this process's to do.

    It yields False only if another process holds the lock and `wait` is off. These locks only save work, so a folder
    that cannot hold any counts as free. A lock ends with its process, however that ends.
    """
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(FileLock(f"{path}.lock", blocking=wait, fallback_to_soft=False))
            is_free = True
        except OSError as error:
            is_free = not isinstance(error, Timeout)
        yield is_free
