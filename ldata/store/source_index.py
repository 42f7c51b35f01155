"""What a source was last found to hold. Its store then reopens without reading it, and even without it."""

import contextlib
import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from ldata.common.errors import UserError, recorded_warnings, some, warn
from ldata.common.files import digest_of, is_settled, state_of, write_json
from ldata.sources.inputs import Advance, Input, NumberedRows, Part
from ldata.sources.source import Listing, Source
from ldata.sources.storage import File
from ldata.store.derived_cache import RULES_VERSION
from ldata.store.manifest import STORE_FORMAT, decode

_NO_PART_OF_A_LISTING = ("path", "on_bad_row", "storage_options", "retries", "prepared_only")


@dataclass(frozen=True, kw_only=True)
class IndexedInput(Input):
    """All that is said about an input, without its rows. Its `files` only say whether it had any."""

    known_digest: str
    known_description: str
    known_unit: str
    known_origins: Sequence[str]

    @property
    def description(self) -> str:
        return self.known_description

    @property
    def row_unit(self) -> str:
        return self.known_unit

    @property
    def row_origins(self) -> Sequence[str]:
        return self.known_origins

    def digest(self, memo_dir: Path) -> str:
        return self.known_digest

    def rows(self, part: Part, advance: Advance) -> NumberedRows:
        raise UserError(f"The rows of {self.origin} are needed, and only its prepared form is here. Put it back.")


class _Record(msgspec.Struct, kw_only=True):
    format: int = STORE_FORMAT
    locations: list[str]
    state: str | None  # of its files; None where that would not show a change
    inputs: list[dict[str, Any]]
    skipped: list[str]
    splits_are_stated: bool
    warnings: list[str]


class SourceIndex:
    """
    Args:
        settings: JSON values for the options that decide the listing, beside the source's own.
        known: The column names that the recipe reads.
    """

    def __init__(self, source: Source, cache_dir: Path, settings: Any, known: Collection[str]) -> None:
        self._source = source
        self._known = sorted(known)
        self._cache_dir = cache_dir
        self._storage = source.storage("data.source.path", cache_dir)
        self._locations = source.locations()
        self._places = [self._storage.absolute(location) for _, location in self._locations]
        self._warnings: list[str] = []
        # Without defaults, so that a new option does not change the key.
        options = {
            each.name: value
            for each in fields(source)
            if each.name not in _NO_PART_OF_A_LISTING
            and (value := getattr(source, each.name)) not in (each.default, {})
        }
        key = [type(source).__name__, options, [split for split, _ in self._locations], self._places, settings]
        self._path = cache_dir / "sources" / f"{digest_of(json.dumps(key, default=repr, sort_keys=True))}.json"

    def listing(self) -> Listing | None:
        """None where the source must be scanned."""
        if (record := self._record) is None:
            self._refuse_if_no_scan_can_help()
            return None
        is_unchanged = not self._source.prepared_only and record.state and record.state == self._state
        if not (is_unchanged or self._source.prepared_only or self._is_gone()):
            return None
        for message in record.warnings:
            warn(message)
        inputs: list[Input] = [IndexedInput(**entry) for entry in record.inputs]
        return Listing(inputs, record.skipped, record.splits_are_stated, is_recalled=True)

    @contextlib.contextmanager
    def scanning(self) -> Iterator[None]:
        _ = self._state  # before the files are read, so that a change meanwhile shows next time
        with recorded_warnings() as self._warnings:
            yield

    def warn_if_gone(self) -> None:
        if not self._source.prepared_only and self._is_gone():
            warn(f"No file is at {some(self._places)} any more, so the data that was prepared from it is used.")

    def check_source_is_there(self) -> None:
        """For a store that lacks what the recalled listing names."""
        if self._source.prepared_only or self._is_gone():
            raise UserError(
                f"The data of {some(self._places)} is not prepared with this tokenizer and these options in "
                f"{self._cache_dir}, or is damaged there. Use those that it was prepared with, or put the source "
                "in place and leave data.source.prepared_only off."
            )

    def keep(self, listing: Listing, digests: Sequence[str]) -> None:
        if not self._locations:
            return
        record = _Record(
            locations=self._places,
            state=self._state,
            inputs=list(map(_entry, listing.inputs, digests)),
            skipped=listing.skipped,
            splits_are_stated=listing.splits_are_stated,
            warnings=self._warnings,
        )
        if record != self._record:
            with contextlib.suppress(OSError):  # a read-only cache costs only the time to scan again
                write_json(self._path, msgspec.to_builtins(record))

    @cached_property
    def _record(self) -> _Record | None:
        with contextlib.suppress(OSError):
            return decode(self._path, _Record) if self._locations else None
        return None

    @cached_property
    def _found(self) -> list[list[File]] | None:
        """The files at each location; None unless all are local paths."""
        if type(self._source) is not Source or any(self._storage.is_remote(each) for _, each in self._locations):
            return None
        return [self._storage.find(location) or [] for _, location in self._locations]

    @cached_property
    def _state(self) -> str | None:
        if not self._found or not all(self._found):
            return None
        files = [file for found in self._found for file in found]
        try:
            stats = [file.path.stat() for file in files]
        except OSError:
            return None
        origins = [file.origin for file in files]
        return digest_of([RULES_VERSION, self._known, origins, state_of(stats)]) if is_settled(stats) else None

    def _is_gone(self) -> bool:
        if self._record is None or self._found is None or any(self._found):
            return False
        return all(Path(entry["full_name"]).anchor for entry in self._record.inputs)  # a Hub id has none

    def _refuse_if_no_scan_can_help(self) -> None:
        is_absent = not self._source.prepared_only and self._found is not None and not any(self._found)
        if not (self._source.prepared_only or (self._locations and is_absent)):
            return
        known = [record.locations for record in records_in(self._cache_dir)]
        if self._places in known:
            raise UserError(
                f"{some(self._places)} was prepared in {self._cache_dir} for another recipe, or with other options for "
                "reading it. Use the same, or put the source in place and leave data.source.prepared_only off."
            )
        if self._source.prepared_only:
            listed = some(list(dict.fromkeys(map(" and ".join, known))))
            raise UserError(
                f"data.source.prepared_only: {self._cache_dir} holds nothing from this data.source.path. Run "
                "ldata.prepare without it first." + f" Prepared so far: {listed}." * bool(known)
            )


def _entry(item: Input, digest: str) -> dict[str, Any]:
    names = ("origin", "full_name", "stated_split", "task", "split")
    return {name: getattr(item, name) for name in names} | {
        "files": [file.name for file in item.files[:1]],
        "known_digest": digest,
        "known_description": item.description,
        "known_unit": item.row_unit,
        "known_origins": list(item.row_origins),
    }


def records_in(cache_dir: Path) -> list[_Record]:
    """Those that this ldata can read."""
    records = []
    for path in sorted(cache_dir.glob("sources/*.json")):
        with contextlib.suppress(UserError, OSError):
            records.append(decode(path, _Record))
    return list(filter(None, records))
