"""Folders of `samples.{replica}.jsonl`, in the encoding of openai/summarize-from-feedback."""

import base64
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ldata import Replicas, UserError
from ldata.common import cache_folder, check_format, check_int, first_line, redact_location, warn
from ldata.sources import Storage

SAMPLES_FORMAT = 1
HPARAMS, TASK_HPARAMS = "hparams.json", "task_hparams.json"

_NAME = re.compile(r"samples\.([0-9]+)\.jsonl")
_ARRAY, _BYTES, _TEXT_SUFFIX = "__np_", "__bytes_", "/utf8"
_ITEM = "item"  # the key under which an array or bytes stand in a list


def read_samples(
    folder: str | os.PathLike[str],
    *,
    rank: int | None = None,
    world_size: int | None = None,
    n_shards: int = 1,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Iterator[dict[str, Any]]:
    """One replica's share of the records in a folder or at a URL. Together, replicas get each record once.

    Args:
        rank, world_size: By default the process group's, or else one process.
        n_shards: This many consecutive ranks hold one model, and get the same records.
    """
    replicas = Replicas.of_ranks(rank, world_size, n_shards)
    samples = SampleFolder(folder, Storage("The sample folder", cache_folder(cache_dir), storage_options or {}))
    return (record for _, record in samples.records(replicas.index, replicas.count))


def write_samples(
    folder: str | os.PathLike[str],
    records: Iterable[Mapping[str, Any]],
    *,
    replica: int = 0,
    replicas: int = 1,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Replaces one replica's file, in a folder or at a URL, once all its records are written.

    The first replica also removes the files of any beyond `replicas`, which would repeat records.
    """
    check_int("replica", replica, 0)
    check_int("replicas", replicas, replica + 1)
    writer = SampleWriter(folder, Storage("The sample folder", cache_folder(None), storage_options or {}))
    for record in records:
        writer.add(record)
    writer.publish(replica, replicas)


class SampleFolder:
    def __init__(self, folder: str | os.PathLike[str], storage: Storage) -> None:
        self._location = redact_location(os.fspath(folder))
        found = {file.name.name: file for file in storage.children(os.fspath(folder))}
        numbered = sorted((int(match[1]), name) for name in found if (match := _NAME.fullmatch(name)))
        if not numbered:
            inner = " The folder of a run keeps them in samples/." * ("config.yaml" in found)
            raise UserError(
                f"{storage.option}: {self._location} holds no file named samples.N.jsonl. Give the folder that "
                f"generation wrote them to.{inner}"
            )
        files = [found[name] for _, name in numbered]
        self._files = dict(zip((file.origin for file in files), storage.fetch(files), strict=True))
        self.hparams, self.task_hparams = (
            _read_json(found[name].origin, *storage.fetch([found[name]])) if name in found else {}
            for name in (HPARAMS, TASK_HPARAMS)
        )
        check_format(f"{self._location} has sample", self.hparams.get("ldata_format", 1), SAMPLES_FORMAT)
        if missing := sorted(set(range(numbered[-1][0])[: len(numbered)]) - {number for number, _ in numbered}):
            warn(f"{self._location} has no samples.{missing[0]}.jsonl, so a replica's records may be missing.")

    def records(self, replica: int = 0, replicas: int = 1) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each after its file and line."""
        count = 0
        for origin, path in self._files.items():
            with path.open("rb") as file:
                for number, line in enumerate(file, 1):
                    if line.strip(b"\xef\xbb\xbf \t\r\n"):
                        if count % replicas == replica:
                            yield f"{origin}, line {number}", _decode_line(line, f"{origin}, line {number}")
                        count += 1
        if (written := self.hparams.get("queries_written", count)) != count:
            raise UserError(
                f"{self._location} holds {count} records, and its {HPARAMS} says that {written} were written. "
                f"Generate them again, or remove {HPARAMS} to read them as they are."
            )


class SampleWriter:
    """Collects records in a temporary file, so that the folder never shows a part of them."""

    def __init__(self, folder: str | os.PathLike[str], storage: Storage) -> None:
        self._folder = os.fspath(folder)
        self._storage = storage
        storage.check_writable(self._folder)
        self._draft = tempfile.NamedTemporaryFile()  # noqa: SIM115 (closed by `publish`, or when it is collected)

    def add(self, record: Mapping[str, Any]) -> None:
        self._draft.write(json.dumps(encode_sample(record)).encode() + b"\n")

    def publish(self, replica: int, replicas: int) -> None:
        with self._draft:
            self._draft.flush()
            self._storage.put(Path(self._draft.name), self._folder, f"samples.{replica}.jsonl")
        for file in () if replica else self._storage.children(self._folder):
            if (match := _NAME.fullmatch(file.name.name)) and int(match[1]) >= replicas:
                self._storage.remove(self._folder, file.name.name)

    def finish_folder(self, queries: int, hparams: Mapping[str, Any], task: Mapping[str, Any]) -> None:
        """For one rank to call, once all have published."""
        own = {"ldata_format": SAMPLES_FORMAT, "queries_written": queries}
        for name, value in ((TASK_HPARAMS, task), (HPARAMS, {**own, **hparams})):
            with tempfile.NamedTemporaryFile("w") as draft:
                print(json.dumps(value, indent=2), file=draft, flush=True)
                self._storage.put(Path(draft.name), self._folder, name)


def encode_sample(record: Mapping[str, Any]) -> dict[str, Any]:
    return dict(_encode_item(str(key), value) for key, value in record.items())


def decode_sample(record: Mapping[str, Any]) -> dict[str, Any]:
    return dict(_decode_item(key, value) for key, value in record.items())


def _encode_item(key: str, value: Any) -> tuple[str, Any]:
    if hasattr(value, "detach"):
        value = (value.float() if "bfloat16" in str(value.dtype) else value).detach().cpu().numpy()
    if isinstance(value, np.ndarray):
        if value.dtype.kind not in "biufc":
            return _encode_item(key, value.tolist())
        data = base64.b64encode(value.astype(value.dtype.newbyteorder("<")).tobytes()).decode()
        return _ARRAY + key, {"shape": list(value.shape), "dtype": value.dtype.name, "data": data}
    if isinstance(value, bytes):
        return (key, value.decode()) if key.endswith(_TEXT_SUFFIX) else (_BYTES + key, base64.b64encode(value).decode())
    if isinstance(value, Mapping):
        return key, encode_sample(value)
    if isinstance(value, list | tuple):
        items = (_encode_item(_ITEM, item) for item in value)
        return key, [item if name == _ITEM else {name: item} for name, item in items]
    return key, value.item() if isinstance(value, np.generic) else value


def _decode_item(key: str, value: Any) -> tuple[str, Any]:
    if key.startswith(_ARRAY) and isinstance(value, dict):
        dtype = np.dtype(value["dtype"])
        stored = np.frombuffer(base64.b64decode(value["data"], validate=True), dtype.newbyteorder("<"))
        return key.removeprefix(_ARRAY), stored.astype(dtype).reshape(value["shape"])
    if key.startswith(_BYTES):
        return key.removeprefix(_BYTES), base64.b64decode(value, validate=True)
    if isinstance(value, str) and key.endswith(_TEXT_SUFFIX):
        return key, value.encode()
    if isinstance(value, dict):
        return key, decode_sample(value)
    if isinstance(value, list):
        return key, [
            _decode_item(*(next(iter(item.items())) if _is_wrapped(item) else ("", item)))[1] for item in value
        ]
    return key, value


def _is_wrapped(item: Any) -> bool:
    return isinstance(item, dict) and list(item) in ([_ARRAY + _ITEM], [_BYTES + _ITEM])


def _decode_line(line: bytes, place: str) -> dict[str, Any]:
    try:
        return decode_sample(json.loads(line))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UserError(f"{place} is no sample record ({first_line(error)}). Remove it, or generate again.") from None


def _read_json(origin: str, path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{origin} is no JSON object ({first_line(error)}). Repair or remove it.") from None
