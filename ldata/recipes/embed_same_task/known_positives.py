"""Finds the texts that must never count as a query's negatives.

Those are its known positives: the positives of every row with that query, and the query itself. A text is given by
its identity, a number that is equal for equal texts.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from ldata import Prepared, Ragged
from ldata.common import SPLITS, Array, grouped_by_key
from ldata.store import DerivedCache, Store


def queries_as_passages(store: Store, row_ids: Array) -> Array:
    """Returns the identity that each row's query has where it stands as a passage."""
    if "_as_passage" in store.columns:
        return store.read("_as_passage", row_ids)
    return store.texts.identities(store.read("query", row_ids).flat())  # all that a store without that column knows


class KnownPositives:
    """Looks up the known positives of the rows of one split.

    It holds only those of queries that stand in several rows. Any other row's positives are read when asked for.

    Args:
        tasks: The row ids of each task in the split.
    """

    def __init__(self, store: Store, tasks: Iterable[Array], cache: DerivedCache) -> None:
        self._store = store
        queries, values, starts, lengths = cache.get("known positives", lambda: self._index_repeated_queries(tasks))
        self._repeated_queries = queries
        self._positives_of_repeated = Ragged(values, starts, lengths)

    def among(self, row_ids: Array, rank_passages: Array, all_passages: Callable[[], Array]) -> Array:
        """Returns [rows, most + 1]: each row's known positives that stand in the global batch, and then its query.

        The query's identity also pads the row. If the queries 1 and 2 have the known positives [10, 11] and [20, 21],
        and the batch lacks 21, the result is [[10, 11, 1], [20, 2, 2]].

        Args:
            rank_passages: The identities of this rank's passages.
            all_passages: Returns those of all ranks. It is called only if some known positive is not on this rank.
        """
        known = self._known_positives(row_ids)
        ids = known.flat()
        is_in_batch = _is_in(ids, rank_passages)
        if not is_in_batch.all():
            is_in_batch = _is_in(ids, all_passages())
        row_of_id = np.arange(len(known)).repeat(known.lengths)
        counts = np.bincount(row_of_id[is_in_batch], minlength=len(known))
        table = queries_as_passages(self._store, row_ids)[:, None].repeat(counts.max() + 1, axis=1)
        table[np.arange(table.shape[1]) < counts[:, None]] = ids[is_in_batch]
        return table

    def _known_positives(self, row_ids: Array) -> Ragged:
        """Returns for each row the positives of all rows with its query."""
        queries = self._read_queries(row_ids)
        positives = self._read_positives(row_ids)
        if not len(self._repeated_queries):
            return positives
        places = np.searchsorted(self._repeated_queries, queries).clip(max=len(self._repeated_queries) - 1)
        is_repeated = self._repeated_queries[places] == queries
        return Ragged.join([positives.only(~is_repeated), self._positives_of_repeated.take(places).only(is_repeated)])

    def _index_repeated_queries(self, tasks: Iterable[Array]) -> list[Array]:
        """Returns the sorted identities of the repeated queries, and then their positives as a `Ragged`'s arrays."""
        tasks = list(tasks)
        row_blocks = (block for row_ids in tasks for block in self._store.blocks(row_ids))
        with_queries = ((self._read_queries(block).view(np.uint64), block) for block in row_blocks)
        groups = grouped_by_key(with_queries, sum(map(len, tasks)))
        indexed = [self._index_group(queries.view(np.int64), row_ids) for queries, row_ids in groups]
        queries = np.concatenate([queries for queries, _ in indexed])
        order = np.argsort(queries)
        by_query = Ragged.stack([positives for _, positives in indexed]).take(order)
        return [queries[order], by_query.values, by_query.starts, by_query.lengths]

    def _index_group(self, queries: Array, row_ids: Array) -> tuple[Array, Ragged]:
        """Returns the queries that stand in several of those rows, and the distinct positives of each."""
        distinct, query_of_row, row_counts = np.unique(queries, return_inverse=True, return_counts=True)
        is_repeated = row_counts > 1
        repeated_rows = np.flatnonzero(is_repeated[query_of_row])
        parts = [self._read_positives(block) for block in self._store.blocks(row_ids[repeated_rows])]
        if not parts:
            return distinct[:0], Ragged.from_lengths(distinct[:0], [])
        positives = Ragged.stack(parts)
        query_of_positive = query_of_row[repeated_rows].repeat(positives.lengths)
        pairs = np.unique(np.stack([query_of_positive, positives.flat()], axis=1), axis=0)  # sorted by query
        positive_counts = np.bincount(pairs[:, 0], minlength=len(distinct))
        return distinct[is_repeated], Ragged.from_lengths(pairs[:, 1].copy(), positive_counts[is_repeated])

    def _read_queries(self, row_ids: Array) -> Array:
        return self._store.texts.identities(self._store.read("query", row_ids).flat())

    def _read_positives(self, row_ids: Array) -> Ragged:
        references = self._store.read("passages", row_ids, first=self._store.read("positives", row_ids))
        return Ragged.from_lengths(self._store.texts.identities(references.flat()), references.lengths)


@dataclass(frozen=True)
class EmbedContext:
    """What the collators need beside the rows."""

    known_positives: Mapping[str, KnownPositives]  # by split

    @staticmethod
    def of(prepared: Prepared) -> "EmbedContext":
        """Returns the context for all splits of the prepared data."""
        by_split = {}
        for split in SPLITS:
            cache = prepared.cache.depending_on(prepared.splits.stages[split])
            by_split[split] = KnownPositives(prepared.store, prepared.rows(split).values(), cache)
        return EmbedContext(by_split)


def _is_in(ids: Array, others: Array) -> Array:
    """Returns what `np.isin` does, in a fraction of its time."""
    others = np.sort(others)
    return others.take(np.searchsorted(others, ids), mode="clip") == ids
