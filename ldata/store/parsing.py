"""Runs a recipe's hooks over an input's rows."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from ldata.common.errors import BadRow, UnwantedRow, UserError, warn
from ldata.sources.arrow import without_null_padding
from ldata.sources.inputs import Input, Row, converted
from ldata.store.input_format import Recipe, column_map_of, input_format_of

ROWS_SEARCHED = 20_000  # after a bad row, for more of them


class Parsed(NamedTuple):
    """The outcome of parsing one row.

    Attributes:
        number: The line or row number in the input.
        item: The row's place among those that were unpacked from that line.
        row: The row that `parse` was given, if it got that far.
        record: What `parse` returned, or a `BadRow` that says what is wrong.
    """

    number: int
    item: int
    row: Row | None
    record: Any


def find_faults(inputs: Iterable[Input], recipe: Recipe) -> Iterator[tuple[str, str]]:
    """Yields the place and the message of each bad row among the first `ROWS_SEARCHED` of those inputs."""
    columns = column_map_of(recipe)

    def all_parsed() -> Iterator[tuple[Input, Parsed]]:
        for item in inputs:
            for entry in parse_rows(item, item.all_rows(columns), recipe):
                yield item, entry

    for item, entry in islice(all_parsed(), ROWS_SEARCHED):
        if is_fault(entry.record):
            yield item.place(entry.number), str(entry.record)


def parse_rows(item: Input, rows: Iterable[tuple[int, Row | BadRow]], recipe: Recipe) -> Iterator[Parsed]:
    """Yields what the recipe's `unpack` and `parse` make of an input's numbered rows.

    A `BadRow` is yielded in place of the record. Any other error is raised, with a note of the row's place.
    """

    def attempt(hook: Any, row: Row, number: int) -> Any:
        try:
            return hook(row)
        except BadRow as fault:
            return fault
        except Exception as error:
            error.add_note(f"while parsing {item.place(number)}")
            raise

    def unpack(row: Row) -> list[Row] | BadRow:
        inner_rows = list(recipe.unpack(row))
        if not inner_rows:
            return UnwantedRow("it holds no rows.", "nothing_to_unpack")
        return inner_rows

    if item.pads_objects and input_format_of(recipe).drops_null_padding:
        rows = converted(iter(rows), without_null_padding)
    for number, row in rows:
        unpacked = row if isinstance(row, BadRow) else attempt(unpack, row, number)
        if isinstance(unpacked, BadRow):
            yield Parsed(number, 0, None, unpacked)
            continue
        for index, inner_row in enumerate(unpacked):
            yield Parsed(number, index, inner_row, attempt(recipe.parse, inner_row, number))


def is_fault(record: Any) -> bool:
    """Returns whether a record is a `BadRow` that is a mistake in the data, rather than a sound but unwanted row."""
    return isinstance(record, BadRow) and not isinstance(record, UnwantedRow)


def sound_rows(item: Input, rows: Iterable[tuple[int, Any]], on_bad_row: str) -> Iterator[Any]:
    """Yields the rows that are no `BadRow`, for rows that go into no store.

    A fault raises `UserError` if `on_bad_row` is "error". All other rows that are left out are counted in a warning.
    """
    dropped = 0
    first_dropped = 0  # rows are numbered from 1
    for number, row in rows:
        if not isinstance(row, BadRow):
            yield row
        elif is_fault(row) and on_bad_row == "error":
            raise UserError(f"{item.place(number)}: {row} To leave such rows out, set data.source.on_bad_row=skip.")
        else:
            dropped += 1
            if not first_dropped:
                first_dropped = number
    if dropped:
        warn(f"{dropped:,} rows are left out (first: {item.place(first_dropped)}).")
