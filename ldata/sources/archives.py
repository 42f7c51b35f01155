"""Unpacks zip and tar archives into the cache, where their files are read as those of a folder are."""

import lzma
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from ldata.common import cache_layout
from ldata.common.errors import UserError, first_line
from ldata.common.files import atomic_write, digest_of, file_digest, flush_to_disk
from ldata.sources.reading import Reading
from ldata.sources.storage import File, Storage
from ldata.sources.streams import COMPRESSED_SUFFIXES, TextFile, check_expansion

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", *(f".tar{suffix}" for suffix in COMPRESSED_SUFFIXES))
_ENDING = re.compile(rf"({'|'.join(map(re.escape, ARCHIVE_SUFFIXES))})$", re.IGNORECASE)
_CHUNK_BYTES = 1 << 20
_FILE_BYTES = 4096  # that even an empty file counts for, so that the limit on expansion bounds their number too
# The last two are how `zipfile` says that a file is encrypted, or compressed in a way that it lacks.
_DAMAGE = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    RuntimeError,
    NotImplementedError,
)


def is_archive(file: File) -> bool:
    """Returns whether a file's name is that of an archive."""
    return bool(_ENDING.search(file.name.name))


def unpack(archive: File, storage: Storage, reading: Reading) -> list[File]:
    """Returns the files in an archive, sorted and without hidden ones. The same bytes are unpacked only once."""
    storage.fetch([archive])
    try:
        digest = file_digest([archive.path], cache_layout.digest_folder(storage.cache_dir))
        folder = cache_layout.download_folder(storage.cache_dir) / "unpacked" / digest_of([archive.name.name, digest])
        with cache_layout.locked(folder):
            if not folder.is_dir():
                _unpack_whole(archive, folder, reading)
    except _DAMAGE as error:
        raise UserError(
            f"{archive.origin} cannot be unpacked ({first_line(error)}). Fetch it again, or unpack it yourself."
        ) from None
    except OSError as error:
        raise UserError(f"{archive.origin} cannot be unpacked into {storage.cache_dir} ({error}).") from error

    members = [PurePosixPath(path.relative_to(folder)) for path in sorted(folder.rglob("*")) if path.is_file()]
    stem = archive.name.with_name(_ENDING.sub("", archive.name.name) or "data")
    # Most archives repeat their own name inside, as train.csv.zip and a packed folder do.
    root = stem.parent if all(member.parts[0] == stem.name for member in members) else stem
    is_alone = len(members) == 1
    return [File(f"{archive.origin}/{member}", root / member, folder / member, is_alone) for member in members]


def _unpack_whole(archive: File, folder: Path, reading: Reading) -> None:
    """Makes `folder` with all of the archive's files, or not at all."""
    draft = folder.with_suffix(".part")
    shutil.rmtree(draft, ignore_errors=True)  # what a killed process has left
    draft.mkdir(parents=True)
    try:
        with atomic_write(folder, draft):
            _write_members(archive, draft, reading)
            flush_to_disk(draft)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write_members(archive: File, folder: Path, reading: Reading) -> None:
    stored_bytes = archive.path.stat().st_size
    expanded_bytes = 0
    for name, source in _members(archive, reading):
        parts = PurePosixPath(name.replace("\\", "/").lstrip("/")).parts
        if ".." in parts:
            raise UserError(f"{archive.origin} holds {name!r}, which lies outside it. Pack it again.")
        if not parts or any(part.startswith(".") or part == "__MACOSX" for part in parts):
            continue
        if source is None:
            raise UserError(f"{archive.origin} holds {name!r}, which is a link or a device. Unpack it yourself.")
        path = folder.joinpath(*parts)
        if path.exists():
            raise UserError(f"{archive.origin} holds {name!r} twice. Pack it again with one of them.")
        path.parent.mkdir(parents=True, exist_ok=True)
        expanded_bytes += _FILE_BYTES
        with source, path.open("wb") as target:
            while True:
                check_expansion(expanded_bytes, stored_bytes, archive.origin, reading)
                chunk = source.read(_CHUNK_BYTES)
                if not chunk:
                    break
                expanded_bytes += target.write(chunk)


def _members(archive: File, reading: Reading) -> Iterator[tuple[str, IO[bytes] | None]]:
    """Yields the name and the content of all but the folders. What is no plain file has no content."""
    if archive.name.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive.path) as packed:
            for entry in packed.infolist():
                if not entry.is_dir():
                    is_link = stat.S_ISLNK(entry.external_attr >> 16)
                    yield entry.filename, None if is_link else packed.open(entry)
        return
    stream = TextFile(archive.path, archive.origin, reading).open_decompressed()
    with stream, tarfile.open(fileobj=stream, mode="r|") as tar:
        for member in tar:
            if not member.isdir():
                yield member.name, tar.extractfile(member) if member.isfile() else None
        # `tarfile` takes a header that is missing or damaged for the end, where there are only zeros.
        rest = iter(lambda: tar.fileobj.read(_CHUNK_BYTES), b"")
        zeros = [chunk.count(0) == len(chunk) for chunk in rest]
        if not zeros or not all(zeros):
            raise tarfile.ReadError("it is damaged or cut short")
