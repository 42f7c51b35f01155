"""Sources turn `data.source.path` into a sorted list of inputs."""

import glob
import os
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from ldata.errors import BadRow, UserError, check_choice, check_flag
from ldata.sources import hf_datasets
from ldata.sources.inputs import DatasetInput, Input, Row, RowsInput
from ldata.sources.json_array import JsonArrayInput
from ldata.sources.lines import JSON_SUFFIXES, JsonLinesInput, TextInput, holds_json_array
from ldata.sources.names import split_named, task_and_split

Location = str | os.PathLike[str]
Locations = Location | Iterable[Location] | Iterable[Mapping[str, Any]]

_NOT_A_CORPUS = re.compile(r"readme|licen[cs]e|notice|copying", re.IGNORECASE)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_ENDING = re.compile(r"\.(jsonl?|jsonlines|ndjson|csv|tsv|txt|parquet|arrow|gz|zst)$", re.IGNORECASE)


@dataclass
class Listing:
    inputs: list[Input] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    splits_are_stated: bool = False  # by the user, rather than read from names


@dataclass(frozen=True)
class Source:
    """JSON Lines files, JSON arrays, text files, saved datasets and Hub datasets, told apart by looking at each path.

    Args:
        path: A file, folder, glob or Hub id; a list of them; a mapping from split names to either; or rows in
            memory: a `Dataset`, a `DatasetDict`, or any iterable of dicts, which is read once and kept.
        columns: For each of the recipe's fields that has another name in the data, that name.
        on_bad_row: "error" stops at the first bad row; "skip" drops bad rows and counts them by reason.
        splits_from_names: Whether names such as `train.jsonl` and `nq_dev.jsonl` say which split a file is.
    """

    _reads_json: ClassVar[bool] = True
    _reads_saved: ClassVar[bool] = True
    _reads_text: ClassVar[bool] = True
    _any_name_is_text: ClassVar[bool] = False

    path: Locations | Mapping[str, Locations]
    columns: Mapping[str, str] = field(default_factory=dict)
    on_bad_row: str = "error"
    splits_from_names: bool = True

    def __post_init__(self) -> None:
        check_choice("data.source.on_bad_row", self.on_bad_row, ("error", "skip"))
        check_flag("data.source.splits_from_names", self.splits_from_names)
        if not isinstance(self.columns, Mapping) or not all(isinstance(name, str) for name in self.columns.values()):
            raise UserError(f"data.source.columns is {self.columns!r}. Set data.source.columns.FIELD=COLUMN.")

    def scan(self, *, text_files: bool = False) -> Listing:
        """`text_files` says whether the recipe can use rows that are only a text; to others, such files are strays."""
        if loaded := hf_datasets.given_splits(self.path):
            # Its files say nothing of a filter or a renaming since it was loaded, so its rows are hashed instead.
            inputs: list[Input] = [replace(item, files=()) for item in _dataset_inputs("the dataset", "data", loaded)]
            return Listing(self._name(inputs, [None] * len(inputs)))
        object.__setattr__(self, "path", _kept(self.path))
        if given := _rows_in_memory(self.path):
            inputs = [
                RowsInput(origin=f"the {split or 'given'} rows", full_name="data", files=(), items=rows)
                for split, rows in given.items()
            ]
            return Listing(
                self._name(inputs, [split and _stated_split(split) for split in given]), splits_are_stated=True
            )
        listing, stated = Listing(splits_are_stated=isinstance(self.path, Mapping)), []
        for split, location in self._locations():
            found = list(self._find(location, listing.skipped))
            if not (text_files and self._reads_text):
                listing.skipped += [item.origin for item in found if isinstance(item, TextInput)]
                found = [item for item in found if not isinstance(item, TextInput)]
            if not found:
                raise UserError(
                    f"data.source.path: {location} holds no {self._wanted(text_files)}. Point it at data in that form."
                    + (f" Passed over: {', '.join(listing.skipped[:5])}." if listing.skipped else "")
                )
            listing.inputs += found
            stated += [split] * len(found)
        _refuse_repeats(listing.inputs)
        listing.inputs = self._name(listing.inputs, stated)
        return listing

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

    def _wanted(self, text_files: bool) -> str:
        json = [f"JSON Lines file ({', '.join(JSON_SUFFIXES)})"] * self._reads_json
        return " or ".join(
            json
            + ["text file (.txt, or any under data/source=text)"] * (text_files and self._reads_text)
            + ["saved dataset"] * self._reads_saved
        )

    def _locations(self) -> Iterator[tuple[str | None, str]]:
        by_split: Mapping[Any, Any] = self.path if isinstance(self.path, Mapping) else {None: self.path}
        for word, value in by_split.items() or [(None, None)]:
            split = word and _stated_split(word)
            for location in value if value and isinstance(value, Sequence) and not isinstance(value, str) else [value]:
                if not location or not isinstance(location, str | os.PathLike):
                    raise UserError(f"data.source.path holds {location!r}. Set it to a file, folder, glob or Hub id.")
                yield split, os.fspath(location)

    def _find(self, location: str, skipped: list[str]) -> Iterator[Input]:
        path = Path(location).expanduser()
        if path.is_file() and self._reads_json and (_is_json(path) or not _FILE_ENDING.search(path.name)):
            yield _json_input(path)
        elif path.exists():  # before the glob, so that a name with brackets is taken as it is
            yield from self._walk(path, skipped)
        elif matches := sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207 (the pattern may be absolute)
            # `**` matches a folder as well as the files in it.
            found = {item.origin: item for match in matches for item in self._walk(Path(match), skipped)}
            yield from found.values()
        elif "://" in location:
            raise UserError("data.source.path is a URL, which ldata does not read. Download the data first.")
        elif self._is_hub_id(location):
            yield from _dataset_inputs(location, location, hf_datasets.open_hub(location, None, None))
        else:
            raise UserError(
                f"data.source.path: nothing is at {location} (looked from {Path.cwd()}). Correct the path; "
                "for a Hub dataset without an owner in its id, use data/source=hub."
            )

    def _is_hub_id(self, location: str) -> bool:
        """Whether a path that does not exist is worth a request, rather than plainly a mistyped local one."""
        local = Path(location).parent.exists() or _FILE_ENDING.search(location)
        return self._reads_json and self._reads_saved and bool(_HUB_ID.fullmatch(location)) and not local

    def _walk(self, path: Path, skipped: list[str]) -> Iterator[Input]:
        saved = hf_datasets.is_saved_dataset(path)
        if saved and self._reads_saved:
            yield from _dataset_inputs(str(path), _absolute(path), hf_datasets.open_saved(path))
        elif path.is_dir() and not saved:
            for child in sorted(path.iterdir()):
                if not child.name.startswith("."):
                    yield from self._walk(child, skipped)
        elif path.is_file() and self._reads_json and _is_json(path):
            yield _json_input(path)
        elif path.is_file() and (_is_text(path) or self._any_name_is_text) and not _NOT_A_CORPUS.fullmatch(path.stem):
            name = _absolute(path.with_suffix("") if _is_text(path) else path)
            yield TextInput(origin=str(path), full_name=name, files=(path,), is_stated=self._any_name_is_text)
        else:
            skipped.append(str(path))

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
class JsonLinesSource(Source):
    """Local JSON files only."""

    _reads_saved = _reads_text = False


@dataclass(frozen=True)
class TextSource(Source):
    """Every file as plain text with a row on each line, whatever its name."""

    _reads_json = _reads_saved = False
    _any_name_is_text = True


@dataclass(frozen=True)
class SavedSource(Source):
    """Folders written by `save_to_disk` only."""

    _reads_json = _reads_text = False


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

    def _find(self, location: str, skipped: list[str]) -> Iterator[Input]:
        # `load_dataset` would take local JSON too, but it guesses types and so alters text such as "007".
        path = Path(location)
        if path.is_file() or (path.is_dir() and any(map(_is_json, path.iterdir()))):
            raise UserError(f"data/source=hub needs a Hub id, and {location} is local data. Use data/source=auto.")
        parts = hf_datasets.open_hub(location, self.config, self.revision)
        wanted = [self.splits] if isinstance(self.splits, str) else self.splits or list(parts)
        if unknown := [name for name in wanted if name not in parts]:
            raise UserError(f"data.source.splits: {location} has no {unknown[0]!r}. Choose from: {', '.join(parts)}.")
        yield from _dataset_inputs(location, location, {name: parts[name] for name in wanted})


def _stated_split(word: str) -> str:
    if not (split := split_named(word)):
        raise UserError(f"data.source.path names the split {word!r}. Use train, validation or test.")
    return split


def _is_rows(value: object) -> bool:
    return isinstance(value, Sequence) and bool(value) and isinstance(value[0], Mapping)


def _kept(path: Any) -> Any:
    """With iterators as lists, since a source may be scanned again, or be sent to another process."""
    if isinstance(path, Mapping):
        return {split: _kept(value) for split, value in path.items()}
    return list(path) if isinstance(path, Iterable) and not isinstance(path, Sequence) else path


def _rows_in_memory(path: Any) -> dict[Any, Sequence[Any]] | None:
    by_split = path if isinstance(path, Mapping) else {None: path}
    return dict(by_split) if all(map(_is_rows, by_split.values())) else None


def _is_json(path: Path) -> bool:
    return path.suffix.lower() in JSON_SUFFIXES


def _is_text(path: Path) -> bool:
    return path.suffix.lower() == ".txt"


def _absolute(path: Path) -> str:
    return os.path.abspath(path)  # noqa: PTH100 (`resolve` would rename a task after the target of a link)


def _json_input(path: Path) -> Input:
    name = _absolute(path.with_suffix("") if _is_json(path) else path)
    try:
        is_array = path.suffix.lower() == ".json" and holds_json_array(path)
    except OSError as error:
        raise UserError(f"data.source.path: {path} cannot be read ({error.strerror}). Make it readable.") from error
    return (JsonArrayInput if is_array else JsonLinesInput)(origin=str(path), full_name=name, files=(path,))


def _dataset_inputs(origin: str, name: str, parts: Mapping[str, Any]) -> Iterator[Input]:
    for part, dataset in sorted(parts.items()):
        alone = not part or (len(parts) == 1 and split_named(part))
        yield DatasetInput(
            origin=f"{origin}/{part}" if part else origin,
            full_name=name if alone else f"{name}/{part}",
            files=hf_datasets.files_of(dataset),
            dataset=dataset,
        )


def _refuse_repeats(inputs: Sequence[Input]) -> None:
    seen = set()
    for item in inputs:
        files = tuple(file.resolve() for file in item.files)
        if files and files in seen:
            raise UserError(f"data.source.path reaches {item.origin} twice. List it once.")
        seen.add(files)
