"""CSV and TSV. Every cell is text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from ldata.common.errors import BadRow, UnwantedRow, UserError
from ldata.sources.columns import list_columns, plain_column_name
from ldata.sources.fields import Cell
from ldata.sources.inputs import Advance, Input, NumberedRows, Part, Row, unreported
from ldata.sources.reading import not_utf8
from ldata.sources.streams import is_whole_text

_DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs"}
_ROWS_SEEN, _MOST_TITLE_ROWS = 60, 20
_REPORTED_CHARACTERS = 1 << 16
_STATED_DELIMITER = re.compile(r'"?sep=(.)"?\r?\n', re.IGNORECASE)  # Excel's
_QUOTED_CELL = re.compile(r'"(?:[^"]++|"")*+"')


class _Layout(NamedTuple):
    delimiter: str
    names: list[str]
    header_line: int  # the header's last; 0 without one
    has_crlf: bool


class _Record(NamedTuple):
    first_line: int
    last_line: int
    cells: list[str] | csv.Error


@dataclass(frozen=True, kw_only=True)
class TableInput(Input):
    """
    Attributes:
        likely_delimiter: The one that the file's name suggests.
        known: Column names that the recipe reads, as `plain_name` gives them. They tell a header from a title.
    """

    unit = "line"
    form = container = "table"

    likely_delimiter: str
    known: frozenset[str]

    @property
    def description(self) -> str:
        delimiter, _, line, _ = self._layout
        header = " and no header" if not line else f" and its header on line {line}" if line > 1 else ""
        return f"a table with {_DELIMITERS.get(delimiter, repr(delimiter))}{header}"

    def rows(self, part: Part, advance: Advance) -> NumberedRows:
        return self._rows(self._is_quoted(None), advance)

    def first_rows(self) -> NumberedRows:
        return self._rows(self._is_quoted(_ROWS_SEEN), unreported)

    def how_it_is_read(self) -> list[Any]:
        return [*super().how_it_is_read(), self._layout]

    def _rows(self, is_quoted: bool, advance: Advance) -> NumberedRows:
        for first, last, cells in self._body(is_quoted, advance):
            if isinstance(cells, list):
                yield first, self._row(cells)
                continue
            fault = (
                f"its quotes do not pair up ({cells}). Mend them, or if they are text set data.source.quoting=false."
            )
            if last > first:  # not a row to skip: it has swallowed an unknown number of others
                raise UserError(f"{self.place(first)}, read up to line {last}: {fault}")
            yield first, BadRow(fault, "broken_quotes")

    def _row(self, cells: list[str]) -> Row | BadRow:
        names, joined = self._layout.names, "".join(cells)
        if not is_whole_text(joined):
            return not_utf8()
        if not self._fits(cells):
            return BadRow(
                f"it has {len(cells)} cells for the columns {list_columns(names)}. Quote a cell that holds the "
                "delimiter or "
                "a line break; or set data.source.delimiter, or for a table without a header data.source.column_names.",
                "wrong_width",
            )
        if plain_column_name(cells[0][:99].lstrip("\ufeff")) == plain_column_name(names[0]) and self._is_header(cells):
            return UnwantedRow("it repeats the header.", "repeated_header")
        if self._layout.has_crlf and "\r\n" in joined:
            cells = [cell.replace("\r\n", "\n") for cell in cells]
        return {name: Cell(cell) if cell[:1] in ("[", "{") else cell for name, cell in zip(names, cells, strict=False)}

    def _is_header(self, cells: list[str]) -> bool:
        # With one column, a row may well be that word.
        return len(cells) > 1 and list(map(plain_column_name, cells)) == list(
            map(plain_column_name, self._layout.names)
        )

    def _fits(self, cells: list[str]) -> bool:
        width = len(self._layout.names)
        return len(cells) >= width and not any(cells[width:])

    def _body(self, is_quoted: bool, advance: Advance = unreported) -> Iterator[_Record]:
        with self.text_file.open_text() as file:
            for _ in range(self._layout.header_line):
                file.readline()
            yield from self._records(file, self._layout.delimiter, is_quoted, self._layout.header_line, advance)

    def _records(
        self, file: io.TextIOBase, delimiter: str, is_quoted: bool, before: int = 0, advance: Advance = unreported
    ) -> Iterator[_Record]:
        """Those that are not blank."""
        limit, first, size = self.reading.max_record_bytes, before + 1, 0

        def lines() -> Iterator[str]:
            nonlocal size
            while line := file.readline(limit + 1):
                if (size := size + len(line)) > limit:
                    raise self.reading.too_large(self.place(first))
                yield line

        csv.field_size_limit(max(csv.field_size_limit(), limit))  # the process's, so it is only ever raised
        reader = csv.reader(
            lines(), delimiter=delimiter, quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE, strict=True
        )
        pending = 0
        while True:
            cells: list[str] | csv.Error
            try:
                cells = next(reader)
            except StopIteration:
                advance(pending)
                return
            except csv.Error as error:
                cells = error
            if (pending := pending + size) >= _REPORTED_CHARACTERS:
                advance(pending)
                pending = 0
            if isinstance(cells, csv.Error) or any(map(str.strip, cells)):
                yield _Record(first, before + reader.line_num, cells)
            first, size = before + reader.line_num + 1, 0

    def _is_quoted(self, rows: int | None) -> bool:
        """Spreadsheets quote the cells of a TSV; scripts do not, and a quote at a cell's start must not merge rows."""
        if self.reading.quoting is not None or self._layout.delimiter != "\t":
            return self.reading.quoting is not False
        misfits, has_bare_quote = 0, False
        for record in islice(self._body(is_quoted=False), rows):
            cells = record.cells if isinstance(record.cells, list) else []
            misfits += not self._fits(cells)
            has_bare_quote = has_bare_quote or any('"' in cell and not _QUOTED_CELL.fullmatch(cell) for cell in cells)
        if not misfits and not has_bare_quote:
            return True
        lost, spanning = 0, None
        for first, last, quoted in islice(self._body(is_quoted=True), rows):
            lost += (last - first + 1) * (isinstance(quoted, csv.Error) or not self._fits(quoted))
            spanning = spanning or (first if last > first else None)
        if spanning and not lost and not misfits and rows is None:
            raise UserError(
                f"{self.place(spanning)}: a quote opens here and closes on a later line, and the file reads either "
                "way. Set data.source.quoting=true if that is one cell, or false if quotes are text."
            )
        return lost < misfits

    @cached_property
    def _layout(self) -> _Layout:
        head = self.text_file.head(min(1 << 18, self.reading.max_record_bytes)).decode(errors="surrogateescape")
        has_crlf, stated = head.partition("\n")[0].endswith("\r"), _STATED_DELIMITER.match(head)
        given = self.reading.delimiter or (stated and stated[1])
        layouts = []
        for delimiter in [given] if given else dict.fromkeys([self.likely_delimiter, *_DELIMITERS]):
            for is_quoted in (True, False) if self.reading.quoting is None else (self.reading.quoting,):
                records = islice(
                    self._records(io.StringIO(head, newline=""), delimiter, is_quoted), bool(stated), _ROWS_SEEN
                )
                evidence, names, line = self._header([item for item in records if isinstance(item.cells, list)])
                layouts.append((evidence, _Layout(delimiter, names, line or bool(stated), has_crlf)))
        layout = max(layouts, key=lambda pair: pair[0])[1]
        if not is_whole_text("".join(layout.names)):
            raise UserError(f"{self.place(layout.header_line)}: {not_utf8()}")
        for name, count in Counter(layout.names).items():
            if count > 1 and plain_column_name(name) in self.known:
                raise UserError(f"{self.place(layout.header_line)}: two columns are called {name!r}. Rename one.")
        return layout

    def _header(self, records: list[Any]) -> tuple[tuple[Any, ...], list[str], int]:
        """How well these records read as a table, then its column names and the last line of its header."""
        if not records:
            return (-1,), [""], 0
        if names := self.reading.column_names:
            return (0, _share_of_width(records, len(names))), list(names), 0
        width = Counter(len(record.cells) for record in reversed(records)).most_common(1)[0][0]
        chosen = self._header_index([record.cells for record in records[:_MOST_TITLE_ROWS]], width)
        names = [name.strip() for name in records[chosen].cells]
        evidence = (self._count_known(names), len(names) > 1 and _share_of_width(records[chosen:], len(names)), -chosen)
        while len(names) > 1 and not names[-1]:
            names.pop()
        return evidence, names, records[chosen].last_line

    def _header_index(self, top: list[list[str]], width: int) -> int:
        """`width` is that of most rows. A title fills fewer cells, unless it happens to hold the delimiter."""
        known = list(map(self._count_known, top))
        full = [index for index, cells in enumerate(top) if _may_be_header(cells, width)]
        first = full[0] if full else 0
        if known[first]:
            return first
        if width == 1:  # where titles are as wide as the header
            return next((index for index in full if known[index]), first)
        if len(full) > 1 and known[full[1]] > 1:
            return full[1]
        # Rows can be wider than their header, as when a lone column has the delimiter in its texts.
        return next((index for index in range(first) if known[index] and not _is_padded(top[index])), first)

    def _count_known(self, cells: Iterable[str]) -> int:
        return sum(len(cell) < 99 and plain_column_name(cell) in self.known for cell in cells)


def _share_of_width(records: list[Any], width: int) -> float:
    return sum(len(record.cells) == width for record in records) / len(records)


def _may_be_header(cells: list[str], width: int) -> bool:
    return len(cells) == width and (width == 1 or any(cells[1:]))


def _is_padded(cells: list[str]) -> bool:
    return len(cells) > 1 and not any(cells[1:])
