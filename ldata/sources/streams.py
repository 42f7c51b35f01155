"""A file's text as UTF-8, whatever its compression and encoding."""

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
from typing import Any, BinaryIO

import pyarrow as pa

from ldata.common.errors import UserError, first_line
from ldata.sources.reading import Reading

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
FREE_EXPANSION = 32 << 20  # bytes; the ratio of a file's first few says little

_CHUNK = 1 << 18
_COMPRESSIONS: dict[str, tuple[bytes, Callable[[Any], Any]]] = {
    "gzip": (rb"\x1f\x8b", gzip.open),
    "zstd": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", lambda file: pa.CompressedInputStream(file, "zstd")),
    "bz2": (rb"BZh[1-9](1AY&SY|\x17rE8P)", bz2.open),
    "xz": (rb"\xfd7zXZ\x00", lzma.open),
}
_MARKED = {  # UTF-32's little-endian mark starts with UTF-16's
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NO_TEXT = {
    rb"PK\x03\x04": "is a zip archive or a workbook. Unpack it, or save it as CSV",
    rb"(?s).{257}ustar": "is a tar archive. Unpack it",
    rb"PAR1\x15|ARROW1\x00": "is Parquet or Arrow. Decompress it, and name it .parquet or .arrow",
    rb"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`",
    rb"(?i)\s*<!doctype html": "is a web page, not the data. Use the link to the raw file",
}


def compression_of(path: Path) -> str | None:
    """By content, since a server may have undone what the name says."""
    with path.open("rb") as file:
        start = file.read(16)
    return next((name for name, (magic, _) in _COMPRESSIONS.items() if re.match(magic, start)), None)


class TextFile:
    def __init__(self, path: Path, origin: str, reading: Reading) -> None:
        self._path = path
        self._origin = origin
        self._reading = reading

    def is_plain(self) -> bool:
        """Whether its bytes are its text, so that any stretch can be read without the rest."""
        with self._path.open("rb") as file:
            start = file.read(_CHUNK)
        return not compression_of(self._path) and self._encoding(start) == "utf-8" and not _ends_lines_with_cr(start)

    def open(self) -> BinaryIO:
        return self._path.open("rb") if self.is_plain() else io.BufferedReader(_Chunks(self._converted()), _CHUNK)

    def open_text(self) -> io.TextIOWrapper:
        """Bytes that are not UTF-8 become half surrogate pairs, so that the row that holds them can be named."""
        return io.TextIOWrapper(self.open(), "utf-8-sig", "surrogateescape", newline="")

    def head(self, size: int = _CHUNK) -> bytes:
        with self.open() as file:
            return file.read(size).removeprefix(codecs.BOM_UTF8)

    def _converted(self) -> Generator[bytes, None, None]:
        with closing(self._decompressed()) as chunks:
            start = next(chunks, b"")
            encoding, whole = self._encoding(start), chain([start], chunks)
            text = whole if encoding == "utf-8" else self._transcoded(whole, encoding)
            has_cr = _ends_lines_with_cr(first := next(text, b""))
            for chunk in chain([first], text):
                yield chunk.replace(b"\r", b"\n") if has_cr else chunk

    def _decompressed(self) -> Generator[bytes, None, None]:
        name, total = compression_of(self._path), 0
        with self._path.open("rb") as raw:
            try:
                file = _COMPRESSIONS[name][1](raw) if name else raw
                while chunk := file.read(_CHUNK):
                    check_expansion(total := total + len(chunk), raw.tell(), self._origin, self._reading)
                    yield chunk
            except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
                raise UserError(
                    f"{self._origin} is damaged or cut short ({first_line(error)}). Fetch it again."
                ) from None

    def _transcoded(self, chunks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
        lines = 1
        try:
            for text in codecs.iterdecode(chunks, encoding):
                lines += text.count("\n")
                yield text.encode()
        except UnicodeError as error:
            raise UserError(
                f"{self._origin} is not {encoding}, at line {lines} or soon after ({getattr(error, 'reason', error)}). "
                "Name its encoding with data.source.encoding."
            ) from None

    def _encoding(self, start: bytes) -> str:
        for magic, fault in _NO_TEXT.items():
            if re.match(magic, start) and not (self._reading.text_rows == "file" and "web page" in fault):
                raise UserError(f"{self._origin} {fault}.")
        if marked := next((name for mark, name in _MARKED.items() if start.startswith(mark)), None):
            return marked
        stated = codecs.lookup(self._reading.encoding or "utf-8").name.removesuffix("-sig")
        has_nul = start[:256].count(0) * 8 > len(start[:256])  # more than a stray one
        if has_nul and stated == "utf-8":
            raise UserError(
                f"{self._origin} is binary, or has an encoding that cannot be told for sure. If it is text, name that, "
                "as in data.source.encoding=utf-16-le."
            )
        # One folder may hold files of both kinds, and text in another encoding is hardly ever valid UTF-8.
        is_telling = not start.isascii() or (stated.startswith(("utf-16", "utf-32")) and not has_nul)
        return "utf-8" if stated != "utf-8" and is_telling and not has_nul and _is_utf8(start) else stated


def check_expansion(expanded: int, read: int, origin: str, reading: Reading) -> None:
    if expanded > max(FREE_EXPANSION, read * reading.max_expansion):
        raise UserError(
            f"{origin} expands to more than {reading.max_expansion:g} times its size. If it is sound, raise "
            "data.source.max_expansion."
        )


def is_whole_text(text: str) -> bool:
    """Whether a text from `open_text` was all UTF-8."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeError:
        return False


def _is_utf8(start: bytes) -> bool:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start, final=len(start) < _CHUNK)
    except UnicodeError:
        return False
    return True


def _ends_lines_with_cr(start: bytes) -> bool:
    return b"\n" not in start and b"\r" in start[:-1]


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Generator[bytes, None, None]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(filter(None, self._chunks), b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count

    def close(self) -> None:
        self._chunks.close()
        super().close()
