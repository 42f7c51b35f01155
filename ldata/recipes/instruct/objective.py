"""The objective of `+data=instruct`."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import Tensor

from ldata.common.errors import UserError, check_choice
from ldata.modeling.exports import write_settings
from ldata.modeling.generation import generate
from ldata.modeling.isolation import find_isolation
from ldata.modeling.models import check_length
from ldata.objectives.base import Batch
from ldata.objectives.language_model import LanguageModelObjective
from ldata.recipes.instruct.collator import PackedCollator, StreamCollator
from ldata.recipes.instruct.datamodule import InstructDataModule
from ldata.text.metrics import NOT_IN_THE_MEAN, SCORES, SCROLLS, average, score_example


class InstructObjective(LanguageModelObjective):
    """The mean cross-entropy over all answer tokens of a step; at test time, greedy generation and its scores.

    Args:
        name: A Hub id or folder.
        metric: What counts as a task's `scrolls_score`: "rouge", "f1", "exact_match", or a SCROLLS dataset's name.
            "auto" goes by the task's name if that is such a dataset, and else takes ROUGE.
        **options: See `Objective`.
    """

    _recipe = "instruct"
    _wanted_collators = "padded, packed or stream"
    _data: InstructDataModule

    def __init__(
        self,
        name: str | os.PathLike[str],
        data: InstructDataModule,
        *,
        metric: str = "auto",
        lr: float = 2e-5,
        **options: Any,
    ) -> None:
        check_choice("model.metric", metric, ("auto", *SCORES, *SCROLLS))
        if not isinstance(data, InstructDataModule):
            raise UserError("InstructObjective needs the data module of +data=instruct.")
        super().__init__(name, data, lr=lr, **options)
        if self._is_causal == data._encoder_decoder:
            raise UserError(
                f"{name} is {'a causal model' if self._is_causal else 'an encoder-decoder'}, and the data was prepared "
                f"for the other kind. Set data.encoder_decoder={str(not self._is_causal).lower()}."
            )
        self.metric = metric
        self._max_length, self._max_new_tokens = data._limits.max_length, data.max_new_tokens
        self._stop_ids = data._renderer.stop_ids
        check_length(self.model, "data.max_length", self._max_length)
        if isinstance(data.collator, StreamCollator) and data.collator.chunk_size:
            check_length(self.model, "data.collator.chunk_size", data.collator.chunk_size)
        if isinstance(data.collator, PackedCollator):
            self._isolation = find_isolation(self.model, self._example_ids[0], self._max_length)
        if data.steps_per_epoch("test"):
            prompt = data._prompt_limit * self._is_causal
            check_length(
                self.model, f"data.max_new_tokens plus a prompt's {prompt} tokens", prompt + data.max_new_tokens
            )

    def score(self, predictions: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        by_task = defaultdict(list)
        for record in predictions:
            by_task[record["task"]].append(score_example(record["prediction"], record["references"]))
        metrics: dict[str, float] = {}
        scores = {}
        for task, examples in by_task.items():
            dataset = task.rpartition("/")[2] if self.metric == "auto" else self.metric
            kind = SCROLLS.get(dataset, "rouge" if self.metric == "auto" else self.metric)
            means = average(examples)
            scores[task] = means["scrolls_score"] = means[SCORES[kind]]
            metrics |= {f"{task}/{name}": value for name, value in means.items() if len(by_task) > 1}
        counted = [score for task, score in scores.items() if task.rpartition("/")[2] != NOT_IN_THE_MEAN]
        overall = average([example for examples in by_task.values() for example in examples])
        return overall | {"scrolls_score": round(fmean(counted or scores.values()), 4)} | metrics

    def export(self, folder: str | os.PathLike[str]) -> None:
        data = self._data
        used = data._renderer.template.chat_template or data.tokenizer.pretrained.chat_template
        self._export_model(Path(folder), used if data._renderer.uses_chat else None)
        write_settings(
            Path(folder), self._recipe, {"template": asdict(data._renderer.template), "max_length": self._max_length}
        )

    def _predict(self, batch: Batch, rows: list[int]) -> list[list[dict[str, Any]]]:
        new = generate(self.model, batch["input_ids"][rows], batch["attention_mask"][rows], **self._generation_limits())
        predictions = []
        for row, tokens, is_token in zip(rows, new.tokens, new.is_token, strict=True):
            ids = tokens[is_token].tolist()
            stopped = ids[-1] in self._stop_ids
            text = self._data.tokenizer.decode(ids[: len(ids) - stopped], skip_special_tokens=True)
            predictions.append(
                [{"prediction": text.strip(), "references": batch["references"][row], "stopped": stopped}]
            )
        return predictions

    def _count_rows(self, batch: Batch) -> Tensor:
        return (
            ((batch["row_ids"] >= 0) & ~batch["is_continued"]).sum()
            if "is_continued" in batch
            else super()._count_rows(batch)
        )
