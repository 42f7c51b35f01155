"""Inputs whose rows are worked out from another input's."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from ldata.common.errors import BadRow
from ldata.common.files import digest_of
from ldata.sources.columns import ColumnMap
from ldata.sources.inputs import Advance, Input, NumberedRows, Part
from ldata.sources.names import split_named


@dataclass(frozen=True, kw_only=True)
class DerivedInput(Input):
    """It is one part, since a row may depend on any other.

    Attributes:
        inner: The input whose rows and row numbers it has.
        others: Further inputs that it reads.
    """

    inner: Input
    others: tuple[Input, ...] = ()

    @classmethod
    def of(cls, inner: Input, **own: Any) -> Self:
        return cls(**{option.name: getattr(inner, option.name) for option in fields(Input)} | own, inner=inner)

    @property
    def size(self) -> int:
        return self.inner.size

    @property
    def description(self) -> str:
        return self.inner.description

    @property
    def row_unit(self) -> str:
        return self.inner.row_unit

    @property
    def row_origins(self) -> Sequence[str]:
        return self.inner.row_origins

    @abstractmethod
    def mapped_rows(self, part: Part, advance: Advance, columns: ColumnMap) -> NumberedRows: ...

    def rows(self, part: Part, advance: Advance) -> NumberedRows:
        return self.mapped_rows(part, advance, ColumnMap({}, ()))

    def class_names(self, column: str) -> Sequence[str]:
        return self.inner.class_names(column)

    def digest(self, memo_dir: Path) -> str:
        return digest_of([self.form, self.settings(), *(item.digest(memo_dir) for item in (self.inner, *self.others))])

    def first_rows(self) -> NumberedRows:
        return self.inner.first_rows()

    def settings(self) -> Any:
        """JSON values that its rows depend on."""


@dataclass(frozen=True, kw_only=True)
class SplitOfInput(DerivedInput):
    """The rows whose column names its `stated_split`. The training one also has those that name none."""

    form = "split"

    column: str

    @property
    def description(self) -> str:
        return f"{self.inner.description}, divided by its column {self.column!r}"

    def mapped_rows(self, part: Part, advance: Advance, columns: ColumnMap) -> NumberedRows:
        finder = ColumnMap({"split": self.column}, ())
        for number, row in self.inner.all_rows(columns, advance):
            if isinstance(row, dict):
                value = finder.apply({name: row[name] for name in row if name != "split" or name == self.column})
                if split := split_named(str(value.get("split")).strip()):
                    if split == self.stated_split:
                        yield number, row
                    continue
                row = BadRow(
                    f"data.source.split_column: its {self.column!r} is {value.get('split')!r}. Make it train, "
                    "validation or test.",
                    "unknown_split",
                )
            if self.stated_split == "train":
                yield number, row

    def settings(self) -> Any:
        return [self.column, self.stated_split]


@dataclass(frozen=True, kw_only=True)
class WithFields(DerivedInput):
    """Each row with the same further values. Rows do not depend on one another, so it keeps its parts."""

    form = "with fields"

    values: Mapping[str, Any]

    def parts(self, digest: str) -> Iterator[Part]:
        return (replace(part, digest=f"{digest_of(self.values)}-{part.digest}") for part in self.inner.parts(digest))

    def mapped_rows(self, part: Part, advance: Advance, columns: ColumnMap) -> NumberedRows:
        rows = self.inner.mapped_rows(replace(part, digest=part.digest.partition("-")[2]), advance, columns)
        return ((number, row | dict(self.values) if isinstance(row, dict) else row) for number, row in rows)

    def settings(self) -> Any:
        return self.values
