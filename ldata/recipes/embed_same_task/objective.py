"""The objective of `+data=embed_same_task`."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import Tensor

from ldata.errors import UserError, check_flag, check_number, warn
from ldata.recipes.embed_same_task.checks import check_company
from ldata.recipes.embed_same_task.collator import ContrastiveCollator
from ldata.recipes.embed_same_task.datamodule import EmbedSameTaskDataModule
from ldata.recipes.embed_same_task.embedder import Embedder
from ldata.recipes.embed_same_task.encoder import Encoder, MicroBatch, arrange, micro_batches
from ldata.recipes.embed_same_task.losses import distillation, hide, info_nce
from ldata.training.distributed import gather, gather_with_gradient
from ldata.training.grad_cache import cached_terms
from ldata.training.models import check_length, fit_vocabulary
from ldata.training.objective import Batch, Objective

_DEFAULT_TEMPERATURE = 0.02
_PROBE_LENGTH = 512


class EmbedObjective(Objective):
    """InfoNCE over the batch's passages, plus distillation where a batch has teacher scores.

    Args:
        name: A Hub id or folder.
        data: The data module, for its tokenizer, template, lengths and task names.
        sentence_pooling_method: "cls", "mean" or "last_token". By default what the model's sentence-transformers
            config says, or else the last token of a causal model and the mean of any other.
        temperature: Divides the similarities.
        normalized: Whether embeddings have length 1. False also sets the temperature to 1.
        negatives_cross_device: Whether in-batch negatives come from all ranks, as they would on one.
        **options: See `Objective`. The tokens beyond `micro_batch_tokens` cost a second forward pass.
    """

    _data: EmbedSameTaskDataModule

    def __init__(
        self,
        name: str | os.PathLike[str],
        data: EmbedSameTaskDataModule,
        *,
        sentence_pooling_method: str | None = None,
        temperature: float = _DEFAULT_TEMPERATURE,
        normalized: bool = True,
        negatives_cross_device: bool = True,
        lr: float = 2e-5,
        **options: Any,
    ) -> None:
        super().__init__(data, lr=lr, **options)
        check_number("model.temperature", temperature, 1e-6)
        check_flag("model.negatives_cross_device", negatives_cross_device)
        if not isinstance(data, EmbedSameTaskDataModule) or not isinstance(data.collator, ContrastiveCollator):
            raise UserError("The embedder needs +data=embed_same_task, with data/collator=in_context or contrastive.")
        if not normalized and temperature not in (_DEFAULT_TEMPERATURE, 1):
            warn(f"model.normalized=false sets the temperature to 1, so model.temperature={temperature} is not used.")
        self._collator = data.collator
        self.temperature = temperature if normalized else 1.0
        self.negatives_cross_device = negatives_cross_device
        self.encoder = Encoder(name, sentence_pooling_method, normalized, self.dropout, self._weights_dtype)
        for option in ("query_max_len", "passage_max_len"):
            check_length(self.encoder.model, f"data.collator.{option}", getattr(self._collator, option))
        self._adapt(self.encoder.model, fit_vocabulary(self.encoder.model, data.tokenizer))

    def loss_terms(self, batch: Batch) -> Iterator[tuple[Tensor, bool]]:
        parts = self._micro_batches(batch)

        def loss(embeddings: Sequence[Tensor]) -> Tensor:
            return self._score(batch, parts, embeddings)[0].sum() / batch["global_rows"]

        held = accumulate(part.input_ids.numel() for part in parts)
        kept = sum(tokens <= (self.micro_batch_tokens or math.inf) for tokens in held)
        return cached_terms(self.encoder, parts, loss, kept)

    def evaluate(self, batch: Batch) -> Mapping[str, tuple[Tensor, Tensor]]:
        parts = self._micro_batches(batch)
        losses, logits = self._score(batch, parts, [self.encoder(part) for part in parts])
        is_real, identities = batch["row_ids"] >= 0, batch["passage_ids"]
        # By text: where a batch holds the positive twice, rounding decides which copy comes first.
        best = self._candidates(batch, identities).expand_as(logits).gather(1, logits.argmax(dim=1, keepdim=True))
        solved = (best == identities.view(len(is_real), -1)[:, :1])[:, 0] & is_real
        count = is_real.sum()
        sums = {"loss": losses.sum(), "accuracy": solved.sum()}
        return {prefix + name: (total, count) for prefix in ("", f"{batch['task']}/") for name, total in sums.items()}

    def metric_names(self) -> Sequence[str]:
        prefixes = ["", *(f"{task.name}/" for task in self._data._division.tasks)]
        return [prefix + name for prefix in prefixes for name in ("loss", "accuracy")]

    def export(self, folder: str | os.PathLike[str]) -> None:
        lengths = self._collator.query_max_len, self._collator.passage_max_len
        self._save_model(self.encoder.model, Path(folder))
        Embedder(self.encoder, self._data._renderer, *lengths, self._data._prompts())._save(Path(folder))

    def probe(self, rows: int) -> int:
        length = min(max(self._collator.query_max_len, self._collator.passage_max_len), _PROBE_LENGTH)
        index = torch.arange(rows, device=self.device)
        # One token short, so that attention takes the path that it takes with padding.
        self.encoder(MicroBatch(index.new_zeros(rows, length), index.new_full((rows,), length - 1), index))
        return rows * length

    def check_trainer(self, trainer: Trainer) -> None:
        super().check_trainer(trainer)
        if not self.negatives_cross_device and trainer.world_size > 1:
            check_company(self._data._plans, trainer.world_size)

    def run_settings(self) -> dict[str, Any]:
        return super().run_settings() | {
            "model.sentence_pooling_method": self.encoder.pooling,
            "model.normalized": self.encoder.normalized,
            "model.temperature": self.temperature,
            "model.negatives_cross_device": self.negatives_cross_device,
        }

    def _micro_batches(self, batch: Batch) -> list[MicroBatch]:
        """Queries, then passages, numbered through."""
        wanted = batch["row_ids"] >= 0
        wanted[0] = True  # a rank that has only filler must still take part in the backward pass
        queries = micro_batches(batch["query"], wanted, self.micro_batch_tokens)
        passages = micro_batches(batch["passage"], batch["passage_mask"], self.micro_batch_tokens)
        return queries + [replace(part, rows=part.rows + len(wanted)) for part in passages]

    def _score(self, batch: Batch, parts: Sequence[MicroBatch], embeddings: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Each query's loss (0 for filler), and its logits for its candidates, with absent ones hidden."""
        is_real, present = batch["row_ids"] >= 0, batch["passage_mask"]
        rows, group = len(is_real), len(present) // len(is_real)
        queries, passages = arrange(parts, embeddings, rows + len(present)).split([rows, len(present)])

        with torch.autocast(self.device.type, enabled=False):  # a temperature of 0.02 magnifies rounding fifty times
            own_logits = (queries[:, None] * passages.view(rows, group, -1)).sum(dim=2) / self.temperature
            if batch["no_in_batch_neg_flag"]:
                logits, targets = own_logits, torch.zeros_like(batch["row_ids"])
            else:
                targets = torch.arange(rows, device=queries.device) * group
                if self._spans_ranks:
                    targets += self.global_rank * len(passages)
                    passages = gather_with_gradient(passages)
                logits = queries @ passages.T / self.temperature
            logits = hide(logits, self._candidates(batch, present))
            losses = info_nce(logits, targets)
            if batch["teacher_scores"] is not None:
                teacher = batch["teacher_scores"].view(rows, group).float()
                losses = losses + distillation(own_logits, teacher, present.view(rows, group)) * batch["teacher_mask"]
        return losses * is_real, logits

    def _candidates(self, batch: Batch, values: Tensor) -> Tensor:
        """One value for each of this rank's passages, laid out like the logits."""
        if batch["no_in_batch_neg_flag"]:
            return values.view(len(batch["row_ids"]), -1)
        return gather(values) if self._spans_ranks else values

    @property
    def _spans_ranks(self) -> bool:
        return self.negatives_cross_device and self._trainer is not None and self.trainer.world_size > 1
