"""The base of the masked pre-training objectives: a Hugging Face masked LM whose head runs at labels only."""

import inspect
import os
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ldata.common.errors import UserError, check_flag
from ldata.datamodule.corpus import CorpusDataModule
from ldata.modeling.exports import write_settings
from ldata.modeling.head import Head
from ldata.modeling.models import check_length, evaluating, fit_vocabulary, load_masked_lm
from ldata.modeling.unpadded import Unpadded
from ldata.objectives.base import Batch
from ldata.objectives.by_token import TokenObjective, last_positions
from ldata.text.masking import IGNORED


class MaskedObjective(TokenObjective):
    """Trains a masked LM on the chunks of a corpus.

    Args:
        name: A Hub id or folder.
        from_scratch: Takes only the architecture from `name`, and starts from random weights.
        **options: See `Objective`.
    """

    _longest_cpu_probe = 8192

    def __init__(
        self,
        name: str | os.PathLike[str],
        data: CorpusDataModule,
        *,
        from_scratch: bool = False,
        lr: float = 5e-5,
        **options: Any,
    ) -> None:
        super().__init__(data, lr=lr, **options)
        check_flag("model.from_scratch", from_scratch)
        if not isinstance(data, CorpusDataModule):
            raise UserError(f"{type(self).__name__} needs the data module of +data={self._recipe}.")
        if from_scratch and self.lora:
            raise UserError("model.lora would keep the random weights of model.from_scratch as they are. Use one.")
        self._max_length = data._chunking.max_length
        self.model = load_masked_lm(name, self.dropout, self._weights_dtype, data.tokenizer if from_scratch else None)
        self._check_architecture()
        check_length(self.model.base_model, data._length_option, self._max_length)
        fit_vocabulary(self.model, data.tokenizer)
        self._adapt(self.model)
        example = {"input_ids": torch.from_numpy(data.tokenizer.ordinary_ids[None, :4]).to(self.model.device)}
        _freeze_unused(self.model, example)
        self._head = Head(self.model, example, self.model.base_model)
        self._unpadded = Unpadded.install(self.model, torch.from_numpy(data.tokenizer.ordinary_ids[100:132]))
        self._model_inputs = inspect.signature(self.model.forward).parameters.keys() - {"labels"}
        self._is_ordinary = torch.from_numpy(data.tokenizer.is_ordinary)

    @abstractmethod
    def _select(self, hidden: Tensor, part: Batch) -> Tensor:
        """The head's input for each label of a micro-batch, in the order of `_prefixes`."""

    def evaluate(self, batch: Batch) -> Mapping[str, tuple[Tensor, Tensor]]:
        batch = self._prepared(batch)
        ids, mask = (batch[self._prefixes[0] + key] for key in ("input_ids", "attention_mask"))
        chosen = batch[f"{self._prefixes[0]}labels"] != IGNORED
        maskable = chosen | self._is_ordinary[ids] & mask.bool() & (batch["row_ids"] >= 0)[:, None]
        return {**super().evaluate(batch), "mask_share": (chosen.sum(), maskable.sum())}

    def metric_names(self) -> Sequence[str]:
        return [*super().metric_names(), "mask_share"]

    def derived_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        return {"loss": sum(means.get(f"{prefix}loss", 0.0) for prefix in self._prefixes)}

    def export(self, folder: str | os.PathLike[str]) -> None:
        self._save_model(self.model, Path(folder))
        self._data.tokenizer.pretrained.save_pretrained(folder)
        write_settings(Path(folder), self._recipe, {"max_length": self._max_length})

    def _check_architecture(self) -> None:
        """A recipe refuses the models that it cannot train."""

    def _made_up_batch(self, ids: Tensor) -> dict[str, Tensor]:
        tensors = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
        return {prefix + key: tensor for prefix in self._prefixes for key, tensor in tensors.items()}

    def _lengths(self, batch: Batch) -> Tensor:
        return last_positions(batch[f"{self._prefixes[0]}attention_mask"] > 0)

    def _features(self, part: Batch) -> Tensor:
        return self._head.features(part["inputs"], lambda hidden: self._select(hidden, part))


def _freeze_unused(model: Any, example: Mapping[str, Tensor]) -> None:
    """ALBERT, for one, has a weight that no logit depends on, and DDP would wait for its gradient."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    with evaluating(model):
        gradients = torch.autograd.grad(model(**example).logits.sum(), trained, allow_unused=True)
    for weight, gradient in zip(trained, gradients, strict=True):
        weight.requires_grad_(gradient is not None)
