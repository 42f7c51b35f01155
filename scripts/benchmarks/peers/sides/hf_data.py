"""`datasets` with the transformers collators."""

import time
from pathlib import Path
from typing import Any

from datasets import Dataset, Features, List, Value
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, DataCollatorForLanguageModeling, DataCollatorForSeq2Seq

from peers.clocks import megabytes, time_loader
from peers.job import CORES, Figures, Job
from peers.sides.hf_rows import load, tokenized_instructions, tokenized_texts


def masked_batches(job: Job, whole_words: bool = False, in_memory: bool = False, **options: Any) -> Figures:
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    if whole_words:  # padded beforehand, because the collator cannot pad the offsets that it needs
        options |= {"padding": "max_length", "return_offsets_mapping": True, "return_special_tokens_mask": True}
    collator = DataCollatorForLanguageModeling(tokenizer, whole_word_mask=whole_words)
    return _time(job, tokenized_texts(job, tokenizer, **options), collator, in_memory)


def instruction_batches(job: Job, in_memory: bool = False) -> Figures:
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    tokenizer.pad_token = tokenizer.eos_token
    return _time(job, tokenized_instructions(job, tokenizer), DataCollatorForSeq2Seq(tokenizer), in_memory)


def preparation(job: Job, ids_only: bool = False, backend: bool = False) -> Figures:
    """Whole documents, in chunks. `disk_mb` is the result alone; `cache_mb` has the Arrow copy of the text too."""
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    room, first, last = job.length - 2, tokenizer.cls_token_id, tokenizer.sep_token_id

    def tokenize(rows: dict[str, list[str]]) -> dict[str, Any]:
        unwanted = {"return_attention_mask": False, "return_token_type_ids": False} if ids_only else {}
        chunks = tokenizer(
            rows["text"], truncation=True, max_length=job.length, return_overflowing_tokens=True, **unwanted
        )
        return {key: value for key, value in chunks.items() if key != "overflow_to_sample_mapping"}

    def tokenize_with_backend(rows: dict[str, list[str]]) -> dict[str, Any]:
        texts = (each.ids for each in tokenizer.backend_tokenizer.encode_batch_fast(rows["text"], False))
        return {"input_ids": [[first, *ids[at : at + room], last] for ids in texts for at in range(0, len(ids), room)]}

    start = time.perf_counter()
    chunks = load(job).map(
        tokenize_with_backend if backend else tokenize,
        batched=True,
        num_proc=CORES,
        remove_columns="text",
        features=Features({"input_ids": List(Value("uint16"))}) if ids_only else None,
    )
    return {
        "time": time.perf_counter() - start,
        "disk_mb": megabytes(Path(file["filename"]) for file in chunks.cache_files),
        "cache_mb": megabytes(job.scratch.rglob("*")),
    }


def _time(job: Job, dataset: Dataset, collator: Any, in_memory: bool) -> Figures:
    rows = dataset.to_list() if in_memory else dataset
    return time_loader(DataLoader(rows, job.batch_size, shuffle=True, drop_last=True, collate_fn=collator), job.seconds)
