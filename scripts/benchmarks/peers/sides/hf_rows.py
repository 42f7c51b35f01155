"""Rows tokenised beforehand with `datasets`."""

from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from peers.job import Job


def load(job: Job, path: Path | None = None) -> Dataset:
    path = path or job.source
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return Dataset.from_json(list(map(str, files)), cache_dir=str(job.scratch))


def tokenized_texts(job: Job, tokenizer: PreTrainedTokenizerBase, **options: Any) -> Dataset:
    def tokenize(rows: dict[str, list[str]]) -> Any:
        return tokenizer(rows["text"], truncation=True, max_length=job.length, **options)

    return load(job).map(tokenize, batched=True, remove_columns="text")


def tokenized_instructions(job: Job, tokenizer: PreTrainedTokenizerBase) -> Dataset:
    def tokenize(rows: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        prompts = tokenizer(rows["prompt"])["input_ids"]
        answers = tokenizer([text + tokenizer.eos_token for text in rows["completion"]])["input_ids"]
        pairs = list(zip(prompts, answers, strict=True))
        return {
            "input_ids": [(prompt + answer)[: job.length] for prompt, answer in pairs],
            "labels": [([-100] * len(prompt) + answer)[: job.length] for prompt, answer in pairs],
        }

    return load(job).map(tokenize, batched=True, remove_columns=["prompt", "completion"])
