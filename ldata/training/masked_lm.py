"""The base of the masked pre-training objectives: a Hugging Face masked LM whose head runs at labels only."""

import inspect
import os
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from pytorch_lightning import Trainer
from torch import Tensor, nn

from ldata.corpus.datamodule import CorpusDataModule
from ldata.errors import UserError, check_flag
from ldata.text.masking import IGNORED
from ldata.training.exports import write_settings
from ldata.training.length_groups import length_groups
from ldata.training.models import check_length, fit_vocabulary, load_masked_lm
from ldata.training.objective import Batch, Objective
from ldata.training.optimizers import Optimizer
from ldata.training.vocabulary_loss import loss_and_hits, summed_loss


def head_features(model: Any, inputs: Mapping[str, Tensor], select: Callable[[Tensor], Tensor]) -> Tensor:
    """What the model's vocabulary projection would be given, for the states that `select` picks.

    `select` maps the last hidden states, [rows, length, width], to [labels, width]. Hooks put it between the model's
    own encoder and head, which architectures name and build in their own ways.
    """
    features = []

    def after_encoder(module: nn.Module, arguments: Any, output: Any) -> None:
        output.last_hidden_state = select(output.last_hidden_state)[None]

    def before_projection(module: nn.Module, arguments: tuple[Tensor]) -> tuple[Tensor]:
        features.append(arguments[0][0])
        return (arguments[0][:, :0],)

    with (
        model.base_model.register_forward_hook(after_encoder),
        model.get_output_embeddings().register_forward_pre_hook(before_projection),
    ):
        model(**inputs, return_dict=True)
    return features[0]


class MaskedObjective(Objective):
    """The sum of one or more cross-entropies, each a mean over its labelled tokens in the whole global batch.

    Args:
        name: A Hub id or folder.
        from_scratch: Takes only the architecture from `name`, and starts from random weights.
        dropout: Replaces every dropout rate of the model.
    """

    _recipe: ClassVar[str]
    _prefixes: ClassVar[tuple[str, ...]]
    """Of each loss's `labels` in a batch, and of its metrics. The first is also that of the encoder's inputs."""
    _wanted_keys: ClassVar[tuple[str, ...]]
    _wanted_collators: ClassVar[str]

    def __init__(
        self,
        name: str | os.PathLike[str],
        data: CorpusDataModule,
        *,
        from_scratch: bool = False,
        micro_batch_tokens: int | str = "auto",
        dropout: float | None = None,
        lr: float = 5e-5,
        optimizer: Optimizer | None = None,
    ) -> None:
        super().__init__(data, lr=lr, optimizer=optimizer, micro_batch_tokens=micro_batch_tokens)
        check_flag("model.from_scratch", from_scratch)
        if not isinstance(data, CorpusDataModule):
            raise UserError(f"{type(self).__name__} needs the data module of +data={self._recipe}.")
        self.dropout = dropout
        self._max_length = data._chunking.max_length
        self.model = load_masked_lm(name, dropout, data.tokenizer if from_scratch else None)
        check_length(self.model.base_model, data._length_option, self._max_length)
        fit_vocabulary(self.model, data.tokenizer)
        self._check_architecture()
        self._model_inputs = inspect.signature(self.model.forward).parameters.keys() - {"labels"}
        self._is_ordinary: Tensor
        self.register_buffer("_is_ordinary", torch.from_numpy(data.tokenizer.is_ordinary), persistent=False)

    @abstractmethod
    def _select(self, hidden: Tensor, part: Batch) -> Tensor:
        """The head's input for each label of a micro-batch, in the order of `_prefixes`."""

    def loss_terms(self, batch: Batch) -> Iterator[tuple[Tensor, bool]]:
        batch = self._without_filler_labels(batch)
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
        batch = self._without_filler_labels(batch)
        counts, sums = self._label_counts(batch), torch.zeros(len(self._prefixes), 2, device=self.device)
        for group in self._groups(batch):
            sums += torch.stack([loss_and_hits(*item) for item in self._predictions(self._part(batch, *group))])
        metrics = {
            prefix + name: (sums[index, column], counts[index])
            for index, prefix in enumerate(self._prefixes)
            for column, name in enumerate(("loss", "accuracy"))
        }
        ids, mask = (batch[self._prefixes[0] + key] for key in ("input_ids", "attention_mask"))
        chosen = batch[f"{self._prefixes[0]}labels"] != IGNORED
        maskable = chosen | self._is_ordinary[ids] & mask.bool() & (batch["row_ids"] >= 0)[:, None]
        return metrics | {"mask_share": (chosen.sum(), maskable.sum())}

    def metric_names(self) -> Sequence[str]:
        return [*(prefix + name for prefix in self._prefixes for name in ("loss", "accuracy")), "mask_share"]

    def derived_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        return {"loss": sum(means.get(f"{prefix}loss", 0.0) for prefix in self._prefixes)}

    def export(self, folder: str | os.PathLike[str]) -> None:
        self.model.save_pretrained(folder)
        self._data.tokenizer.pretrained.save_pretrained(folder)
        write_settings(Path(folder), self._recipe, {"max_length": self._max_length})

    def probe(self, rows: int) -> int:
        ids = torch.full((rows, self._max_length), int(self._data.tokenizer.ordinary_ids[0]), device=self.device)
        mask = torch.ones_like(ids)
        mask[:, -1] = 0  # so that attention takes the path that it takes with padding
        self._predictions(self._made_up_batch(ids, mask))  # the loss keeps no logits, so it need not be measured
        return ids.numel()

    def check_trainer(self, trainer: Trainer) -> None:
        super().check_trainer(trainer)
        batch = self._data.batch_at(0, rank=0, world_size=trainer.world_size)
        if missing := [key for key in self._wanted_keys if key not in batch]:
            raise UserError(
                f"The collator's batches have no {missing[0]!r}, which +data={self._recipe} trains on. "
                f"Use data/collator={self._wanted_collators}, or return {', '.join(self._wanted_keys)} from your own."
            )

    def run_settings(self) -> dict[str, Any]:
        return super().run_settings() | {"model.dropout": self.dropout}

    def _made_up_batch(self, ids: Tensor, mask: Tensor) -> dict[str, Tensor]:
        tensors = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, IGNORED)}
        return {prefix + key: tensor for prefix in self._prefixes for key, tensor in tensors.items()}

    def _without_filler_labels(self, batch: Batch) -> Batch:
        """A user's collator may know nothing of filler."""
        is_filler = (batch["row_ids"] < 0)[:, None]
        keys = [f"{prefix}labels" for prefix in self._prefixes]
        return {**batch, **{key: batch[key].masked_fill(is_filler, IGNORED) for key in keys}}

    def _label_counts(self, batch: Batch) -> Tensor:
        return torch.stack([(batch[f"{prefix}labels"] != IGNORED).sum() for prefix in self._prefixes])

    def _groups(self, batch: Batch) -> list[tuple[Tensor, int]]:
        mask, wanted = batch[f"{self._prefixes[0]}attention_mask"], batch["row_ids"] >= 0
        wanted[0] = True  # a rank that has only filler must still take part in the backward pass
        ends = ((mask > 0) * torch.arange(1, mask.shape[1] + 1, device=mask.device)).amax(dim=1)
        return list(length_groups(ends * wanted, self.micro_batch_tokens))

    def _part(self, batch: Batch, rows: Tensor, length: int) -> dict[str, Tensor]:
        """Those rows of what the batch has for each token, without their common padding."""
        shape = batch[f"{self._prefixes[0]}input_ids"].shape
        return {key: value[rows, :length] for key, value in batch.items() if getattr(value, "shape", None) == shape}

    def _predictions(self, part: Batch) -> list[tuple[Tensor, nn.Linear, Tensor]]:
        """For each loss, the arguments of `summed_loss`."""
        labels = [part[f"{prefix}labels"] for prefix in self._prefixes]
        labels = [each[each != IGNORED] for each in labels]
        inputs = {name: part[key] for name in self._model_inputs if (key := self._prefixes[0] + name) in part}
        features = head_features(self.model, inputs, lambda hidden: self._select(hidden, part))
        projection = self.model.get_output_embeddings()
        return [
            (own, projection, each) for own, each in zip(features.split(list(map(len, labels))), labels, strict=True)
        ]

    def _check_architecture(self) -> None:
        """Refuses a head that `head_features` would not reproduce, and freezes what no loss depends on."""
        ids = torch.from_numpy(self._data.tokenizer.ordinary_ids[None, :4]).long()
        projection = self.model.eval().get_output_embeddings()
        try:
            expected = self.model(input_ids=ids).logits[0, 1:3]
            actual = projection(head_features(self.model, {"input_ids": ids}, lambda hidden: hidden[0, 1:3]))
            is_same = isinstance(projection, nn.Linear) and torch.allclose(actual, expected, rtol=1e-3, atol=1e-3)
        except (AttributeError, IndexError, TypeError, RuntimeError, ValueError):
            is_same = False
        if not is_same:
            raise UserError(
                f"model.name: the head of {type(self.model).__name__} cannot be run on labelled positions alone. "
                "Choose a model of another family, such as BERT, RoBERTa or ModernBERT."
            )
        trained = [weight for weight in self.model.train().parameters() if weight.requires_grad]
        for weight, gradient in zip(
            trained, torch.autograd.grad(actual.sum(), trained, allow_unused=True), strict=True
        ):
            weight.requires_grad_(gradient is not None)  # DDP would wait for its gradient
