"""The base of the objectives that predict tokens."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from pytorch_lightning import Trainer
from torch import Tensor

from ldata.common.errors import UserError
from ldata.modeling.head import Head
from ldata.modeling.micro_batches import Cutter, Layout
from ldata.modeling.unpadded import Unpadded, describe_attention
from ldata.modeling.vocabulary_loss import buffer_bytes, loss_and_hits, summed_loss
from ldata.objectives.base import Batch, Objective
from ldata.sampling.packing import PackPlan
from ldata.text.masking import IGNORED


class TokenObjective(Objective):
    """The sum of one or more cross-entropies, each a mean over its labelled tokens in the whole global batch."""

    _recipe: ClassVar[str]
    _prefixes: ClassVar[tuple[str, ...]] = ("",)
    """Of each loss's `labels` in a batch, and of its metrics. The first is also that of the model's inputs."""
    _wanted_keys: ClassVar[tuple[str, ...]]
    _wanted_collators: ClassVar[str]
    _max_length: int
    _head: Head
    _unpadded: Unpadded | None
    _model_inputs: Collection[str]

    @abstractmethod
    def _lengths(self, batch: Batch) -> Tensor:
        """The tokens of each row that the model must see."""

    @abstractmethod
    def _made_up_batch(self, ids: Tensor) -> dict[str, Tensor]:
        """Returns a batch of those rows, which have no padding, with a label at every token."""

    @abstractmethod
    def _features(self, part: Batch) -> Tensor:
        """`Head.features` for each label of a micro-batch, in the order of `_prefixes`."""

    def loss_terms(self, batch: Batch) -> Iterator[tuple[Tensor, bool]]:
        batch = self._prepared(batch)
        counts, layouts = self._summed(self._label_counts(batch)), self._layouts(batch)
        self._losses = torch.zeros_like(counts, dtype=torch.float32)
        compiled = self._compiles and self.device.type == "cuda"  # a CPU's chunks stay in its cache anyway
        for index, layout in enumerate(layouts):
            sums = [summed_loss(*arguments, compiled=compiled) for arguments in self._predictions(batch, layout)]
            losses = torch.stack(sums) / counts.clamp(min=1)
            self._losses += losses.detach()
            yield losses.sum(), index == len(layouts) - 1

    def evaluate(self, batch: Batch) -> Mapping[str, tuple[Tensor, Tensor]]:
        batch = self._prepared(batch)
        counts = self._label_counts(batch)
        sums = torch.zeros(len(self._prefixes), 2, dtype=torch.float32, device=self.device)
        for layout in self._layouts(batch):
            sums += torch.stack([loss_and_hits(*arguments) for arguments in self._predictions(batch, layout)])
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

    def _step_figures(self) -> Mapping[str, Tensor]:
        return {f"{prefix}loss": loss for prefix, loss in zip(self._prefixes, self._losses, strict=True) if prefix}

    def _layouts(self, batch: Batch) -> list[Layout]:
        wanted = torch.stack([(batch[f"{prefix}labels"] != IGNORED).any(dim=1) for prefix in self._prefixes]).any(dim=0)
        lengths = self._lengths(batch)
        lengths[0], wanted[0] = lengths[0].clamp(min=1), True  # a rank without a label must join the backward pass too
        mask = batch.get(f"{self._prefixes[0]}attention_mask")
        is_right_padded = mask is None or torch.equal(last_positions(mask > 0), (mask > 0).sum(dim=1))
        cut = Cutter(
            self._unpadded if is_right_padded else None, self.device, self.micro_batch_tokens, count=self._counted
        )
        width = batch[f"{self._prefixes[0]}input_ids"].shape[1]
        return cut(np.arange(len(lengths)) * width, (lengths * wanted).numpy())

    def _part(self, batch: Batch, layout: Layout) -> dict[str, Any]:
        """The model's `inputs`, and for each loss its `labels` and their `places` in the flattened hidden states."""
        given = {name: batch.get(self._prefixes[0] + name) for name in self._model_inputs}
        shape = batch[f"{self._prefixes[0]}input_ids"].shape
        inputs = {name: layout.input_of(x) for name, x in given.items() if isinstance(x, Tensor) and x.shape == shape}
        if layout.inputs:
            inputs.pop("attention_mask", None)
        part: dict[str, Any] = {"inputs": layout.inputs | inputs}
        for prefix in self._prefixes:
            is_label = (labels := layout.tokens_of(batch[f"{prefix}labels"])) != IGNORED
            part |= {f"{prefix}labels": labels[is_label], f"{prefix}places": layout.places()[is_label]}
        return part

    def _trial_pass(self, rows: int, length: int) -> tuple[Tensor, int]:
        batch = self._made_up_batch(torch.full((rows, length), int(self._data.tokenizer.ordinary_ids[0])))
        [layout] = Cutter(self._unpadded, self.device, None)(np.arange(rows) * length, np.full(rows, length))
        # Where the features are the logits, the backward pass holds two gradients of their size beside them.
        copies = 3 if self._head.projection is None else 1
        losses = [summed_loss(*arguments) for arguments in self._predictions(batch, layout) for _ in range(copies)]
        return torch.stack(losses).sum(), rows * length

    def _longest_text(self) -> int:
        return self._max_length

    def _describe_attention(self) -> str:
        return describe_attention(self._head.model, self._unpadded)

    def _loss_buffer_bytes(self) -> int:
        return 0 if self._head.projection is None else buffer_bytes(self._head.projection)

    def _predictions(self, batch: Batch, layout: Layout) -> list[tuple[Any, ...]]:
        """For each loss, the arguments of `summed_loss`."""
        part = self._to_device(self._part(batch, layout))
        labels = [part[f"{prefix}labels"] for prefix in self._prefixes]
        features = self._features(part).split(list(map(len, labels)))
        return [(own, self._head.projection, each) for own, each in zip(features, labels, strict=True)]


def at(hidden: Tensor, places: Tensor) -> Tensor:
    return hidden.flatten(0, 1).index_select(0, places)


def _nested(batch: Any, key: str) -> Any:
    for name in key.split("."):
        batch = batch.get(name) if isinstance(batch, Mapping) else None
    return batch


def last_positions(flags: Tensor) -> Tensor:
    """For each row, the position of its last true flag, counted from 1; 0 if it has none."""
    return (flags * torch.arange(1, flags.shape[1] + 1, device=flags.device)).amax(dim=1)
