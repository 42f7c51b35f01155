"""A store that holds no rows, but only results that are worked out from some inputs."""

import contextlib
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ldata.common import cache_layout
from ldata.common.files import digest_of, remove_old_drafts, write_json
from ldata.sources.inputs import Input
from ldata.store.derived_cache import DerivedCache


class ResultStore:
    """A folder among the stores, which `ldata.stores` lists, checks and removes like any other.

    Its key covers the content of the inputs, and also their places, since the warnings that are kept name those.

    Example:
        store = ResultStore(cache_dir, "word counts", inputs, {"lower case": True, "version": 1})
        counts = store.open().get("counts", count_words)

    Args:
        purpose: What `ldata.stores` calls it.
        settings: JSON values for all but the inputs that the results depend on.

    Attributes:
        folder: Where it is once it has been opened.
    """

    def __init__(self, cache_dir: Path, purpose: str, inputs: Sequence[Input], settings: Mapping[str, Any]) -> None:
        self._memo_dir = cache_layout.digest_folder(cache_dir)
        self._inputs = [(item, item.digest(self._memo_dir)) for item in inputs]
        described = [[item.origin, item.task, item.split, digest] for item, digest in self._inputs]
        self._encoding = {"recipe": purpose, "inputs": described, **settings}
        self.folder = cache_layout.store_folder(cache_dir, digest_of(self._encoding))

    def open(self) -> DerivedCache:
        """Makes the store if it is new, and returns the cache of its results."""
        encoding_file = self.folder / cache_layout.ENCODING_FILE
        with contextlib.suppress(OSError):  # a read-only cache costs only the time to compute again
            if not encoding_file.exists():
                write_json(encoding_file, self._encoding)
        remove_old_drafts(self.folder)
        return DerivedCache(cache_layout.derived_folder(self.folder))

    def check_inputs(self) -> None:
        """Raises `UserError` if an input has changed since the key was made. Call it once the inputs are read."""
        for item, digest in self._inputs:
            if item.digest(self._memo_dir) != digest:
                raise item.changed_error()

    def remove(self) -> None:
        """Removes the store with all its results."""
        shutil.rmtree(self.folder, ignore_errors=True)  # NFS keeps a folder while any file in it is mapped
