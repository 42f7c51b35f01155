"""Prepares the inputs that a store does not hold yet."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import xxhash
from filelock import FileLock
from tqdm import tqdm

from ldata.errors import BadRow, UserError
from ldata.ragged import Ragged
from ldata.sources.inputs import Advance, Input, Row
from ldata.sources.source import Source
from ldata.store.files import digest_of, write_json
from ldata.store.manifest import Dropped, Manifest, read_manifest, shard_folder
from ldata.store.shards import Column, ShardWriter
from ldata.store.store import KEY, LINE, Store
from ldata.store.texts import SharedTexts, TextWriter
from ldata.text.tokenizer import Tokenizer

_CHUNK_BYTES = 2 << 20  # of input for each call to `encode`
_NAMED_COLUMNS = 1000  # beyond that, keys are data rather than column names


class Recipe(Protocol):
    source: Source
    tokenizer: Tokenizer

    def parse(self, row: Row) -> Any: ...
    def split_key(self, record: Any) -> str: ...
    def encode(self, records: Sequence[Any]) -> Mapping[str, Any]: ...


def open_store(cache_dir: Path, encoding: Mapping[str, Any], inputs: Sequence[Input], recipe: Recipe) -> Store:
    """The store for `encoding`, which must describe everything but the inputs that decides what is stored."""
    folder = cache_dir / "stores" / digest_of(encoding)
    try:
        digests = [item.digest(cache_dir / "digests") for item in inputs]
        manifests = _read_manifests(folder, digests)
        if not manifests.keys() >= set(digests):
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / "build.lock"):
                write_json(folder / "encoding.json", encoding)
                manifests = _read_manifests(folder, digests)  # another job may have done the work meanwhile
                missing = {
                    digest: item for digest, item in zip(digests, inputs, strict=True) if digest not in manifests
                }
                _prepare(cache_dir, folder, missing, manifests, recipe)
    except OSError as error:
        raise UserError(
            f"Cannot prepare the data: {error}. Check that the inputs are readable, and that data.cache_dir "
            f"({cache_dir}) is a writable folder with room to spare."
        ) from error
    recipe.source.check_columns({name for manifest in manifests.values() for name in manifest.columns})
    return Store(folder, inputs, [manifests[digest] for digest in digests])


def _read_manifests(folder: Path, digests: Sequence[str]) -> dict[str, Manifest]:
    return {digest: manifest for digest in digests if (manifest := read_manifest(folder, digest))}


def _prepare(
    cache_dir: Path, folder: Path, missing: Mapping[str, Input], manifests: dict[str, Manifest], recipe: Recipe
) -> None:
    if not missing:
        return
    known_texts = (shard for manifest in manifests.values() for shard in manifest.text_shards)
    texts = TextWriter(shard_folder(folder), recipe.tokenizer, known_texts)
    total = sum(item.size for item in missing.values())
    with tqdm(desc="Preparing", total=total, unit="B", unit_scale=True) as bar:
        for digest, item in missing.items():
            manifest = _InputWriter(item, recipe, texts, bar.update).write(shard_folder(folder), digest)
            if item.digest(cache_dir / "digests") != digest:
                raise UserError(f"{item.origin} changed while it was being read. Run again once it is complete.")
            manifest.write(folder)
            manifests[digest] = manifest


class _InputWriter:
    """Parses, encodes and writes one input, holding no more than a shard of it in memory."""

    def __init__(self, item: Input, recipe: Recipe, texts: TextWriter, advance: Advance) -> None:
        self._input = item
        self._recipe = recipe
        self._texts = texts
        self._advance = advance
        self._pending_bytes = 0
        self._rows_read = 0
        self._dropped: dict[str, Dropped] = {}
        self._text_columns: set[str] = set()
        self._columns: set[str] = set()

    def write(self, folder: Path, digest: str) -> Manifest:
        writer, shards = ShardWriter(folder), []
        for chunk in self._chunks():
            writer.add(self._encode(chunk))
            if writer.is_full:
                shards.append(writer.flush())
        if writer.rows:
            shards.append(writer.flush())
        return Manifest(
            digest=digest,
            rows_read=self._rows_read,
            dropped=self._dropped,
            columns=sorted(self._columns),
            shards=shards,
            text_shards=self._texts.finish_input(),
            text_columns=sorted(self._text_columns),
        )

    def _chunks(self) -> Iterator[dict[int, Any]]:
        """Records by line number."""
        source, chunk = self._recipe.source, {}
        for number, row in self._input.rows(self._count_bytes):
            self._rows_read += 1
            try:
                if isinstance(row, BadRow):
                    raise row
                self._columns |= (
                    row.keys() & source.columns.values() if len(self._columns) > _NAMED_COLUMNS else row.keys()
                )
                chunk[number] = self._recipe.parse(source.rename(row))
            except BadRow as fault:
                if source.on_bad_row == "error":
                    raise UserError(
                        f"{self._input.place(number)}: {source.explain(fault)} "
                        "To drop and count such rows instead, set data.source.on_bad_row=skip."
                    ) from None
                self._dropped.setdefault(fault.reason, Dropped(0, number)).count += 1
            except Exception as error:
                error.add_note(f"while parsing {self._input.place(number)}")
                raise
            if chunk and self._pending_bytes >= _CHUNK_BYTES:
                yield chunk
                chunk, self._pending_bytes = {}, 0
        if chunk:
            yield chunk

    def _count_bytes(self, count: int) -> None:
        self._pending_bytes += count
        self._advance(count)

    def _encode(self, chunk: Mapping[int, Any]) -> dict[str, Column]:
        records = list(chunk.values())
        keys = [xxhash.xxh3_64_intdigest(self._recipe.split_key(record).encode()) for record in records]
        columns: dict[str, Column] = {KEY: np.array(keys, np.uint64), LINE: np.array(list(chunk), np.int64)}
        for name, values in self._recipe.encode(records).items():
            columns[name] = self._column(name, values)
            if len(columns[name]) != len(records):
                raise UserError(
                    f"{type(self._recipe).__name__}.encode gave {len(columns[name])} values of {name!r} for "
                    f"{len(records)} records. Return one for each, and reject rows by raising BadRow in parse."
                )
        return columns

    def _column(self, name: str, values: Any) -> Column:
        if isinstance(values, SharedTexts):
            self._text_columns.add(name)
            return self._texts.add(values)
        if isinstance(values, Ragged):
            return values
        if len(values) and isinstance(values[0], str):
            return np.array(values, object)
        if len(values) and np.ndim(values[0]):
            flat = [item for row in values for item in row]
            return Ragged.from_lengths(np.array(flat, None if flat else np.int64), [len(row) for row in values])
        return np.asarray(values)
