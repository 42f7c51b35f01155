"""Turns the cells of a table's record into a row, for CSV files and for the sheets of workbooks alike."""

from dataclasses import dataclass
from functools import cached_property

from ldata.common.errors import BadRow, UnwantedRow, UserError
from ldata.sources.columns import list_columns, plain_column_name
from ldata.sources.fields import Cell, is_cut_list
from ldata.sources.inputs import Input, Row
from ldata.sources.table_headers import LONGEST_COLUMN_NAME


@dataclass(frozen=True)
class TableRows:
    """Gives cells the names of a table's columns.

    Attributes:
        table: The input that they are from.
        names: The column names.
        known: The column names that the recipe reads, as `plain_column_name` gives them.
    """

    table: Input
    names: list[str]
    known: frozenset[str]

    def fits(self, cells: list[str]) -> bool:
        """Returns whether there is a cell for every column, and any further ones are empty."""
        width = len(self.names)
        return len(cells) >= width and not any(cells[width:])

    def as_row(self, cells: list[str], number: int) -> Row | BadRow:
        """Returns the row of cells that fit. Raises `UserError` if they are another header than the table's first."""
        # The first cell alone rules out nearly every row, at little cost. With one column, a row may be that word.
        if len(cells) > 1 and plain_column_name(cells[0][:LONGEST_COLUMN_NAME]) in self._possible_names:
            plain_cells = [plain_column_name(cell) for cell in cells[: len(self.names)]]
            if plain_cells == self._plain_names and len(cells) == len(self.names):
                return UnwantedRow("it repeats the header.", "repeated_header")
            if self.table.reading.reading_version > 1 and self._is_other_header(plain_cells):
                raise UserError(
                    f"{self.table.place(number)}: a second header, {list_columns(cells)}, differs from the first, "
                    f"{list_columns(self.names)}. Put the rows below it into a file of their own."
                )
        named_cells = zip(self.names, cells, strict=False)
        return {name: self._as_cell(cell) if cell[:1] in ("[", "{") else cell for name, cell in named_cells}

    def _is_other_header(self, plain_cells: list[str]) -> bool:
        names = set(plain_cells)
        are_names = len(names) == len(plain_cells) and names <= self._possible_names
        return are_names and plain_cells != self._plain_names and not names.isdisjoint(self._plain_names)

    def _as_cell(self, cell: str) -> str:
        is_plain_text = self.table.reading.reading_version == 1 and is_cut_list(cell)
        return cell if is_plain_text else Cell(cell)

    @cached_property
    def _plain_names(self) -> list[str]:
        return [plain_column_name(name) for name in self.names]

    @cached_property
    def _possible_names(self) -> frozenset[str]:
        return self.known.union(self._plain_names)
