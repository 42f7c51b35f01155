"""The manifest of a prepared input, or of a part of one. It is written last, so its presence means completeness."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from ldata.common.cache_layout import INPUTS, manifest_path, shard_folder
from ldata.common.errors import check_format
from ldata.common.files import note_use, write_json
from ldata.store.shards import Shard

Form = TypeVar("Form")

STORE_FORMAT = 1
FORMAT_WITH_TAILS = 2  # only for the manifests that need it, so that earlier releases can read all others
BLANK = "blank"  # the reason for dropping a record that is encoded as no row


class _Version(msgspec.Struct):
    format: int


class Dropped(msgspec.Struct):
    """The rows that were dropped for one reason."""

    count: int
    first: int  # the line or row number of the first one
    is_fault: bool = True  # rather than a sound row that gives nothing to train on


class Manifest(msgspec.Struct, kw_only=True):
    """Lists the shards of an input or a part, and counts the rows that were read and dropped."""

    format: int = STORE_FORMAT
    digest: str
    rows_read: int
    dropped: dict[str, Dropped]
    columns: list[str]  # as the input names them
    shards: list[Shard]
    text_shards: list[Shard]
    text_columns: list[str]
    text_starts: list[int] = []  # for each shard, where in `text_shards` its references count from; if empty, 0
    unpacked: int = 0  # how many more rows were read than the input has, through `DataModule.unpack`
    shapes: list[str] = []  # what its rows were taken to be
    rejected: list[str] = []  # the files in `parts/` that list its dropped rows
    doubts: list[str] = []  # that the right columns are read
    shards_with_tails: dict[str, list[str]] = {}  # for a column, the names of the shards in which it has tails

    @staticmethod
    def join(digest: str, parts: Sequence["Manifest"]) -> "Manifest":
        """Returns the manifest of a whole input, given those of its parts in order."""
        whole = Manifest(
            format=max(part.format for part in parts),
            digest=digest,
            rows_read=sum(part.rows_read for part in parts),
            dropped={},
            columns=sorted({name for part in parts for name in part.columns}),
            shards=[shard for part in parts for shard in part.shards],
            text_shards=[],
            text_columns=sorted({name for part in parts for name in part.text_columns}),
            unpacked=sum(part.unpacked for part in parts),
            shapes=sorted({name for part in parts for name in part.shapes}),
            rejected=[name for part in parts for name in part.rejected],
            doubts=parts[0].doubts,
        )
        for part in parts:
            whole.text_starts += [len(whole.text_shards)] * len(part.shards)
            whole.text_shards += part.text_shards
            for column, names in part.shards_with_tails.items():
                whole.shards_with_tails.setdefault(column, []).extend(names)
            for reason, entry in part.dropped.items():
                total = whole.dropped.setdefault(reason, Dropped(0, entry.first, entry.is_fault))
                total.count += entry.count
        return whole

    @property
    def rows(self) -> int:
        """The number of stored rows."""
        return sum(shard.rows for shard in self.shards)

    def serves(self, on_bad_row: str) -> bool:
        """Returns whether a run may use these shards. One that is to stop at faults may not, if any were skipped."""
        if on_bad_row == "skip":
            return True
        return not any(entry.is_fault for entry in self.dropped.values())

    def write(self, store: Path, kind: str = INPUTS) -> None:
        """Writes the manifest into a store, as that of an input or of a part."""
        write_json(manifest_path(store, kind, self.digest), msgspec.to_builtins(self))


def read_manifest(store: Path, digest: str, kind: str = INPUTS) -> Manifest | None:
    """Returns the manifest of that content, or None unless it is prepared and all its shards are whole."""
    path = manifest_path(store, kind, digest)
    manifest = decode(path, Manifest)
    if manifest is None:
        return None
    folder = shard_folder(store)
    if not all(shard.is_whole(folder) for shard in manifest.shards + manifest.text_shards):
        return None
    note_use(path)
    return manifest


def decode(path: Path, form: type[Form]) -> Form | None:
    """Reads a JSON file of the store as `form`, or returns None if it is missing or damaged.

    Raises `UserError` if a later ldata wrote it in a newer format.
    """
    try:
        content = path.read_bytes()
        version = msgspec.json.decode(content, type=_Version).format
        check_format(f"{path} has store", version, FORMAT_WITH_TAILS, ", or set another data.cache_dir")
        return msgspec.json.decode(content, type=form)
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
        return None
