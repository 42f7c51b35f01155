"""Tells what kind of data each file holds, and opens it as an input.

A stray is a file that lies among the data and is passed over, such as a README or a config.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any, Literal

from ldata.common.errors import UserError
from ldata.sources import archives, hf_datasets
from ldata.sources.arrow import ArrowInput, DatasetInput, ParquetInput
from ldata.sources.columns import plain_column_name
from ldata.sources.file_options import FileOptions
from ldata.sources.inputs import Input
from ldata.sources.json_documents import WRAPPERS, JsonDocumentInput, SquadInput, SquadParagraphsInput
from ldata.sources.json_rows import parse_json
from ldata.sources.lines import JsonLinesInput, TextLinesInput
from ldata.sources.names import split_named
from ldata.sources.reading import Reading
from ldata.sources.storage import File, Storage
from ldata.sources.streams import COMPRESSED_SUFFIXES, TextFile
from ldata.sources.tables import TableInput
from ldata.sources.text_files import ParagraphsInput, WholeFilesInput
from ldata.sources.workbooks import open_workbook

FORMATS = ("json", "csv", "text", "parquet", "arrow", "workbook", "saved")
SUFFIXES = {
    **dict.fromkeys((".jsonl", ".jsonlines", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".txt", ".story"), "text"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather", ".ipc"), "arrow"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "workbook"),
}

# Two kinds of input beside `FORMATS`.
_UNKNOWN = "unknown"  # a file that the user named, whose content must tell its format
_WHOLE_FILES = "files"  # text files that are one row each

_STRAY_NAME = re.compile(
    r"(readme|licen[cs]e|notice|copying|changelog|requirements)(\.\w+)?|(dataset_infos?|config)\.json|~\$.*",
    re.IGNORECASE,
)
_JSON_OBJECT_START = re.compile(rb'\s*\{\s*"[^"]*"\s*:')
_JSON_START_OR_BLANK = re.compile(rb'\s*(\{\s*["}]|\[\s*[\[{"\]]|\Z)')
_WRAPPED_ARRAY = re.compile(rf'"({"|".join(WRAPPERS)})"\s*:\s*\['.encode())
_SQUAD_KEYS = (re.compile(rb'"paragraphs"\s*:\s*\[\s*\{'), re.compile(rb'"qas"\s*:\s*\['))

ReadsText = bool | Literal["if_no_records"]

# Files that are opened together, under their kind and the path that names them.
_Groups = dict[tuple[str, PurePosixPath], list[File]]


@dataclass(frozen=True)
class Opener:
    """Opens files and datasets as inputs, for one source and one recipe.

    Args:
        storage: Fetches the files.
        reading: The options that every input gets.
        stated: The one format to read, if the user chose one.
        known: The column names that the recipe reads, as `plain_column_name` gives them.
        reads_text: Whether the recipe can use rows that are only a text. To others, text files are strays.
            With "if_no_records", they are strays only beside other data.
        file_options: The options that take the place of `reading` and `stated` for some files.
    """

    storage: Storage
    reading: Reading
    stated: str | None
    known: frozenset[str]
    reads_text: ReadsText
    file_options: FileOptions = field(default_factory=FileOptions)

    def open(self, files: Sequence[File]) -> tuple[list[Input], list[str]]:
        """Returns the inputs among the files, and the origins of the strays. What a name rules out is not fetched.

        An archive in a folder is a stray if there is other data, which has most likely been unpacked from it.
        """
        inputs, strays = self.open_unpacked(self._unpacked(files, named_only=True))
        if not inputs and any(archives.is_archive(file) and not file.is_named for file in files):
            return self.open_unpacked(self._unpacked(files, named_only=False))
        return inputs, strays

    def _unpacked(self, files: Sequence[File], *, named_only: bool) -> list[File]:
        unpacked = []
        for file in files:
            if archives.is_archive(file) and (file.is_named or not named_only):
                unpacked += archives.unpack(file, self.storage, self._reading_of(file))
            else:
                unpacked.append(file)
        return unpacked

    def _reading_of(self, file: File) -> Reading:
        options = self.file_options.of(file.name)
        options.pop("format", None)
        return replace(self.reading, **options) if options else self.reading

    def _format_of(self, file: File) -> str | None:
        return self.file_options.of(file.name).get("format", self.stated)

    def open_unpacked(self, files: Sequence[File]) -> tuple[list[Input], list[str]]:
        """Does the work of `open`, and unpacks no archive."""
        # A file that is given a format of its own is meant, whatever its ending.
        files = [replace(file, is_named=True) if self._format_of(file) != self.stated else file for file in files]
        if self.reads_text == "if_no_records":
            return self._open_records_or_else_text(files)
        saved = _saved_datasets(files)
        groups, strays = self._group_by_name(files, saved)
        self.storage.fetch([file for group in groups.values() for file in group])

        inputs: list[Input] = []
        for (kind, name), group in groups.items():
            try:
                if kind == "saved":
                    folder = saved[name]
                    inputs += self.datasets(folder.origin, str(name), hf_datasets.open_saved(folder.path))
                elif kind == _WHOLE_FILES:
                    inputs.append(self._open_whole_files(name, group))
                elif kind == "workbook":
                    file = group[0]
                    sheets, others = open_workbook(
                        file.path, file.origin, str(_stem(file)), self._reading_of(file), self.known
                    )
                    inputs += sheets
                    strays.update(others if sheets or others else [file.origin])
                elif item := self._open_file(group[0], kind):
                    inputs.append(item)
                else:
                    strays.add(group[0].origin)
            except OSError as error:
                fault = f"{group[0].origin} cannot be read ({error.strerror})"
                raise UserError(f"{self.storage.option}: {fault}. Make it readable, or leave it out.") from error
        return inputs, sorted(strays)

    def datasets(self, origin: str, name: str, parts: Mapping[str, Any]) -> Iterator[Input]:
        """Yields an input for each split of a dataset. `parts` holds them by name, and a lone `Dataset` under ""."""
        for split, dataset in sorted(parts.items()):
            is_whole_dataset = not split or (len(parts) == 1 and split_named(split))
            yield DatasetInput(
                origin=f"{origin}/{split}" if split else origin,
                full_name=name if is_whole_dataset else f"{name}/{split}",
                files=hf_datasets.files_of(dataset),
                reading=self.reading,
                dataset=dataset,
            )

    def _open_records_or_else_text(self, files: Sequence[File]) -> tuple[list[Input], list[str]]:
        as_text = replace(self, reads_text=True)
        if any(self._format_of(file) == "text" for file in files):
            return as_text.open_unpacked(files)
        for file in files:
            if file.is_named and not self._format_of(file) and SUFFIXES.get(_suffix(file)) == "text":
                self.storage.fetch([file])
                if not _JSON_START_OR_BLANK.match(self._head(file)):
                    return as_text.open_unpacked(files)
        inputs, strays = replace(self, reads_text=False).open_unpacked(files)
        return (inputs, strays) if inputs else as_text.open_unpacked(files)

    def _group_by_name(self, files: Sequence[File], saved: Mapping[PurePosixPath, File]) -> tuple[_Groups, set[str]]:
        """Returns the groups of files to open, and the origins of the strays, as far as names tell."""
        groups: _Groups = defaultdict(list)
        strays: set[str] = set()
        for file in files:
            saved_folder = _outermost_saved_folder(file, saved)
            if saved_folder is not None:
                if self.stated in (None, "saved"):
                    groups["saved", saved_folder].append(file)
                else:
                    strays.add(saved[saved_folder].origin)
                continue
            kind = self._kind_by_name(file)
            if kind is None:
                strays.add(file.origin)
            elif kind == "text" and (self._reading_of(file).text_rows == "file" or _suffix(file) == ".story"):
                # The files of a folder make one input, but one that is called after a split stays apart.
                name = _stem(file) if split_named(_stem(file).name) else file.name.parent
                others = groups[_WHOLE_FILES, name]
                if others and self._reading_of(others[0]) != self._reading_of(file):
                    raise UserError(f"data.source.files: {file.origin} is one row of its folder. Name the folder.")
                others.append(file)
            else:
                groups[kind, file.name].append(file)
        return groups, strays

    def _kind_by_name(self, file: File) -> str | None:
        """Returns the format of a file outside any saved dataset, or `_UNKNOWN`, or None for a stray."""
        if file.is_named:
            kind: str | None = self._format_of(file) or SUFFIXES.get(_suffix(file), _UNKNOWN)
        else:
            kind = self._format_in_a_folder(file)
        if kind == "text" and not self.reads_text:
            return _UNKNOWN if file.is_named and not self._format_of(file) else None
        return None if kind == "saved" else kind

    def _format_in_a_folder(self, file: File) -> str | None:
        """Returns the format of a file that a folder or a glob has reached, or None for a stray."""
        if _STRAY_NAME.fullmatch(file.name.name):
            return None
        suffix = _suffix(file)
        if archives.is_archive(file) or (SUFFIXES.get(suffix) == "workbook" and self.reading.reading_version == 1):
            return None
        if not self.stated:
            return SUFFIXES.get(suffix)
        # Any file can be read as text, and a text file or one without a suffix can hold any format.
        if self.stated == "text" or not suffix or SUFFIXES.get(suffix) in (self.stated, "text"):
            return self.stated
        return None

    def _format_by_content(self, file: File) -> str:
        with file.path.open("rb") as raw:
            magic = raw.read(6)
        if magic.startswith(b"PAR1"):
            return "parquet"
        if magic.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
            return "arrow"
        if _JSON_START_OR_BLANK.match(self._head(file)):
            return "json"
        choices = "csv, or for a corpus data/source=text" if self.reads_text else "csv if it is a table"
        raise UserError(
            f"{file.origin} is not JSON Lines, and its name does not say what else it is. "
            f"Set data.source.format={choices}."
        )

    def _open_file(self, file: File, kind: str) -> Input | None:
        """Returns a file as an input, or None if its content shows it to be a stray."""
        if kind == _UNKNOWN:
            kind = self._format_by_content(file)
        if kind == "parquet":
            return ParquetInput(**self._arguments_for(file))
        if kind == "arrow":
            return ArrowInput(**self._arguments_for(file))
        if kind == "csv":
            delimiter = "," if _suffix(file) == ".csv" else "\t"
            return TableInput(**self._arguments_for(file), likely_delimiter=delimiter, known=self.known)
        if kind == "text":
            return self._open_text(file)
        return self._open_json(file)

    def _open_text(self, file: File) -> Input:
        head = self._head(file)
        if not self._format_of(file) and _JSON_OBJECT_START.match(head):
            raise UserError(
                f"{file.origin} looks like JSON Lines. Name it .jsonl, or read it as plain text with data/source=text."
            )
        if self._reading_of(file).text_rows == "line":
            return TextLinesInput(**self._arguments_for(file))
        return ParagraphsInput(**self._arguments_for(file))

    def _open_json(self, file: File) -> Input | None:
        head = self._head(file)
        if not file.is_named and _suffix(file) == ".json" and self._is_stray_json(head):
            return None
        arguments = self._arguments_for(file)
        if not _is_json_document(head, _suffix(file)):
            return JsonLinesInput(**arguments)
        if not all(key.search(head) for key in _SQUAD_KEYS):
            return JsonDocumentInput(**arguments, known=self.known)
        if self.reads_text:
            return SquadParagraphsInput(**arguments, known=self.known)
        return SquadInput(**arguments, known=self.known)

    def _open_whole_files(self, name: PurePosixPath, files: Sequence[File]) -> Input:
        return WholeFilesInput(
            origin=files[0].origin if len(files) == 1 else _origin_of_folder(files[0]),
            full_name=str(name),
            files=tuple(file.path for file in files),
            reading=self._reading_of(files[0]),
            origins=tuple(file.origin for file in files),
        )

    def _is_stray_json(self, head: bytes) -> bool:
        """Returns whether a file is one small JSON value with no column that the recipe knows, such as a config."""
        value = _parse_or_none(head)
        if isinstance(value, dict):
            holds_rows = any(isinstance(value.get(key), list) for key in WRAPPERS)
            if holds_rows or not self.known:
                return False
            return self.known.isdisjoint(map(plain_column_name, value))
        if isinstance(value, list) and value:  # such as a list of labels
            return not any(isinstance(item, dict | list) for item in value)
        return False

    def _head(self, file: File) -> bytes:
        return TextFile(file.path, file.origin, self._reading_of(file)).head()

    def _arguments_for(self, file: File) -> dict[str, Any]:
        return {
            "origin": file.origin,
            "full_name": str(_stem(file)),
            "files": (file.path,),
            "reading": self._reading_of(file),
        }


def _uncompressed_name(file: File) -> PurePosixPath:
    return file.name.with_suffix("") if file.name.suffix.lower() in COMPRESSED_SUFFIXES else file.name


def _suffix(file: File) -> str:
    """Returns the suffix that tells the format: ".jsonl" for /data/nq.JSONL.gz."""
    return _uncompressed_name(file).suffix.lower()


def _stem(file: File) -> PurePosixPath:
    """Returns the path without the suffixes of its format and compression: /data/nq for /data/nq.jsonl.gz."""
    name = _uncompressed_name(file)
    return name.with_suffix("") if _suffix(file) in SUFFIXES else name


def _origin_of_folder(file: File) -> str:
    return file.origin.rpartition("/")[0] or "."


def _saved_datasets(files: Sequence[File]) -> dict[PurePosixPath, File]:
    """Returns the folders that `save_to_disk` wrote, by their names."""
    names = {file.name for file in files}
    folders = {}
    for file in files:
        marks_dataset_dict = file.name.name == "dataset_dict.json"
        marks_dataset = file.name.name == "state.json" and file.name.with_name("dataset_info.json") in names
        if marks_dataset_dict or marks_dataset:
            folders[file.name.parent] = File(_origin_of_folder(file), file.name.parent, file.path.parent)
    return folders


def _outermost_saved_folder(file: File, saved: Mapping[PurePosixPath, File]) -> PurePosixPath | None:
    if not saved:
        return None
    return next((folder for folder in reversed(file.name.parents) if folder in saved), None)


def _is_json_document(head: bytes, suffix: str) -> bool:
    """Returns whether a file is a JSON document rather than JSON Lines, whose first line may itself be broken."""
    lines = [line for line in head.split(b"\n", 64) if line.strip()]
    if not lines:
        return False
    first = lines[0].strip()
    second = lines[1] if len(lines) > 1 else b""  # with its indentation, which a row of JSON Lines does not have

    if first.startswith(b"["):
        may_be_a_row = bool(second) or (suffix != ".json" and first.startswith(b'["'))
        return not may_be_a_row or _parse_or_none(first) is None
    if first == b"{":
        return True
    if not first.startswith(b"{"):
        return False
    if not second:
        return suffix == ".json" or bool(_WRAPPED_ARRAY.search(first))
    return suffix == ".json" and not second.startswith(b"{") and _parse_or_none(first) is None


def _parse_or_none(content: bytes) -> Any:
    try:
        return parse_json(content)
    except (ValueError, RecursionError):
        return None
