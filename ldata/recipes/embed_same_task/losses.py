"""InfoNCE, and the embedded batch that all losses are computed from.

In all shapes here, B is the number of this rank's queries, and G the number of passages in each query's group.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.utils.checkpoint import checkpoint

from ldata import Replicas
from ldata.recipes.embed_same_task.graded_losses import Pairs, graded_loss, margin_loss
from ldata.recipes.embed_same_task.loss_names import INFONCE, MARGIN_MSE

KD_LOSSES = ("kl_div", "m3_kd_loss")
_LOGITS_AT_ONCE = 1 << 21


class Groups(NamedTuple):
    """The passages that were drawn for each of B queries: its positive in slot 0, and G - 1 negatives after it.

    A query with the positive "a" and the negatives "b", "b" and "c" might have the `ids` [10, 20, 20, 30]. Its
    `present` is then [True, True, False, True], so that the repeated "b" counts once.

    Attributes:
        embeddings: float32 [B, G, width]. They are zeros where `present` is false.
        ids: int64 [B, G]. Equal texts have equal ids, on every rank.
        present: bool [B, G]: whether a slot holds a passage. It is false throughout a filler row, and in the negative
            slots of a row without negatives. With `mask_false_negatives` it is also false for a text that stands
            earlier in the same group.
        known: int64 [B, any]: the ids of the texts that must never count as a query's negatives. Those are the query
            itself and the positives of every row with that query, so `ids[:, 0]` is among them. They may still be
            `present` in a negative slot. None if `mask_false_negatives` is off.
        teacher: float32 [B, G]: a teacher's logit for each passage, or zeros in a row that has none. None if the batch
            carries no teacher scores.
        scored: bool [B]: which rows have teacher scores. None whenever `teacher` is.
    """

    embeddings: Tensor
    ids: Tensor
    present: Tensor
    known: Tensor | None
    teacher: Tensor | None
    scored: Tensor | None


class Rivals(NamedTuple):
    """The pool of in-batch negatives: the groups of all N queries that share negatives, laid end to end.

    N counts the queries of all ranks, filler included, or is B if `negatives_cross_device` is off. Passage `i` belongs
    to query `i // G`, and this rank's query `b` is query `first_row + b`. With two ranks, B = 2 and G = 2, the second
    rank has `first_row` 2:

        passage            0  1  2  3  4  5  6  7
        its query          0  0  1  1  2  2  3  3
        is a positive      x     x     x     x
        this rank's query              0  0  1  1

    So the pool holds each query's own group too, and may hold its known positives in other groups. A loss has to
    leave both out of that query's in-batch negatives: the first by position, the second by `Groups.known`.

    Attributes:
        embeddings: float32 [N * G, width]. Their gradient flows back to the rank that they came from.
        ids: int64 [N * G], as in `Groups`.
        present: bool [N * G], as in `Groups`. A passage for which it is false must not count.
        first_row: The index of this rank's first query among the N.
    """

    embeddings: Tensor
    ids: Tensor
    present: Tensor
    first_row: int


class RivalQueries(NamedTuple):
    """What the symmetric loss scores each of B positives against: all N queries that share negatives.

    Attributes:
        embeddings: float32 [N, width].
        counts: bool [B, N]. It is false for filler, and for another query of which that passage is a known positive.
    """

    embeddings: Tensor
    counts: Tensor

    @staticmethod
    def of(embeddings: Tensor, groups: Groups, rivals: Rivals, sharing: Replicas) -> "RivalQueries":
        """Returns those for this rank's groups, filler included. All ranks must call it."""
        rows, group_size = groups.ids.shape
        is_known = _Pool(rivals.ids[::group_size]).is_known(groups.known, rows)  # [B queries, N positives]
        own = slice(rivals.first_row, rivals.first_row + rows)
        counts = ~sharing.gather(is_known)[:, own].T & rivals.present[::group_size]
        counts[:, own] |= torch.eye(rows, dtype=torch.bool, device=counts.device)
        return RivalQueries(embeddings, counts)


class Scores(NamedTuple):
    """What the shipped loss finds for each query. All are zero or false in a filler row.

    Attributes:
        loss: float32 [B].
        solved: bool [B]: whether the positive scores higher than every other text that counts against the query.
        masked: int64 [B]: how many of the query's would-be negatives were left out as known positives.
    """

    loss: Tensor
    solved: Tensor
    masked: Tensor


@dataclass(frozen=True)
class Contrast:
    """The shipped losses. Calling it gives InfoNCE, with distillation for the queries that have teacher scores.

    Args:
        temperature: Divides the similarities.
        normalized: Whether embeddings have length 1, which they then get again after being cut to a width.
        kd_loss_type: One of `KD_LOSSES`.
        widths: The Matryoshka widths that the loss is averaged over. None uses whole embeddings.
        cosent_scale: Multiplies the similarities in CoSENT and AnglE.
    """

    temperature: float | Tensor
    normalized: bool
    kd_loss_type: str
    widths: Sequence[int] | None
    cosent_scale: float = 20.0

    def __call__(
        self, queries: Tensor, groups: Groups, rivals: Rivals | None, rival_queries: RivalQueries | None = None
    ) -> Scores:
        """Returns the scores of `queries`, which are [B, width]. With `rival_queries`, the loss is symmetric."""

        def at_width(width: int) -> Scores:
            return self._infonce(width, queries, groups, rivals, rival_queries)

        return self._over_widths(at_width, queries)

    def margins(self, queries: Tensor, groups: Groups) -> Scores:
        """Returns the scores under MarginMSE, which takes each query's own passages alone."""
        assert groups.teacher is not None, "A batch of such a task has scores."
        teacher = groups.teacher
        is_masked = (_is_known(groups.ids, groups.known) & groups.present)[:, 1:]
        is_negative = groups.present[:, 1:] & ~is_masked

        def at_width(width: int) -> Scores:
            passages = self._truncate(groups.embeddings, width)
            similarities = torch.bmm(passages, self._truncate(queries, width)[..., None])[..., 0]
            leads = similarities[:, 0] > hide(similarities[:, 1:].detach(), is_negative).amax(dim=1)
            loss = margin_loss(similarities, teacher, is_negative)
            return Scores(loss, solved=leads & groups.present[:, 0], masked=is_masked.sum(dim=1))

        return self._over_widths(at_width, queries)

    def grades(self, name: str, groups: Groups, pairs: Pairs) -> Scores:
        """Returns the scores under a graded loss. That is one of the whole batch, so each query gets the same."""
        is_real = groups.present[:, 0]

        def at_width(width: int) -> Scores:
            loss = graded_loss(name, pairs, width, self.cosent_scale) * is_real
            return Scores(loss, solved=torch.zeros_like(is_real), masked=torch.zeros_like(groups.ids[:, 0]))

        return self._over_widths(at_width, pairs.queries)

    def _over_widths(self, at_width: Callable[[int], Scores], queries: Tensor) -> Scores:
        """Returns the mean loss over the Matryoshka widths, with `solved` and `masked` at the widest."""
        by_width = [at_width(width) for width in sorted(self.widths or [queries.shape[1]])]
        mean_loss = torch.stack([scores.loss for scores in by_width]).mean(dim=0)
        return by_width[-1]._replace(loss=mean_loss)

    def _infonce(
        self, width: int, queries: Tensor, groups: Groups, rivals: Rivals | None, rival_queries: RivalQueries | None
    ) -> Scores:
        queries = self._truncate(queries, width) / self.temperature
        is_masked = _is_known(groups.ids, groups.known) & groups.present
        is_masked[:, 0] = False  # the positive is a known positive too
        is_candidate = groups.present & ~is_masked
        passages = self._truncate(groups.embeddings, width)
        logits = hide(torch.bmm(passages, queries[..., None])[..., 0], is_candidate)  # [B, G]
        best_negative = hide(logits.detach(), groups.ids != groups.ids[:, :1]).amax(dim=1)
        masked = is_masked.sum(dim=1)

        if rivals is None:
            rivals_logsumexp = hide(logits[:, 0], torch.zeros_like(is_candidate[:, 0]))  # that of an empty sum
        else:
            rivals = rivals._replace(embeddings=self._truncate(rivals.embeddings, width))
            rivals_logsumexp, best_rival, masked_rivals = _against_rivals(queries, groups, rivals)
            best_negative = torch.maximum(best_negative, best_rival)
            masked = masked + masked_rivals

        loss = torch.logaddexp(rivals_logsumexp, logits.logsumexp(dim=1)) - logits[:, 0]
        if rival_queries is not None:
            reverse_logits = passages[:, 0] @ self._truncate(rival_queries.embeddings, width).T / self.temperature
            reverse_loss = hide(reverse_logits, rival_queries.counts[: len(queries)]).logsumexp(dim=1) - logits[:, 0]
            loss = (loss + reverse_loss) / 2
        if groups.teacher is not None and groups.scored is not None:
            targets = hide(groups.teacher, is_candidate).softmax(dim=1)
            if self.kd_loss_type == "kl_div":
                distilled = loss - (targets * logits.log_softmax(dim=1).masked_fill(~is_candidate, 0)).sum(dim=1)
            else:
                # Each passage of the group in turn is the target, against the later ones and all other queries'.
                totals = torch.logaddexp(rivals_logsumexp[:, None], logits.flip(1).logcumsumexp(dim=1).flip(1))
                distilled = (targets * (totals - logits).masked_fill(~is_candidate, 0)).sum(dim=1)
            loss = distilled.where(groups.scored, loss)
        is_real = groups.present[:, 0]
        return Scores(
            loss=loss.masked_fill(~is_real, 0),
            solved=(logits[:, 0] > best_negative) & is_real,
            masked=masked * is_real,
        )

    def _truncate(self, embeddings: Tensor, width: int) -> Tensor:
        truncated = embeddings[..., :width]
        if self.normalized and width < embeddings.shape[-1]:
            return normalize(truncated, dim=-1)
        return truncated


@dataclass(frozen=True)
class Embedded:
    """One rank's batch as embeddings: B queries, each with a group of G passages, the positive first.

    `EmbedObjective.loss_per_query` receives it. It has none of the filler that evens out the ranks. InfoNCE is:

        logits = embedded.queries @ embedded.candidates.T / temperature
        cross_entropy(logits.masked_fill(~embedded.is_candidate, -torch.inf), embedded.targets, reduction="none")

    Attributes:
        queries: float32 [B, width].
        groups: Each query's own passages: `embeddings` [B, G, width], with `ids`, `present` and `teacher` [B, G].
        rivals: The passages of all N queries that share negatives, from all ranks and this one's included:
            `embeddings` [N * G, width], with `ids` and `present` [N * G]. None in a task without in-batch negatives.
            Their gradient flows back to the rank that they came from.
        contrast: The shipped loss, which is called as `contrast(queries, groups, rivals)`.
        loss_name: The loss of the batch's task.
        pairs: In a graded task, the pairs of all ranks with their grades. None in any other.
        rival_queries: Under `model.symmetric`, the queries of all ranks. None otherwise.
    """

    queries: Tensor
    groups: Groups
    rivals: Rivals | None
    contrast: Contrast
    loss_name: str = INFONCE
    pairs: Pairs | None = None
    rival_queries: RivalQueries | None = None

    @property
    def positives(self) -> Tensor:
        """float32 [B, width]: the embedding of each query's positive."""
        return self.groups.embeddings[:, 0]

    @property
    def negatives(self) -> Tensor:
        """float32 [B, G - 1, width]: each query's own negatives, which count only where `is_negative` is true."""
        return self.groups.embeddings[:, 1:]

    @property
    def is_negative(self) -> Tensor:
        """bool [B, G - 1]: which of `negatives` count.

        It is false for an empty slot. With `mask_false_negatives` it is also false for a repeat or a known positive.
        """
        return (self.groups.present & ~_is_known(self.groups.ids, self.groups.known))[:, 1:]

    @property
    def candidates(self) -> Tensor:
        """float32 [N, width]: the passages of all queries that share negatives, over all ranks."""
        return self._pool.embeddings

    @property
    def targets(self) -> Tensor:
        """int64 [B]: the index of each query's positive among `candidates`."""
        rows, group_size = self.groups.ids.shape
        return (torch.arange(rows, device=self.queries.device) + self._pool.first_row) * group_size

    @property
    def is_candidate(self) -> Tensor:
        """bool [B, N]: which of `candidates` a query is scored against. Those are its positive and its negatives."""
        pool, group_size = self._pool, self.groups.ids.shape[1]
        offsets = torch.arange(len(pool.ids), device=self.queries.device) - self.targets[:, None]
        counts = pool.present & ~_Pool(pool.ids).is_known(self.groups.known, len(offsets))
        if self.rivals is None:  # a task without in-batch negatives
            counts &= (offsets >= 0) & (offsets < group_size)
        return counts | (offsets == 0)

    @property
    def _pool(self) -> Rivals:
        groups = self.groups
        return self.rivals or Rivals(groups.embeddings.flatten(0, 1), groups.ids.flatten(), groups.present.flatten(), 0)

    @cached_property
    def scores(self) -> Scores:
        """The shipped loss's results for each query: `loss`, `solved` and `masked`, each [B]."""
        if self.pairs is not None:
            return self.contrast.grades(self.loss_name, self.groups, self.pairs)
        if self.loss_name == MARGIN_MSE:
            return self.contrast.margins(self.queries, self.groups)
        return self.contrast(self.queries, self.groups, self.rivals, self.rival_queries)


def is_repeat(ids: Tensor) -> Tensor:
    """Returns whether each of [B, G] ids stands earlier in its row too: [[7, 3, 7]] gives [[False, False, True]]."""
    sorted_ids, order = ids.sort(dim=1, stable=True)
    first_column = torch.zeros_like(ids[:, :1], dtype=torch.bool)
    sorted_repeats = torch.cat([first_column, sorted_ids[:, 1:] == sorted_ids[:, :-1]], dim=1)
    return sorted_repeats.scatter(1, order, sorted_repeats)


def hide(logits: Tensor, candidates: Tensor) -> Tensor:
    """Returns the logits, lowered where `candidates` is false so far that a softmax gives them nothing."""
    # Not -inf, and far from overflow: a filler row has no candidate at all, and must give no NaN.
    return logits.masked_fill(~candidates, torch.finfo(logits.dtype).min / 4)


def _against_rivals(queries: Tensor, groups: Groups, rivals: Rivals) -> tuple[Tensor, ...]:
    """Scores each query against the passages of the other queries.

    A large batch goes in blocks whose logits are computed again in the backward pass, so memory is not quadratic.

    Returns:
        Three tensors of [B]: the log-sum-exp of the logits, the best logit of a text that is not the query's positive,
        and the number of passages that are left out as known positives.
    """
    group_size = groups.ids.shape[1]
    # Each passage's query, counted from this rank's first. Those of other ranks fall outside [0, B).
    owners = torch.arange(len(rivals.ids), device=queries.device) // group_size - rivals.first_row
    pool = _Pool(rivals.ids)

    def score_block(block: Tensor, passages: Tensor, start: int) -> tuple[Tensor, ...]:
        rows = torch.arange(start, start + len(block), device=block.device)
        is_rival = rivals.present & (owners != rows[:, None])  # [block, N * G]
        known = None if groups.known is None else groups.known[rows]
        is_known = pool.is_known(known, len(block))
        logits = hide(block @ passages.T, is_rival & ~is_known)
        best = hide(logits.detach(), rivals.ids != groups.ids[rows, :1]).amax(dim=1)
        return logits.logsumexp(dim=1), best, (is_rival & is_known).sum(dim=1)

    block_size = max(_LOGITS_AT_ONCE // len(rivals.ids), 1)
    if block_size >= len(queries):
        return score_block(queries, rivals.embeddings, 0)
    results = []
    for index, block in enumerate(queries.split(block_size)):
        start = index * block_size
        results.append(
            checkpoint(score_block, block, rivals.embeddings, start, use_reentrant=False, preserve_rng_state=False)
        )
    return tuple(torch.cat(parts) for parts in zip(*results, strict=True))


def _is_known(ids: Tensor, known: Tensor | None) -> Tensor:
    """Returns whether each of [rows, passages] `ids` is in the same row of [rows, any] `known`."""
    if known is None:
        return torch.zeros_like(ids, dtype=torch.bool)
    known = known.sort(dim=1).values
    places = torch.searchsorted(known, ids.contiguous()).clamp(max=known.shape[1] - 1)
    return known.gather(1, places) == ids


class _Pool:
    """The ids of passages that all queries are scored against, sorted so that each query's known positives are found.

    Comparing every passage with every known positive would be cubic in the batch, as a query that many rows share
    has as many positives.
    """

    def __init__(self, ids: Tensor) -> None:
        self._sorted_ids = ids.sort().values
        self._place_of_passage = torch.searchsorted(self._sorted_ids, ids)  # equal texts get the same place

    def is_known(self, known: Tensor | None, rows: int) -> Tensor:
        """Returns bool [rows, passages]: whether a passage is among a row's [rows, any] `known` ids."""
        count = len(self._sorted_ids)
        # A known id that is not in the pool goes to a last column, which no passage reads.
        by_place = torch.zeros(rows, count + 1, dtype=torch.bool, device=self._sorted_ids.device)
        if known is not None:
            places = torch.searchsorted(self._sorted_ids, known.contiguous()).clamp(max=count - 1)
            by_place.scatter_(1, places.where(self._sorted_ids[places] == known, count), True)
        return by_place.gather(1, self._place_of_passage.expand(rows, -1))
