"""The objective of `+data=instruct`."""

import os
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import Tensor

from ldata import BatchSpec, Randomness, TokenObjective, UserError, hook, hooks_of
from ldata.common import check_choice, derive_key, scramble
from ldata.modeling import Batch, Sampling, check_length, write_settings
from ldata.recipes.instruct.collator import PackedCollator, StreamCollator
from ldata.recipes.instruct.datamodule import InstructDataModule, InstructFormat
from ldata.text import NOT_IN_SCROLLS_MEAN, SCROLLS_DATASETS, SCROLLS_SCORES, average_scores, score_example


class InstructObjective(TokenObjective):
    """The mean cross-entropy over all answer tokens of a step; at test time, generation and its scores.

    Args:
        name: A Hub id or folder.
        data: The data module.
        metric: What counts as a task's `scrolls_score`: "rouge", "f1", "exact_match", or a SCROLLS dataset's name.
            "auto" goes by the task's name if that is such a dataset, and else takes ROUGE.
        temperature, top_p, top_k, min_p: With any of them, a test samples its answers rather than taking the likeliest
            tokens. A row's draws depend only on the seed and the row.
        repetition_penalty: As in transformers, for greedy and sampled answers alike.
        **options: See `Objective`.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        data: InstructDataModule,
        *,
        metric: str = "auto",
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        lr: float = 2e-5,
        **options: Any,
    ) -> None:
        check_choice("model.metric", metric, ("auto", *SCROLLS_SCORES, *SCROLLS_DATASETS))
        if not isinstance(data, InstructDataModule):
            raise UserError("InstructObjective needs the data module of +data=instruct.")
        self.__sampling = Sampling(temperature, top_p, top_k, min_p, repetition_penalty)
        self.__data = data
        super().__init__(name, data, lr=lr, **options)
        self.metric = metric
        form = self.__format()
        is_encoder_decoder = bool(self.model.config.is_encoder_decoder)
        if is_encoder_decoder != form.encoder_decoder:
            raise UserError(
                f"{name} is {'an encoder-decoder' if is_encoder_decoder else 'a causal model'}, and the data was "
                f"prepared for the other kind. Set data.encoder_decoder={str(is_encoder_decoder).lower()}."
            )
        check_length(self.model, "data.max_length", form.limits.max_length)
        if isinstance(data.collator, StreamCollator) and data.collator.chunk_size:
            check_length(self.model, "data.collator.chunk_size", data.collator.chunk_size)
        if isinstance(data.collator, PackedCollator) and not is_encoder_decoder:
            hooks_of(self).token_model().prepare_for_packs(form.limits.max_length)
        if data.steps_per_epoch("test"):
            prompt = 0 if is_encoder_decoder else form.longest_prompt
            option = f"data.max_new_tokens plus a prompt's {prompt} tokens"
            check_length(self.model, option, prompt + form.max_new_tokens)

    @hook
    def needed_tokens(self) -> Collection[int]:
        renderer, tokenizer = self.__format().renderer, self.__data.tokenizer
        spelled = tokenizer.spelled_ids(renderer.template.chat_template or renderer.template.template)
        return {*super().needed_tokens(), *renderer.stop_ids, *spelled}

    @hook
    def batch_spec(self) -> BatchSpec:
        return BatchSpec(max_length=self.__format().limits.max_length, collators="padded, packed or stream")

    @hook
    def count_rows(self, batch: Batch) -> Tensor:
        if "is_continued" in batch:  # a row that straddles chunks counts in its first
            return ((batch["row_ids"] >= 0) & ~batch["is_continued"]).sum()
        return super().count_rows(batch)

    @hook
    def predict_rows(self, batch: Batch, rows: list[int]) -> list[list[dict[str, Any]]]:
        form = self.__format()
        stop_ids = form.renderer.stop_ids
        prompts, mask = batch["input_ids"][rows], batch["attention_mask"][rows]
        rng = Randomness(scramble(derive_key(self.__data.seed, "samples"), batch["row_ids"][rows].cpu().numpy()))
        draws = rng.uniform("answer", form.max_new_tokens)
        model = hooks_of(self).token_model()
        generated = model.generate(prompts, mask, form.max_new_tokens, stop_ids, sampling=self.__sampling, draws=draws)
        predictions = []
        for row, tokens, is_token in zip(rows, generated.tokens, generated.is_token, strict=True):
            ids = tokens[is_token].tolist()
            stopped = ids[-1] in stop_ids
            text = self.__data.tokenizer.decode(ids[:-1] if stopped else ids, skip_special_tokens=True)
            record = {"prediction": text.strip(), "references": batch["references"][row], "stopped": stopped}
            predictions.append([record])
        return predictions

    def derived_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        metrics = super().derived_metrics(means)
        return metrics | self.score(self.predictions) if self.trainer.testing else metrics

    def score(self, predictions: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        """Returns the test metrics: means over all rows, and with several tasks those of each too."""
        by_task = defaultdict(list)
        for record in predictions:
            by_task[record["task"]].append(score_example(record["prediction"], record["references"]))
        of_tasks: dict[str, float] = {}
        scores = {}
        for task, examples in by_task.items():
            means = average_scores(examples)
            scores[task] = means["scrolls_score"] = means[SCROLLS_SCORES[self.__kind_of_score(task)]]
            if len(by_task) > 1:
                of_tasks |= {f"{task}/{name}": value for name, value in means.items()}
        counted = [score for task, score in scores.items() if task.rpartition("/")[2] != NOT_IN_SCROLLS_MEAN]
        overall = average_scores([example for examples in by_task.values() for example in examples])
        return overall | {"scrolls_score": round(fmean(counted or scores.values()), 4)} | of_tasks

    def export(self, folder: str | os.PathLike[str]) -> None:
        form = self.__format()
        renderer = form.renderer
        hooks_of(self).token_model().add_stop_tokens(renderer.stop_ids)
        chat_template: Any = renderer.chat.for_export() if renderer.uses_chat else None
        hooks_of(self).backbone().save(Path(folder), self.__data.tokenizer.with_chat_template(chat_template))
        template = asdict(renderer.template) | {"end_of_turn_tokens": renderer.labelling.end_of_turn_tokens}
        write_settings(Path(folder), "instruct", {"template": template, "max_length": form.limits.max_length})

    def __format(self) -> InstructFormat:
        """It is asked for each time, since resuming a checkpoint may change the version of the encoding."""
        return hooks_of(self.__data).instruct_format()

    def __kind_of_score(self, task: str) -> str:
        if self.metric == "auto":
            return SCROLLS_DATASETS.get(task.rpartition("/")[2], "rouge")
        return SCROLLS_DATASETS.get(self.metric, self.metric)
