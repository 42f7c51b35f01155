"""Computes retrieval metrics as trec_eval defines them, and Spearman's correlation. All run up to 1."""

import math
import re
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from ldata.common.errors import UserError
from ldata.common.ragged import Array

DEEPEST_RANK = 100
"""How much of a ranking the default metrics look at."""
RANKING_METRICS = ("ndcg@10", "mrr@10", "recall@10", "recall@100")
"""The default metrics."""
_MEASURES = ("ndcg", "map", "mrr", "recall", "precision", "success")
_METRIC = re.compile(rf"({'|'.join(_MEASURES)})@([1-9]\d*)")


def deepest_rank(metrics: Sequence[str], option: str = "metrics") -> int:
    """Returns the largest cut-off of metrics such as "ndcg@10". Raises a `UserError` that names `option` for others."""
    is_list = isinstance(metrics, Sequence) and not isinstance(metrics, str) and len(metrics) > 0
    if not is_list or not all(_METRIC.fullmatch(str(name)) for name in metrics):
        raise UserError(
            f"{option} is {metrics!r}. Set it to a list such as [ndcg@10,map@100], with any cut-offs of: "
            f"{', '.join(_MEASURES)}."
        )
    return max(int(name.partition("@")[2]) for name in metrics)


def score_rankings(
    rankings: Sequence[Sequence[int]], grades: Sequence[Mapping[int, float]], metrics: Sequence[str] = RANKING_METRICS
) -> dict[str, float]:
    """Returns the mean of each metric over the queries.

    The ranking [7, 3] with the grades {3: 1} has an "mrr@10" of 0.5 and a "recall@10" of 1.

    Args:
        rankings: For each query, the documents that were found, the best first.
        grades: For each query, the gain of each relevant document.
    """
    scores = [score_ranking(ranking, relevant, metrics) for ranking, relevant in zip(rankings, grades, strict=True)]
    return {name: fmean(of_query[name] for of_query in scores) for name in metrics}


def score_ranking(
    ranking: Sequence[int], relevant: Mapping[int, float], metrics: Sequence[str] = RANKING_METRICS
) -> dict[str, float]:
    """Returns each metric for one query, given the documents that were found and the gain of each relevant one."""
    found = ranking[: deepest_rank(metrics)]
    gain_at_rank = {rank: relevant[document] for rank, document in enumerate(found, 1) if document in relevant}
    scores = {}
    for name in metrics:
        measure, _, cutoff = name.partition("@")
        hits = {rank: gain for rank, gain in gain_at_rank.items() if rank <= int(cutoff)}
        scores[name] = _measure(measure, hits, relevant, int(cutoff))
    return scores


def spearman(first: Array, second: Array) -> float:
    """Returns Spearman's rank correlation of two arrays, or 0 if either is constant."""
    first_ranks = _mean_ranks(first)
    second_ranks = _mean_ranks(second)
    if np.ptp(first_ranks) == 0 or np.ptp(second_ranks) == 0:
        return 0.0
    return float(np.corrcoef(np.stack([first_ranks, second_ranks]))[0, 1])


def _measure(measure: str, hits: Mapping[int, float], relevant: Mapping[int, float], cutoff: int) -> float:
    """`hits` has the gain of each relevant document up to the cut-off, by its rank and in that order."""
    if not hits:
        return 0.0
    if measure == "ndcg":
        ideal = dict(enumerate(sorted(relevant.values(), reverse=True)[:cutoff], 1))
        return _dcg(hits) / _dcg(ideal)
    if measure == "map":
        return sum(count / rank for count, rank in enumerate(hits, 1)) / len(relevant)
    if measure == "mrr":
        return 1 / min(hits)
    if measure == "recall":
        return len(hits) / len(relevant)
    if measure == "precision":
        return len(hits) / cutoff
    return 1.0  # success


def _dcg(gain_at_rank: Mapping[int, float]) -> float:
    return sum(gain / math.log2(rank + 1) for rank, gain in gain_at_rank.items())


def _mean_ranks(values: Array) -> Array:
    """Returns the rank of each value, where ties share their mean rank: [5, 9, 5] gives [1.5, 3, 1.5]."""
    _, tie_of_value, tie_sizes = np.unique(values, return_inverse=True, return_counts=True)
    rank_of_tie = np.cumsum(tie_sizes) - (tie_sizes - 1) / 2
    return rank_of_tie[tie_of_value]
