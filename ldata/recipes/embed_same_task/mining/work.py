"""The results that mining keeps in the cache as it goes, through which ranks share it and a new start goes on."""

import logging
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ldata import Replicas, UserError
from ldata.common import progress_bar
from ldata.store import DerivedCache

log = logging.getLogger(__name__)

Item = TypeVar("Item")


@dataclass(frozen=True)
class Work:
    """Numbered pieces of work, each of which one rank does and all can read. All ranks must make the same calls.

    A piece is the same on any number of ranks, so the work of one job can be finished by another.
    """

    cache: DerivedCache
    replicas: Replicas

    def depending_on(self, *values: Any) -> "Work":
        """Returns the work whose results also depend on those JSON values."""
        return replace(self, cache=self.cache.depending_on(*values))

    def check_is_shared(self) -> None:
        """Raises `UserError` unless the first rank can keep a result, and all others then see it."""
        keys = []
        if self.replicas.index == 0:
            keys.append(["start", uuid.uuid4().hex])
            self.keep(keys[0], lambda: True)
        [key] = self.replicas.gather_lists(keys)
        sees_it = self.replicas.gather_lists([self.cache.kept(key) is not None])
        if not all(sees_it):
            raise UserError(
                f"Rank {sees_it.index(False)} does not see the work of rank 0. Set data.cache_dir to a folder that all "
                "nodes share, and give them the same files, model and command."
            )

    def keep(self, key: Any, compute: Callable[[], Any]) -> None:
        """Computes and keeps a result, unless it is kept already."""
        self.cache.get(key, compute)
        self.read(key)

    def read(self, key: Any) -> Any:
        """Returns a result that has been computed. Raises `UserError` if it is not in the cache."""
        result = self.cache.kept(key)
        if result is None:
            raise UserError(
                f"Mining cannot keep its work in {self.cache.folder}. Check that data.cache_dir is a writable folder "
                "with room to spare. A rerun keeps what is finished."
            )
        return result

    def unfinished(self, name: str, count: int) -> list[int]:
        """Returns the numbers below `count` for which no result is kept under [name, number], alike on all ranks."""
        missing = []
        if self.replicas.index == 0:  # one rank looks, since others might find what a faster one has done meanwhile
            missing = [number for number in range(count) if self.cache.kept([name, number]) is None]
            if len(missing) < count:
                log.info("An earlier start has finished %s of %s pieces of %s", count - len(missing), count, name)
        return self.replicas.gather_lists(missing)

    def share_of(self, numbers: list[int]) -> list[int]:
        """Returns the pieces that this rank is to do."""
        return numbers[self.replicas.index :: self.replicas.count]

    def progress(self, items: Iterable[Item], description: str, total: int) -> Iterable[Item]:
        """Returns the items, with a progress bar on the first rank."""
        return progress_bar(items, desc=description, total=total, unit="piece", is_first_rank=self.replicas.index == 0)

    def wait_for_all(self) -> None:
        """Returns once all ranks have called it."""
        self.replicas.gather_lists([])
