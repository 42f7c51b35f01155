"""Retrieval metrics as trec_eval defines them, and Spearman's correlation. All run up to 1."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from ldata.common.ragged import Array

DEEPEST_RANK = 100
RANKING_METRICS = ("ndcg@10", "mrr@10", "recall@10", "recall@100")


def score_rankings(rankings: Sequence[Sequence[int]], grades: Sequence[Mapping[int, float]]) -> dict[str, float]:
    """Means over queries. `grades` has the gain of each relevant document of a query."""
    each = [_score_ranking(ranking, relevant) for ranking, relevant in zip(rankings, grades, strict=True)]
    return {name: fmean(scores[name] for scores in each) for name in RANKING_METRICS}


def spearman(first: Array, second: Array) -> float:
    """0 if either is constant."""
    ranks = [_mean_ranks(values) for values in (first, second)]
    return float(np.corrcoef(np.stack(ranks))[0, 1]) if all(np.ptp(each) for each in ranks) else 0.0


def _score_ranking(ranking: Sequence[int], relevant: Mapping[int, float]) -> dict[str, float]:
    hits = [rank for rank, document in enumerate(ranking, 1) if document in relevant]
    ideal = _discounted(sorted(relevant.values(), reverse=True))
    return {
        "ndcg@10": _discounted([relevant.get(document, 0) for document in ranking[:10]]) / ideal,
        "mrr@10": 1 / hits[0] if hits and hits[0] <= 10 else 0,
        **{f"recall@{depth}": sum(rank <= depth for rank in hits) / len(relevant) for depth in (10, DEEPEST_RANK)},
    }


def _discounted(gains: Sequence[float]) -> float:
    return sum(gain / math.log2(rank + 1) for rank, gain in enumerate(gains[:10], 1))


def _mean_ranks(values: Array) -> Array:
    _, group, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(sizes) - (sizes - 1) / 2)[group]
