"""What a recipe says about the rows that it reads."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from ldata.common.hooks import class_of_hook, hooks_of
from ldata.sources.columns import ColumnMap
from ldata.sources.containers import ReadsText
from ldata.sources.inputs import Input, Row
from ldata.sources.source import Source
from ldata.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class InputFormat:
    """What a recipe says about the rows that it reads. It is the result of `DataModule.input_format`.

    `adapt`, `describe_row` and `text_fields` belong to the `parse` of the class that gives them. A subclass that
    overrides `parse` or `unpack`, and not `input_format`, therefore gets the rows as they are in the files.

    Attributes:
        name: The recipe's name in the cache. Recipes with the same name and settings share their prepared data.
        known_columns: The names that `parse` looks for. They are found whatever a column's letter case and spacing.
        reads_text_files: Whether text files are data. Their rows are `{"text": ...}`. With "if_no_records", they are
            passed over where there is other data.
        drops_null_padding: Whether nested objects from Parquet, Arrow and `datasets` lose the keys that are null.
            Arrow gives each object the keys of all others in its column.
        adapt: Replaces the inputs whose rows cannot be read one by one, such as tables that must be joined.
        adapt_settings: JSON values for the options that `adapt` depends on.
        describe_row: Says for the summary what a sound row is taken to be, such as "documents in text".
        text_fields: The fields that hold running text. With any, a warning is given if the user maps one to a column of
            ids or labels, or if most of a file's text does not reach its records.
        columns_across_records: The stored columns that `encode` may fill by looking at other records.
        advice_for_dropped: By the reason for which rows were dropped, a sentence that says how to keep them.
        advice_for_columns: By a column that is not always stored, a sentence that says how to get it.
    """

    name: str = "DataModule"
    known_columns: Collection[str] = ()
    reads_text_files: ReadsText = False
    drops_null_padding: bool = False
    adapt: Callable[[list[Input]], list[Input]] = list
    adapt_settings: Mapping[str, Any] = field(default_factory=dict)
    describe_row: Callable[[Row], str] | None = None
    text_fields: Collection[str] = ()
    columns_across_records: Collection[str] = ()
    advice_for_dropped: Mapping[str, str] = field(default_factory=dict)
    advice_for_columns: Mapping[str, str] = field(default_factory=dict)


class Recipe(Protocol):
    """The part of a data module that preparing its data needs."""

    source: Source
    tokenizer: Tokenizer
    num_proc: int | None

    def input_format(self) -> InputFormat: ...
    def unpack(self, row: Row) -> Iterable[Row]: ...
    def parse(self, row: Row) -> Any: ...
    def split_key(self, record: Any) -> str: ...
    def encode(self, records: Sequence[Any]) -> Mapping[str, Any]: ...


def parses_as_declared(recipe: Recipe) -> bool:
    """Returns whether `parse` and `unpack` are still those of the class that has declared the input format."""
    declaring = class_of_hook(type(recipe), "input_format")
    for name in ("unpack", "parse"):
        function_in_use = getattr(getattr(recipe, name), "__func__", None)
        if function_in_use is not getattr(declaring, name, None):
            return False
    return True


def input_format_of(recipe: Recipe) -> InputFormat:
    """Returns the recipe's input format, without the parts that belong to a `parse` which it has replaced."""
    declared = hooks_of(recipe).input_format()
    if parses_as_declared(recipe):
        return declared
    return replace(declared, adapt=list, describe_row=None, text_fields=())


def column_map_of(recipe: Recipe) -> ColumnMap:
    """Returns what gives the rows of the recipe's source the names that its `parse` looks for."""
    return ColumnMap(recipe.source.columns, input_format_of(recipe).known_columns)


def describe_row(recipe: Recipe, row: Row) -> str:
    """Says for the summary what a sound row is taken to be, and which of its fields the user has mapped."""
    describe = input_format_of(recipe).describe_row
    if describe is None:
        return "what your own code makes of them"
    mapped = [f"{name} from {column}" for name, column in recipe.source.columns.items() if column and name in row]
    if not mapped:
        return describe(row)
    return f"{describe(row)} ({', '.join(mapped)})"
