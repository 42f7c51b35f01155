"""Lists, fetches and writes files, whether they are local or at a URL."""

import glob
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from ldata.common.cache_layout import download_folder
from ldata.common.errors import UserError
from ldata.common.files import open_whole
from ldata.common.progress import progress_bar
from ldata.common.urls import Url, redact_location
from ldata.sources.remote import Remote, RemoteObject

_DOWNLOADS_AT_ONCE = 8


@dataclass(frozen=True)
class File:
    """A file that `Storage` has found, locally or at a URL.

    Attributes:
        origin: Where it is, for messages. It holds no credentials.
        name: Its absolute path; at a URL, the host or bucket and the path.
        path: Where it can be read, once it is fetched.
        is_named: Whether the location is this very file, rather than a folder or a glob that holds it.
        remote: The object to download, or None for a local file.
    """

    origin: str
    name: PurePosixPath
    path: Path
    is_named: bool = False
    remote: RemoteObject | None = None


@dataclass(frozen=True)
class Storage:
    """Reaches files by their location, which is a local path or a URL.

    Args:
        option: The setting that gave the locations, for messages.
        cache_dir: The cache that downloads go to.
        options: The options for fsspec's file system.
        retries: How often a failed request is repeated.
    """

    option: str
    cache_dir: Path
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    retries: int = 3

    def find(self, location: str) -> list[File] | None:
        """Returns the files that a name, folder or glob reaches, sorted and without hidden ones.

        Where nothing is there, it returns None for a local path, and raises `UserError` for a URL.
        """
        if remote := self._remote(location):
            return [_remote_file(item) for item in remote.find()]
        path = _local(location)
        if path.is_file():
            return [_local_file(path, is_named=True)]
        # A name that exists is taken as it is, even with brackets.
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if not matches:
            return None
        # `**` matches folders too, so a file may be reached more than once.
        distinct_paths = dict.fromkeys(file for match in matches for file in self._walk(match))
        return [_local_file(file) for file in distinct_paths]

    def is_remote(self, location: str) -> bool:
        """Returns whether a location is a URL other than `file://`."""
        url = Url.parse(location)
        return url is not None and url.scheme != "file"

    def absolute(self, location: str) -> str:
        """Returns a location in a form that is the same from any working folder, and holds no credentials."""
        if self.is_remote(location):
            return redact_location(location)
        return os.path.abspath(_local(location))  # noqa: PTH100

    def children(self, folder: str) -> list[File]:
        """Returns the files that are directly in a folder, sorted."""
        if remote := self._remote(folder):
            return [_remote_file(item) for item in remote.find(depth=1)]
        path = _local(folder)
        if not path.is_dir():
            raise UserError(f"{self.option}: {folder} is no folder (looked from {Path.cwd()}). Correct the path.")
        return [_local_file(child) for child in sorted(path.iterdir()) if child.is_file()]

    def fetch(self, files: Sequence[File]) -> list[Path]:
        """Returns the files' local paths, after downloading the remote ones of which the cache has no current copy."""
        stale = [file.remote for file in files if file.remote and not file.remote.is_cached()]
        if stale:
            total = sum(item.size or 0 for item in stale) or None
            with (
                progress_bar(desc="Downloading", total=total, unit="B", unit_scale=True) as bar,
                ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool,
            ):
                list(pool.map(lambda item: item.download(bar.update), stale))
        return [file.path for file in files]

    def check_writable(self, folder: str) -> None:
        """Raises `UserError` if a URL cannot be written to, or if a file is in the way of a local folder."""
        if remote := self._remote(folder):
            remote.check_writable()
            return
        path = _local(folder)
        nearest_existing = next(ancestor for ancestor in (path, *path.parents) if ancestor.exists())
        if not nearest_existing.is_dir():
            raise UserError(f"{self.option}: a file is in the way of {folder}. Choose another folder.")

    def put(self, draft: Path, folder: str, name: str) -> None:
        """Copies a local file into a folder as `name`. Readers see the old file or the new one, never a part."""
        if remote := self._remote(folder):
            remote.put(draft, name)
            return
        try:
            with draft.open("rb") as source, open_whole(_local(folder) / name) as target:
                shutil.copyfileobj(source, target)
        except OSError as error:
            raise UserError(f"{self.option}: cannot write to {folder} ({error}). Choose another folder.") from error

    def remove(self, folder: str, name: str) -> None:
        """Removes the file `name` from a folder."""
        if remote := self._remote(folder):
            remote.remove(name)
        else:
            (_local(folder) / name).unlink()

    def _remote(self, location: str) -> Remote | None:
        url = Url.parse(location)
        if url is None or not self.is_remote(location):
            return None
        return Remote(url, self.option, download_folder(self.cache_dir), self.options, self.retries)

    def _walk(self, path: Path, folders_above: tuple[Path, ...] = ()) -> Iterator[Path]:
        """Yields the path of a file, or those of all files under a folder, sorted and without hidden ones."""
        if not path.is_dir():
            yield path
            return
        real_path = path.resolve()
        if real_path in folders_above:  # a link has led back up
            return
        try:
            children = sorted(child for child in path.iterdir() if not child.name.startswith("."))
        except OSError as error:
            raise UserError(f"{self.option}: {path} cannot be read ({error.strerror}). Make it readable.") from error
        for child in children:
            yield from self._walk(child, (*folders_above, real_path))


def _local(location: str) -> Path:
    return Path(location.removeprefix("file://")).expanduser()


def _local_file(path: Path, is_named: bool = False) -> File:
    # Not `resolve`, which would rename a task after the target of a link.
    name = PurePosixPath(Path(os.path.abspath(path)).as_posix())  # noqa: PTH100
    return File(str(path), name, path, is_named)


def _remote_file(item: RemoteObject) -> File:
    return File(item.origin, item.name, item.path, item.is_named, item)
