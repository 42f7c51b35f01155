"""Writes and reads a sharded checkpoint, which is a folder.

__RANK_0.distcp, .metadata   the sharded tensors, as `torch.distributed.checkpoint` writes them
rest.pt                      Lightning's checkpoint, with the key of each sharded tensor in its place
ldata.json                   the format's version, and a checksum of every other file
"""

import hashlib
import io
import json
import pickle
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import xxhash
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef

from ldata.common import ranks
from ldata.common.errors import UserError, check_format, first_line
from ldata.common.files import remove_whole, replace_whole, write_json, write_whole
from ldata.modeling.deferred import defer
from ldata.sharding.units import local, own_part

SHARDED_FORMAT = 1
_REST = "rest.pt"
_MANIFEST = "ldata.json"
_METADATA = ".metadata"
_KEY = "ldata sharded tensor "


@dataclass(frozen=True)
class Saving:
    """How one checkpoint is written.

    Attributes:
        keep_as: A new name for the checkpoint that it replaces.
        in_background: Whether training goes on while a sharded one is written.
        when_whole: Is called on the first rank, once the checkpoint has its name.
    """

    keep_as: Path | None = None
    in_background: bool = False
    when_whole: Callable[[], None] | None = None


class ShardWriter:
    """Writes one checkpoint at a time, under a temporary name until all ranks' files are on the disk.

    Args:
        is_on_host: Whether the shards are in the host's memory. A copy would take as much of it again, so the
            optimiser's state is then written from where it is, during the next step's forward and backward passes.
    """

    def __init__(self, *, is_on_host: bool) -> None:
        self._is_on_host = is_on_host
        self._group = dist.new_group(backend="gloo", timeout=ranks.PATIENCE)  # its own, since it is used beside others
        self._thread = ThreadPoolExecutor(1)
        self._unfinished: Future[None] | None = None

    def write(self, checkpoint: dict[str, Any], path: Path, saving: Saving) -> None:
        """Every rank must call it."""
        self.wait()
        draft = path.with_name(f"{path.name}.tmp")
        ranks.from_rank(0, partial(_make_way, path, draft))
        tensors, rest = _taken_apart(checkpoint, copies_weights=saving.in_background and self._is_on_host)
        # Copying ahead would use the GPU of the writing thread, which is the first on every rank.
        writer = dcp.FileSystemWriter(draft, per_thread_copy_ahead=0)
        options: dict[str, Any] = {"storage_writer": writer, "process_group": self._group}
        finish = partial(self._finish, rest, draft, path, saving)
        if not saving.in_background:
            finish(partial(dcp.save, tensors, **options))
        elif self._is_on_host:
            self._unfinished = self._thread.submit(finish, partial(dcp.save, tensors, **options))
        else:
            written: Any = dcp.async_save(tensors, **options)  # which returns once they are copied to the host
            self._unfinished = self._thread.submit(finish, written.result)

    def release_shards(self) -> None:
        """Returns when the optimiser's state may change. It raises the error of a failed write."""
        if self._is_on_host or (self._unfinished and self._unfinished.done()):
            self.wait()

    def wait(self) -> None:
        """Waits until the last checkpoint is whole, and raises what has gone wrong with it."""
        unfinished, self._unfinished = self._unfinished, None
        if unfinished:
            unfinished.result()

    def _finish(self, rest: bytes, draft: Path, path: Path, saving: Saving, write_shards: Callable[[], Any]) -> None:
        try:
            write_shards()
            checksums: list[Any] = [None] * dist.get_world_size()
            own = {file.name: _checksum(file) for file in draft.glob(f"__{dist.get_rank()}_*")}
            dist.all_gather_object(checksums, own, self._group)
            if dist.get_rank() == 0:
                write_whole(draft / _REST, rest)
                files = {name: _checksum(draft / name) for name in (_REST, _METADATA)}
                files |= {name: checksum for of_rank in checksums for name, checksum in of_rank.items()}
                if missing := [name for name in files if not (draft / name).exists()]:
                    raise UserError(
                        f"output_dir: the first rank cannot see {draft / missing[0]}. Put it on a file system that all "
                        "nodes share."
                    )
                write_json(draft / _MANIFEST, {"format": SHARDED_FORMAT, "files": files})
                replace_whole(draft, path, saving.keep_as)
                if saving.when_whole:
                    saving.when_whole()
            dist.all_reduce(torch.zeros(1), group=self._group)  # a barrier that is sure to stay on the host
        except (OSError, dcp.CheckpointException) as error:
            cause = next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error
            if dist.get_rank() == 0:
                remove_whole(draft)
            raise UserError(
                f"output_dir: cannot write a checkpoint to {draft.parent} ({first_line(cause.__context__ or cause)}). "
                "Make room there, and go on from the last one with resume=auto."
            ) from error


def _make_way(path: Path, draft: Path) -> None:
    if path.is_dir() and any(path.iterdir()) and not is_sharded_checkpoint(path):
        raise UserError(f"A checkpoint would replace the folder {path}, which is none. Choose another name.")
    remove_whole(draft)


def _taken_apart(checkpoint: dict[str, Any], *, copies_weights: bool) -> tuple[dict[str, DTensor], bytes]:
    """Returns the sharded tensors by key, and all else as it is now."""
    tensors: dict[str, DTensor] = {}
    keys: dict[StorageWeakRef, str] = {}

    def key_of(tensor: DTensor) -> str:
        # A tied weight comes once for each of its names. Even an empty shard has a storage of its own.
        storage = StorageWeakRef(local(tensor).untyped_storage())
        key = keys.setdefault(storage, f"{_KEY}{len(keys)}")
        tensors[key] = tensor
        return key

    rest = io.BytesIO()
    torch.save(apply_to_collection(checkpoint, DTensor, key_of), rest)
    if copies_weights:
        for key in {key_of(weight) for weight in checkpoint["state_dict"].values() if isinstance(weight, DTensor)}:
            tensors[key] = tensors[key].clone()  # type: ignore[assignment]
    return tensors, rest.getvalue()


def is_sharded_checkpoint(path: Path) -> bool:
    return (path / _REST).exists()


def is_whole_folder(folder: Path) -> bool:
    """Returns whether all files of a sharded checkpoint are there, and agree with their checksums."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        check_format(f"{folder} has", manifest["format"], SHARDED_FORMAT)
        return all(_checksum(folder / name) == checksum for name, checksum in manifest["files"].items())
    except (FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError, KeyError):
        return False


def read_deferred(path: Path) -> Any:
    """Returns a checkpoint of either form as Lightning's, with matrices that are read only when they are used."""
    if not path.is_dir():
        return _file_deferred(path)
    check_format(f"{path} has", json.loads((path / _MANIFEST).read_bytes())["format"], SHARDED_FORMAT)
    reader = _Reader(path)

    def tensor_of(value: str) -> Any:
        if not value.startswith(_KEY):
            return value
        entry: Any = reader.read_metadata().state_dict_metadata[value]
        like = torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
        tensor = defer(lambda: reader.fill(value, torch.empty_like(like, device="cpu")), like)
        vars(tensor)[_KEY] = partial(reader.fill, value)
        return tensor

    return apply_to_collection(torch.load(path / _REST, map_location="cpu", weights_only=True), str, tensor_of)


def sharded_like(weight: DTensor, saved: Tensor) -> DTensor:
    """Returns this rank's part of a tensor of `read_deferred`. Of a folder, it reads no more than that."""
    result: Any = torch.empty_like(weight, dtype=saved.dtype, requires_grad=False)
    if fill := vars(saved).get(_KEY):
        return fill(result)
    local(result).copy_(own_part(weight, saved))
    return result


def _file_deferred(path: Path) -> Any:
    def load() -> Any:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)

    def read(number: int) -> Tensor:
        # The file is mapped anew each time, since the pages of one that stays mapped count as the process's memory.
        tensors: list[Tensor] = []
        apply_to_collection(load(), Tensor, tensors.append)
        return tensors[number]

    count = 0

    def deferred(tensor: Tensor) -> Tensor:
        nonlocal count
        count += 1
        return defer(partial(read, count - 1), tensor) if tensor.ndim > 1 else tensor.clone()

    return apply_to_collection(load(), Tensor, deferred)


class _Reader(dcp.FileSystemReader):
    """Reads single tensors, in one process. It parses the index of them once."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        with (folder / _METADATA).open("rb") as file:
            self._index = _IndexUnpickler(file).load()

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._index

    def fill(self, key: str, tensor: Tensor) -> Tensor:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that it runs in one process
            dcp.load({key: tensor}, storage_reader=self, no_dist=True)
        return tensor


class _IndexUnpickler(pickle.Unpickler):
    """torch's own would run any code that a checkpoint from elsewhere names."""

    def find_class(self, module: str, name: str) -> Any:
        is_of_index = module.startswith("torch.distributed.checkpoint.") and name in (
            *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "TensorStorageMetadata"),
            *("ChunkStorageMetadata", "_MEM_FORMAT_ENCODING", "_StorageInfo"),
        )
        is_of_torch = module == "torch" and (name == "Size" or isinstance(getattr(torch, name, None), torch.dtype))
        is_plain = (module.partition(".")[0], name) in (("pathlib", "PosixPath"), ("torch", "_get_layout"))
        if not (is_of_index or is_of_torch or is_plain):
            raise pickle.UnpicklingError(f"its index names {module}.{name}")
        return super().find_class(module, name)


def _checksum(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, xxhash.xxh3_128).hexdigest()
