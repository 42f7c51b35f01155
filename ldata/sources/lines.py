"""Files with a row on each line: JSON Lines and plain text."""

from abc import abstractmethod
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
import xxhash

from ldata.common.errors import BadRow
from ldata.common.files import digest_of
from ldata.common.ragged import blocks
from ldata.sources import inputs
from ldata.sources.inputs import Advance, Input, NumberedRows, Part, Row, unreported
from ldata.sources.json_rows import as_row, is_too_deep, parse_json
from ldata.sources.reading import not_utf8

_RUN_BYTES = 1 << 16  # of lines that are decoded together
_OBJECTS = msgspec.json.Decoder(dict)


@dataclass(frozen=True, kw_only=True)
class _LinesInput(Input):
    unit = "line"

    def parts(self, digest: str) -> Iterator[Part]:
        """Each is known by its own bytes, so that a file that has grown keeps its earlier parts."""
        return self._parts(inputs.PART_BYTES, carry=not self.text_file.is_plain())

    def rows(self, part: Part, advance: Advance) -> NumberedRows:
        if (block := part.content) is None:
            with self.files[0].open("rb") as file:
                file.seek(part.start)
                block = file.read(part.size)
            if self._part_digest(block, part.first) != part.digest:
                raise self.changed_error()
        start, first = 0, part.first
        while start < len(block):
            stop = block.find(b"\n", start + _RUN_BYTES) + 1 or len(block)
            run = block[start:stop].removesuffix(b"\n")
            lines = run.split(b"\n")
            if len(run) > self.reading.max_record_bytes:
                for number, line in enumerate(lines, first):
                    self.reading.check_size(len(line), self.place(number))
            advance(stop - start)
            if (rows := self.decode_all(lines)) is not None:
                yield from enumerate(rows, first)
            else:
                decoded = enumerate(map(self._decode_alone, lines), first)
                yield from ((number, row) for number, row in decoded if row is not None)
            start, first = stop, first + len(lines)

    def decode_all(self, lines: list[bytes]) -> Sequence[Row] | None:
        """A faster way, for a run in which each line is a sound row."""
        return None

    @abstractmethod
    def decode(self, line: bytes) -> Row | BadRow | None:
        """None for a line that is no row."""

    def _decode_alone(self, line: bytes) -> Row | BadRow | None:
        try:
            return self.decode(line.removeprefix(BOM_UTF8))
        except UnicodeError:
            return not_utf8()

    def first_rows(self) -> NumberedRows:
        return (row for part in self._parts(_RUN_BYTES, carry=True) for row in self.rows(part, unreported))

    def _parts(self, size: int, *, carry: bool) -> Iterator[Part]:
        start, first, limit = 0, 1, self.reading.max_record_bytes
        with self.text_file.open() as file:
            while (block := file.read(size)) or not start:
                rest = file.readline(limit + 2)
                if len(rest) > limit + 1:
                    raise self.reading.too_large(self.place(first + block.count(b"\n")))
                block += rest
                digest, stop = self._part_digest(block, first), start + len(block)
                yield Part(digest, len(block), start, stop, first, block if carry else None)
                if not block:
                    return
                start, first = stop, first + _count_lines(block)

    def _part_digest(self, block: bytes, first: int) -> str:
        return digest_of([*self.how_it_is_read(), xxhash.xxh3_128_hexdigest(block), first])


@dataclass(frozen=True, kw_only=True)
class JsonLinesInput(_LinesInput):
    form = "line"
    container = "JSON Lines"

    def decode_all(self, lines: list[bytes]) -> Sequence[Row] | None:
        try:
            rows = list(map(_OBJECTS.decode, lines))
        except (ValueError, RecursionError):
            return None
        return None if is_too_deep(rows, self.reading) else rows

    def decode(self, line: bytes) -> Row | BadRow | None:
        if not (line := line.strip()):
            return None
        try:
            return as_row(parse_json(line), self.reading)
        except UnicodeError:
            raise
        except RecursionError:
            return self.reading.too_deep()
        except ValueError as error:
            return BadRow(f"the line is not valid JSON ({error}). Write one whole object on each line.", "broken_json")


@dataclass(frozen=True, kw_only=True)
class TextLinesInput(_LinesInput):
    """Each line is a row with the one column `text`."""

    form = "text line"
    container = "text by line"

    def decode(self, line: bytes) -> Row:
        return {"text": line.rstrip(b"\r").decode()}


def _count_lines(block: bytes) -> int:
    """Several times as fast as `bytes.count`."""
    codes = np.frombuffer(block, np.uint8)
    return sum(int(np.count_nonzero(codes[piece] == ord("\n"))) for piece in blocks(len(codes), 1 << 18))
