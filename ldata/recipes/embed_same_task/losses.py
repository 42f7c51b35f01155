"""The contrastive losses, one value for each query."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.utils.checkpoint import checkpoint

KD_LOSSES = ("kl_div", "m3_kd_loss")
_LOGITS_AT_ONCE = 1 << 21


class Rivals(NamedTuple):
    """The passages of all queries that share negatives, and where this rank's first query stands among those."""

    embeddings: Tensor
    ids: Tensor
    present: Tensor
    first_row: int


class Groups(NamedTuple):
    """Each query's own passages, the positive first: [queries, group], and for `embeddings` a width.

    Attributes:
        known: [queries, any]: the ids of texts that never count against a query; None to mask nothing.
        teacher: Scores, with `scored` saying which queries have them; or None.
    """

    embeddings: Tensor
    ids: Tensor
    present: Tensor
    known: Tensor | None
    teacher: Tensor | None
    scored: Tensor | None


class Scores(NamedTuple):
    """For each query. It is `solved` if no other text comes before its positive, and has `masked` known positives."""

    loss: Tensor
    solved: Tensor
    masked: Tensor


@dataclass(frozen=True)
class Contrast:
    """InfoNCE with distillation, averaged over the Matryoshka `widths` if there are any."""

    temperature: float
    normalized: bool
    kd_loss_type: str
    widths: Sequence[int] | None

    def __call__(self, queries: Tensor, groups: Groups, rivals: Rivals | None) -> Scores:
        each = [self._at_width(width, queries, groups, rivals) for width in sorted(self.widths or [queries.shape[1]])]
        return each[-1]._replace(loss=torch.stack([scores.loss for scores in each]).mean(dim=0))

    def _at_width(self, width: int, queries: Tensor, groups: Groups, rivals: Rivals | None) -> Scores:
        queries = self._cut(queries, width) / self.temperature
        is_known = _is_known(groups.ids, groups.known) & groups.present
        is_known[:, 0] = False
        counts = groups.present & ~is_known
        own = hide(torch.bmm(self._cut(groups.embeddings, width), queries[..., None])[..., 0], counts)
        best = hide(own.detach(), groups.ids != groups.ids[:, :1]).amax(dim=1)
        others, masked = hide(own[:, 0], torch.zeros_like(counts[:, 0])), is_known.sum(dim=1)
        if rivals is not None:
            rivals = rivals._replace(embeddings=self._cut(rivals.embeddings, width))
            others, best_rival, masked_rivals = _against_rivals(queries, groups, rivals)
            best, masked = torch.maximum(best, best_rival), masked + masked_rivals

        loss = torch.logaddexp(others, own.logsumexp(dim=1)) - own[:, 0]
        if groups.teacher is not None and groups.scored is not None:
            wanted = hide(groups.teacher, counts).softmax(dim=1)
            if self.kd_loss_type == "kl_div":
                distilled = loss - (wanted * own.log_softmax(dim=1).masked_fill(~counts, 0)).sum(dim=1)
            else:  # each own passage in turn is the target, against the later ones and all other queries'
                totals = torch.logaddexp(others[:, None], own.flip(1).logcumsumexp(dim=1).flip(1))
                distilled = (wanted * (totals - own).masked_fill(~counts, 0)).sum(dim=1)
            loss = distilled.where(groups.scored, loss)
        is_real = groups.present[:, 0]
        return Scores(loss.masked_fill(~is_real, 0), (own[:, 0] > best) & is_real, masked * is_real)

    def _cut(self, embeddings: Tensor, width: int) -> Tensor:
        is_cut = width < embeddings.shape[-1]
        return normalize(embeddings[..., :width], dim=-1) if is_cut and self.normalized else embeddings[..., :width]


@dataclass(frozen=True)
class Embedded:
    """One rank's batch as embeddings: B queries, each with a group of G passages, the positive first.

    Attributes:
        queries: float32 [B, width].
        groups: Each query's own passages, with their ids and their teacher's scores.
        rivals: The passages of all queries that share negatives, from all ranks. None in a task without in-batch
            negatives. Their gradient flows back to the rank that they came from.
        contrast: The shipped loss.
    """

    queries: Tensor
    groups: Groups
    rivals: Rivals | None
    contrast: Contrast

    @property
    def positives(self) -> Tensor:
        """[B, width]."""
        return self.groups.embeddings[:, 0]

    @property
    def negatives(self) -> Tensor:
        """[B, G - 1, width]. Only those count for which `is_negative` is true."""
        return self.groups.embeddings[:, 1:]

    @property
    def is_negative(self) -> Tensor:
        """bool [B, G - 1]: false for an empty slot, and unless that is turned off for a repeat or a known positive."""
        return (self.groups.present & ~_is_known(self.groups.ids, self.groups.known))[:, 1:]

    @cached_property
    def scores(self) -> Scores:
        """The shipped loss of each query, and whether it is solved."""
        return self.contrast(self.queries, self.groups, self.rivals)


def is_repeat(ids: Tensor) -> Tensor:
    """Whether each text of [queries, group] stands earlier in its group too."""
    rising, order = ids.sort(dim=1, stable=True)
    repeats = torch.cat([torch.zeros_like(ids[:, :1], dtype=torch.bool), rising[:, 1:] == rising[:, :-1]], dim=1)
    return repeats.scatter(1, order, repeats)


def hide(logits: Tensor, candidates: Tensor) -> Tensor:
    # Not -inf, and far from overflow: a filler row has no candidate at all, and must give no NaN.
    return logits.masked_fill(~candidates, torch.finfo(logits.dtype).min / 4)


def _against_rivals(queries: Tensor, groups: Groups, rivals: Rivals) -> tuple[Tensor, ...]:
    """Over the other queries' passages: the log-sum-exp, the best logit of another text, and how many are masked.

    A large batch goes in blocks whose logits are computed again in the backward pass, so memory is not quadratic.
    """
    owners = torch.arange(len(rivals.ids), device=queries.device) // groups.ids.shape[1] - rivals.first_row

    def block(own: Tensor, passages: Tensor, start: int) -> tuple[Tensor, ...]:
        rows = torch.arange(start, start + len(own), device=own.device)
        counts = rivals.present & (owners != rows[:, None])
        is_known = _is_known(rivals.ids.expand_as(counts), None if groups.known is None else groups.known[rows])
        logits = hide(own @ passages.T, counts & ~is_known)
        best = hide(logits.detach(), rivals.ids != groups.ids[rows, :1]).amax(dim=1)
        return logits.logsumexp(dim=1), best, (counts & is_known).sum(dim=1)

    size = max(_LOGITS_AT_ONCE // len(rivals.ids), 1)
    if size >= len(queries):
        return block(queries, rivals.embeddings, 0)
    blocks = [
        checkpoint(block, own, rivals.embeddings, index * size, use_reentrant=False, preserve_rng_state=False)
        for index, own in enumerate(queries.split(size))
    ]
    return tuple(map(torch.cat, zip(*blocks, strict=True)))


def _is_known(ids: Tensor, known: Tensor | None) -> Tensor:
    found = torch.zeros_like(ids, dtype=torch.bool, memory_format=torch.contiguous_format)
    for column in () if known is None else known.T:
        found |= ids == column[:, None]
    return found
