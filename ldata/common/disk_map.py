"""A mapping that may outgrow memory."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from ldata.common.ragged import blocks
from ldata.common.spilling import no_room_error

Value = str | bytes | int | float

_CACHE_KIB = 64 << 10
_KEYS_AT_ONCE = 900  # some builds of SQLite take no more than 999 parameters


class DiskMap:
    """Maps each key to its values, in the order in which they were added. All are strings, bytes or numbers.

    It is a temporary SQLite database, which takes up to 64 MB of memory. The rest goes to a file in `$TMPDIR`, which
    ends with the map or with the process. Use it in a `with` block, and in the process that made it.
    """

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.executescript(
            f"""
            PRAGMA journal_mode = OFF;
            PRAGMA cache_size = -{_CACHE_KIB};
            CREATE TABLE entries (key, value);
            CREATE INDEX by_key ON entries (key);
            """
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __contains__(self, key: Value) -> bool:
        return self.first(key) is not None

    def add(self, entries: Iterable[tuple[Value, Value]]) -> None:
        """Adds (key, value) pairs."""
        with _disk_errors():
            self._database.executemany("INSERT INTO entries VALUES (?, ?)", entries)

    def first(self, key: Value) -> Any:
        """Returns the first value of a key, or None if it has none."""
        rows = self._select("SELECT value FROM entries WHERE key = ? ORDER BY rowid LIMIT 1", [key])
        return rows[0][0] if rows else None

    def all(self, key: Value) -> list[Any]:
        """Returns the values of a key."""
        return [value for (value,) in self._select("SELECT value FROM entries WHERE key = ? ORDER BY rowid", [key])]

    def look_up(self, keys: Sequence[Value]) -> dict[Any, Any]:
        """Returns a value for each of the keys that has any. It is faster than `first` for each."""
        found: dict[Any, Any] = {}
        for block in blocks(len(keys), _KEYS_AT_ONCE):
            places = ",".join("?" * len(keys[block]))
            found.update(self._select(f"SELECT key, value FROM entries WHERE key IN ({places})", keys[block]))
        return found

    def close(self) -> None:
        """Frees its memory and its file."""
        self._database.close()

    def _select(self, query: str, parameters: Sequence[Value]) -> list[Any]:
        with _disk_errors():  # reading may push changed pages out of memory
            return self._database.execute(query, parameters).fetchall()


@contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise no_room_error(error) from error
