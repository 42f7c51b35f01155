"""Runs a recipe's hooks over an input's rows."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ldata.common.errors import BadRow, UnwantedRow, UserError, warn
from ldata.sources.inputs import Input, Row
from ldata.store.input_format import Recipe, column_map_of

ROWS_SEARCHED = 20_000  # after a bad row, for more of them


class Parsed(NamedTuple):
    """A record, or what is wrong with its row. `item` is the row's place among those unpacked from one line."""

    number: int
    item: int
    row: Row | None
    record: Any


def find_faults(inputs: Iterable[Input], recipe: Recipe) -> Iterator[tuple[str, str]]:
    """The places and messages of the bad rows at the start of those inputs."""
    columns = column_map_of(recipe)
    parsed = ((item, each) for item in inputs for each in parse_rows(item, item.all_rows(columns), recipe))
    for _, (item, each) in zip(range(ROWS_SEARCHED), parsed, strict=False):
        if is_fault(each.record):
            yield item.place(each.number), str(each.record)


def parse_rows(item: Input, rows: Iterable[tuple[int, Row | BadRow]], recipe: Recipe) -> Iterator[Parsed]:
    def attempt(hook: Any, row: Row, number: int) -> Any:
        try:
            return hook(row)
        except BadRow as fault:
            return fault
        except Exception as error:
            error.add_note(f"while parsing {item.place(number)}")
            raise

    def unpack(row: Row) -> list[Row] | BadRow:
        return list(recipe.unpack(row)) or UnwantedRow("it holds no rows.", "nothing_to_unpack")

    for number, row in rows:
        inner = row if isinstance(row, BadRow) else attempt(unpack, row, number)
        if isinstance(inner, BadRow):
            yield Parsed(number, 0, None, inner)
            continue
        for index, each in enumerate(inner):
            yield Parsed(number, index, each, attempt(recipe.parse, each, number))


def is_fault(record: Any) -> bool:
    return isinstance(record, BadRow) and not isinstance(record, UnwantedRow)


def sound_rows(item: Input, rows: Iterable[tuple[int, Any]], on_bad_row: str) -> Iterator[Any]:
    """For rows that go into no store: all but the `BadRow`s, which stop the run or are counted in a warning."""
    dropped, first = 0, 0
    for number, row in rows:
        if not isinstance(row, BadRow):
            yield row
        elif is_fault(row) and on_bad_row == "error":
            raise UserError(f"{item.place(number)}: {row} To leave such rows out, set data.source.on_bad_row=skip.")
        else:
            dropped, first = dropped + 1, first or number
    if dropped:
        warn(f"{dropped:,} rows are left out (first: {item.place(first)}).")
