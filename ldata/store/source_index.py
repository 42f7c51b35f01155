"""Remembers what a source last held, so that its store reopens without reading the source, or even without it."""

import contextlib
import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from ldata.common.cache_layout import source_record, source_records
from ldata.common.errors import UserError, recorded_warnings, some, warn
from ldata.common.files import digest_of, is_settled, state_of, write_json
from ldata.sources.inputs import Advance, Input, NumberedRows, Part
from ldata.sources.source import Listing, Source
from ldata.sources.storage import File
from ldata.store.derived_cache import RULES_VERSION
from ldata.store.manifest import STORE_FORMAT, decode

# The fields of a source that stay out of the key of its record. The path enters it in its absolute form.
_OPTIONS_NOT_IN_KEY = ("path", "on_bad_row", "storage_options", "retries", "prepared_only")
_SCAN_VERSION = 2  # raise it when a scan of the same files would give other inputs, digests or warnings


@dataclass(frozen=True, kw_only=True)
class IndexedInput(Input):
    """An input as its record describes it, without its rows. Its `files` only say whether it had any."""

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
    """A source's listing as it is kept in the cache."""

    format: int = STORE_FORMAT
    locations: list[str]
    state: str | None  # of its files; None where that would not show a change
    inputs: list[dict[str, Any]]
    skipped: list[str]
    splits_are_stated: bool
    warnings: list[str]


class SourceIndex:
    """Keeps the listing of one source in the cache, and says whether it still holds.

    Args:
        source: The source.
        cache_dir: The cache.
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
        splits = [split for split, _ in self._locations]
        key = [type(source).__name__, _stated_options(source), splits, self._places, settings]
        self._path = source_record(cache_dir, digest_of(json.dumps(key, default=repr, sort_keys=True)))

    def listing(self) -> Listing | None:
        """Returns the recorded listing and gives its warnings again, or returns None if the source must be scanned."""
        record = self._record
        if record is None:
            self._refuse_if_no_scan_can_help()
            return None
        if not (self._source.prepared_only or self._is_unchanged(record) or self._is_gone()):
            return None
        for message in record.warnings:
            warn(message)
        return _recalled_listing(record)

    def listing_in_place_of_source(self) -> Listing | None:
        """Returns the recorded listing if there is one, and the source is gone or may not be read. It never warns."""
        if self._record is not None and (self._source.prepared_only or self._is_gone()):
            return _recalled_listing(self._record)
        return None

    @contextlib.contextmanager
    def scanning(self) -> Iterator[None]:
        """Surrounds a scan of the source, and notes the files' state and the scan's warnings for `keep`."""
        _ = self._state  # before the files are read, so that a change meanwhile shows next time
        with recorded_warnings() as messages:
            self._warnings = messages
            yield

    def warn_if_gone(self) -> None:
        """Warns that prepared data stands in for files that are gone, unless `prepared_only` asks for that."""
        if not self._source.prepared_only and self._is_gone():
            warn(f"No file is at {some(self._places)} any more, so the data that was prepared from it is used.")

    def check_source_is_there(self) -> None:
        """Raises `UserError` if the source cannot be read. It is for a store that lacks what the record names."""
        if self._source.prepared_only or self._is_gone():
            raise UserError(
                f"The data of {some(self._places)} is not prepared with this tokenizer and these options in "
                f"{self._cache_dir}, or is damaged there. Use those that it was prepared with, or put the source "
                "in place and leave data.source.prepared_only off."
            )

    def keep(self, listing: Listing, digests: Sequence[str]) -> None:
        """Records a listing with the digest of each input, unless the record is the same already."""
        if not self._locations:
            return
        record = _Record(
            locations=self._places,
            state=self._state,
            inputs=list(map(_indexed_fields, listing.inputs, digests)),
            skipped=listing.skipped,
            splits_are_stated=listing.splits_are_stated,
            warnings=self._warnings,
        )
        if record != self._record:
            with contextlib.suppress(OSError):  # a read-only cache costs only the time to scan again
                write_json(self._path, msgspec.to_builtins(record))

    @cached_property
    def _record(self) -> _Record | None:
        if not self._locations:
            return None
        try:
            return decode(self._path, _Record)
        except OSError:
            return None

    @cached_property
    def _files_by_location(self) -> list[list[File]] | None:
        """The files at each location. It is None for a subclass of `Source`, and if any location is a URL."""
        if type(self._source) is not Source:
            return None
        if any(self._storage.is_remote(location) for _, location in self._locations):
            return None
        return [self._storage.find(location) or [] for _, location in self._locations]

    @cached_property
    def _state(self) -> str | None:
        """A digest that changes whenever the source's files do, or None if there can be no such digest."""
        if not self._files_by_location or not all(self._files_by_location):
            return None
        files = list(chain.from_iterable(self._files_by_location))
        try:
            stats = [file.path.stat() for file in files]
        except OSError:
            return None
        if not is_settled(stats):
            return None
        origins = [file.origin for file in files]
        return digest_of([RULES_VERSION, _SCAN_VERSION, self._known, origins, state_of(stats)])

    def _is_unchanged(self, record: _Record) -> bool:
        return bool(record.state) and record.state == self._state

    def _has_no_files(self) -> bool:
        """Returns whether all locations are local paths, and no file is at any of them."""
        return self._files_by_location is not None and not any(self._files_by_location)

    def _is_gone(self) -> bool:
        """Returns whether the source was recorded as local files, of which none is left."""
        if self._record is None or not self._has_no_files():
            return False
        return all(Path(entry["full_name"]).anchor for entry in self._record.inputs)  # a Hub id has none

    def _refuse_if_no_scan_can_help(self) -> None:
        """Explains why there is no record of a source that may not be read, or has no files to read."""
        if not self._source.prepared_only:
            is_absent = bool(self._locations) and self._has_no_files()
            if not is_absent:
                return
        recorded_places = [record.locations for record in records_in(self._cache_dir)]
        if self._places in recorded_places:
            raise UserError(
                f"{some(self._places)} was prepared in {self._cache_dir} for another recipe, or with other options for "
                "reading it. Use the same, or put the source in place and leave data.source.prepared_only off."
            )
        if self._source.prepared_only:
            message = (
                f"data.source.prepared_only: {self._cache_dir} holds nothing from this data.source.path. Run "
                "ldata.prepare without it first."
            )
            if recorded_places:
                sources = dict.fromkeys(" and ".join(places) for places in recorded_places)
                message += f" Prepared so far: {some(list(sources))}."
            raise UserError(message)


def _recalled_listing(record: _Record) -> Listing:
    inputs: list[Input] = [IndexedInput(**entry) for entry in record.inputs]
    return Listing(inputs, record.skipped, record.splits_are_stated, is_recalled=True)


def _stated_options(source: Source) -> dict[str, Any]:
    """Returns the options that decide a listing. Defaults are left out, so that a new option changes no key."""
    options = {}
    for option in fields(source):
        if option.name in _OPTIONS_NOT_IN_KEY:
            continue
        value = getattr(source, option.name)
        if value not in (option.default, {}):
            options[option.name] = value
    return options


def _indexed_fields(item: Input, digest: str) -> dict[str, Any]:
    """Returns the fields of the `IndexedInput` that stands for an input, as JSON values."""
    return {
        "origin": item.origin,
        "full_name": item.full_name,
        "stated_split": item.stated_split,
        "task": item.task,
        "split": item.split,
        "files": [item.files[0].name] if item.files else [],
        "known_digest": digest,
        "known_description": item.description,
        "known_unit": item.row_unit,
        "known_origins": list(item.row_origins),
    }


def records_in(cache_dir: Path) -> list[_Record]:
    """Returns the records of all sources in a cache, but for those that this ldata cannot read."""
    records = []
    for path in source_records(cache_dir):
        with contextlib.suppress(UserError, OSError):
            if record := decode(path, _Record):
                records.append(record)
    return records
