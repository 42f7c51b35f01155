"""Sources turn `data.source.path` into a sorted list of inputs."""

import os
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any

from ldata.errors import BadRow, UserError, check_choice, check_flag, check_int, some
from ldata.sources import hf_datasets
from ldata.sources.containers import FORMATS, dataset_inputs, open_files
from ldata.sources.inputs import Input, Row, RowsInput
from ldata.sources.lines import JSON_SUFFIXES
from ldata.sources.names import split_named, task_and_split
from ldata.sources.storage import Storage
from ldata.store.files import cache_folder

Location = str | os.PathLike[str]
Locations = Location | Iterable[Location] | Iterable[Mapping[str, Any]]

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_ENDING = re.compile(r"\.(jsonl?|jsonlines|ndjson|csv|tsv|txt|parquet|arrow|gz|zst|bz2|xz)$", re.IGNORECASE)


@dataclass
class Listing:
    inputs: list[Input] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    splits_are_stated: bool = False  # by the user, rather than read from names


@dataclass(frozen=True)
class Source:
    """Files, saved datasets and Hub datasets, told apart by looking at each path.

    Args:
        path: A file, folder, glob, URL or Hub id; a list of them; a mapping from split names to either; or rows in
            memory: a `Dataset`, a `DatasetDict`, or any iterable of dicts, which is read once and kept.
        columns: For each of the recipe's fields that has another name in the data, that name.
        on_bad_row: "error" stops at the first bad row; "skip" drops bad rows and counts them by reason.
        splits_from_names: Whether names such as `train.jsonl` and `nq_dev.jsonl` say which split a file is.
        format: Reads only that kind of data. "text" takes every file for text, whatever its name.
        storage_options: For the fsspec file system of a URL.
        retries: How often a failed request to a URL is made again.
    """

    path: Locations | Mapping[str, Locations] = field(repr=False)  # a URL may hold credentials
    columns: Mapping[str, str] = field(default_factory=dict)
    on_bad_row: str = "error"
    _: KW_ONLY
    splits_from_names: bool = True
    format: str | None = None
    storage_options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    retries: int = 3

    def __post_init__(self) -> None:
        check_choice("data.source.on_bad_row", self.on_bad_row, ("error", "skip"))
        check_flag("data.source.splits_from_names", self.splits_from_names)
        check_choice("data.source.format", self.format, (None, *FORMATS))
        check_int("data.source.retries", self.retries, 0)
        if not isinstance(self.columns, Mapping) or not all(isinstance(name, str) for name in self.columns.values()):
            raise UserError(f"data.source.columns is {self.columns!r}. Set data.source.columns.FIELD=COLUMN.")
        if not isinstance(self.storage_options, Mapping):
            raise UserError("data.source.storage_options is no mapping. Set data.source.storage_options.NAME=VALUE.")

    def storage(self, option: str, cache_dir: Location | None) -> Storage:
        return Storage(option, cache_folder(cache_dir), self.storage_options, self.retries)

    def scan(
        self, *, text_files: bool = False, cache_dir: Location | None = None, option: str = "data.source.path"
    ) -> Listing:
        """`text_files` says whether the recipe can use rows that are only a text; to others, such files are strays."""
        object.__setattr__(self, "path", _kept(self.path))
        is_by_split = isinstance(self.path, Mapping) and not hf_datasets.given_splits(self.path)
        listing, stated = Listing(splits_are_stated=is_by_split), []
        storage = self.storage(option, cache_dir)
        for word, value in (self.path.items() if is_by_split else ()) or [(None, self.path)]:  # type: ignore[union-attr]
            split = word and _stated_split(word)
            found = _in_memory(value, split) or [
                item for location in _locations(value) for item in self._find(location, storage, text_files, listing)
            ]
            listing.inputs += found
            stated += [split] * len(found)
        _refuse_repeats(listing.inputs)
        listing.inputs = self._name(listing.inputs, stated)
        return listing

    def rows_at(self, location: str, option: str, cache_dir: Location | None) -> Iterator[tuple[str, Row]]:
        """The rows of another, small file with the same columns, each after its place."""
        other = Source(location, storage_options=self.storage_options, retries=self.retries)
        for item in other.scan(cache_dir=cache_dir, option=option).inputs:
            for number, row in item.all_rows():
                if isinstance(row, BadRow):
                    raise UserError(f"{option}: {item.place(number)}: {row}")
                yield item.place(number), self.rename(row)

    def rename(self, row: Row) -> Row:
        """The row with the mapped columns under the names of the recipe's fields."""
        if not self.columns:
            return row
        # A row without the mapped column keeps the field's own, so that files of both forms can share a folder.
        others = {name: row[name] for name in row if name not in self.columns or name not in self.columns.values()}
        return others | {name: row[column] for name, column in self.columns.items() if column in row}

    def check_columns(self, found: Container[str]) -> None:
        """A mistyped column of an optional field would otherwise read as that field being absent."""
        for name, column in self.columns.items():
            if column not in found:
                raise UserError(f"data.source.columns.{name}: no row has a column {column!r}. Check its spelling.")

    def explain(self, fault: BadRow) -> str:
        mapped = ", ".join(f"{name} from {column!r}" for name, column in self.columns.items())
        return f"{fault} (data.source.columns reads {mapped}.)" if mapped else str(fault)

    def _find(self, location: str, storage: Storage, text_files: bool, listing: Listing) -> list[Input]:
        if (files := storage.find(location)) is None:
            if self.format is None and _is_hub_id(location):
                return list(dataset_inputs(location, location, hf_datasets.open_hub(location, None, None)))
            raise UserError(
                f"{storage.option}: nothing is at {location} (looked from {Path.cwd()}). Correct the path; "
                "for a Hub dataset without an owner in its id, use data/source=hub."
            )
        inputs, skipped = open_files(files, storage, self.format, reads_text=text_files)
        if not inputs:
            raise UserError(
                f"{storage.option}: {location} holds no {self.format or 'data'} file that this recipe reads. Point it "
                "at data." + (f" Passed over: {some(skipped)}." if skipped else "")
            )
        listing.skipped += skipped
        return inputs

    def _name(self, inputs: list[Input], stated: list[str | None]) -> list[Input]:
        """Names each input by its path below the folder that all of them share."""
        paths = [Path(item.full_name) for item in inputs]
        parents = {
            anchor: [path.parent for path in paths if path.anchor == anchor] for anchor in {p.anchor for p in paths}
        }
        roots = {anchor: os.path.commonpath(folders) for anchor, folders in parents.items()}  # Hub ids have no anchor
        names = [path.relative_to(roots[path.anchor]).as_posix() for path in paths]
        # An input that comes alone is simply the data, whatever it is called.
        by_name = self.splits_from_names and len(inputs) > 1
        named = []
        for item, name, given in zip(inputs, names, stated, strict=True):
            task, split = task_and_split(name) if by_name or given else (name, None)
            named.append(replace(item, task=task or "data", split=given or split))
        return named


@dataclass(frozen=True)
class HubSource(Source):
    """Whatever `datasets.load_dataset` loads.

    Args:
        config: The dataset's configuration (its `name`).
        revision: A branch, tag or commit.
        splits: The dataset's splits to use; by default all.
    """

    config: str | None = None
    revision: str | None = None
    splits: Sequence[str] | str | None = None

    def _find(self, location: str, storage: Storage, text_files: bool, listing: Listing) -> list[Input]:
        # `load_dataset` would take local JSON too, but it guesses types and so alters text such as "007".
        path = Path(location)
        if path.is_file() or (path.is_dir() and any(file.suffix.lower() in JSON_SUFFIXES for file in path.iterdir())):
            raise UserError(f"data/source=hub needs a Hub id, and {location} is local data. Use data/source=auto.")
        parts = hf_datasets.open_hub(location, self.config, self.revision)
        wanted = [self.splits] if isinstance(self.splits, str) else self.splits or list(parts)
        if unknown := [name for name in wanted if name not in parts]:
            raise UserError(f"data.source.splits: {location} has no {unknown[0]!r}. Choose from: {', '.join(parts)}.")
        return list(dataset_inputs(location, location, {name: parts[name] for name in wanted}))


def _stated_split(word: str) -> str:
    if not (split := split_named(word)):
        raise UserError(f"data.source.path names the split {word!r}. Use train, validation or test.")
    return split


def _kept(path: Any) -> Any:
    """With iterators as lists, since a source may be scanned again, or be sent to another process."""
    if hf_datasets.given_splits(path):
        return path
    if isinstance(path, Mapping):
        return {split: _kept(value) for split, value in path.items()}
    return list(path) if isinstance(path, Iterable) and not isinstance(path, Sequence) else path


def _in_memory(value: Any, split: str | None) -> list[Input]:
    if loaded := hf_datasets.given_splits(value):
        # Its files say nothing of a filter or a renaming since it was loaded, so its rows are hashed instead.
        return [replace(item, files=()) for item in dataset_inputs(f"the {split or 'given'} dataset", "data", loaded)]
    if isinstance(value, Sequence) and value and isinstance(value[0], Mapping):
        return [RowsInput(origin=f"the {split or 'given'} rows", full_name="data", files=(), items=value)]
    return []


def _locations(value: Any) -> Iterator[str]:
    for location in value if value and isinstance(value, Sequence) and not isinstance(value, str) else [value]:
        if not location or not isinstance(location, str | os.PathLike):
            raise UserError(f"data.source.path holds {location!r}. Set it to a file, folder, glob, URL or Hub id.")
        yield os.fspath(location)


def _is_hub_id(location: str) -> bool:
    """Whether a path that does not exist is worth a request, rather than plainly a mistyped local one."""
    return bool(_HUB_ID.fullmatch(location)) and not (Path(location).parent.exists() or _FILE_ENDING.search(location))


def _refuse_repeats(inputs: Sequence[Input]) -> None:
    seen = set()
    for item in inputs:
        files = tuple(file.resolve() for file in item.files)
        if files and files in seen:
            raise UserError(f"data.source.path reaches {item.origin} twice. List it once.")
        seen.add(files)
