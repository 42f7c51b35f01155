"""The losses that train towards given scores. Each equals the one of that name in sentence-transformers."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from ldata.recipes.embed_same_task.loss_names import COSINE_MSE


class Pairs(NamedTuple):
    """The graded pairs of all N queries that share a batch, over all ranks: each query with each of its G passages.

    Attributes:
        queries: float32 [N, width]. As that of `passages`, its gradient flows back to the rank that it came from.
        passages: float32 [N, G, width].
        grades: float32 [N, G].
        present: bool [N, G]: the pairs that count.
    """

    queries: Tensor
    passages: Tensor
    grades: Tensor
    present: Tensor


def graded_loss(name: str, pairs: Pairs, width: int, scale: float) -> Tensor:
    """Returns one of `GRADED_LOSSES` for the whole batch, on the first `width` dimensions of the embeddings."""
    queries = normalize(pairs.queries[:, None, :width], dim=-1)
    passages = normalize(pairs.passages[..., :width], dim=-1)
    similarities = (queries * passages).sum(dim=-1)
    if name == COSINE_MSE:
        return ((similarities - pairs.grades).square() * pairs.present).sum() / pairs.present.sum().clamp(min=1)
    if name == "angle":
        similarities = (similarities + _sine(queries, passages)).abs()
    return _cosent(scale * similarities.flatten(), pairs.grades.flatten(), pairs.present.flatten())


def margin_loss(similarities: Tensor, teacher: Tensor, is_negative: Tensor) -> Tensor:
    """Returns [B]: the mean squared error of the margins by which each query's positive leads its negatives.

    Args:
        similarities: [B, G], the positive's first.
        teacher: The teacher's scores for the same.
        is_negative: bool [B, G - 1]: the negatives that count.
    """
    errors = (similarities[:, :1] - similarities[:, 1:]) - (teacher[:, :1] - teacher[:, 1:])
    return (errors.square() * is_negative).sum(dim=1) / is_negative.sum(dim=1).clamp(min=1)


def _cosent(logits: Tensor, grades: Tensor, present: Tensor) -> Tensor:
    """Returns log(1 + the sum of exp(logits[i] - logits[j]) over all i and j with grades[i] < grades[j]).

    In the order of the grades, the sum over i is a running one, so no matrix of all pairs of pairs is needed.
    """
    grades, order = grades.masked_fill(~present, torch.inf).sort()  # so that no sum reaches a pair that is absent
    logits = logits[order]
    lower_count = torch.searchsorted(grades, grades)
    terms = logits.logcumsumexp(dim=0)[(lower_count - 1).clamp(min=0)] - logits
    terms = terms.masked_fill((lower_count == 0) | ~present[order], -torch.inf)
    return pad(terms, (1, 0)).logsumexp(dim=0)  # the padded 0 is the 1 in the logarithm


def _sine(firsts: Tensor, seconds: Tensor) -> Tensor:
    """Returns the imaginary part of the dot product, where a vector's two halves are the parts of complex numbers."""
    odd = firsts.shape[-1] % 2
    first_real, first_imaginary = pad(firsts, (0, odd)).chunk(2, dim=-1)
    second_real, second_imaginary = pad(seconds, (0, odd)).chunk(2, dim=-1)
    return (first_imaginary * second_real - first_real * second_imaginary).sum(dim=-1)
