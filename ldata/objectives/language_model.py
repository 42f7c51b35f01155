"""The objective of the recipes that generate text, for causal and encoder-decoder models."""

import os
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ldata.datamodule.base import DataModule
from ldata.modeling.head import Head
from ldata.modeling.isolation import Isolation
from ldata.modeling.micro_batches import Cutter, Layout
from ldata.modeling.models import fit_vocabulary, load_language_model
from ldata.modeling.unpadded import Unpadded
from ldata.objectives.base import Batch
from ldata.objectives.by_token import TokenObjective, at, last_positions
from ldata.text.masking import IGNORED
from ldata.text.metrics import perplexity


class LanguageModelObjective(TokenObjective):
    """Next-token cross-entropy at the labels. At test time it generates, and scores each row once.

    Attributes:
        predictions: After a test, a record for each row of all ranks, in the order of the data.
    """

    _wanted_keys = ("input_ids", "labels")
    _model_inputs = ("input_ids", "attention_mask", "position_ids")
    _max_new_tokens: int
    _stop_ids: Sequence[int]

    def __init__(self, name: str | os.PathLike[str], data: DataModule, **options: Any) -> None:
        super().__init__(data, **options)
        self.model = load_language_model(name, self.dropout, self._weights_dtype)
        fit_vocabulary(self.model, data.tokenizer)
        self._adapt(self.model)
        self._is_causal = not self.model.config.is_encoder_decoder
        self._example_ids = torch.from_numpy(data.tokenizer.ordinary_ids[None, 100:132])
        example = {"input_ids": self._example_ids} | (
            {} if self._is_causal else {"decoder_input_ids": self._example_ids}
        )
        self._head = Head(self.model, example)
        self._unpadded = Unpadded.install(self.model, self._example_ids[0])
        self._isolation: Isolation | None = None

    @abstractmethod
    def score(self, predictions: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        """The test metrics."""

    @abstractmethod
    def _predict(self, batch: Batch, rows: list[int]) -> list[list[dict[str, Any]]]:
        """For each of those rows of a test batch, a record for each text that is generated from it."""

    def derived_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        metrics = {"perplexity": perplexity(means["loss"])} if "loss" in means else {}
        return metrics | self.score(self.predictions) if self.trainer.testing else metrics

    def derived_names(self) -> Sequence[str]:
        return ("perplexity",)

    def on_test_epoch_start(self) -> None:
        super().on_test_epoch_start()
        self.predictions = []

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._totals[-1] += self._count_rows(batch)
        row_ids = batch["row_ids"].tolist()
        if rows := [index for index, row in enumerate(row_ids) if row >= 0]:
            for index, records in zip(rows, self._predict(self._to_device(batch), rows), strict=True):
                self.predictions += [self._data._store.origin_of(row_ids[index]) | record for record in records]

    def on_test_epoch_end(self) -> None:
        if self.trainer.world_size > 1:
            of_ranks: list[Any] = [None] * self.trainer.world_size
            torch.distributed.all_gather_object(of_ranks, self.predictions)
            self.predictions = [record for records in of_ranks for record in records]
        self.predictions.sort(key=lambda record: record["row_id"])
        super().on_test_epoch_end()

    def _made_up_batch(self, ids: Tensor) -> dict[str, Tensor]:
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}

    def _generation_limits(self) -> dict[str, Any]:
        tokenizer = self._data.tokenizer
        limits = {"max_new_tokens": self._max_new_tokens, "stop_ids": self._stop_ids}
        return limits | {"pad_id": tokenizer.pad_id, "vocabulary": len(tokenizer.is_ordinary)}

    def _export_model(self, folder: Path, chat_template: str | None) -> None:
        """With its tokenizer, and set to stop where it was trained to."""
        own = self.model.generation_config.eos_token_id
        self.model.generation_config.eos_token_id = (
            sorted({*self._stop_ids, *([own] if isinstance(own, int) else own or [])}) or None
        )
        self._save_model(self.model, folder)
        self._data.tokenizer.with_chat_template(chat_template).save_pretrained(folder)

    def _prepared(self, batch: Batch) -> Batch:
        """For a causal model, each label moves to the position that predicts it."""
        if len(batch["row_ids"]) == len(batch["labels"]):  # packs have more, and label no filler
            batch = super()._prepared(batch)
        return {**batch, "labels": pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)} if self._is_causal else batch

    def _lengths(self, batch: Batch) -> Tensor:
        of_labels = last_positions(batch["labels"] != IGNORED)
        return of_labels if self._is_causal else last_positions(batch["attention_mask"] > 0) + of_labels

    def _layouts(self, batch: Batch) -> list[Layout]:
        if self._isolation is None or self._unpadded is None:
            return super()._layouts(batch)
        # Packed rows are texts like any others, and end with their last label.
        starts = np.flatnonzero(batch["position_ids"].numpy() == 0)
        labelled, lengths = np.flatnonzero(batch["labels"].numpy() != IGNORED), np.zeros(len(starts), np.int64)
        owners = np.searchsorted(starts, labelled, side="right") - 1
        np.maximum.at(lengths, owners, labelled + 1 - starts[owners])
        lengths[0] = max(lengths[0], 1)
        return Cutter(self._unpadded, self.device, self.micro_batch_tokens, count=self._counted)(starts, lengths)

    def _part(self, batch: Batch, layout: Layout) -> dict[str, Any]:
        if self._is_causal:
            return super()._part(batch, layout)
        mask, labels = batch["attention_mask"][layout.texts], batch["labels"][layout.texts]
        source, target = (int(last_positions(flags).max().clamp(min=1)) for flags in (mask > 0, labels != IGNORED))
        if count := self._counted:  # each side is padded to its own longest
            count.computed += len(labels) * (source + target) - layout.size
        labels = labels[:, :target].contiguous()
        inputs = {"input_ids": batch["input_ids"][layout.texts, :source], "attention_mask": mask[:, :source]}
        inputs["decoder_input_ids"] = self.model.prepare_decoder_input_ids_from_labels(labels=labels)
        places = (labels != IGNORED).flatten().nonzero()[:, 0]
        return {"inputs": inputs, "labels": labels.flatten()[places], "places": places}

    def _features(self, part: Batch) -> Tensor:
        inputs = part["inputs"] | {"use_cache": False}
        if self._isolation is not None and "position_ids" in inputs and "segments" not in inputs:
            inputs |= self._isolation(self.model, inputs["position_ids"])
        return self._head.features(inputs, lambda hidden: at(hidden, part["places"]))
