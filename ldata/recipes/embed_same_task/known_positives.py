"""The texts that must never count against a query: the positives of every row with that query, and the query itself."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from ldata import Prepared, Ragged
from ldata.common import SPLITS, Array, blocks
from ldata.store import DerivedCache, Store


def queries_as_passages(store: Store, row_ids: Array) -> Array:
    """The identity that each row's query has where it stands as a passage."""
    if "_as_passage" in store.columns:
        return store.read("_as_passage", row_ids)
    return store.texts.identities(store.read("query", row_ids).flat())  # all that a store without that column knows


class KnownPositives:
    """For the rows of one split. It holds those of repeated queries, and reads any other row's own when asked."""

    def __init__(self, store: Store, tasks: Iterable[Array], cache: DerivedCache) -> None:
        self._store = store
        self._repeated, *theirs = cache.get("known positives", lambda: self._of_repeated_queries(tasks))
        self._theirs = Ragged(*theirs)

    def among(self, row_ids: Array, own_passages: Array, all_passages: Callable[[], Array]) -> Array:
        """[rows, most]: each row's that are among the passages of all ranks, filled up with its query's own id."""
        queries = self._queries(row_ids)
        known = self._positives(row_ids)
        if len(self._repeated):
            places = np.searchsorted(self._repeated, queries).clip(max=len(self._repeated) - 1)
            is_repeated = self._repeated[places] == queries
            known = Ragged.join([known.only(~is_repeated), self._theirs.take(places).only(is_repeated)])
        if not (is_there := _is_in(ids := known.flat(), own_passages)).all():
            is_there = _is_in(ids, all_passages())
        counts = np.bincount(np.arange(len(known)).repeat(known.lengths)[is_there], minlength=len(known))
        table = queries_as_passages(self._store, row_ids)[:, None].repeat(counts.max() + 1, axis=1)
        table[np.arange(table.shape[1]) < counts[:, None]] = ids[is_there]
        return table

    def _of_repeated_queries(self, tasks: Iterable[Array]) -> list[Array]:
        """Their sorted identities, and their positives as the arrays of a `Ragged`."""
        rows = np.concatenate([np.empty(0, np.int64), *tasks])
        queries = np.concatenate([rows[:0], *(self._queries(rows[block]) for block in blocks(len(rows)))])
        distinct, group, sizes = np.unique(queries, return_inverse=True, return_counts=True)
        repeated = np.flatnonzero(sizes[group] > 1)
        positives = self._positives(rows[repeated])
        pairs = np.unique(np.stack([group[repeated].repeat(positives.lengths), positives.flat()], axis=1), axis=0)
        theirs = Ragged.from_lengths(pairs[:, 1].copy(), np.bincount(pairs[:, 0], minlength=len(sizes))[sizes > 1])
        return [distinct[sizes > 1], theirs.values, theirs.starts, theirs.lengths]

    def _queries(self, row_ids: Array) -> Array:
        return self._store.texts.identities(self._store.read("query", row_ids).flat())

    def _positives(self, row_ids: Array) -> Ragged:
        references = self._store.read("passages", row_ids).head(self._store.read("positives", row_ids))
        return Ragged.from_lengths(self._store.texts.identities(references.flat()), references.lengths)


@dataclass(frozen=True)
class EmbedContext:
    """What the collators need beside the rows."""

    known_positives: Mapping[str, KnownPositives]  # by split

    @staticmethod
    def of(prepared: Prepared) -> "EmbedContext":
        by_split = {}
        for split in SPLITS:
            cache = prepared.cache.depending_on(prepared.splits.stages[split])
            by_split[split] = KnownPositives(prepared.store, prepared.rows(split).values(), cache)
        return EmbedContext(by_split)


def _is_in(ids: Array, others: Array) -> Array:
    """As `np.isin`, in a fraction of its time."""
    others = np.sort(others)
    return others.take(np.searchsorted(others, ids), mode="clip") == ids
