"""The objective of `+data=embed_same_task`."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Trainer
from torch import Tensor

from ldata.common.errors import UserError, check_choice, check_flag, check_number, warn
from ldata.common.ragged import Array, Ragged
from ldata.modeling.distributed import gather, gather_with_gradient
from ldata.modeling.exports import settings_if_export
from ldata.modeling.grad_cache import cached_terms
from ldata.modeling.models import check_length, fit_vocabulary
from ldata.objectives.base import Batch, Objective
from ldata.recipes.embed_same_task.checks import check_company
from ldata.recipes.embed_same_task.collator import ContrastiveCollator
from ldata.recipes.embed_same_task.datamodule import EmbedSameTaskDataModule
from ldata.recipes.embed_same_task.embedder import Embedder
from ldata.recipes.embed_same_task.encoder import TOKENS_WITHOUT_GRADIENT, Encoder, MicroBatch, arrange, texts_of
from ldata.recipes.embed_same_task.evaluation.search import Searcher
from ldata.recipes.embed_same_task.losses import KD_LOSSES, Contrast, Groups, Rivals, Scores, is_repeat

_DEFAULT_TEMPERATURE = 0.02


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
        mask_false_negatives: Whether a query's known positives, and the repeats within a group, count for nothing.
        kd_loss_type: "kl_div" adds a cross-entropy to the teacher over a query's own passages. "m3_kd_loss" takes each
            of those for the target in turn, weighted by the teacher.
        mrl_dims: The loss is the mean of those for the first so many dimensions of the embeddings.
        **options: See `Objective`. The tokens beyond `micro_batch_tokens` cost a second forward pass. At "auto", the
            collator's `sub_batch_size`, if it has one, is all that is held at once.
    """

    _data: EmbedSameTaskDataModule
    _splits_freely = False
    _longest_cpu_probe = 512

    def __init__(
        self,
        name: str | os.PathLike[str],
        data: EmbedSameTaskDataModule,
        *,
        sentence_pooling_method: str | None = None,
        temperature: float = _DEFAULT_TEMPERATURE,
        normalized: bool = True,
        negatives_cross_device: bool = True,
        mask_false_negatives: bool = True,
        kd_loss_type: str = "kl_div",
        mrl_dims: Sequence[int] | None = None,
        lr: float = 2e-5,
        **options: Any,
    ) -> None:
        super().__init__(data, lr=lr, **options)
        check_number("model.temperature", temperature, 1e-6)
        check_flag("model.negatives_cross_device", negatives_cross_device)
        check_flag("model.mask_false_negatives", mask_false_negatives)
        check_choice("model.kd_loss_type", kd_loss_type, KD_LOSSES)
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
        _check_widths(mrl_dims, self.encoder.width)
        if kd_loss_type != KD_LOSSES[0] and not self._collator.knowledge_distillation:
            warn(
                "model.kd_loss_type is not used without teacher scores. Set data.collator.knowledge_distillation=true."
            )
        self.mask_false_negatives = mask_false_negatives
        self._contrast = Contrast(self.temperature, normalized, kd_loss_type, mrl_dims)
        self._holds_one_sub_batch = bool(self._collator.sub_batch_size) and self.micro_batch_tokens is None
        data._exported_prompts = settings_if_export(Path(name).expanduser()).get("prompts", {})
        self._adapt(self.encoder.model, fit_vocabulary(self.encoder.model, data.tokenizer))

    def loss_terms(self, batch: Batch) -> Iterator[tuple[Tensor, bool]]:
        present = self._present(batch)
        parts, sources = self._micro_batches(batch, present)

        def loss(embeddings: Sequence[Tensor]) -> Tensor:
            scores = self._score(batch, present, arrange(parts, embeddings, sources))
            repeats = batch["passage_mask"].sum() - present.sum()
            self._masked = {"false_negatives": scores.masked.sum(), "repeated_negatives": repeats}
            return scores.loss.sum() / batch["global_rows"]

        # Under autocast, each further part that is kept holds its own copy of the weights.
        per_part = self._memory.tokens_worth_a_pass if self._memory else 0
        held = accumulate(part.layout.size + per_part for part in parts)
        kept = sum(tokens - per_part <= (self.micro_batch_tokens or math.inf) for tokens in held)
        return cached_terms(self.encoder, parts, loss, 0 if self._holds_one_sub_batch else kept)

    def _step_figures(self) -> Mapping[str, Tensor]:
        return self._masked if self.mask_false_negatives else {}

    def evaluate(self, batch: Batch) -> Mapping[str, tuple[Tensor, Tensor]]:
        if not len(batch["row_ids"]):
            return {}
        parts, sources = self._micro_batches(batch, present := self._present(batch))
        scores = self._score(batch, present, arrange(parts, list(map(self.encoder, parts)), sources))
        sums, count = {"loss": scores.loss.sum(), "accuracy": scores.solved.sum()}, self._count_rows(batch)
        return {prefix + name: (total, count) for prefix in ("", f"{batch['task']}/") for name, total in sums.items()}

    def metric_names(self) -> Sequence[str]:
        tasks = self._data._division.tasks if self._data._reads_source else []
        return [prefix + name for prefix in ("", *(f"{task.name}/" for task in tasks)) for name in ("loss", "accuracy")]

    def derived_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        """Each benchmark's metrics, and the mean of each over the benchmarks that have it."""
        if self.trainer.sanity_checking:
            return {}
        tokens = min(self.micro_batch_tokens or TOKENS_WITHOUT_GRADIENT, TOKENS_WITHOUT_GRADIENT)

        def embed(ids: Ragged) -> Tensor:
            with self.trainer.precision_plugin.forward_context():  # for the model alone, and not for the scores
                return self.encoder.embed(ids, tokens)

        searcher, metrics, by_kind = Searcher(embed, self.global_rank, self.trainer.world_size), {}, defaultdict(list)
        for name, benchmark in self._data._benchmarks["test" if self.trainer.testing else "validation"].items():
            for kind, value in benchmark.score(searcher).items():
                metrics[f"{name}/{kind}"] = value
                by_kind[kind].append(value)
        return metrics | {kind: fmean(values) for kind, values in by_kind.items()}

    def derived_names(self) -> Sequence[str]:
        each = self._data._benchmarks["validation"].items()
        return [prefix + kind for name, benchmark in each for kind in benchmark.names() for prefix in (f"{name}/", "")]

    def export(self, folder: str | os.PathLike[str]) -> None:
        self._save_model(self.encoder.model, Path(folder))
        Embedder(self.encoder, self._data._texts, self._data._prompts())._save(Path(folder))

    def _trial_pass(self, rows: int, length: int) -> tuple[Tensor, int]:
        [part] = self.encoder.cut(Ragged.repeat(self._data.tokenizer.ordinary_ids[:1].repeat(length), rows), None)
        return self.encoder(part).sum(), rows * length

    def _longest_text(self) -> int:
        return max(self._collator.query_max_len, self._collator.passage_max_len)

    def _describe_attention(self) -> str:
        return self.encoder.describe_attention()

    def check_trainer(self, trainer: Trainer) -> None:
        super().check_trainer(trainer)
        _ = self._data._benchmarks  # so that a fault in an evaluation set shows before step 0
        if not self.negatives_cross_device and trainer.world_size > 1:
            check_company(self._data._plans, trainer.world_size)

    def run_settings(self) -> dict[str, Any]:
        return super().run_settings() | {
            "model.sentence_pooling_method": self.encoder.pooling,
            "model.normalized": self.encoder.normalized,
            "model.temperature": self.temperature,
            "model.negatives_cross_device": self.negatives_cross_device,
            "model.mask_false_negatives": self.mask_false_negatives,
            "model.kd_loss_type": self._contrast.kd_loss_type,
            "model.mrl_dims": self._contrast.widths,
        }

    def _present(self, batch: Batch) -> Tensor:
        """The passages that are encoded and count."""
        repeats = is_repeat(batch["passage_ids"].view(len(batch["row_ids"]), -1)).flatten()
        return batch["passage_mask"] & ~repeats if self.mask_false_negatives else batch["passage_mask"]

    def _micro_batches(self, batch: Batch, present: Tensor) -> tuple[list[MicroBatch], Array]:
        """With the index of the text that stands for each query and then each passage, or -1.

        A passage that several rows have, as a class's label is, goes through the model once.
        """
        rows, texts = len(batch["row_ids"]), Ragged.stack([texts_of(batch["query"]), texts_of(batch["passage"])])
        is_wanted = torch.cat([batch["row_ids"] >= 0, present]).numpy()
        is_wanted[0] = True  # a rank that has only filler must still take part in the backward pass
        own, firsts = np.arange(len(texts)), dict[bytes, int]()
        sources = np.where(is_wanted, own, -1)
        for index in (rows + np.flatnonzero(is_wanted[rows:])).tolist():
            sources[index] = firsts.setdefault(texts[index].tobytes(), index)
        limits = {"most_texts": self._collator.sub_batch_size, "count": self._counted}
        return self.encoder.cut(texts.only(sources == own), self.micro_batch_tokens, **limits), sources

    def _score(self, batch: Batch, present: Tensor, embeddings: Tensor) -> Scores:
        present, rows = self._to_device(present), len(batch["row_ids"])
        batch = self._to_device({key: value for key, value in batch.items() if key not in ("query", "passage")})
        ids, (queries, passages) = batch["passage_ids"], embeddings.split([rows, len(present)])
        known = batch["known_positives"] if self.mask_false_negatives else None
        teacher = None if batch["teacher_scores"] is None else batch["teacher_scores"].view(rows, -1).float()
        own = passages.unflatten(0, (rows, -1)), ids.view(rows, -1), present.view(rows, -1)
        if batch["no_in_batch_neg_flag"]:
            rivals = None
        elif self._spans_ranks:
            rivals = Rivals(gather_with_gradient(passages), gather(ids), gather(present), self.global_rank * rows)
        else:
            rivals = Rivals(passages, ids, present, 0)
        with torch.autocast(self.device.type, enabled=False):  # a temperature of 0.02 magnifies rounding fifty times
            return self._contrast(queries, Groups(*own, known, teacher, batch["teacher_mask"]), rivals)

    @property
    def _spans_ranks(self) -> bool:
        return self.negatives_cross_device and self._trainer is not None and self.trainer.world_size > 1


def _check_widths(widths: Any, width: int) -> None:
    if widths is None:
        return
    if not (
        isinstance(widths, list | tuple) and widths and all(type(each) is int and 0 < each <= width for each in widths)
    ):
        raise UserError(f"model.mrl_dims is {widths!r}. Set it to widths up to the model's, such as [64,{width}].")
    if width not in widths:
        warn(f"model.mrl_dims lacks the model's own {width}, so whole embeddings are not trained as such.")
