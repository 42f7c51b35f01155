"""The entries of `data.source.files`: options for reading that hold for some files only."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any

from ldata.common.errors import UserError
from ldata.sources.reading import Reading


@dataclass(frozen=True)
class FileOptions:
    """Finds the options of each file during one scan of a source.

    Attributes:
        entries: Options by a key, which is a part of a file's name or the name of its folder.
        used: The keys that have matched a file so far.
    """

    entries: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)

    def of(self, path: PurePosixPath) -> dict[str, Any]:
        """Returns the options of all entries that match a file. A later entry overrides an earlier one."""
        options: dict[str, Any] = {}
        for key, entry in self.entries.items():
            if fnmatchcase(path.name, f"*{key}*") or fnmatchcase(path.parent.name, str(key)):
                options |= entry
                self.used.add(key)
        return options

    def check_all_used(self) -> None:
        """Raises `UserError` if an entry has matched no file."""
        for key in self.entries:
            if key not in self.used:
                raise UserError(f"data.source.files.{key} matches no file. Use a part of a file's name, or a folder's.")


def check_entries(entries: Any, formats: tuple[str, ...]) -> None:
    """Raises `UserError` unless each entry holds valid options for reading."""
    allowed = ["format", *(option.name for option in fields(Reading))]
    if not isinstance(entries, Mapping):
        raise UserError(f"data.source.files is {entries!r}. Set data.source.files.NAME.OPTION=VALUE.")
    for key, entry in entries.items():
        if not isinstance(entry, Mapping) or not set(entry) <= set(allowed):
            raise UserError(
                f"data.source.files.{key} is {entry!r}. Give it any of {', '.join(allowed)}; and on the command line, "
                "a name without dots."
            )
        if entry.get("format") not in (None, *formats):
            raise UserError(f"data.source.files.{key}.format is {entry['format']!r}. Choose from {', '.join(formats)}.")
        try:
            Reading(**{name: value for name, value in entry.items() if name != "format"})
        except UserError as error:
            raise UserError(str(error).replace("data.source.", f"data.source.files.{key}.")) from None
