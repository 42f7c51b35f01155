"""Reads the sheets of a workbook as tables. Every cell becomes text, as in a CSV file."""

import datetime
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import python_calamine as calamine

from ldata.common.errors import BadRow, UserError, first_line, some, warn
from ldata.sources.columns import plain_column_name
from ldata.sources.inputs import Advance, Input, NumberedRows, Part
from ldata.sources.names import split_named
from ldata.sources.reading import Reading
from ldata.sources.streams import check_expansion
from ldata.sources.table_headers import RECORDS_SAMPLED, check_names, find_header
from ldata.sources.table_rows import TableRows

_CELL_BYTES = 32  # that calamine takes for each cell of a sheet's rectangle, empty or not
_CHUNK_BYTES = 1 << 20
_LONGEST_CELL = 1 << 14  # bytes of XML, for a cell with a formula
_UNCOMPUTED_CELL = re.compile(rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f[^>]*>[^<]*</f>(?:<v ?/>|<v></v>)?</c>')
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c\s[^>]*?\br="([A-Z]{1,3})(\d+)"[^>]*(?<!/)>')


@dataclass(frozen=True, kw_only=True)
class SheetInput(Input):
    """One sheet of a workbook. A row has the number that a spreadsheet shows for it.

    Attributes:
        sheet: The sheet's name.
        names: The column names.
        header_row: The number of the row that holds them, or 0.
        known: The column names that the recipe reads, as `plain_column_name` gives them.
    """

    unit = "row"
    form = "sheet"
    container = "a sheet"

    sheet: str
    names: list[str]
    header_row: int
    known: frozenset[str]

    @property
    def is_compressed(self) -> bool:
        return True

    @property
    def description(self) -> str:
        return f"the sheet {self.sheet!r}"

    def how_it_is_read(self) -> list[Any]:
        return [*super().how_it_is_read(), self.sheet, self.names, self.header_row]

    def rows(self, part: Part, advance: Advance) -> NumberedRows:
        table = TableRows(self, self.names, self.known)
        with _opened(self.files[0], self.origin) as workbook:
            sheet = workbook.get_sheet_by_name(self.sheet, load_merged_cells=False)
        for number, cells in _records(sheet):
            if number <= self.header_row:
                continue
            size = sum(map(len, cells))
            self.reading.check_size(size, self.place(number))
            advance(size)
            if self.header_row:  # a cell under no name is a note beside the table: no delimiter has shifted it there
                cells = cells[: len(self.names)]
            if not table.fits(cells):
                fault = f"it has {len(cells)} cells for the columns {self.names}. Correct data.source.column_names."
                yield number, BadRow(fault, "wrong_width")
            elif error := self._error_in(cells):
                yield number, BadRow(f"a formula in it gives {error}. Mend that cell.", "formula_error")
            elif any(cells):
                yield number, table.as_row(cells, number)

    def _error_in(self, cells: list[str]) -> str | None:
        """Returns the first error in a column that the recipe may read, if there is one."""
        for name, cell in zip(self.names, cells, strict=False):
            if isinstance(cell, _ErrorCell) and (not self.known or plain_column_name(name) in self.known):
                return cell
        return None


class _ErrorCell(str):
    """What a spreadsheet shows for a formula that has failed, such as "#N/A"."""


def open_workbook(
    path: Path, origin: str, name: str, reading: Reading, known: frozenset[str]
) -> tuple[list[Input], list[str]]:
    """Returns an input for each sheet with data, and the origins of the other sheets that are not empty.

    Hidden sheets are passed over. So are those without a column that the recipe knows, if another sheet has one.
    """
    _check_xml(path, origin, reading)
    headers = {}
    with _opened(path, origin) as workbook:
        sheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == calamine.SheetTypeEnum.WorkSheet]
        if reading.sheet is not None:
            sheets = [sheet for sheet in sheets if sheet.name == str(reading.sheet)]
            if not sheets:
                choices = some(workbook.sheet_names, 20)
                raise UserError(f"data.source.sheet: {origin} has no sheet {reading.sheet!r}. Choose from: {choices}.")
        for sheet in sheets:
            content = workbook.get_sheet_by_name(sheet.name, load_merged_cells=False)
            if records := list(islice(_records(content), RECORDS_SAMPLED)):
                header = find_header([cells for _, cells in records], reading.column_names, known)
                headers[sheet.name] = header, 0 if header.record_index is None else records[header.record_index][0]

    hidden = [sheet.name for sheet in sheets if sheet.visible != calamine.SheetVisibleEnum.Visible]
    visible = [sheet for sheet in headers if sheet not in hidden or reading.sheet is not None]
    chosen = [sheet for sheet in visible if headers[sheet][0].evidence.known_columns] or visible
    inputs: list[Input] = []
    for sheet_name in chosen:
        header, header_row = headers[sheet_name]
        suffix = f"/{sheet_name}" if len(chosen) > 1 or split_named(sheet_name) else ""
        item = SheetInput(
            origin=origin + suffix,
            full_name=name + suffix,
            files=(path,),
            reading=reading,
            sheet=sheet_name,
            names=header.names,
            header_row=header_row,
            known=known,
        )
        check_names(header.names, known, item.place(header_row))
        inputs.append(item)
    return inputs, [f"{origin}/{sheet}" for sheet in headers if sheet not in chosen]


def _records(sheet: calamine.CalamineSheet) -> Iterator[tuple[int, list[str]]]:
    """Yields the cells of each row that is not blank, after its number."""
    if sheet.start is None:
        return
    rows: Iterator[list[Any]] = sheet.iter_rows(preserve_errors=True)  # from the sheet's first row, even if it is blank
    for number, values in enumerate(rows, 1):
        cells = list(map(_as_text, values))
        if any(map(str.strip, cells)):
            yield number, cells


def _as_text(value: Any) -> str:
    if isinstance(value, calamine.CellError):
        return _ErrorCell(value.value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        is_exact = value.is_integer() and abs(value) <= 2**53
        return str(int(value)) if is_exact else f"{value:.15g}"  # the digits that a spreadsheet shows
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)


@contextmanager
def _opened(path: Path, origin: str) -> Iterator[calamine.CalamineWorkbook]:
    with _explaining_errors(origin), path.open("rb") as file:
        yield calamine.CalamineWorkbook.from_filelike(file)  # which goes by the content, and not by the ending


@contextmanager
def _explaining_errors(origin: str) -> Iterator[None]:
    try:
        yield
    except (calamine.CalamineError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise UserError(
            f"{origin} does not read as a workbook ({first_line(error)}). Save it again as .xlsx without a password, "
            "or if it is a table of text, set data.source.format=csv."
        ) from None


def _check_xml(path: Path, origin: str, reading: Reading) -> None:
    """Refuses a zipped workbook that would expand too far, since calamine holds a whole sheet at once.

    It also warns of formulas that were never computed, which calamine does not tell from empty cells.
    """
    if not zipfile.is_zipfile(path):
        return
    stored_bytes = path.stat().st_size
    uncomputed = None
    with _explaining_errors(origin), zipfile.ZipFile(path) as archive:
        check_expansion(sum(member.file_size for member in archive.infolist()), stored_bytes, origin, reading)
        for member in archive.infolist():
            columns = rows = 0
            text = b""
            with archive.open(member) as file:  # reading it to its end also proves the size that it states
                while chunk := file.read(_CHUNK_BYTES):
                    text = text[-_LONGEST_CELL:] + chunk  # a cell may lie across two chunks
                    uncomputed = uncomputed or _UNCOMPUTED_CELL.search(text)
                    for letters, number in _FILLED_CELL.findall(text):
                        columns = max(columns, _column_number(letters))
                        rows = max(rows, int(number))
            check_expansion(columns * rows * _CELL_BYTES, stored_bytes, f"{origin}, with its empty cells,", reading)
    if uncomputed:
        warn(
            f"{origin} has formulas without a saved value, which read as empty (first: {uncomputed[1].decode()}). Save "
            "it from a spreadsheet program; or if they are texts that start with =, write a CSV file instead."
        )


def _column_number(letters: bytes) -> int:
    """Returns 1 for the column A, and 27 for AA."""
    number = 0
    for letter in letters:
        number = number * 26 + letter - ord("A") + 1
    return number
