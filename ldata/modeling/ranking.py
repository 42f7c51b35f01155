"""Computes retrieval metrics as trec_eval defines them, and Spearman's correlation. All run up to 1."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from ldata.common.ragged import Array

DEEPEST_RANK = 100
"""How much of a ranking the metrics look at."""
RANKING_METRICS = ("ndcg@10", "mrr@10", "recall@10", "recall@100")
"""The keys of `score_rankings`' result."""


def score_rankings(rankings: Sequence[Sequence[int]], grades: Sequence[Mapping[int, float]]) -> dict[str, float]:
    """Returns the mean of each of the `RANKING_METRICS` over the queries.

    The ranking [7, 3] with the grades {3: 1} has an "mrr@10" of 0.5 and a "recall@10" of 1.

    Args:
        rankings: For each query, the documents that were found, the best first.
        grades: For each query, the gain of each relevant document.
    """
    query_scores = [_score_ranking(ranking, relevant) for ranking, relevant in zip(rankings, grades, strict=True)]
    return {name: fmean(scores[name] for scores in query_scores) for name in RANKING_METRICS}


def spearman(first: Array, second: Array) -> float:
    """Returns Spearman's rank correlation of two arrays, or 0 if either is constant."""
    first_ranks = _mean_ranks(first)
    second_ranks = _mean_ranks(second)
    if np.ptp(first_ranks) == 0 or np.ptp(second_ranks) == 0:
        return 0.0
    return float(np.corrcoef(np.stack([first_ranks, second_ranks]))[0, 1])


def _score_ranking(ranking: Sequence[int], relevant: Mapping[int, float]) -> dict[str, float]:
    hit_ranks = [rank for rank, document in enumerate(ranking, 1) if document in relevant]
    gains = [relevant.get(document, 0) for document in ranking[:10]]
    ideal_gains = sorted(relevant.values(), reverse=True)
    scores = {
        "ndcg@10": _dcg_at_10(gains) / _dcg_at_10(ideal_gains),
        "mrr@10": 1 / hit_ranks[0] if hit_ranks and hit_ranks[0] <= 10 else 0,
    }
    for depth in (10, DEEPEST_RANK):
        scores[f"recall@{depth}"] = sum(rank <= depth for rank in hit_ranks) / len(relevant)
    return scores


def _dcg_at_10(gains: Sequence[float]) -> float:
    return sum(gain / math.log2(rank + 1) for rank, gain in enumerate(gains[:10], 1))


def _mean_ranks(values: Array) -> Array:
    """Returns the rank of each value, where ties share their mean rank: [5, 9, 5] gives [1.5, 3, 1.5]."""
    _, tie_of_value, tie_sizes = np.unique(values, return_inverse=True, return_counts=True)
    rank_of_tie = np.cumsum(tie_sizes) - (tie_sizes - 1) / 2
    return rank_of_tie[tie_of_value]
