"""Reads a file's text as UTF-8, whatever its compression and encoding."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa

from ldata.common.errors import UserError, first_line
from ldata.sources.reading import Reading

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
FREE_EXPANSION = 32 << 20  # bytes that any file may expand to, since the ratio of its first few says little


class _Compression(NamedTuple):
    """A pattern for the first bytes of a compressed file, and the function that opens it."""

    magic: bytes
    open: Callable[[Any], Any]


_CHUNK_BYTES = 1 << 18
_COMPRESSIONS = {
    "gzip": _Compression(rb"\x1f\x8b", gzip.open),
    "zstd": _Compression(
        rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", lambda file: pa.CompressedInputStream(file, "zstd")
    ),
    "bz2": _Compression(rb"BZh[1-9](1AY&SY|\x17rE8P)", bz2.open),
    "xz": _Compression(rb"\xfd7zXZ\x00", lzma.open),
}
_BYTE_ORDER_MARKS = {  # UTF-32 comes first, since its little-endian mark starts with UTF-16's
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_WEB_PAGE = rb"(?i)\s*<!doctype html"
# By a pattern for their first bytes, what a message says of files that are not the text they were taken for.
_WRONG_FILES = {
    rb"PK\x03\x04": "is a zip archive or a workbook. Name it .zip or .xlsx",
    rb"(?s).{257}ustar": "is a tar archive. Name it .tar",
    rb"PAR1\x15|ARROW1\x00": "is Parquet or Arrow. Decompress it, and name it .parquet or .arrow",
    rb"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`",
    _WEB_PAGE: "is a web page, not the data. Use the link to the raw file",
}


def compression_of(path: Path) -> str | None:
    """Returns the name of a file's compression, or None. Its content tells, since a server may have undone it."""
    with path.open("rb") as file:
        start = file.read(16)
    for name, compression in _COMPRESSIONS.items():
        if re.match(compression.magic, start):
            return name
    return None


class TextFile:
    """A text file that is decompressed and converted to UTF-8 while it is read.

    Reading raises `UserError`, which names `origin`, if the file is damaged, no text, or not in its encoding.
    """

    def __init__(self, path: Path, origin: str, reading: Reading) -> None:
        self._path = path
        self._origin = origin
        self._reading = reading

    def is_plain(self) -> bool:
        """Returns whether its bytes need no conversion, so that any stretch can be read without the rest."""
        if compression_of(self._path):
            return False
        with self._path.open("rb") as file:
            start = file.read(_CHUNK_BYTES)
        return self._encoding(start) == "utf-8" and not _ends_lines_with_cr(start)

    def open(self) -> BinaryIO:
        """Opens it as UTF-8 bytes. If its lines end with a carriage return alone, those become line feeds."""
        if self.is_plain():
            return self._path.open("rb")
        return io.BufferedReader(_ChunkStream(self._converted_chunks()), _CHUNK_BYTES)

    def open_decompressed(self) -> BinaryIO:
        """Opens it as the bytes that were compressed, which need not be text."""
        return io.BufferedReader(_ChunkStream(self._decompressed_chunks()), _CHUNK_BYTES)

    def open_text(self) -> io.TextIOWrapper:
        """Opens it as text. Bytes that are not UTF-8 become half surrogate pairs, so that their row can be named."""
        return io.TextIOWrapper(self.open(), "utf-8-sig", "surrogateescape", newline="")

    def head(self, size: int = _CHUNK_BYTES) -> bytes:
        """Returns its first `size` bytes as UTF-8, less a byte order mark."""
        with self.open() as file:
            return file.read(size).removeprefix(codecs.BOM_UTF8)

    def _converted_chunks(self) -> Generator[bytes, None, None]:
        with closing(self._decompressed_chunks()) as decompressed:
            start, chunks = _peek(decompressed)
            encoding = self._encoding(start)
            if encoding != "utf-8":
                start, chunks = _peek(self._transcoded(chunks, encoding))
            ends_lines_with_cr = _ends_lines_with_cr(start)
            for chunk in chunks:
                yield chunk.replace(b"\r", b"\n") if ends_lines_with_cr else chunk

    def _decompressed_chunks(self) -> Generator[bytes, None, None]:
        compression = compression_of(self._path)
        expanded_bytes = 0
        with self._path.open("rb") as raw:
            try:
                file = _COMPRESSIONS[compression].open(raw) if compression else raw
                while chunk := file.read(_CHUNK_BYTES):
                    expanded_bytes += len(chunk)
                    check_expansion(expanded_bytes, raw.tell(), self._origin, self._reading)
                    yield chunk
            except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
                raise UserError(
                    f"{self._origin} is damaged or cut short ({first_line(error)}). Fetch it again."
                ) from None

    def _transcoded(self, chunks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
        line = 1
        try:
            for text in codecs.iterdecode(chunks, encoding):
                line += text.count("\n")
                yield text.encode()
        except UnicodeError as error:
            raise UserError(
                f"{self._origin} is not {encoding}, at line {line} or soon after ({getattr(error, 'reason', error)}). "
                "Name its encoding with data.source.encoding."
            ) from None

    def _encoding(self, start: bytes) -> str:
        """Returns the encoding of a file that starts so: that of its byte order mark, the stated one, or UTF-8."""
        self._refuse_wrong_file(start)
        for mark, encoding in _BYTE_ORDER_MARKS.items():
            if start.startswith(mark):
                return encoding

        stated = codecs.lookup(self._reading.encoding or "utf-8").name.removesuffix("-sig")
        if _has_many_nuls(start):
            if stated == "utf-8":
                raise UserError(
                    f"{self._origin} is binary, or has an encoding that cannot be told for sure. If it is text, name "
                    "that, as in data.source.encoding=utf-16-le."
                )
            return stated
        if stated == "utf-8":
            return stated
        # One folder may hold files of both kinds, and text in another encoding is hardly ever valid UTF-8. An ASCII
        # start proves nothing, except against UTF-16 and UTF-32.
        is_telling = not start.isascii() or stated.startswith(("utf-16", "utf-32"))
        return "utf-8" if is_telling and _is_utf8(start) else stated

    def _refuse_wrong_file(self, start: bytes) -> None:
        for magic, fault in _WRONG_FILES.items():
            if magic == _WEB_PAGE and self._reading.text_rows == "file":
                continue  # whole pages may well be the data
            if re.match(magic, start):
                raise UserError(f"{self._origin} {fault}.")


def most_expanded_bytes(stored_bytes: int, reading: Reading) -> float:
    """Returns how far `reading.max_expansion` lets that many stored bytes expand."""
    return max(FREE_EXPANSION, stored_bytes * reading.max_expansion)


def check_expansion(expanded_bytes: int, stored_bytes: int, origin: str, reading: Reading) -> None:
    """Raises `UserError` if the stored bytes have expanded further than `reading.max_expansion` allows."""
    if expanded_bytes > most_expanded_bytes(stored_bytes, reading):
        raise UserError(
            f"{origin} expands to more than {reading.max_expansion:g} times its size. If it is sound, raise "
            "data.source.max_expansion."
        )


def was_utf8(text: str) -> bool:
    """Returns whether all the bytes behind a text from `TextFile.open_text` were UTF-8."""
    if text.isascii():
        return True
    try:
        text.encode()
    except UnicodeError:
        return False
    return True


def _peek(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """Returns the first chunk, and an iterator over all chunks, that one included."""
    first = next(chunks, b"")
    return first, chain([first], chunks)


def _has_many_nuls(start: bytes) -> bool:
    """Returns whether over an eighth of the first bytes are zero, which is more than a stray one."""
    sample = start[:256]
    return sample.count(0) * 8 > len(sample)


def _is_utf8(start: bytes) -> bool:
    is_whole_file = len(start) < _CHUNK_BYTES  # otherwise its last character may be cut in two
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start, final=is_whole_file)
    except UnicodeError:
        return False
    return True


def _ends_lines_with_cr(start: bytes) -> bool:
    # The last byte does not count, since a line feed may follow it.
    return b"\n" not in start and b"\r" in start[:-1]


class _ChunkStream(io.RawIOBase):
    """A readable file whose bytes come from a generator of chunks."""

    def __init__(self, chunks: Generator[bytes, None, None]) -> None:
        self._chunks = chunks
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            # An empty chunk is passed over, since it would read as the end of the file.
            self._unread = memoryview(next(filter(None, self._chunks), b""))
        count = min(len(buffer), len(self._unread))
        buffer[:count] = self._unread[:count]
        self._unread = self._unread[count:]
        return count

    def close(self) -> None:
        self._chunks.close()
        super().close()
