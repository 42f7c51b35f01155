"""Writing files whole, locking them, and hashing them without reading them twice."""

import contextlib
import json
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import xxhash
from filelock import FileLock, Timeout

from ldata.common.errors import UserError
from ldata.common.urls import Url

_SETTLED_NS = 2 * 10**9  # a file changed more recently could change again within the same clock tick
DAY = 24 * 3600


def cache_folder(given: str | os.PathLike[str] | None) -> Path:
    default = os.environ.get("LDATA_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ldata")
    return local_folder("data.cache_dir", given or default).absolute()


def local_folder(option: str, given: object) -> Path:
    if url := Url.parse(str(given)):
        raise UserError(f"{option} is the URL {url}. Set it to a local folder.")
    return Path(str(given)).expanduser()


@contextlib.contextmanager
def open_whole(path: Path) -> Iterator[BinaryIO]:
    """For writing. Readers see the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def remove_old_drafts(folder: Path) -> None:
    """Those that a killed process has left."""
    for draft in folder.glob("**/.*.tmp"):
        with contextlib.suppress(OSError):
            if time.time() - draft.stat().st_mtime > DAY:
                draft.unlink()


@contextlib.contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Whether the work on `path` is this process's to do. The lock ends with the process, however that ends.

    Locks only save work, so a folder that cannot hold any counts as free.
    """
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(FileLock(f"{path}.lock", blocking=wait, fallback_to_soft=False))
            is_free = True
        except OSError as error:
            is_free = not isinstance(error, Timeout)
        yield is_free


def note_use(path: Path) -> None:
    """Keeps the modification time within a day of the last use, which `ldata.stores` goes by."""
    with contextlib.suppress(OSError):
        if time.time() - path.stat().st_mtime > DAY:
            os.utime(path)


def write_whole(path: Path, content: bytes | memoryview) -> None:
    with open_whole(path) as file:
        file.write(content)


def write_json(path: Path, value: Any) -> None:
    write_whole(path, (json.dumps(value, indent=2) + "\n").encode())


def digest_of(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def state_of(stats: Sequence[os.stat_result]) -> str:
    """Has the inode's change time as well, which, unlike the modification time, cannot be set back."""
    return digest_of([[stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino] for stat in stats])


def is_settled(stats: Sequence[os.stat_result]) -> bool:
    """Whether any further change of those files would show in their state."""
    return time.time_ns() - max(stat.st_ctime_ns for stat in stats) > _SETTLED_NS


def file_digest(paths: Sequence[Path], memo_dir: Path) -> str:
    """A hash of the bytes of one file or several, remembered until one of them changes."""
    stats = [path.stat() for path in paths]
    state = state_of(stats)
    memo = memo_dir / f"{digest_of(str(paths[0].resolve()))}.json"
    with contextlib.suppress(OSError, ValueError):
        known_state, known_digest = json.loads(memo.read_bytes())
        if known_state == state:
            return known_digest
    settled = is_settled(stats)
    # The sizes say where one file ends and the next starts.
    hasher = xxhash.xxh3_128(b"".join(b"%d," % stat.st_size for stat in stats[1:]))
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                hasher.update(block)
    if settled:
        with contextlib.suppress(OSError):  # a read-only cache costs only the time to hash again
            write_json(memo, [state, hasher.hexdigest()])
    return hasher.hexdigest()
