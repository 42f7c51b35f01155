"""The contrastive losses, one value for each query."""

import torch
from torch import Tensor


def info_nce(logits: Tensor, targets: Tensor) -> Tensor:
    """-log softmax at each query's positive. `logits` is [queries, passages], with absent passages hidden."""
    return torch.nn.functional.cross_entropy(logits, targets, reduction="none")


def distillation(logits: Tensor, teacher_scores: Tensor, candidates: Tensor) -> Tensor:
    """Cross-entropy from the teacher's softmax to the student's, over each query's own [queries, group] passages."""
    log_student = hide(logits, candidates).log_softmax(dim=1).masked_fill(~candidates, 0)
    return -(hide(teacher_scores, candidates).softmax(dim=1) * log_student).sum(dim=1)


def hide(logits: Tensor, candidates: Tensor) -> Tensor:
    # Not -inf, and far from overflow: a filler row has no candidate at all, and must give no NaN.
    return logits.masked_fill(~candidates, torch.finfo(logits.dtype).min / 4)
