"""The base of the objectives that predict tokens."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from pytorch_lightning import Trainer
from torch import Tensor

from ldata.errors import UserError
from ldata.sampling.packing import PackPlan
from ldata.text.masking import IGNORED
from ldata.training.head import Head
from ldata.training.length_groups import length_groups
from ldata.training.objective import Batch, Objective
from ldata.training.vocabulary_loss import loss_and_hits, summed_loss


class TokenObjective(Objective):
    """The sum of one or more cross-entropies, each a mean over its labelled tokens in the whole global batch."""

    _recipe: ClassVar[str]
    _prefixes: ClassVar[tuple[str, ...]] = ("",)
    """Of each loss's `labels` in a batch, and of its metrics. The first is also that of the model's inputs."""
    _wanted_keys: ClassVar[tuple[str, ...]]
    _wanted_collators: ClassVar[str]
    _head: Head

    @abstractmethod
    def _lengths(self, batch: Batch) -> Tensor:
        """The tokens of each row that the model must see."""

    @abstractmethod
    def _features(self, part: Batch) -> Tensor:
        """`Head.features` for each label of a micro-batch, in the order of `_prefixes`."""

    def loss_terms(self, batch: Batch) -> Iterator[tuple[Tensor, bool]]:
        batch = self._prepared(batch)
        counts, groups = self._label_counts(batch), self._groups(batch)
        if self._trainer is not None:
            counts = self.trainer.strategy.reduce(counts, reduce_op="sum")
        self._losses = torch.zeros_like(counts, dtype=torch.float32)
        for index, group in enumerate(groups):
            sums = [summed_loss(*arguments) for arguments in self._predictions(self._part(batch, *group))]
            losses = torch.stack(sums) / counts.clamp(min=1)
            self._losses += losses.detach()
            yield losses.sum(), index == len(groups) - 1

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        super().on_train_batch_end(outputs, batch, batch_idx)
        if len(self._prefixes) > 1:
            for prefix, loss in zip(self._prefixes, self._losses * self.trainer.world_size, strict=True):
                self.log(f"train/{prefix}loss", loss, sync_dist=True, batch_size=1)

    def evaluate(self, batch: Batch) -> Mapping[str, tuple[Tensor, Tensor]]:
        batch = self._prepared(batch)
        counts, sums = self._label_counts(batch), torch.zeros(len(self._prefixes), 2, device=self.device)
        for group in self._groups(batch):
            sums += torch.stack([loss_and_hits(*item) for item in self._predictions(self._part(batch, *group))])
        return {
            prefix + name: (sums[index, column], counts[index])
            for index, prefix in enumerate(self._prefixes)
            for column, name in enumerate(("loss", "accuracy"))
        }

    def metric_names(self) -> Sequence[str]:
        return [prefix + name for prefix in self._prefixes for name in ("loss", "accuracy")]

    def check_trainer(self, trainer: Trainer) -> None:
        super().check_trainer(trainer)
        batch = self._data.batch_at(0, rank=0, world_size=trainer.world_size)
        wanted = {key: _nested(batch, key) for key in self._wanted(batch)}
        if missing := [key for key, value in wanted.items() if not isinstance(value, Tensor)]:
            raise UserError(
                f"The collator's batches have no tensor {missing[0]!r}, which +data={self._recipe} trains on. "
                f"Use data/collator={self._wanted_collators}, or return {', '.join(self._wanted(batch))} from your own."
            )
        rows = len(wanted[self._wanted_keys[0]])
        if rows != len(batch["row_ids"]) and not isinstance(self._data._plans["train"], PackPlan):
            raise UserError(
                f"The collator made {rows} rows of {len(batch['row_ids'])}. Return one "
                "for each, so that filler can be told apart."
            )

    def _wanted(self, batch: Batch) -> Sequence[str]:
        return self._wanted_keys

    def _prepared(self, batch: Batch) -> Batch:
        """Without labels for filler, of which a user's collator may know nothing."""
        is_filler = (batch["row_ids"] < 0)[:, None]
        keys = [f"{prefix}labels" for prefix in self._prefixes]
        return {**batch, **{key: batch[key].masked_fill(is_filler, IGNORED) for key in keys}}

    def _label_counts(self, batch: Batch) -> Tensor:
        return torch.stack([(batch[f"{prefix}labels"] != IGNORED).sum() for prefix in self._prefixes])

    def _groups(self, batch: Batch) -> list[tuple[Tensor, int]]:
        wanted = torch.stack([(batch[f"{prefix}labels"] != IGNORED).any(dim=1) for prefix in self._prefixes]).any(dim=0)
        lengths = self._lengths(batch)
        wanted_lengths = lengths * wanted
        wanted_lengths[0] = lengths[0].clamp(min=1)  # a rank without a label must still take part in the backward pass
        return list(length_groups(wanted_lengths, self.micro_batch_tokens, self._tokens_worth_a_pass(), self._counted))

    def _tokens_worth_a_pass(self) -> int | None:
        """See `length_groups`."""
        return None

    def _part(self, batch: Batch, rows: Tensor, length: int) -> dict[str, Any]:
        """Those rows of what the batch has for each token, without their common padding."""
        shape = batch[f"{self._prefixes[0]}input_ids"].shape
        return {key: value[rows, :length] for key, value in batch.items() if getattr(value, "shape", None) == shape}

    def _measure(self, part: Batch) -> None:
        """The forward pass of `probe`."""
        for arguments in self._predictions(part):
            if self._head.projection is None:  # the backward pass holds two gradients of the logits' size beside them
                for _ in range(3):
                    summed_loss(*arguments)

    def _predictions(self, part: Batch) -> list[tuple[Any, ...]]:
        """For each loss, the arguments of `summed_loss`."""
        labels = [each[each != IGNORED] for each in (part[f"{prefix}labels"] for prefix in self._prefixes)]
        features = self._features(part).split(list(map(len, labels)))
        return [(own, self._head.projection, each) for own, each in zip(features, labels, strict=True)]


def _nested(batch: Any, key: str) -> Any:
    for name in key.split("."):
        batch = batch.get(name) if isinstance(batch, Mapping) else None
    return batch


def last_positions(flags: Tensor) -> Tensor:
    """For each row, the position of its last true flag, counted from 1; 0 if it has none."""
    return (flags * torch.arange(1, flags.shape[1] + 1, device=flags.device)).amax(dim=1)
