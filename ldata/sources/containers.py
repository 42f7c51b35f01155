"""Tells what kind of data each file holds, and opens it as an input."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from ldata.errors import UserError
from ldata.sources import hf_datasets
from ldata.sources.inputs import DatasetInput, Input
from ldata.sources.json_array import JsonArrayInput
from ldata.sources.lines import JSON_SUFFIXES, JsonLinesInput, TextInput, holds_json_array
from ldata.sources.names import split_named
from ldata.sources.storage import File, Storage

FORMATS = ("json", "text", "saved")
_BY_SUFFIX = dict.fromkeys(JSON_SUFFIXES, "json") | {".txt": "text"}
_NOT_A_CORPUS = re.compile(r"readme|licen[cs]e|notice|copying", re.IGNORECASE)


def open_files(
    files: Sequence[File], storage: Storage, stated: str | None, *, reads_text: bool
) -> tuple[list[Input], list[str]]:
    """The inputs among the files, and the origins of the rest, which are not fetched."""
    saved = _saved_datasets(files)
    chosen: dict[PurePosixPath, tuple[str, list[File]]] = {}
    skipped: dict[str, None] = {}
    for file in files:
        folder = next((parent for parent in reversed(file.name.parents) if parent in saved), None)
        form = "saved" if folder else _form(file, stated)
        if form and stated in (None, form) and (reads_text or form != "text"):
            chosen.setdefault(folder or file.name, (form, []))[1].append(file)
        else:
            skipped[saved[folder].origin if folder else file.origin] = None
    storage.fetch([file for _, own in chosen.values() for file in own])

    inputs: list[Input] = []
    for name, (form, [file, *_]) in chosen.items():
        if form == "saved":
            inputs += dataset_inputs(saved[name].origin, str(name), hf_datasets.open_saved(saved[name].path))
        else:
            inputs.append(_open(file, form, is_stated=stated is not None))
    return inputs, list(skipped)


def dataset_inputs(origin: str, name: str, parts: Mapping[str, Any]) -> Iterator[Input]:
    for part, dataset in sorted(parts.items()):
        alone = not part or (len(parts) == 1 and split_named(part))
        yield DatasetInput(
            origin=f"{origin}/{part}" if part else origin,
            full_name=name if alone else f"{name}/{part}",
            files=hf_datasets.files_of(dataset),
            dataset=dataset,
        )


def _saved_datasets(files: Sequence[File]) -> dict[PurePosixPath, File]:
    """The folders that `save_to_disk` wrote."""
    names = {file.name for file in files}
    return {
        file.name.parent: File(file.origin.rpartition("/")[0] or ".", file.name.parent, file.path.parent)
        for file in files
        if file.name.name == "dataset_dict.json"
        or (file.name.name == "state.json" and file.name.with_name("dataset_info.json") in names)
    }


def _form(file: File, stated: str | None) -> str | None:
    form = "text" if stated == "text" else _BY_SUFFIX.get(file.name.suffix.lower(), "json" if file.is_named else None)
    return None if form == "text" and _NOT_A_CORPUS.fullmatch(file.name.stem) else form


def _open(file: File, form: str, *, is_stated: bool) -> Input:
    suffix = file.name.suffix.lower()
    name = file.name.with_suffix("") if suffix in _BY_SUFFIX else file.name
    where: dict[str, Any] = {"origin": file.origin, "full_name": str(name), "files": (file.path,)}
    if form == "text":
        return TextInput(**where, is_stated=is_stated)
    try:
        is_array = suffix == ".json" and holds_json_array(file.path)
    except OSError as error:
        raise UserError(
            f"data.source.path: {file.origin} cannot be read ({error.strerror}). Make it readable."
        ) from error
    return (JsonArrayInput if is_array else JsonLinesInput)(**where)
