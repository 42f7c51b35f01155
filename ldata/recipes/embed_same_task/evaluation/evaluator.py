"""Scores any embedding function on the held-out rows and the evaluation sets of a data module."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from ldata import Ragged, Replicas, UserError, hooks_of, pad, pipeline_of
from ldata.common import HELD_OUT_SPLITS, check_choice, local_folder
from ldata.modeling import evaluating, to_device
from ldata.recipes.embed_same_task.datamodule import EmbedSameTaskDataModule
from ldata.recipes.embed_same_task.evaluation.benchmarks import Benchmark, Retrieval, from_graded_rows, from_rows
from ldata.recipes.embed_same_task.evaluation.run_files import RunFiles
from ldata.recipes.embed_same_task.evaluation.search import Embed, Searcher
from ldata.recipes.embed_same_task.loss_names import MARGIN_MSE
from ldata.recipes.embed_same_task.similarities import SIMILARITIES
from ldata.recipes.embed_same_task.tasks import kind_of
from ldata.text import ModelInputs


class RetrievalEvaluator:
    """Computes nDCG, recall, MRR and the like, as `EmbedObjective` does at each validation.

    It scores each task's held-out rows as one corpus, and each set of `data.eval`. Texts get the template and the
    lengths of training. The result is the same on any number of ranks, and all of them must call it.

    Example:
        def on_validation_epoch_end(self):
            self.log_dict(self.evaluator.score(self, self.embed))

    Args:
        data: The data module. Nothing is read before the first call.
        trained_prompts: The instructions that the model was trained with before, by task. They only serve to warn
            about a set without one, when nothing is trained.
        rankings_dir: A folder in which the first rank writes each retrieval set's rankings, each time anew.
    """

    def __init__(
        self,
        data: EmbedSameTaskDataModule,
        trained_prompts: Mapping[str, str | None] | None = None,
        *,
        rankings_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(data, EmbedSameTaskDataModule):
            raise UserError(f"RetrievalEvaluator got a {type(data).__name__}. Give it an EmbedSameTaskDataModule.")
        self._data = data
        self._encoding_version: int | None = None
        self._trained_prompts = trained_prompts or {}
        self._rankings_dir = None if rankings_dir is None else local_folder("model.rankings_dir", rankings_dir)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_benchmarks"}

    def metric_names(self, split: str = "validation") -> list[str]:
        """Returns the keys of `score`'s result. This reads all sets, so a fault in one shows now."""
        names = []
        for name, benchmark in self._benchmarks_of(split).items():
            for metric in benchmark.names():
                names += [f"{name}/{metric}", metric]
        return list(dict.fromkeys(names))

    def score(
        self, module: torch.nn.Module, embed: Callable[[ModelInputs], Tensor], split: str = "validation"
    ) -> dict[str, float]:
        """Returns each metric as "SET/METRIC", and as "METRIC" its mean over the sets that have it.

        Args:
            module: Your model. Inputs go to its device, and the ranks of its trainer, if any, share the work.
            embed: Maps `input_ids` and `attention_mask`, padded on the right, to [texts, width]. Texts are ranked by
                the dot product, so normalise the embeddings to rank by cosine.
            split: "validation" or "test". The sets of `data.eval` belong to the first.
        """
        device = next(module.parameters(), torch.empty(0)).device
        pad_id = self._data.tokenizer.pad_id

        def embed_ids(ids: Ragged) -> Tensor:
            embeddings = embed(to_device(pad(ids, pad_id), device))
            if embeddings.ndim != 2 or len(embeddings) != len(ids):
                raise UserError(
                    f"The embedding function gave {list(embeddings.shape)} for {len(ids)} texts. Return one vector "
                    "for each."
                )
            return embeddings.float()

        with torch.no_grad(), evaluating(module):
            return self.score_ids(embed_ids, Replicas.of(module), split)

    def score_ids(
        self, embed: Embed, replicas: Replicas, split: str = "validation", *, similarity: str = "dot"
    ) -> dict[str, float]:
        """Does the same as `score`, for a function that takes a `Ragged` of ids without padding.

        Args:
            similarity: "dot", "cosine", "euclidean" or "manhattan".
        """
        check_choice("similarity", similarity, SIMILARITIES)
        searcher = Searcher(embed, replicas, similarity)
        metrics = {}
        by_metric = defaultdict(list)
        for name, benchmark in self._benchmarks_of(split).items():
            run_files = None
            if self._rankings_dir and replicas.index == 0:
                run_files = RunFiles(self._rankings_dir / split / name)
            for metric, value in benchmark.score(searcher, run_files).items():
                metrics[f"{name}/{metric}"] = value
                by_metric[metric].append(value)
        return metrics | {metric: fmean(values) for metric, values in by_metric.items()}

    def _benchmarks_of(self, split: str) -> dict[str, Benchmark]:
        check_choice("split", split, HELD_OUT_SPLITS)
        version = pipeline_of(self._data).encoding_version
        if version != self._encoding_version:  # a checkpoint may have changed it since the sets were read
            self._encoding_version = version
            vars(self).pop("_benchmarks", None)
        return self._benchmarks[split]

    @cached_property
    def _benchmarks(self) -> dict[str, dict[str, Benchmark]]:
        data = hooks_of(self._data)
        benchmarks = {split: self._from_held_out_rows(split) for split in HELD_OUT_SPLITS}
        prompts = self._trained_prompts if pipeline_of(self._data).only_evaluates else data.task_prompts()
        expects_instruction = bool(prompts) and all(prompts.values())
        for entry in data.retrieval_options().sets:
            if entry.name in benchmarks["validation"]:
                raise UserError(f"data.eval.{entry.name} has the name of a task. Give it another.")
            entry = replace(entry, expects_instruction=expects_instruction)
            benchmarks["validation"][entry.name] = entry.load(data.text_encoder(), self._data.cache_dir)
        for of_split in benchmarks.values():
            for name, benchmark in of_split.items():
                if isinstance(benchmark, Retrieval):
                    of_split[name] = replace(benchmark, metrics=data.retrieval_options().metrics)
        return benchmarks

    def _from_held_out_rows(self, split: str) -> dict[str, Benchmark]:
        data, pipeline = hooks_of(self._data), pipeline_of(self._data)
        most_rows = data.retrieval_options().held_out_rows
        if not pipeline.reads_source or not most_rows:
            return {}
        prepared = pipeline.prepared
        # In-context examples are training rows, unless those are the very rows that are scored.
        training_rows = {} if prepared.splits.stages[split] == "train" else prepared.splits.rows["train"]
        collator = data.text_encoder().lengths
        benchmarks: dict[str, Benchmark] = {}
        for task, row_ids in prepared.rows(split).items():
            kind = kind_of(task)
            if kind.is_graded:
                benchmarks[task.name] = from_graded_rows(prepared.store, task, row_ids[:most_rows], collator)
            elif kind.in_batch_negatives or kind.loss == MARGIN_MSE:
                examples = training_rows.get(task, row_ids[:0])
                benchmarks[task.name] = from_rows(prepared.store, task, row_ids[:most_rows], examples, collator)
        return benchmarks
