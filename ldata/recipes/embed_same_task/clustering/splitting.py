"""Divides vectors into clusters of given sizes, by splitting them in two again and again.

The k-means of scikit-learn and faiss give clusters of any size, and k-means with given sizes is a flow problem that
takes far more than linear time.
"""

import numpy as np

from ldata.common import Array

_ROUNDS = 5
_MOST_SAMPLED = 1024  # vectors from which a split's direction is found


def balanced_clusters(vectors: Array, sizes: Array, rng: np.random.Generator) -> Array:
    """Returns the indices of [count, width] vectors, ordered so that the first `sizes[0]` are a cluster, and so on.

    It takes time in proportion to count * log(len(sizes)). Which region gets which of the sizes is random.
    """
    clusters = rng.permutation(len(sizes))
    members = _split(vectors, np.arange(len(vectors)), sizes[clusters], rng)
    return np.concatenate([members[place] for place in clusters.argsort()])


def _split(vectors: Array, indices: Array, sizes: Array, rng: np.random.Generator) -> list[Array]:
    """Returns the members of each cluster, given the indices of all of them."""
    if len(sizes) == 1:
        return [np.sort(indices)]
    half = len(sizes) // 2
    first_count = int(sizes[:half].sum())
    points = vectors[indices]
    ranking = (points @ _direction(points, first_count / len(points), rng)).argsort(kind="stable")
    del points  # or every level of the recursion would hold a copy
    first, second = indices[ranking[:first_count]], indices[ranking[first_count:]]
    return _split(vectors, first, sizes[:half], rng) + _split(vectors, second, sizes[half:], rng)


def _direction(points: Array, first_share: float, rng: np.random.Generator) -> Array:
    """Runs two-means with that share of the points on the first side, and returns the line between the two means."""
    sample = points[rng.permutation(len(points))[:_MOST_SAMPLED]]
    first_count = min(max(round(first_share * len(sample)), 1), len(sample) - 1)
    weights = np.full(len(sample), 1 / (len(sample) - first_count), points.dtype)
    weights[:first_count] = -1 / first_count
    direction = weights @ sample  # between two random sides
    for _ in range(_ROUNDS):
        ranks = (sample @ direction).argsort(kind="stable").argsort()
        direction = weights[ranks] @ sample
    return direction
