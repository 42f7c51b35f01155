"""The base for a user's own objective."""

import os
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ldata.common.errors import UserError
from ldata.datamodule.base import DataModule
from ldata.modeling.attention import take_over_attention
from ldata.modeling.length_groups import length_groups
from ldata.modeling.models import evaluating, fit_vocabulary, load_with
from ldata.objectives.base import Batch, Objective
from ldata.objectives.by_token import last_positions
from ldata.objectives.optimizers import Optimizer


class RowObjective(Objective):
    """The mean of a loss for each row over the global batch, whatever the ranks and micro-batches.

    A micro-batch has some rows of each tensor, and of each list that has one entry a row.
    Beside a single `attention_mask`, rows are grouped by length, and tensors of its shape lose their common padding.
    See `Objective` for the options.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        data: DataModule,
        *,
        lr: float = 5e-5,
        optimizer: Optimizer | None = None,
        micro_batch_tokens: int | str = "auto",
        dropout: float | None = None,
        gradient_checkpointing: bool = False,
        compile: bool = False,
    ) -> None:
        super().__init__(
            data,
            lr=lr,
            optimizer=optimizer,
            micro_batch_tokens=micro_batch_tokens,
            dropout=dropout,
            gradient_checkpointing=gradient_checkpointing,
            compile=compile,
        )
        self.model = load_with(self.load_model, name, dropout)
        fit_vocabulary(self.model, data.tokenizer)
        self._adapt(self.model)
        if isinstance(self.model, PreTrainedModel):
            take_over_attention(self.model)

    @property
    def data(self) -> Any:
        return self._data

    @abstractmethod
    def load_model(self, config: Any) -> Any:
        """The Hugging Face model, given the config of `name`. It becomes `self.model`, and is what is exported."""

    @abstractmethod
    def measure(self, batch: Batch) -> Mapping[str, Tensor]:
        """A value for each row under "loss", and under the name of any other metric whose mean validation logs."""

    def loss_terms(self, batch: Batch) -> Iterator[tuple[Tensor, bool]]:
        rows, parts = self._summed(self._count_rows(batch)), self._parts(batch)
        for index, part in enumerate(parts):
            yield self._sums(part)["loss"] / rows, index == len(parts) - 1

    def evaluate(self, batch: Batch) -> Mapping[str, tuple[Tensor, Tensor]]:
        sums, rows = list(map(self._sums, self._parts(batch))), self._count_rows(batch)
        return {name: (torch.stack([each[name] for each in sums]).sum(), rows) for name in sums[0]}

    def metric_names(self) -> Sequence[str]:
        with torch.no_grad(), evaluating(self):
            return list(self._sums(self._longest(1)))

    def export(self, folder: str | os.PathLike[str]) -> None:
        self._save_model(self.model, Path(folder))
        self._data.tokenizer.pretrained.save_pretrained(folder)

    def _trial_pass(self, rows: int, length: int) -> tuple[Tensor, int]:
        """Only the user's collator knows how to make a row, so this repeats the longest of a real batch."""
        part = self._longest(rows)
        return self._sums(part)["loss"], int(_lengths(part).sum())

    def _longest_text(self) -> int:
        return int(_lengths(self._example).max())

    def _describe_attention(self) -> str:
        return "the model's own over padded groups of rows, as `measure` takes them"

    @cached_property
    def _example(self) -> Batch:
        split = next(split for split in self._data._plans if self._data.steps_per_epoch(split))
        return self._data.batch_at(0, split=split, world_size=self._trainer.world_size if self._trainer else 1)

    def _longest(self, copies: int) -> Batch:
        return _take(self._example, _lengths(self._example).argmax().repeat(copies), len(self._example["row_ids"]))

    def _parts(self, batch: Batch) -> list[Batch]:
        lengths, masks = _lengths(batch), _masks(batch)
        groups = length_groups(lengths, self.micro_batch_tokens, self.device, self._counted)
        shape = masks[0].shape if len(masks) == 1 else None
        return [_take(batch, rows, len(lengths), shape, length) for rows, length in groups]

    def _sums(self, part: Batch) -> dict[str, Tensor]:
        part = self._to_device(part)
        values, is_real = self.measure(part), part["row_ids"] >= 0
        if "loss" not in values or any(value.shape != is_real.shape for value in values.values()):
            shapes = {name: list(value.shape) for name, value in values.items()}
            raise UserError(
                f"{type(self).__name__}.measure gave {shapes} for {len(is_real)} rows. Return a 'loss', and one value "
                "a row for each name, as with reduction='none'."
            )
        return {name: value.float().where(is_real, 0).sum() for name, value in values.items()}


def _masks(node: Batch) -> list[Tensor]:
    nested = [mask for value in node.values() if isinstance(value, Mapping) for mask in _masks(value)]
    return nested + [mask for key, mask in node.items() if key.endswith("attention_mask") and mask.ndim == 2]


def _lengths(batch: Batch) -> Tensor:
    """Without a mask, a row counts as one token."""
    rows = len(batch["row_ids"])
    lengths = (last_positions(mask > 0).view(rows, -1).sum(dim=1) for mask in _masks(batch))
    return sum(lengths, torch.zeros(rows, dtype=torch.int64)).clamp(min=1)


def _take(node: Any, rows: Tensor, count: int, shape: torch.Size | None = None, length: int | None = None) -> Any:
    if isinstance(node, Mapping):
        return {key: _take(value, rows, count, shape, length) for key, value in node.items()}
    if isinstance(node, list) and len(node) == count:
        return [node[row] for row in rows.tolist()]
    if not isinstance(node, Tensor) or not node.ndim:
        return node
    if len(node) % count:
        raise UserError(
            f"A batch of {count} rows has a tensor of shape {list(node.shape)}, which cannot be cut by rows. Keep what "
            "belongs to no row on the data module, which `measure` has as self.data."
        )
    taken = node.unflatten(0, (count, -1))[rows].flatten(0, 1)  # a row may have several neighbouring entries
    return taken[:, :length] if node.shape == shape else taken
