"""Turns `data.source.path` into a sorted list of inputs, each with its task and its split."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any

from ldata.common.errors import BadRow, UserError, check_choice, check_flag, check_int, some, warn
from ldata.common.files import cache_folder
from ldata.common.hooks import hook, hooks_of
from ldata.common.split_names import SPLITS
from ldata.sources import hf_datasets
from ldata.sources.archives import ARCHIVE_SUFFIXES
from ldata.sources.columns import ColumnMap, Mapped, columns_in, plain_column_name
from ldata.sources.containers import FORMATS, SUFFIXES, Opener, ReadsText
from ldata.sources.derived import SplitOfInput
from ldata.sources.file_options import FileOptions, check_entries
from ldata.sources.inputs import Input, Row, RowsInput
from ldata.sources.lines import TextLinesInput
from ldata.sources.names import sounds_held_out, split_named, task_and_split
from ldata.sources.reading import Reading
from ldata.sources.storage import Storage
from ldata.sources.streams import COMPRESSED_SUFFIXES
from ldata.sources.workbooks import SheetInput

Location = str | os.PathLike[str]
Locations = Location | Iterable[Location] | Iterable[Mapping[str, Any]]
"""What a `Source` takes for its path: one location, several, or the rows themselves."""

_FILES_LOOKED_AT = 10
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass
class Listing:
    """What a source holds.

    Attributes:
        inputs: Its inputs, each with its task and its split.
        skipped: The origins of the files that were passed over.
        splits_are_stated: Whether the user has given the splits, which are otherwise read from names.
        is_recalled: Whether it comes from an earlier run, so that its inputs cannot be read.
    """

    inputs: list[Input] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    splits_are_stated: bool = False
    is_recalled: bool = False


@dataclass(frozen=True)
class Source(Reading):
    """Reads files, saved datasets and Hub datasets, which it tells apart by looking at each path.

    `Reading` has the further options, such as `encoding` and `delimiter`.

    Args:
        path: A file, folder, glob, URL or Hub id; a list of them; a mapping from split names to either; or rows in
            memory: a `Dataset`, a `DatasetDict`, or any iterable of dicts, which is read once and kept.
        columns: For a field of the recipe, the column that holds it or a path such as "answers.text"; a list of
            them; or None, to ignore a column of that name.
        on_bad_row: "error" stops at bad rows; "skip" drops them, counts them by reason and lists them in a file.
        splits_from_names: Whether names such as `train.jsonl` and `nq_dev.jsonl` say which split a file is.
        split_column: The column that says which split a row is in.
        format: Reads only that kind of data, also from files whose names do not say so.
        files: By a part of a file's name, or by a folder's name, its own `format` and options of `Reading`.
        storage_options: For the fsspec file system of a URL.
        retries: How often a failed request to a URL is made again.
        prepared_only: Uses what was last prepared from this path, without looking at it.
    """

    path: Locations | Mapping[str, Locations] = field(repr=False)  # a URL may hold credentials
    columns: Mapping[str, Mapped] = field(default_factory=dict)
    on_bad_row: str = "error"
    _: KW_ONLY
    splits_from_names: bool = True
    split_column: str | None = None
    format: str | None = None
    files: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    storage_options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    retries: int = 3
    prepared_only: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("data.source.on_bad_row", self.on_bad_row, ("error", "skip"))
        check_flag("data.source.splits_from_names", self.splits_from_names)
        check_choice("data.source.format", self.format, (None, *FORMATS))
        check_entries(self.files, FORMATS)
        check_int("data.source.retries", self.retries, 0)
        check_flag("data.source.prepared_only", self.prepared_only)
        if not _is_column_map(self.columns):
            raise UserError(f"data.source.columns is {self.columns!r}. Set data.source.columns.FIELD=COLUMN.")
        if not isinstance(self.storage_options, Mapping):
            raise UserError("data.source.storage_options is no mapping. Set data.source.storage_options.NAME=VALUE.")

    def storage(self, option: str, cache_dir: Location | None) -> Storage:
        """Returns a `Storage` with this source's options for URLs. Its messages name the setting `option`."""
        return Storage(option, cache_folder(cache_dir), self.storage_options, self.retries)

    def scan(
        self,
        *,
        known: Collection[str] = (),
        text_files: ReadsText = False,
        adapt: Callable[[list[Input]], list[Input]] = list,
        cache_dir: Location | None = None,
        option: str = "data.source.path",
    ) -> Listing:
        """Finds and fetches what is at `path`, and returns it as inputs, each with its task and its split.

        Args:
            known: The column names that the recipe reads.
            text_files: Whether the recipe can use rows that are only a text: true, false, or "if_no_records".
            adapt: Replaces the inputs whose rows the recipe cannot read one by one.
            cache_dir: The cache that holds downloads.
            option: The setting that gave the path, for messages.
        """
        opener = Opener(
            storage=self.storage(option, cache_dir),
            reading=Reading(**self.stated(), reading_version=self.reading_version),
            stated=self.format,
            known=_wanted_columns(known, self.columns),
            reads_text=text_files,
            file_options=FileOptions(self.files),
        )
        paths_by_split = self._paths_by_split()
        inputs: list[Input] = []
        skipped: list[str] = []
        for split, path in paths_by_split:
            inputs_of_split = _inputs_in_memory(path, split, opener)
            if not inputs_of_split:
                for location in _locations(path):
                    inputs_of_split += hooks_of(self).inputs_at(location, opener, skipped)
            inputs += [replace(item, stated_split=split) for item in inputs_of_split]
        opener.file_options.check_all_used()
        if self.sheet is not None and not any(isinstance(item, SheetInput) for item in inputs):
            raise UserError("data.source.sheet is set, and the source has no workbook. Remove it.")
        _refuse_repeats(inputs)
        _warn_about_lines(inputs)

        if self.split_column is not None:
            inputs = _divide_by_column(inputs, self.split_column)
        # `adapt` gets inputs with tasks and splits. It may merge or drop some, so what it returns is named again.
        inputs = _with_tasks_and_splits(inputs, self.splits_from_names)
        inputs = _with_tasks_and_splits(adapt(inputs), self.splits_from_names)
        splits_are_stated = bool(self.split_column) or any(split for split, _ in paths_by_split)
        if self.splits_from_names and len(inputs) > 1:
            _warn_about_held_out_names(inputs)
        return Listing(inputs, skipped, splits_are_stated)

    def locations(self) -> list[tuple[str | None, str]]:
        """Returns each path, glob, URL or Hub id after its stated split, or nothing if any rows are in memory."""
        paths_by_split = self._paths_by_split()
        if any(hf_datasets.loaded_splits(path) or _are_rows(path) for _, path in paths_by_split):
            return []
        return [(split, location) for split, path in paths_by_split for location in _locations(path)]

    def rows_at(
        self, location: str, option: str, known: Collection[str], cache_dir: Location | None, columns: Any = None
    ) -> Iterator[tuple[str, Row]]:
        """Yields the rows at another location, each after its place. Raises `UserError` at the first bad one.

        Args:
            location: A file, folder, glob, URL or Hub id. It is fetched with this source's options for URLs.
            option: The setting that gave the location, for messages.
            known: The column names that the caller reads.
            cache_dir: The cache that holds downloads.
            columns: The column map for those rows; by default this source's.
        """
        if columns is None:
            columns = self.columns
        other = Source(location, storage_options=self.storage_options, retries=self.retries)
        listing = other.scan(known=known, text_files=True, cache_dir=cache_dir, option=option)
        for item in listing.inputs:
            for number, row in item.all_rows(ColumnMap(columns, known)):
                if isinstance(row, BadRow):
                    raise UserError(f"{option}: {item.place(number)}: {row}")
                yield item.place(number), row

    @hook
    def inputs_at(self, location: str, opener: Opener, skipped: list[str]) -> list[Input]:
        """Returns the inputs at one path, glob, URL or Hub id, and adds the files that it passes over to `skipped`."""
        files = opener.storage.find(location)
        if files is None:
            if self.format is None and _is_hub_id(location):
                return list(opener.datasets(location, location, hf_datasets.open_hub(location, None, None)))
            raise UserError(
                f"{opener.storage.option}: nothing is at {location} (looked from {Path.cwd()}). Correct the path; "
                "for a Hub dataset without an owner in its id, use data/source=hub."
            )
        inputs, strays = opener.open(files)
        if not inputs:
            raise _holds_no_data(opener.storage.option, location, self.format, strays)
        skipped += strays
        return inputs

    def _paths_by_split(self) -> list[tuple[str | None, Any]]:
        """Returns each stated split with its part of `path`, or `[(None, path)]` if no splits are stated."""
        object.__setattr__(self, "path", _without_iterators(self.path))
        if isinstance(self.path, Mapping) and self.path and not hf_datasets.loaded_splits(self.path):
            return [(_stated_split(word), path) for word, path in self.path.items()]
        return [(None, self.path)]


@dataclass(frozen=True)
class HubSource(Source):
    """Reads whatever `datasets.load_dataset` loads.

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
        if _is_local_data(Path(location)):
            raise UserError(f"data/source=hub needs a Hub id, and {location} is local data. Use data/source=auto.")
        splits = [self.splits] if isinstance(self.splits, str) else self.splits or ()
        datasets = hf_datasets.open_hub(location, self.config, self.revision, splits)
        return list(opener.datasets(location, location, datasets))


def _is_column_map(columns: object) -> bool:
    if not isinstance(columns, Mapping):
        return False
    lists = [value if isinstance(value, list | tuple) else [value] for value in columns.values() if value is not None]
    return all(names and all(isinstance(name, str) for name in names) for names in lists)


def _wanted_columns(known: Collection[str], mapped: Mapping[str, Mapped]) -> frozenset[str]:
    """Returns the plain names of all columns that will be read. A path such as "answers.text" adds "answers" too."""
    names = list(known)
    for columns in mapped.values():
        for column in columns_in(columns):
            first_step = re.split(r"[.\[]", column)[0]
            names += [column, first_step]
    return frozenset(map(plain_column_name, names))


def _stated_split(word: str) -> str:
    split = split_named(word)
    if split is None:
        raise UserError(f"data.source.path names the split {word!r}. Use train, validation or test.")
    return split


def _without_iterators(path: Any) -> Any:
    """Returns a `path` with iterators as lists, since a source may be scanned again, or be sent to another process."""
    if hf_datasets.loaded_splits(path):
        return path
    if hasattr(path, "iterrows"):  # pandas' DataFrame, which iterates over its column names
        return path.to_dict("records")
    if isinstance(path, Mapping):
        return {split: _without_iterators(value) for split, value in path.items()}
    if isinstance(path, Iterable) and not isinstance(path, Sequence):
        return list(path)
    return path


def _inputs_in_memory(path: Any, split: str | None, opener: Opener) -> list[Input]:
    """Returns the inputs for a `path` that is a loaded dataset or a list of rows, and none for any other."""
    label = split or "given"
    if datasets := hf_datasets.loaded_splits(path):
        # Its files say nothing of a filter or a renaming since it was loaded, so its rows are hashed instead.
        return [replace(item, files=()) for item in opener.datasets(f"the {label} dataset", "data", datasets)]
    if _are_rows(path):
        return [RowsInput(origin=f"the {label} rows", full_name="data", files=(), items=path)]
    return []


def _are_rows(path: Any) -> bool:
    return isinstance(path, Sequence) and bool(path) and isinstance(path[0], Mapping)


def _locations(path: Any) -> Iterator[str]:
    """Yields the one location, or the list of them, that a `path` is. Raises `UserError` for anything else."""
    is_list = isinstance(path, Sequence) and not isinstance(path, str)
    locations = path if is_list and path else [path]  # so that an empty list is refused below
    for location in locations:
        if not location or not isinstance(location, str | os.PathLike):
            raise UserError(f"data.source.path holds {location!r}. Set it to a file, folder, glob, URL or Hub id.")
        yield os.fspath(location)


def _is_hub_id(location: str) -> bool:
    """Returns whether a path that does not exist is worth a request, rather than plainly a mistyped local one."""
    path = Path(location)
    endings = (*SUFFIXES, *COMPRESSED_SUFFIXES, *ARCHIVE_SUFFIXES)
    looks_local = path.parent.exists() or path.suffix.lower() in endings
    return bool(_HUB_ID.fullmatch(location)) and not looks_local


def _is_local_data(path: Path) -> bool:
    if path.is_file():
        return True
    return path.is_dir() and any(SUFFIXES.get(file.suffix) in ("json", "csv") for file in path.iterdir())


def _holds_no_data(option: str, location: str, stated_format: str | None, strays: list[str]) -> UserError:
    wanted = "saved dataset" if stated_format == "saved" else f"{stated_format or 'data'} file that this recipe reads"
    message = (
        f"{option}: {location} holds no {wanted}. Point it at data, or say what kind it is with data.source.format."
    )
    if strays:
        message += f" Passed over: {some(strays)}."
    return UserError(message)


def _refuse_repeats(inputs: Sequence[Input]) -> None:
    seen: set[tuple[Path, str | None]] = set()
    for item in inputs:
        sheet = item.sheet if isinstance(item, SheetInput) else None
        files = {(file.resolve(), sheet) for file in item.files}
        if files & seen:
            raise UserError(f"data.source.path reaches {item.origin} twice. List it once.")
        seen |= files


def _warn_about_lines(inputs: Sequence[Input]) -> None:
    """Warns once if one of the first files that are read by line has documents of several lines."""
    for item in [item for item in inputs if isinstance(item, TextLinesInput)][:_FILES_LOOKED_AT]:
        if layout := item.other_layout():
            warn(
                f"{item.origin} looks like {layout}, and each of its lines is read as a document. To keep lines "
                "together, set data.source.text_rows=paragraph or file."
            )
            return


def _warn_about_held_out_names(inputs: Sequence[Input]) -> None:
    suspects = [item.origin for item in inputs if not item.split and sounds_held_out(item.task)]
    if suspects and len(suspects) < len(inputs):
        warn(
            f"These files are trained on, although their names sound held out: {some(suspects)}. To hold them out, "
            "state the splits, as in 'data.source.path={train: FILE, validation: FILE, test: [FILE, FILE]}'. If they "
            "are for training, state that, or set data.source.splits_from_names=false."
        )


def _divide_by_column(inputs: list[Input], split_column: str) -> list[Input]:
    """Replaces each input that has the column, and no stated split, with one input for each split."""
    divided: list[Input] = []
    for item in inputs:
        if _has_column(item, split_column) and not item.stated_split:
            divided += [SplitOfInput.of(item, column=split_column, stated_split=split) for split in SPLITS]
        else:
            divided.append(item)
    if len(divided) == len(inputs):
        raise UserError(f"data.source.split_column: no input has a column {split_column!r}. Check its spelling.")
    return divided


def _has_column(item: Input, split_column: str) -> bool:
    column_map = ColumnMap({"split": split_column}, ())
    item.first_row(column_map)  # which fills `seen`
    return split_column in column_map.seen


def _with_tasks_and_splits(inputs: list[Input], splits_from_names: bool) -> list[Input]:
    """Returns the inputs with the task and the split that their relative names give."""
    # An input that comes alone is simply the data, whatever it is called.
    names_tell_splits = splits_from_names and len(inputs) > 1
    named = []
    for item, name in zip(inputs, _relative_names(inputs), strict=True):
        task = name
        split = None
        if names_tell_splits or item.stated_split:
            task, split = task_and_split(name)
        named.append(replace(item, task=task or "data", split=item.stated_split or split))
    return named


def _relative_names(inputs: list[Input]) -> list[str]:
    """Returns each input's path below the folder that all share: /d/nq/dev and /d/fever give "nq/dev" and "fever"."""
    paths = [Path(item.full_name) for item in inputs]
    # Hub ids have no anchor, and so share a root only with one another.
    folders_by_anchor = defaultdict(list)
    for path in paths:
        folders_by_anchor[path.anchor].append(path.parent)
    roots = {anchor: os.path.commonpath(folders) for anchor, folders in folders_by_anchor.items()}
    return [path.relative_to(roots[path.anchor]).as_posix() for path in paths]
