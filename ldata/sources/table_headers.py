"""Finds the header among the first records of a table, which may have titles above it."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ldata.common.errors import UserError
from ldata.sources.columns import plain_column_name

LONGEST_COLUMN_NAME = 99
RECORDS_SAMPLED = 60

_MOST_TITLE_ROWS = 20


class Evidence(NamedTuple):
    """How well some records read as a table. More is better, and an earlier attribute outweighs the later ones.

    Attributes:
        known_columns: The number of names in the header that the recipe reads; -1 if there are no records.
        regularity: The share of records that are as wide as the header.
        earliness: Minus the number of titles above the header.
    """

    known_columns: int
    regularity: float = 0
    earliness: int = 0


class Header(NamedTuple):
    """The column names of a table.

    Attributes:
        names: The names, from left to right.
        record_index: Which of the records holds them, or None if none does.
        evidence: How well the records read as a table under these names.
    """

    names: list[str]
    record_index: int | None
    evidence: Evidence


def find_header(records: list[list[str]], stated_names: Sequence[str] | None, known: frozenset[str]) -> Header:
    """Returns the header of a table, given the cells of its first records.

    Args:
        records: The cells of each record that is not blank.
        stated_names: The user's names for a table without a header.
        known: The column names that the recipe reads, as `plain_column_name` gives them.
    """
    if not records:
        return Header([""], None, Evidence(known_columns=-1))
    if stated_names:
        regularity = _share_of_width(records, len(stated_names))
        return Header(list(stated_names), None, Evidence(known_columns=0, regularity=regularity))

    # In reverse, so that a tie goes to the width of the later records rather than to that of the titles.
    usual_width = Counter(len(cells) for cells in reversed(records)).most_common(1)[0][0]
    index = _header_index(records[:_MOST_TITLE_ROWS], usual_width, known)
    names = [name.strip() for name in records[index]]
    # One column is no evidence: any delimiter that the file does not use gives that.
    regularity = _share_of_width(records[index:], len(names)) if len(names) > 1 else 0
    evidence = Evidence(_count_known(names, known), regularity, earliness=-index)
    while len(names) > 1 and not names[-1]:
        names.pop()
    return Header(names, index, evidence)


def check_names(names: list[str], known: frozenset[str], place: str) -> None:
    """Raises `UserError` if two columns have the same name, and the recipe reads it."""
    for name, count in Counter(names).items():
        if count > 1 and plain_column_name(name) in known:
            raise UserError(f"{place}: two columns are called {name!r}. Rename one.")


def _header_index(records: list[list[str]], usual_width: int, known: frozenset[str]) -> int:
    """Returns which record is the header. A title fills fewer cells, unless it happens to hold the delimiter."""
    known_counts = [_count_known(cells, known) for cells in records]
    candidates = [index for index, cells in enumerate(records) if len(cells) == usual_width and not _is_padded(cells)]
    first = candidates[0] if candidates else 0
    if known_counts[first]:
        return first
    if usual_width == 1:  # where titles are as wide as the header
        return next((index for index in candidates if known_counts[index]), first)
    if len(candidates) > 1 and known_counts[candidates[1]] > 1:  # the first is a title that holds the delimiter
        return candidates[1]
    # Rows can be wider than their header, as when a lone column has the delimiter in its texts.
    for index in range(first):
        if known_counts[index] and not _is_padded(records[index]):
            return index
    return first


def _count_known(cells: list[str], known: frozenset[str]) -> int:
    return sum(1 for cell in cells if len(cell) < LONGEST_COLUMN_NAME and plain_column_name(cell) in known)


def _share_of_width(records: list[list[str]], width: int) -> float:
    widths = [len(cells) for cells in records]
    return widths.count(width) / len(widths)


def _is_padded(cells: list[str]) -> bool:
    """Returns whether empty cells are all that follows the first, as when a spreadsheet saves a title."""
    return len(cells) > 1 and not any(cells[1:])
