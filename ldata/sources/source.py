"""Sources turn `data.source.path` into a sorted list of inputs."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any

from ldata.common.errors import BadRow, UserError, check_choice, check_flag, check_int, some
from ldata.common.files import cache_folder
from ldata.common.hooks import hook, hooks_of
from ldata.common.split_names import SPLITS
from ldata.sources import hf_datasets
from ldata.sources.columns import ColumnMap, plain_column_name
from ldata.sources.containers import FORMATS, SUFFIXES, Opener
from ldata.sources.derived import SplitOfInput
from ldata.sources.inputs import Input, Row, RowsInput
from ldata.sources.names import split_named, task_and_split
from ldata.sources.reading import Reading
from ldata.sources.storage import Storage
from ldata.sources.streams import COMPRESSED_SUFFIXES

Location = str | os.PathLike[str]
Locations = Location | Iterable[Location] | Iterable[Mapping[str, Any]]

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass
class Listing:
    inputs: list[Input] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    splits_are_stated: bool = False  # by the user, rather than read from names
    is_recalled: bool = False  # from an earlier run, so that its inputs cannot be read


@dataclass(frozen=True)
class Source(Reading):
    """Files, saved datasets and Hub datasets, told apart by looking at each path. `Reading` has further options.

    Args:
        path: A file, folder, glob, URL or Hub id; a list of them; a mapping from split names to either; or rows in
            memory: a `Dataset`, a `DatasetDict`, or any iterable of dicts, which is read once and kept.
        columns: For a field of the recipe, the column that holds it or a path such as "answers.text"; or None, to
            ignore a column of that name.
        on_bad_row: "error" stops at bad rows; "skip" drops them, counts them by reason and lists them in a file.
        splits_from_names: Whether names such as `train.jsonl` and `nq_dev.jsonl` say which split a file is.
        split_column: The column that says which split a row is in.
        format: Reads only that kind of data, also from files whose names do not say so.
        storage_options: For the fsspec file system of a URL.
        retries: How often a failed request to a URL is made again.
        prepared_only: Uses what was last prepared from this path, without looking at it.
    """

    path: Locations | Mapping[str, Locations] = field(repr=False)  # a URL may hold credentials
    columns: Mapping[str, str | None] = field(default_factory=dict)
    on_bad_row: str = "error"
    _: KW_ONLY
    splits_from_names: bool = True
    split_column: str | None = None
    format: str | None = None
    storage_options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    retries: int = 3
    prepared_only: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("data.source.on_bad_row", self.on_bad_row, ("error", "skip"))
        check_flag("data.source.splits_from_names", self.splits_from_names)
        check_choice("data.source.format", self.format, (None, *FORMATS))
        check_int("data.source.retries", self.retries, 0)
        check_flag("data.source.prepared_only", self.prepared_only)
        names = self.columns.values() if isinstance(self.columns, Mapping) else [0]
        if not all(isinstance(name, str | None) for name in names):
            raise UserError(f"data.source.columns is {self.columns!r}. Set data.source.columns.FIELD=COLUMN.")
        if not isinstance(self.storage_options, Mapping):
            raise UserError("data.source.storage_options is no mapping. Set data.source.storage_options.NAME=VALUE.")

    def storage(self, option: str, cache_dir: Location | None) -> Storage:
        return Storage(option, cache_folder(cache_dir), self.storage_options, self.retries)

    def scan(
        self,
        *,
        known: Collection[str] = (),
        text_files: bool = False,
        adapt: Callable[[list[Input]], list[Input]] = list,
        cache_dir: Location | None = None,
        option: str = "data.source.path",
    ) -> Listing:
        """
        Args:
            known: The column names that the recipe reads.
            text_files: Whether the recipe can use rows that are only a text.
            adapt: Replaces the inputs whose rows the recipe cannot read one by one.
        """
        mapped = (
            name for column in self.columns.values() if column for name in (column, re.split(r"[.\[]", column)[0])
        )
        names = frozenset(map(plain_column_name, (*known, *mapped)))
        opener = Opener(self.storage(option, cache_dir), Reading(**self.stated()), self.format, names, text_files)
        by_split = self._by_split()
        listing = Listing(splits_are_stated=bool(by_split[0][0] or self.split_column))
        for split, value in by_split:
            found = _in_memory(value, split, opener) or [
                item
                for location in _locations(value)
                for item in hooks_of(self).inputs_at(location, opener, listing.skipped)
            ]
            listing.inputs += [replace(item, stated_split=split) for item in found]
        _refuse_repeats(listing.inputs)
        listing.inputs = self._name(adapt(self._name(self._by_column(listing.inputs))))
        return listing

    def locations(self) -> list[tuple[str | None, str]]:
        """Each after its stated split. Empty where any rows are in memory."""
        by_split = self._by_split()
        if any(hf_datasets.given_splits(value) or _are_rows(value) for _, value in by_split):
            return []
        return [(split, location) for split, value in by_split for location in _locations(value)]

    def rows_at(
        self, location: str, option: str, known: Collection[str], cache_dir: Location | None, columns: Any = None
    ) -> Iterator[tuple[str, Row]]:
        """The rows of another source, each after its place. Its `columns` are by default mapped like these."""
        other = Source(location, storage_options=self.storage_options, retries=self.retries)
        for item in other.scan(known=known, text_files=True, cache_dir=cache_dir, option=option).inputs:
            for number, row in item.all_rows(ColumnMap(self.columns if columns is None else columns, known)):
                if isinstance(row, BadRow):
                    raise UserError(f"{option}: {item.place(number)}: {row}")
                yield item.place(number), row

    def _by_split(self) -> list[tuple[str | None, Any]]:
        object.__setattr__(self, "path", _kept(self.path))
        stated: Any = self.path if isinstance(self.path, Mapping) and not hf_datasets.given_splits(self.path) else {}
        return [(_stated_split(word), value) for word, value in stated.items()] or [(None, self.path)]

    @hook
    def inputs_at(self, location: str, opener: Opener, skipped: list[str]) -> list[Input]:
        """Returns the inputs at one path, glob, URL or Hub id, and adds the files that it passes over to `skipped`."""
        if (files := opener.storage.find(location)) is None:
            if self.format is None and _is_hub_id(location):
                return list(opener.datasets(location, location, hf_datasets.open_hub(location, None, None)))
            raise UserError(
                f"{opener.storage.option}: nothing is at {location} (looked from {Path.cwd()}). Correct the path; "
                "for a Hub dataset without an owner in its id, use data/source=hub."
            )
        inputs, strays = opener.open(files)
        if not inputs:
            wanted = (
                "saved dataset" if self.format == "saved" else f"{self.format or 'data'} file that this recipe reads"
            )
            raise UserError(
                f"{opener.storage.option}: {location} holds no {wanted}. Point it at data, or say what kind it is with "
                "data.source.format." + (f" Passed over: {some(strays)}." if strays else "")
            )
        skipped += strays
        return inputs

    def _by_column(self, inputs: list[Input]) -> list[Input]:
        if self.split_column is None:
            return inputs
        divided: list[Input] = []
        for item in inputs:
            columns = ColumnMap({"split": self.split_column}, ())
            item.first_row(columns)
            if self.split_column in columns.seen and not item.stated_split:
                divided += [SplitOfInput.of(item, column=self.split_column, stated_split=split) for split in SPLITS]
            else:
                divided.append(item)
        if len(divided) == len(inputs):
            raise UserError(
                f"data.source.split_column: no input has a column {self.split_column!r}. Check its spelling."
            )
        return divided

    def _name(self, inputs: list[Input]) -> list[Input]:
        """Names each input by its path below the folder that all of them share."""
        paths = [Path(item.full_name) for item in inputs]
        parents = {
            anchor: [path.parent for path in paths if path.anchor == anchor] for anchor in {p.anchor for p in paths}
        }
        roots = {anchor: os.path.commonpath(folders) for anchor, folders in parents.items()}  # Hub ids have no anchor
        # An input that comes alone is simply the data, whatever it is called.
        by_name = self.splits_from_names and len(inputs) > 1
        named = []
        for item, path in zip(inputs, paths, strict=True):
            name = path.relative_to(roots[path.anchor]).as_posix()
            task, split = task_and_split(name) if by_name or item.stated_split else (name, None)
            named.append(replace(item, task=task or "data", split=item.stated_split or split))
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

    @hook
    def inputs_at(self, location: str, opener: Opener, skipped: list[str]) -> list[Input]:
        # `load_dataset` would take local text files too, but it guesses types and so alters text such as "007".
        path = Path(location)
        if path.is_file() or (
            path.is_dir() and any(SUFFIXES.get(file.suffix) in ("json", "csv") for file in path.iterdir())
        ):
            raise UserError(f"data/source=hub needs a Hub id, and {location} is local data. Use data/source=auto.")
        parts = hf_datasets.open_hub(location, self.config, self.revision)
        wanted = [self.splits] if isinstance(self.splits, str) else self.splits or list(parts)
        if unknown := [name for name in wanted if name not in parts]:
            raise UserError(f"data.source.splits: {location} has no {unknown[0]!r}. Choose from: {', '.join(parts)}.")
        return list(opener.datasets(location, location, {name: parts[name] for name in wanted}))


def _stated_split(word: str) -> str:
    if not (split := split_named(word)):
        raise UserError(f"data.source.path names the split {word!r}. Use train, validation or test.")
    return split


def _kept(path: Any) -> Any:
    """With iterators as lists, since a source may be scanned again, or be sent to another process."""
    if hf_datasets.given_splits(path):
        return path
    if hasattr(path, "iterrows"):  # pandas' DataFrame, which iterates over its column names
        return path.to_dict("records")
    if isinstance(path, Mapping):
        return {split: _kept(value) for split, value in path.items()}
    return list(path) if isinstance(path, Iterable) and not isinstance(path, Sequence) else path


def _in_memory(value: Any, split: str | None, opener: Opener) -> list[Input]:
    if loaded := hf_datasets.given_splits(value):
        # Its files say nothing of a filter or a renaming since it was loaded, so its rows are hashed instead.
        return [replace(item, files=()) for item in opener.datasets(f"the {split or 'given'} dataset", "data", loaded)]
    if _are_rows(value):
        return [RowsInput(origin=f"the {split or 'given'} rows", full_name="data", files=(), items=value)]
    return []


def _are_rows(value: Any) -> bool:
    return isinstance(value, Sequence) and bool(value) and isinstance(value[0], Mapping)


def _locations(value: Any) -> Iterator[str]:
    for location in value if value and isinstance(value, Sequence) and not isinstance(value, str) else [value]:
        if not location or not isinstance(location, str | os.PathLike):
            raise UserError(f"data.source.path holds {location!r}. Set it to a file, folder, glob, URL or Hub id.")
        yield os.fspath(location)


def _is_hub_id(location: str) -> bool:
    """Whether a path that does not exist is worth a request, rather than plainly a mistyped local one."""
    is_local = Path(location).parent.exists() or Path(location).suffix.lower() in (*SUFFIXES, *COMPRESSED_SUFFIXES)
    return bool(_HUB_ID.fullmatch(location)) and not is_local


def _refuse_repeats(inputs: Sequence[Input]) -> None:
    seen: set[Path] = set()
    for item in inputs:
        files = {file.resolve() for file in item.files}
        if files & seen:
            raise UserError(f"data.source.path reaches {item.origin} twice. List it once.")
        seen |= files
