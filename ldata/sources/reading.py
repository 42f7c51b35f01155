"""The options that say how files are read, and the limits on what they may hold."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from ldata.common.errors import BadRow, UserError, check_choice, check_int, check_number


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The options of a source that say how its files are read, and how much they may hold.

    Args:
        encoding: For text files that are not UTF-8 and have no byte order mark.
        delimiter: Between the cells of a table; by default a comma, semicolon or tab, as its header shows.
        quoting: Whether `"` encloses cells; by default yes, but with tabs as the file shows.
        column_names: For tables without a header, and for rows that are bare JSON lists.
        text_rows: What a row of a text file is: a "line", a "paragraph" up to a blank line, or the "file".
        sheet: The one sheet of a workbook to read; by default all that hold data.
        max_record_mb: The largest row.
        max_depth: The most lists and objects within one another in a JSON row.
        max_expansion: How many times its size a compressed file may expand to.
        reading_version: 1 reads files as the first release did, mistakes included, so that its checkpoints resume.
    """

    encoding: str | None = None
    delimiter: str | None = None
    quoting: bool | None = None
    column_names: Sequence[str] | None = None
    text_rows: str = "line"
    sheet: str | None = None
    max_record_mb: float = 64
    max_depth: int = 100
    max_expansion: float = 250
    reading_version: int = 2

    def __post_init__(self) -> None:
        _check_encoding(self.encoding)
        if self.delimiter in ("tab", "\\t", "space"):
            object.__setattr__(self, "delimiter", " " if self.delimiter == "space" else "\t")
        _check_delimiter(self.delimiter)
        check_choice("data.source.quoting", self.quoting, (True, False, None))
        _check_column_names(self.column_names)
        check_choice("data.source.text_rows", self.text_rows, ("line", "paragraph", "file"))
        check_number("data.source.max_record_mb", self.max_record_mb, 1e-6, 2000)
        check_int("data.source.max_depth", self.max_depth)
        check_number("data.source.max_expansion", self.max_expansion, 1)
        check_choice("data.source.reading_version", self.reading_version, (1, 2))

    @property
    def max_record_bytes(self) -> int:
        """The size of the largest row, in bytes."""
        return int(self.max_record_mb * 10**6)

    def stated(self) -> dict[str, Any]:
        """Returns the options of `Reading` that are not at their defaults, by name.

        The version is left out, since it changes the rows of few files. The digests of those files say so themselves.
        """
        values = {option.name: getattr(self, option.name) for option in fields(Reading)}
        del values["reading_version"]
        return {name: value for name, value in values.items() if value != getattr(Reading, name)}

    def check_size(self, size: int, place: str) -> None:
        """Raises `UserError` if a row of `size` bytes is larger than `max_record_mb` allows."""
        if size > self.max_record_bytes:
            raise self.too_large(place)

    def too_large(self, place: str) -> UserError:
        """Returns the error for a row that is too large. It is no row to skip: finding its end could take for ever."""
        return UserError(
            f"{place}: the row is larger than {self.max_record_mb:g} MB. If the file is sound, and its rows are "
            "divided as you meant, raise data.source.max_record_mb."
        )

    def too_deep(self) -> BadRow:
        """Returns the error for a row that is nested more deeply than `max_depth` allows."""
        return BadRow(
            f"the row is nested more than {self.max_depth} levels deep. Flatten it, or raise data.source.max_depth.",
            "too_deep",
        )


def not_utf8() -> BadRow:
    """Returns the error for a row with bytes that are not UTF-8."""
    return BadRow("it is not UTF-8. Name the file's encoding, as in data.source.encoding=cp1252 or gbk.", "not_utf8")


def half_a_character() -> BadRow:
    """Returns the error for a row with a lone surrogate, which no encoding can hold."""
    return BadRow(
        "a text in it has half of a character, a lone surrogate such as \\ud83d, as when an emoji is cut in two. "
        "Remove that half.",
        "lone_surrogate",
    )


def _check_encoding(encoding: str | None) -> None:
    name = encoding or "utf-8"
    try:
        "a".encode(name)
    except (LookupError, TypeError, ValueError):
        raise UserError(f"data.source.encoding is {encoding!r}. Set it to one such as cp1252 or gbk.") from None


def _check_delimiter(delimiter: object) -> None:
    if delimiter is None:
        return
    if not isinstance(delimiter, str) or len(delimiter) != 1 or delimiter in '"\r\n':
        raise UserError(f"data.source.delimiter is {delimiter!r}. Set it to one character, to tab or to space.")


def _check_column_names(names: Any) -> None:
    if names is None:
        return
    are_strings = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    if not are_strings or not names or len(set(names)) < len(names):
        raise UserError(f"data.source.column_names is {names!r}. Set it to different names, such as [query,pos].")
