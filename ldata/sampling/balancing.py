"""Shares out rows among ranks so that their tokens match, since every step waits for the rank that has most."""

import heapq

import numpy as np

from ldata.common.ragged import Array

RANKS_BALANCED_TOGETHER = 8  # so that a rank looks at the lengths of a bounded number of rows


def balance_across_ranks(costs: Array, counts: list[int]) -> Array:
    """Returns the rank of each row, such that rank i gets `counts[i]` rows and all get about the same cost.

    The costliest row goes first, and each goes to the rank with the least load that has room for it. With two rows for
    each of two ranks, costs of [9, 8, 2, 1] give [0, 1, 1, 0].
    """
    costliest_first = np.argsort(-costs, kind="stable")
    # A rank must take as many rows as the others, so it starts with the least that those will cost.
    costs_above_least = (costs[costliest_first] - costs[costliest_first[-1]]).tolist()

    room = list(counts)
    loads = [(0, rank) for rank, count in enumerate(counts) if count]  # a heap of the ranks that have room
    ranks = []
    for cost in costs_above_least:
        load, rank = heapq.heappop(loads)
        ranks.append(rank)
        room[rank] -= 1
        if room[rank]:
            heapq.heappush(loads, (load + cost, rank))

    rank_of_row = np.empty(len(costs), np.int64)
    rank_of_row[costliest_first] = ranks
    return rank_of_row
