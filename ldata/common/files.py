"""Writes files atomically, and hashes them without reading them twice."""

import contextlib
import errno
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from ldata.common.cache_layout import digest_path
from ldata.common.errors import UserError, first_line
from ldata.common.urls import Url

_SETTLED_NS = 2 * 10**9  # a file changed more recently could change again within the same clock tick
DAY = 24 * 3600


def cache_folder(location: str | os.PathLike[str] | None) -> Path:
    """Returns the absolute path of the cache: `location`, else `$LDATA_CACHE`, else `ldata` in the user's cache."""
    default = os.environ.get("LDATA_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ldata")
    return local_folder("data.cache_dir", location or default).absolute()


def local_folder(option: str, location: object) -> Path:
    """Returns the value of an option as a path, with `~` expanded. Raises `UserError` if it is a URL."""
    if url := Url.parse(str(location)):
        raise UserError(f"{option} is the URL {url}. Set it to a local folder.")
    return Path(str(location)).expanduser()


@contextlib.contextmanager
def atomic_write(
    path: Path,
    draft: Path,
    *,
    keep_as: Path | None = None,
    discard_on: tuple[type[BaseException], ...] = (BaseException,),
) -> Iterator[None]:
    """Renames `draft` to `path` if the block ends without an error, so that readers never see a part of it.

    The block writes the draft. It ends with `flush_to_disk` if the result must outlast a loss of power.

    Args:
        path: The final name of the file or folder.
        draft: Its temporary name, on the same file system.
        keep_as: A new name for what is at `path` so far. Without it, that is overwritten, which a folder cannot be.
        discard_on: The errors after which a draft that is a file is removed.
    """
    try:
        yield
        if keep_as and path.exists():
            path.replace(keep_as)
        draft.replace(path)
    except discard_on:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def replace_whole(draft: Path, path: Path, keep_as: Path | None = None) -> None:
    """Renames a finished file or folder to `path`, whichever of the two is there so far.

    Args:
        keep_as: A new name for what is at `path`. Without it, that is removed.
    """
    if path.exists() and keep_as:
        if path.is_dir() or keep_as.is_dir():
            remove_whole(keep_as)
        path.replace(keep_as)
    elif path.is_dir() or draft.is_dir():  # only a file can take a file's place in one step
        old = _set_aside(path)
        draft.replace(path)
        _remove(old)
        return
    draft.replace(path)


def remove_whole(path: Path) -> None:
    """Removes a file or a folder, if there is one. A kill leaves no part of it under its name."""
    _remove(_set_aside(path))


def _set_aside(path: Path) -> Path:
    aside = path.with_name(f".{path.name}.old")
    _remove(aside)
    with contextlib.suppress(FileNotFoundError):
        path.replace(aside)
    return aside


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def is_full_disk(error: BaseException | None) -> bool:
    """Returns whether an error says that a disk, a quota or a limit on a file's size has no more room."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def full_disk_errors(fix: str) -> Iterator[None]:
    """Turns a full disk into a `UserError` that ends with `fix`, whichever library was writing."""
    try:
        yield
    except OSError as error:
        if not is_full_disk(error):
            raise
        raise UserError(f"A file cannot be written ({first_line(error)}). {fix}") from error


def flush_to_disk(path: Path) -> None:
    """Waits until a file, or every file in a folder, is on the disk.

    It comes before a rename, so that a node that loses power leaves no empty file under the final name.
    """
    for file in (path, *path.glob("**/*")):
        if file.is_file():
            with file.open("rb") as opened:
                os.fsync(opened.fileno())


@contextlib.contextmanager
def open_whole(path: Path) -> Iterator[BinaryIO]:
    """Opens a file for writing bytes, such that readers see the old file or the new one, and never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    with atomic_write(path, draft), draft.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def remove_old_drafts(folder: Path) -> None:
    """Removes the drafts of `open_whole` that killed processes left under a folder more than a day ago."""
    for draft in folder.glob("**/.*.tmp"):
        with contextlib.suppress(OSError):
            if time.time() - draft.stat().st_mtime > DAY:
                draft.unlink()


def note_use(path: Path) -> None:
    """Keeps a file's modification time within a day of its last use, which `ldata.stores` goes by."""
    with contextlib.suppress(OSError):
        if time.time() - path.stat().st_mtime > DAY:
            os.utime(path)


def write_whole(path: Path, content: bytes | memoryview) -> None:
    """Writes bytes to a file through `open_whole`."""
    with open_whole(path) as file:
        file.write(content)


def write_json(path: Path, value: Any) -> None:
    """Writes a value as indented JSON. Readers see the old file or the new one, never a part."""
    write_whole(path, (json.dumps(value, indent=2) + "\n").encode())


def digest_of(value: Any) -> str:
    """Returns a 128-bit hash of a JSON value, in hexadecimal. The order of a dict's keys does not count."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def state_of(stats: Sequence[os.stat_result]) -> str:
    """Returns a hash of the sizes, times and inodes of some files.

    It covers the inode's change time, which, unlike the modification time, cannot be set back.
    """
    return digest_of([[stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino] for stat in stats])


def is_settled(stats: Sequence[os.stat_result]) -> bool:
    """Returns whether any further change of those files would show in their `state_of`."""
    return time.time_ns() - max(stat.st_ctime_ns for stat in stats) > _SETTLED_NS


def file_digest(paths: Sequence[Path], memo_dir: Path) -> str:
    """Returns a hash of the bytes of one file or several. It is remembered in `memo_dir` until one of them changes."""
    stats = [path.stat() for path in paths]
    state = state_of(stats)
    memo = digest_path(memo_dir, digest_of(str(paths[0].resolve())))
    with contextlib.suppress(OSError, ValueError):
        known_state, known_digest = json.loads(memo.read_bytes())
        if known_state == state:
            return known_digest
    was_settled = is_settled(stats)  # before the files are read, which may take long
    digest = _hash_content(paths, stats)
    if was_settled:
        with contextlib.suppress(OSError):  # a read-only cache costs only the time to hash again
            write_json(memo, [state, digest])
    return digest


def _hash_content(paths: Sequence[Path], stats: Sequence[os.stat_result]) -> str:
    # The sizes say where one file ends and the next starts.
    hasher = xxhash.xxh3_128(b"".join(b"%d," % stat.st_size for stat in stats[1:]))
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                hasher.update(block)
    return hasher.hexdigest()
