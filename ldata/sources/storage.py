"""Lists, fetches and writes files, whether they are local or at a URL."""

import glob
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from tqdm import tqdm

from ldata.common.errors import UserError
from ldata.common.files import open_whole
from ldata.common.urls import Url, redact_location
from ldata.sources.remote import Remote, RemoteObject

_DOWNLOADS_AT_ONCE = 8


@dataclass(frozen=True)
class File:
    """
    Attributes:
        origin: Where it is, for messages. It holds no credentials.
        name: Its absolute path; at a URL, the host or bucket and the path.
        path: Where it can be read, once it is fetched.
        is_named: Whether the location is this very file, rather than a folder or a glob that holds it.
    """

    origin: str
    name: PurePosixPath
    path: Path
    is_named: bool = False
    remote: RemoteObject | None = None


@dataclass(frozen=True)
class Storage:
    """
    Args:
        option: The setting that gave the locations, for messages.
        options: For fsspec's file system.
    """

    option: str
    cache_dir: Path
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    retries: int = 3

    def find(self, location: str) -> list[File] | None:
        """The files that a name, folder or glob reaches, sorted and without hidden ones. None if nothing is there."""
        if remote := self._remote(location):
            return [_remote_file(item) for item in remote.find()]
        path = _local(location)
        if path.is_file():
            return [_local_file(path, is_named=True)]
        # A name that exists is taken as it is, even with brackets.
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        found = dict.fromkeys(file for match in matches for file in self._walk(match))  # `**` matches folders too
        return list(map(_local_file, found)) if matches else None

    def is_remote(self, location: str) -> bool:
        url = Url.parse(location)
        return url is not None and url.scheme != "file"

    def absolute(self, location: str) -> str:
        """The same from any working folder, and without credentials."""
        return redact_location(location) if self.is_remote(location) else os.path.abspath(_local(location))  # noqa: PTH100

    def children(self, folder: str) -> list[File]:
        """The files directly in a folder."""
        if remote := self._remote(folder):
            return [_remote_file(item) for item in remote.find(depth=1)]
        if not (path := _local(folder)).is_dir():
            raise UserError(f"{self.option}: {folder} is no folder (looked from {Path.cwd()}). Correct the path.")
        return [_local_file(child) for child in sorted(path.iterdir()) if child.is_file()]

    def fetch(self, files: Sequence[File]) -> list[Path]:
        """Downloads those that are remote, unless the cache has them as they are now."""
        if stale := [file.remote for file in files if file.remote and not file.remote.is_cached()]:
            total = sum(item.size or 0 for item in stale) or None
            with (
                tqdm(desc="Downloading", total=total, unit="B", unit_scale=True) as bar,
                ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool,
            ):
                list(pool.map(lambda item: item.download(bar.update), stale))
        return [file.path for file in files]

    def check_writable(self, folder: str) -> None:
        if remote := self._remote(folder):
            remote.check_writable()
        elif not next(path for path in (_local(folder), *_local(folder).parents) if path.exists()).is_dir():
            raise UserError(f"{self.option}: a file is in the way of {folder}. Choose another folder.")

    def put(self, draft: Path, folder: str, name: str) -> None:
        """Readers see the old file or the new one, never a part."""
        if remote := self._remote(folder):
            remote.put(draft, name)
            return
        try:
            with draft.open("rb") as source, open_whole(_local(folder) / name) as target:
                shutil.copyfileobj(source, target)
        except OSError as error:
            raise UserError(f"{self.option}: cannot write to {folder} ({error}). Choose another folder.") from error

    def remove(self, folder: str, name: str) -> None:
        if remote := self._remote(folder):
            remote.remove(name)
        else:
            (_local(folder) / name).unlink()

    def _remote(self, location: str) -> Remote | None:
        if not (self.is_remote(location) and (url := Url.parse(location))):
            return None
        return Remote(url, self.option, self.cache_dir / "downloads", self.options, self.retries)

    def _walk(self, path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
        if not path.is_dir():
            yield path
        elif (real := path.resolve()) not in above:  # a link may lead back up
            try:
                children = sorted(child for child in path.iterdir() if not child.name.startswith("."))
            except OSError as error:
                raise UserError(
                    f"{self.option}: {path} cannot be read ({error.strerror}). Make it readable."
                ) from error
            for child in children:
                yield from self._walk(child, (*above, real))


def _local(location: str) -> Path:
    return Path(location.removeprefix("file://")).expanduser()


def _local_file(path: Path, is_named: bool = False) -> File:
    # Not `resolve`, which would rename a task after the target of a link.
    return File(str(path), PurePosixPath(Path(os.path.abspath(path)).as_posix()), path, is_named)  # noqa: PTH100


def _remote_file(item: RemoteObject) -> File:
    return File(item.origin, item.name, item.path, item.is_named, item)
