"""Reads files with a row on each line: JSON Lines and plain text."""

import re
from abc import abstractmethod
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import msgspec
import numpy as np
import xxhash

from ldata.common.errors import BadRow
from ldata.common.files import digest_of
from ldata.common.ragged import blocks
from ldata.sources import inputs
from ldata.sources.inputs import Advance, Input, NumberedRows, Part, Row, unreported
from ldata.sources.json_rows import as_row, is_too_deep, parse_json
from ldata.sources.reading import half_a_character, not_utf8

_RUN_BYTES = 1 << 16  # a run is a stretch of lines that are decoded together
_WRAPPED_WIDTHS = range(50, 133)
_MARKDOWN_LINE = re.compile(r"#{1,6} \w|```")
_OBJECT_DECODER = msgspec.json.Decoder(dict)


@dataclass(frozen=True, kw_only=True)
class _LinesInput(Input):
    """A file with a row on each line. Its parts end at line breaks, and their `start` and `stop` count bytes."""

    unit = "line"

    def parts(self, digest: str) -> Iterator[Part]:
        """Yields parts that are known by their own bytes, so that a file that has grown keeps its earlier parts."""
        return self._parts(inputs.PART_BYTES, with_content=not self.text_file.is_plain())

    def rows(self, part: Part, advance: Advance) -> NumberedRows:
        content = self._content_of(part)
        first_number = part.first
        start = 0
        while start < len(content):
            line_break = content.find(b"\n", start + _RUN_BYTES)
            stop = len(content) if line_break == -1 else line_break + 1
            run = content[start:stop].removesuffix(b"\n")
            lines = run.split(b"\n")
            if len(run) > self.reading.max_record_bytes:
                for number, line in enumerate(lines, first_number):
                    self.reading.check_size(len(line), self.place(number))
            advance(stop - start)

            rows = self.decode_all(lines)
            if rows is None:
                yield from self._decode_one_by_one(lines, first_number)
            else:
                yield from enumerate(rows, first_number)
            first_number += len(lines)
            start = stop

    def first_rows(self) -> NumberedRows:
        for part in self._parts(_RUN_BYTES, with_content=True):
            yield from self.rows(part, unreported)

    @abstractmethod
    def decode(self, line: bytes) -> Row | BadRow | None:
        """Returns a line's row, what is wrong with it, or None if it is no row. Raises `UnicodeError` if not UTF-8."""

    def decode_all(self, lines: list[bytes]) -> Sequence[Row] | None:
        """Returns the rows faster than `decode` if every line is a sound row. None leaves them to `decode`."""
        return None

    def _decode_one_by_one(self, lines: list[bytes], first_number: int) -> NumberedRows:
        for number, line in enumerate(lines, first_number):
            try:
                row = self.decode(line.removeprefix(BOM_UTF8))
            except UnicodeError:
                row = not_utf8()
            if row is not None:
                yield number, row

    def _content_of(self, part: Part) -> bytes:
        if part.content is not None:
            return part.content
        with self.files[0].open("rb") as file:
            file.seek(part.start)
            content = file.read(part.size)
        if self._part_digest(content, part.first) != part.digest:
            raise self.changed_error()
        return content

    def _parts(self, size: int, *, with_content: bool) -> Iterator[Part]:
        """Yields parts of `size` bytes and the rest of their last line. An empty file has one empty part."""
        limit = self.reading.max_record_bytes
        first_number = 1
        start = 0
        with self.text_file.open() as file:
            content = file.read(size)
            while True:
                rest_of_line = file.readline(limit + 2)
                if len(rest_of_line) > limit + 1:
                    raise self.reading.too_large(self.place(first_number + content.count(b"\n")))
                content += rest_of_line
                stop = start + len(content)
                digest = self._part_digest(content, first_number)
                yield Part(digest, len(content), start, stop, first_number, content if with_content else None)

                first_number += _count_line_breaks(content)
                start = stop
                content = file.read(size)
                if not content:
                    return

    def _part_digest(self, content: bytes, first_number: int) -> str:
        return digest_of([*self.how_it_is_read(), xxhash.xxh3_128_hexdigest(content), first_number])


@dataclass(frozen=True, kw_only=True)
class JsonLinesInput(_LinesInput):
    """A JSON Lines file. Blank lines are passed over."""

    form = "line"
    container = "JSON Lines"

    def decode(self, line: bytes) -> Row | BadRow | None:
        line = line.strip()
        if not line:
            return None
        try:
            return as_row(parse_json(line), self.reading)
        except UnicodeEncodeError:
            return half_a_character()
        except UnicodeError:  # which is a `ValueError` too
            raise
        except RecursionError:
            return self.reading.too_deep()
        except ValueError as error:
            return BadRow(f"the line is not valid JSON ({error}). Write one whole object on each line.", "broken_json")

    def decode_all(self, lines: list[bytes]) -> Sequence[Row] | None:
        try:
            rows = list(map(_OBJECT_DECODER.decode, lines))
        except (ValueError, RecursionError):
            return None
        return None if is_too_deep(rows, self.reading) else rows


@dataclass(frozen=True, kw_only=True)
class TextLinesInput(_LinesInput):
    """A text file in which each line is a row with the one column `text`."""

    form = "text line"
    container = "text by line"

    def decode(self, line: bytes) -> Row:
        return {"text": line.rstrip(b"\r").decode()}

    def other_layout(self) -> str | None:
        """Returns what the start of the file looks like, if its lines are plainly no documents."""
        lines = self.text_file.head(_RUN_BYTES).decode(errors="replace").splitlines()
        filled = [line.strip() for line in lines if line.strip()]
        if sum(bool(_MARKDOWN_LINE.match(line)) for line in lines) >= max(3, len(filled) // 50):
            return "Markdown"
        breaks_in_sentences = sum(
            len(line) in _WRAPPED_WIDTHS and (line[-1].isalpha() or line[-1] == ",") and following[0].islower()
            for line, following in pairwise(filled)
        )
        is_narrow = sum(len(line) >= _WRAPPED_WIDTHS.stop for line in filled) <= len(filled) // 100
        if is_narrow and breaks_in_sentences >= max(5, len(filled) // 3):
            return "text that is wrapped within its sentences"
        return None


def _count_line_breaks(content: bytes) -> int:
    """Counts them several times as fast as `bytes.count` does."""
    codes = np.frombuffer(content, np.uint8)
    return sum(int(np.count_nonzero(codes[block] == ord("\n"))) for block in blocks(len(codes), 1 << 18))
