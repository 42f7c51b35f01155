"""Tells what kind of data each file holds, and opens it as an input."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from ldata.common.errors import UserError
from ldata.sources import hf_datasets
from ldata.sources.arrow import ArrowInput, DatasetInput, ParquetInput
from ldata.sources.columns import plain_column_name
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

FORMATS = ("json", "csv", "text", "parquet", "arrow", "saved")
SUFFIXES = {
    **dict.fromkeys((".jsonl", ".jsonlines", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".txt", ".story"), "text"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather", ".ipc"), "arrow"),
}

_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|notice|copying|changelog|requirements)(\.\w+)?|(dataset_infos?|config)\.json|~\$.*",
    re.IGNORECASE,
)
_JSON_OBJECT = re.compile(rb'\s*\{\s*"[^"]*"\s*:')
_WRAPPER = re.compile(rf'"({"|".join(WRAPPERS)})"\s*:\s*\['.encode())
_SQUAD = (re.compile(rb'"paragraphs"\s*:\s*\[\s*\{'), re.compile(rb'"qas"\s*:\s*\['))


@dataclass(frozen=True)
class Opener:
    """
    Args:
        stated: The one format to read, if the user chose one.
        known: The column names that the recipe reads, as `plain_name` gives them.
        reads_text: Whether the recipe can use rows that are only a text. To others, text files are strays.
    """

    storage: Storage
    reading: Reading
    stated: str | None
    known: frozenset[str]
    reads_text: bool

    def open(self, files: Sequence[File]) -> tuple[list[Input], list[str]]:
        """The inputs among the files, and the origins of the rest. What a name rules out is not fetched."""
        saved = _saved_datasets(files)
        groups: dict[tuple[str, PurePosixPath], list[File]] = defaultdict(list)
        skipped: dict[str, None] = {}
        for file in files:
            folder = (
                next((parent for parent in reversed(file.name.parents) if parent in saved), None) if saved else None
            )
            if folder and self.stated in (None, "saved"):
                groups["saved", folder].append(file)
            elif folder or not (form := self._form(file)):
                skipped[saved[folder].origin if folder else file.origin] = None
            elif form == "text" and (self.reading.text_rows == "file" or _suffix(file) == ".story"):
                groups["files", _stem(file) if split_named(_stem(file).name) else file.name.parent].append(file)
            else:
                groups[form, file.name].append(file)
        self.storage.fetch([file for group in groups.values() for file in group])

        inputs: list[Input] = []
        for (form, name), group in groups.items():
            try:
                if form == "saved":
                    inputs += self.datasets(saved[name].origin, str(name), hf_datasets.open_saved(saved[name].path))
                elif item := self._whole_files(name, group) if form == "files" else self._input(group[0], form):
                    inputs.append(item)
                else:
                    skipped[group[0].origin] = None
            except OSError as error:
                fault = f"{group[0].origin} cannot be read ({error.strerror})"
                raise UserError(f"{self.storage.option}: {fault}. Make it readable, or leave it out.") from error
        return inputs, sorted(skipped)

    def datasets(self, origin: str, name: str, parts: Mapping[str, Any]) -> Iterator[Input]:
        for part, dataset in sorted(parts.items()):
            alone = not part or (len(parts) == 1 and split_named(part))
            yield DatasetInput(
                origin=f"{origin}/{part}" if part else origin,
                full_name=name if alone else f"{name}/{part}",
                files=hf_datasets.files_of(dataset),
                reading=self.reading,
                dataset=dataset,
            )

    def _form(self, file: File) -> str | None:
        """By name; "unknown" for a file that the user named, whose content must then tell."""
        by_name = SUFFIXES.get(_suffix(file))
        if file.is_named:
            form = self.stated or by_name or "unknown"
        elif _ABOUT_THE_DATA.fullmatch(file.name.name):
            return None
        elif self.stated and self.stated != "text" and by_name not in (self.stated, "text"):
            form = self.stated if not _suffix(file) else ""
        else:
            form = self.stated or by_name or ""
        if form == "text" and not self.reads_text:
            return "unknown" if file.is_named and not self.stated else None
        return None if form in ("", "saved") else form

    def _input(self, file: File, form: str) -> Input | None:
        """None for a stray."""
        where: dict[str, Any] = {"origin": file.origin, "full_name": str(_stem(file)), "files": (file.path,)}
        where["reading"] = self.reading
        if form == "unknown":
            form = self._form_by_content(file)
        if form in ("parquet", "arrow"):
            return (ParquetInput if form == "parquet" else ArrowInput)(**where)
        if form == "csv":
            return TableInput(**where, likely_delimiter="," if _suffix(file) == ".csv" else "\t", known=self.known)
        head = TextFile(file.path, file.origin, self.reading).head()
        if form == "text":
            if not self.stated and _JSON_OBJECT.match(head):
                raise UserError(
                    f"{file.origin} looks like JSON Lines. Name it .jsonl, or read it as plain text with "
                    "data/source=text."
                )
            return (TextLinesInput if self.reading.text_rows == "line" else ParagraphsInput)(**where)
        if not file.is_named and _suffix(file) == ".json" and self._is_about_the_data(head):
            return None
        if not _is_document(head, _suffix(file)):
            return JsonLinesInput(**where)
        squad = SquadParagraphsInput if self.reads_text else SquadInput
        return (squad if all(key.search(head) for key in _SQUAD) else JsonDocumentInput)(**where, known=self.known)

    def _form_by_content(self, file: File) -> str:
        with file.path.open("rb") as raw:
            magic = raw.read(6)
        if magic.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
            return "parquet" if magic.startswith(b"PAR1") else "arrow"
        if re.match(rb'\s*(\{\s*["}]|\[\s*[\[{"\]]|\Z)', TextFile(file.path, file.origin, self.reading).head()):
            return "json"
        choices = "csv, or for a corpus data/source=text" if self.reads_text else "csv if it is a table"
        raise UserError(
            f"{file.origin} is not JSON Lines, and its name does not say what else it is. "
            f"Set data.source.format={choices}."
        )

    def _is_about_the_data(self, head: bytes) -> bool:
        """Such as a config or a list of labels: one small JSON value in which the recipe knows no column."""
        value = _parsed(head)
        if isinstance(value, dict):
            holds_rows = any(isinstance(value.get(key), list) for key in WRAPPERS)
            return bool(self.known) and not holds_rows and self.known.isdisjoint(map(plain_column_name, value))
        return isinstance(value, list) and bool(value) and not any(isinstance(item, dict | list) for item in value)

    def _whole_files(self, name: PurePosixPath, files: Sequence[File]) -> Input:
        return WholeFilesInput(
            origin=files[0].origin if len(files) == 1 else files[0].origin.rpartition("/")[0] or ".",
            full_name=str(name),
            files=tuple(file.path for file in files),
            reading=self.reading,
            origins=tuple(file.origin for file in files),
        )


def _uncompressed(file: File) -> PurePosixPath:
    return file.name.with_suffix("") if file.name.suffix.lower() in COMPRESSED_SUFFIXES else file.name


def _suffix(file: File) -> str:
    return _uncompressed(file).suffix.lower()


def _stem(file: File) -> PurePosixPath:
    return _uncompressed(file).with_suffix("") if _suffix(file) in SUFFIXES else _uncompressed(file)


def _saved_datasets(files: Sequence[File]) -> dict[PurePosixPath, File]:
    """The folders that `save_to_disk` wrote."""
    names = {file.name for file in files}
    return {
        file.name.parent: File(file.origin.rpartition("/")[0] or ".", file.name.parent, file.path.parent)
        for file in files
        if file.name.name == "dataset_dict.json"
        or (file.name.name == "state.json" and file.name.with_name("dataset_info.json") in names)
    }


def _is_document(head: bytes, suffix: str) -> bool:
    """Rather than JSON Lines, whose first line may itself be broken."""
    first, second, *_ = [*filter(bytes.strip, head.split(b"\n", 64)), b"", b""]
    first = first.strip()
    if first.startswith(b"["):
        is_one_of_many = second.strip() or (suffix != ".json" and first.startswith(b'["'))
        return not (is_one_of_many and _parsed(first) is not None)
    if first == b"{":
        return True
    if not first.startswith(b"{"):
        return False
    if not second:
        return suffix == ".json" or bool(_WRAPPER.search(first))
    return suffix == ".json" and not second.startswith(b"{") and _parsed(first) is None


def _parsed(content: bytes) -> Any:
    try:
        return parse_json(content)
    except (ValueError, RecursionError):
        return None
