"""Deals rows to ranks so that their tokens match, since every step waits for the rank that has most."""

import heapq

import numpy as np

from ldata.common.ragged import Array

RANKS_BALANCED_TOGETHER = 8  # so that a rank looks at the lengths of a bounded number of rows


def balance_across_ranks(costs: Array, counts: list[int]) -> Array:
    """The rank of each row, where rank i gets `counts[i]` rows: the costliest first, each to the rank with least."""
    loads, left = [(0, rank) for rank, count in enumerate(counts) if count], list(counts)
    order, owners = np.argsort(-costs, kind="stable"), []
    # A rank must take as many rows as the others, so it starts with the least that those will cost.
    above_least = (costs[order] - costs[order[-1]]).tolist()
    for cost in above_least:
        load, rank = heapq.heappop(loads)
        owners.append(rank)
        left[rank] -= 1
        if left[rank]:
            heapq.heappush(loads, (load + cost, rank))
    dealt = np.empty(len(costs), np.int64)
    dealt[order] = owners
    return dealt
