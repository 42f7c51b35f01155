"""The manifest of one prepared input. It is written last, so its presence means that the input is complete."""

from pathlib import Path

import msgspec

from ldata.errors import check_format
from ldata.store.files import write_json
from ldata.store.shards import Shard

STORE_FORMAT = 1


class _Version(msgspec.Struct):
    format: int


class Dropped(msgspec.Struct):
    count: int
    first: int  # the line or row number of the first one


class Manifest(msgspec.Struct, kw_only=True):
    format: int = STORE_FORMAT
    digest: str
    rows_read: int
    dropped: dict[str, Dropped]
    columns: list[str]  # as the input names them
    shards: list[Shard]
    text_shards: list[Shard]
    text_columns: list[str]

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)

    def write(self, store: Path) -> None:
        write_json(_path(store, self.digest), msgspec.to_builtins(self))


def shard_folder(store: Path) -> Path:
    return store / "shards"


def read_manifest(store: Path, digest: str) -> Manifest | None:
    """None unless the input with that content is prepared and all its shards are whole."""
    path = _path(store, digest)
    try:
        content = path.read_bytes()
        version = msgspec.json.decode(content, type=_Version).format
        check_format(f"{path} has store", version, STORE_FORMAT, ", or set another data.cache_dir")
        manifest = msgspec.json.decode(content, type=Manifest)
    except (FileNotFoundError, msgspec.DecodeError):
        return None
    whole = all(shard.is_whole(shard_folder(store)) for shard in manifest.shards + manifest.text_shards)
    return manifest if whole else None


def _path(store: Path, digest: str) -> Path:
    return store / "inputs" / f"{digest}.json"
