"""Reads CSV and TSV files. Every cell is text."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from ldata.common.errors import BadRow, UserError
from ldata.sources.columns import list_columns
from ldata.sources.inputs import Advance, Input, NumberedRows, Part, Row, unreported
from ldata.sources.reading import not_utf8
from ldata.sources.streams import was_utf8
from ldata.sources.table_headers import RECORDS_SAMPLED, Evidence, check_names, find_header
from ldata.sources.table_rows import TableRows

_DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs"}
_HEAD_BYTES = 1 << 18
_CHARACTERS_PER_REPORT = 1 << 16
_SEP_LINE = re.compile(r'"?sep=(.)"?\r?\n', re.IGNORECASE)  # a first line that tells Excel the delimiter
_QUOTED_CELL = re.compile(r'"(?:[^"]++|"")*+"')


class _Layout(NamedTuple):
    """How a table is written. It is part of the input's digest, as JSON.

    Attributes:
        delimiter: The character between cells.
        names: The column names.
        header_line: The last line of the header. Without a header it is True after a "sep=" line and else False, which
            count as 1 and 0 lines, but must stay booleans for the digest.
        has_crlf: Whether lines end as on Windows.
    """

    delimiter: str
    names: list[str]
    header_line: int
    has_crlf: bool


class _Record(NamedTuple):
    """The cells of one row, or why they cannot be read. A quoted line break makes a record span several lines."""

    first_line: int
    last_line: int
    cells: list[str] | csv.Error


@dataclass(frozen=True, kw_only=True)
class TableInput(Input):
    """A CSV or TSV file. A row has the number of its first line.

    Attributes:
        likely_delimiter: The one that the file's name suggests.
        known: Column names that the recipe reads, as `plain_column_name` gives them. They tell a header from a title.
    """

    unit = "line"
    form = container = "table"

    likely_delimiter: str
    known: frozenset[str]

    @property
    def description(self) -> str:
        layout = self._layout
        table = f"a table with {_DELIMITERS.get(layout.delimiter, repr(layout.delimiter))}"
        if not layout.header_line:
            return f"{table} and no header"
        if layout.header_line > 1:
            return f"{table} and its header on line {layout.header_line}"
        return table

    @property
    def header(self) -> list[str]:
        return self._layout.names

    def rows(self, part: Part, advance: Advance) -> NumberedRows:
        return self._rows(self._is_quoted(most_records=None), advance)

    def first_rows(self) -> NumberedRows:
        return self._rows(self._is_quoted(most_records=RECORDS_SAMPLED), unreported)

    def how_it_is_read(self) -> list[Any]:
        is_corrected = self._is_spaced or self._skips_spaces
        return [*super().how_it_is_read(), self._layout, *(["without spaces before cells"] if is_corrected else [])]

    @cached_property
    def _is_spaced(self) -> bool:
        """Whether the header has a space after each delimiter, which then belongs to the delimiter in every row."""
        layout = self._layout
        if self.reading.reading_version == 1 or self.reading.column_names or not layout.header_line:
            return False
        header = io.StringIO(self._head(), newline="").readlines()[layout.header_line - 1]
        _, *later_names = header.split(layout.delimiter)
        return bool(later_names) and all(name.startswith(" ") for name in later_names)

    @cached_property
    def _skips_spaces(self) -> bool:
        """Whether the start of the file has a space before a quoted cell, which the first release read as text."""
        head, delimiter = self._head(), self._layout.delimiter
        if self.reading.quoting is False or f"{delimiter} " not in head:
            return False
        first_version = replace(self, reading=replace(self.reading, reading_version=1))
        return repr(self.first_records()) != repr(first_version.first_records())

    def first_records(self) -> list[_Record]:
        """Returns the records at the start of the file, the header among them, with quotes taken as quotes."""
        return list(self._records(io.StringIO(self._head(), newline=""), self._layout.delimiter, is_quoted=True))

    def _head(self) -> str:
        return self.text_file.head(min(_HEAD_BYTES, self.reading.max_record_bytes)).decode(errors="surrogateescape")

    # From records to rows

    def _rows(self, is_quoted: bool, advance: Advance) -> NumberedRows:
        for first_line, last_line, cells in self._records_after_header(is_quoted, advance):
            if isinstance(cells, list):
                yield first_line, self._as_row(cells, first_line)
                continue
            fault = (
                f"its quotes do not pair up ({cells}). Mend them, or if they are text set data.source.quoting=false."
            )
            if last_line > first_line:  # not a row to skip: it has swallowed an unknown number of others
                raise UserError(f"{self.place(first_line)}, read up to line {last_line}: {fault}")
            yield first_line, BadRow(fault, "broken_quotes")

    def _as_row(self, cells: list[str], line: int) -> Row | BadRow:
        all_text = "".join(cells)
        if not was_utf8(all_text):
            return not_utf8()
        if not self._table.fits(cells):
            return BadRow(
                f"it has {len(cells)} cells for the columns {list_columns(self._layout.names)}. Quote a cell that "
                "holds the delimiter or a line break; or set data.source.delimiter, or for a table without a header "
                "data.source.column_names.",
                "wrong_width",
            )
        if self._layout.has_crlf and "\r\n" in all_text:
            cells = [cell.replace("\r\n", "\n") for cell in cells]
        return self._table.as_row(cells, line)

    @cached_property
    def _table(self) -> TableRows:
        return TableRows(self, self._layout.names, self.known)

    # From text to records

    def _records_after_header(self, is_quoted: bool, advance: Advance = unreported) -> Iterator[_Record]:
        with self.text_file.open_text() as file:
            for _ in range(self._layout.header_line):
                file.readline()
            layout = self._layout
            yield from self._records(file, layout.delimiter, is_quoted, layout.header_line, advance, self._is_spaced)

    def _records(
        self,
        file: io.TextIOBase,
        delimiter: str,
        is_quoted: bool,
        lines_before: int = 0,
        advance: Advance = unreported,
        is_spaced: bool = False,
    ) -> Iterator[_Record]:
        """Yields the records that are not blank, from a file of which `lines_before` have been read."""
        limit = self.reading.max_record_bytes
        first_line = lines_before + 1
        record_size = 0
        unreported_size = 0
        lines: list[str] = []  # of the current record
        skips_spaces = is_quoted and delimiter != "\t" and self.reading.reading_version > 1

        def lines_within_limit() -> Iterator[str]:
            nonlocal record_size
            while line := file.readline(limit + 1):
                record_size += len(line)
                if record_size > limit:
                    raise self.reading.too_large(self.place(first_line))
                lines.append(line)
                yield line

        csv.field_size_limit(max(csv.field_size_limit(), limit))  # it is the process's, so it is only ever raised
        reader = csv.reader(
            lines_within_limit(),
            delimiter=delimiter,
            quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
            skipinitialspace=is_spaced or (delimiter == " " and self.reading.reading_version > 1),
            strict=True,
        )
        while True:
            cells: list[str] | csv.Error
            try:
                cells = next(reader)
                if skips_spaces and ' "' in "".join(lines):
                    cells = _without_spaces_before_quotes(cells, lines, delimiter)
            except StopIteration:
                advance(unreported_size)
                return
            except csv.Error as error:
                cells = error
            unreported_size += record_size
            if unreported_size >= _CHARACTERS_PER_REPORT:
                advance(unreported_size)
                unreported_size = 0
            last_line = lines_before + reader.line_num
            if isinstance(cells, csv.Error) or any(map(str.strip, cells)):
                yield _Record(first_line, last_line, cells)
            first_line = last_line + 1
            record_size = 0
            lines.clear()

    # Whether quotes enclose cells

    def _is_quoted(self, most_records: int | None) -> bool:
        """Returns whether `"` encloses cells, judging by the first `most_records` or by all.

        Only a TSV leaves doubt. Spreadsheets quote its cells; scripts do not, and there a quote at a cell's start must
        not merge rows. So it is read both ways, and the way that loses fewer lines wins.
        """
        if self.reading.quoting is not None:
            return self.reading.quoting is not False
        if self._layout.delimiter != "\t":
            return True
        lost_unquoted, has_bare_quote = self._try_unquoted(most_records)
        if not lost_unquoted and not has_bare_quote:
            return True
        lost_quoted, first_spanning_line = self._try_quoted(most_records)
        reads_either_way = not lost_quoted and not lost_unquoted
        if reads_either_way and first_spanning_line is not None and most_records is None:
            raise UserError(
                f"{self.place(first_spanning_line)}: a quote opens here and closes on a later line, and the file reads "
                "either way. Set data.source.quoting=true if that is one cell, or false if quotes are text."
            )
        return lost_quoted < lost_unquoted

    def _try_unquoted(self, most_records: int | None) -> tuple[int, bool]:
        """Returns how many lines are lost if quotes are text, and whether any cell has a quote but is not quoted."""
        lost_lines = 0
        has_bare_quote = False
        for _, _, cells in islice(self._records_after_header(is_quoted=False), most_records):
            if isinstance(cells, csv.Error):
                lost_lines += 1
                continue
            if not self._table.fits(cells):
                lost_lines += 1
            if not has_bare_quote:
                has_bare_quote = any('"' in cell and not _QUOTED_CELL.fullmatch(cell) for cell in cells)
        return lost_lines, has_bare_quote

    def _try_quoted(self, most_records: int | None) -> tuple[int, int | None]:
        """Returns how many lines are lost if quotes enclose cells, and where the first record of several lines is."""
        lost_lines = 0
        first_spanning_line = None
        for first_line, last_line, cells in islice(self._records_after_header(is_quoted=True), most_records):
            if isinstance(cells, csv.Error) or not self._table.fits(cells):
                lost_lines += last_line - first_line + 1
            if first_spanning_line is None and last_line > first_line:
                first_spanning_line = first_line
        return lost_lines, first_spanning_line

    # The delimiter and the header

    @cached_property
    def _layout(self) -> _Layout:
        """The layout under which the start of the file reads best as a table. A tie goes to the likelier one."""
        head = self._head()
        quotings = (True, False) if self.reading.quoting is None else (self.reading.quoting,)
        trials = []
        for delimiter in self._possible_delimiters(head):
            for is_quoted in quotings:
                trials.append(self._try_layout(head, delimiter, is_quoted))
        _, layout = max(trials, key=lambda trial: trial[0])
        self._check_names(layout)
        return layout

    def _possible_delimiters(self, head: str) -> list[str]:
        if self.reading.delimiter:
            return [self.reading.delimiter]
        if sep_line := _SEP_LINE.match(head):
            return [sep_line[1]]
        return list(dict.fromkeys([self.likely_delimiter, *_DELIMITERS]))

    def _try_layout(self, head: str, delimiter: str, is_quoted: bool) -> tuple[Evidence, _Layout]:
        """Returns how well the start of the file reads as a table in this way, and the layout that it then has."""
        has_sep_line = bool(_SEP_LINE.match(head))
        records = self._records(io.StringIO(head, newline=""), delimiter, is_quoted)
        readable_cells = []
        last_lines = []
        for record in islice(records, 1 if has_sep_line else 0, RECORDS_SAMPLED):
            if isinstance(record.cells, list):
                readable_cells.append(record.cells)
                last_lines.append(record.last_line)

        header = find_header(readable_cells, self.reading.column_names, self.known)
        header_line = has_sep_line if header.record_index is None else last_lines[header.record_index]
        has_crlf = head.partition("\n")[0].endswith("\r")
        return header.evidence, _Layout(delimiter, header.names, header_line, has_crlf)

    def _check_names(self, layout: _Layout) -> None:
        if not was_utf8("".join(layout.names)):
            raise UserError(f"{self.place(layout.header_line)}: {not_utf8()}")
        check_names(layout.names, self.known, self.place(layout.header_line))


def _without_spaces_before_quotes(cells: list[str], lines: list[str], delimiter: str) -> list[str] | csv.Error:
    """Reads a record such as `who, "Shakespeare"` again, in which a space keeps the quotes from enclosing a cell."""
    if not any(cell.lstrip(" ").startswith('"') for cell in cells if cell.startswith(" ")):
        return cells
    try:
        return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error as error:
        is_left_open = "end of data" in str(error)  # else the quotes are within a text
        return error if is_left_open else cells
