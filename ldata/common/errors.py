"""Mistakes that a user can mend, and the checks that name them."""

import math
import traceback
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from ldata.common.urls import redact

# One list for each `recorded_warnings` block that is open.
_recordings: ContextVar[tuple[list[str], ...]] = ContextVar("recordings", default=())
# Within `few_of_a_kind`, the warnings so far by the file and the line that gave them.
_kinds: ContextVar[dict[tuple[str, int | None], list[str]] | None] = ContextVar("kinds", default=None)
_SHOWN_OF_A_KIND = 3


class UserError(ValueError):
    """A mistake in data or settings. The message names the place and the fix; commands exit with status 2."""

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


class BadRow(UserError):
    """Raised by `DataModule.parse` to reject a row. ldata adds the file and line, or skips and counts the row.

    `reason` is the short key under which skipped rows are counted, such as "empty_pos".
    """

    def __init__(self, message: str, reason: str = "bad_row") -> None:
        super().__init__(message)
        self.reason = reason


class UnwantedRow(BadRow):
    """A sound row that is not for training. It is dropped and counted, whatever `on_bad_row` says."""


class DataWarning(UserWarning):
    """The run can go on, but probably not as its user meant."""


def warn(message: str) -> None:
    """Gives a `DataWarning`, with the credentials of any URL in it hidden."""
    if (kinds := _kinds.get()) is not None:
        caller = traceback.extract_stack(limit=2)[0]
        messages_of_kind = kinds.setdefault((caller.filename, caller.lineno), [])
        messages_of_kind.append(message)
        if len(messages_of_kind) > _SHOWN_OF_A_KIND:
            return
    message = redact(message)
    for messages in _recordings.get():
        messages.append(message)
    warnings.warn(message, DataWarning, stacklevel=2)


@contextmanager
def few_of_a_kind() -> Iterator[None]:
    """Lets each call of `warn` in the code give three warnings within the block, and then counts its others in one.

    It is for checks of each task or each file, of which there may be thousands.
    """
    kinds: dict[tuple[str, int | None], list[str]] = {}
    token = _kinds.set(kinds)
    try:
        yield
    finally:
        _kinds.reset(token)
    for messages in kinds.values():
        others = messages[_SHOWN_OF_A_KIND:]
        if len(others) == 1:
            warn(others[0])
        elif others:
            warn(f"{others[-1]} The like holds in {len(others) - 1:,} more cases.")


@contextmanager
def recorded_warnings() -> Iterator[list[str]]:
    """Yields a list that collects the messages of `warn` within the block. The warnings are still given as usual."""
    messages: list[str] = []
    token = _recordings.set((*_recordings.get(), messages))
    try:
        yield messages
    finally:
        _recordings.reset(token)


def check_int(option: str, value: object, minimum: int = 1, *, optional: bool = False) -> None:
    """Raises `UserError` unless an option is a whole number of at least `minimum`, or None if it is `optional`."""
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise UserError(f"{option} is {value!r}. Set it to a whole number of at least {minimum}.")


def check_number(option: str, value: object, low: float = 0, high: float = math.inf) -> None:
    """Raises `UserError` unless an option is a number from `low` to `high`, both included."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise UserError(f"{option} is {value!r}. Set it to a number {bounds}.")


def check_choice(option: str, value: object, choices: Collection[object]) -> None:
    """Raises `UserError` unless an option is one of the choices."""
    if value not in list(choices):
        names = ", ".join("null" if choice is None else str(choice).lower() for choice in choices)
        raise UserError(f"{option} is {value!r}. Set it to one of: {names}.")


def check_flag(option: str, value: object) -> None:
    """Raises `UserError` unless an option is true or false."""
    check_choice(option, value, (True, False))


def check_format(subject: str, version: int, newest: int, other_fix: str = "") -> None:
    """Raises `UserError` for a format version that a later ldata wrote.

    The message starts "SUBJECT format N", and `other_fix` continues its advice, "Upgrade ldata".
    """
    if version > newest:
        raise UserError(f"{subject} format {version}, and this ldata reads up to {newest}. Upgrade ldata{other_fix}.")


def first_line(error: BaseException) -> str:
    """Returns what a library's error says, without the pages of advice that often follow."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def some(items: Sequence[str], most: int = 5) -> str:
    """Returns the first few items as text for a message: `some(["a", "b", "c"], 2)` is "a, b and 1 more"."""
    listed = ", ".join(items[:most])
    if len(items) > most:
        return f"{listed} and {len(items) - most} more"
    return listed
