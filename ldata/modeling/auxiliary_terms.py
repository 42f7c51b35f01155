"""What models add to their cross-entropy, written so that the terms of micro-batches add up to that of one batch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor


@dataclass
class Pass:
    """A micro-batch's forward pass. A stack is an encoder or a decoder, and lists by stack have the decoder last.

    Attributes:
        is_counted: For each stack, bool [rows, length]: the tokens that are neither padding nor filler.
        labels: In the shape of the last stack's input, each label where it is predicted, and -100 elsewhere.
        router_logits: For each stack, a [tokens, experts] for each layer that routes.
        output: What the model has returned.
    """

    is_counted: list[Tensor]
    labels: Tensor
    router_logits: list[Sequence[Tensor]] = field(default_factory=list)
    output: Any = None


@dataclass(frozen=True)
class Totals:
    """Counts over the global batch. Each is at least 1, but for `choices`.

    Attributes:
        tokens: [stacks].
        choices: [stacks, experts]: how often the routers have chosen each expert. Only `Balance` has them counted.
    """

    rows: Tensor
    labels: Tensor
    tokens: Tensor
    choices: Tensor | None


class Term(ABC):
    """One kind of auxiliary loss.

    Attributes:
        needs_all_logits: Whether the model must compute logits at tokens without a label too.
    """

    needs_all_logits: ClassVar[bool] = False

    @abstractmethod
    def share(self, seen: Pass, totals: Totals) -> Tensor:
        """Returns a micro-batch's part of the global batch's term, its coefficient included."""


@dataclass(frozen=True)
class Balance(Term):
    """The routers' balancing loss (Fedus et al. 2021, arXiv:2101.03961), over all tokens and layers of a stack.

    It is `experts * sum(chosen * probability)`, where each expert has how often it is chosen and its probability, both
    as means over tokens. The first has no gradient, so once it is known the loss is a sum over tokens.
    """

    coefficient: float
    experts_per_token: int

    def count_choices(self, seen: Pass) -> Tensor:
        """Returns [stacks, experts]: how often each expert is chosen in the micro-batch, as a mean over layers."""
        counts = []
        for layers, is_counted in zip(seen.router_logits, seen.is_counted, strict=True):
            weights = is_counted.flatten().float().repeat_interleave(self.experts_per_token)
            count = weights.new_zeros(layers[0].shape[-1])
            for logits in layers:
                chosen = logits.detach().softmax(dim=-1).topk(self.experts_per_token).indices
                count.scatter_add_(0, chosen.flatten(), weights)
            counts.append(count / len(layers))
        return torch.stack(counts)

    def share(self, seen: Pass, totals: Totals) -> Tensor:
        assert totals.choices is not None
        losses = []
        for stack, layers in enumerate(seen.router_logits):
            probabilities = _summed_probabilities(layers, seen.is_counted[stack]).sum(dim=0) / totals.tokens[stack]
            chosen = totals.choices[stack] / totals.tokens[stack]
            losses.append(len(chosen) * (chosen * probabilities).sum())
        return self.coefficient * torch.stack(losses).sum()


@dataclass(frozen=True)
class BalanceInRows(Term):
    """The balancing loss as Switch Transformers have it: within each row, and with one expert for each token."""

    coefficient: float

    def share(self, seen: Pass, totals: Totals) -> Tensor:
        losses = []
        for layers, is_counted in zip(seen.router_logits, seen.is_counted, strict=True):
            chosen = is_counted.new_zeros(len(is_counted), layers[0].shape[-1], dtype=torch.float32)
            for logits in layers:
                chosen.scatter_add_(1, logits.argmax(dim=-1).view_as(is_counted), is_counted.float())
            products = (chosen / len(layers) * _summed_probabilities(layers, is_counted)).sum(dim=1)
            losses.append(chosen.shape[1] * (products / is_counted.sum(dim=1).clamp(min=1).square()).sum())
        return self.coefficient * torch.stack(losses).sum() / totals.rows


@dataclass(frozen=True)
class RouterZLoss(Term):
    """The mean square of the log of each router's normaliser (Zoph et al. 2022, arXiv:2202.08906)."""

    coefficient: float

    def share(self, seen: Pass, totals: Totals) -> Tensor:
        losses = []
        for layers, is_counted, tokens in zip(seen.router_logits, seen.is_counted, totals.tokens, strict=True):
            losses.append(torch.stack([_summed_z_loss(logits, is_counted) for logits in layers]).mean() / tokens)
        return self.coefficient * torch.stack(losses).sum()


@dataclass(frozen=True)
class LogitZLoss(Term):
    """The same for the logits over the vocabulary, at every token, as Bamba has it."""

    coefficient: float
    needs_all_logits = True

    def share(self, seen: Pass, totals: Totals) -> Tensor:
        return self.coefficient * _summed_z_loss(seen.output.logits, seen.is_counted[-1]) / totals.tokens[-1]


@dataclass(frozen=True)
class RestOfOwnLoss(Term):
    """Whatever the model's own loss has beyond the cross-entropy, such as ProphetNet's n-grams.

    The model gets the labels of each micro-batch, so this is exact for any loss that is a mean over labels.

    Args:
        shifts_labels: Whether the model wants each label at its own token, and not where it is predicted.
    """

    shifts_labels: bool
    needs_all_logits = True

    def share(self, seen: Pass, totals: Totals) -> Tensor:
        logits = seen.output.logits.flatten(0, 1).float()
        cross_entropy = torch.nn.functional.cross_entropy(logits, seen.labels.flatten(), reduction="sum")
        count = (seen.labels >= 0).sum()
        own_loss = seen.output.loss.where(count > 0, 0)  # a mean over no labels is not a number
        return (own_loss * count - cross_entropy) / totals.labels


def _summed_probabilities(layers: Sequence[Tensor], is_counted: Tensor) -> Tensor:
    """Returns [rows, experts]: the routers' probabilities, summed over each row's tokens, as a mean over layers."""
    by_layer = [logits.softmax(dim=-1).float().view(*is_counted.shape, -1) for logits in layers]
    return torch.stack([each.where(is_counted[:, :, None], 0).sum(dim=1) for each in by_layer]).mean(dim=0)


def _summed_z_loss(logits: Tensor, is_counted: Tensor) -> Tensor:
    return logits.float().logsumexp(dim=-1).view_as(is_counted).square().where(is_counted, 0).sum()
