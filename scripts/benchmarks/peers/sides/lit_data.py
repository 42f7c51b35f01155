"""LitData, over rows that were tokenised beforehand. It has no collators of its own."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import litdata
import numpy as np
import torch
from litdata.streaming.item_loader import TokensLoader
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer, DataCollatorForLanguageModeling, DataCollatorForSeq2Seq

from peers.clocks import time_loader
from peers.job import Figures, Job
from peers.sides.hf_rows import tokenized_instructions, tokenized_texts

Arrays = dict[str, np.ndarray]


def masked_batches(job: Job, tuned: bool = False) -> Figures:
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    collator = DataCollatorForLanguageModeling(tokenizer)
    if not tuned:
        return _time(job, "rows", lambda: _arrays(tokenized_texts(job, tokenizer)), collator)
    is_special = torch.zeros(len(tokenizer), dtype=torch.bool)
    is_special[tokenizer.all_special_ids] = True

    def blocks() -> list[Tensor]:
        rows = tokenized_texts(job, tokenizer, padding="max_length")["input_ids"]
        return [torch.tensor(ids, dtype=torch.int32) for ids in rows]

    def collate(rows: list[Tensor]) -> dict[str, Tensor]:
        ids = torch.stack(rows).long()
        attention_mask = (ids != tokenizer.pad_token_id).long()
        ids, labels = collator.torch_mask_tokens(ids, is_special[ids])
        return {"input_ids": ids, "attention_mask": attention_mask, "labels": labels}

    return _time(job, "blocks", blocks, collate, job.length)


def instruction_batches(job: Job, tuned: bool = False) -> Figures:
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    tokenizer.pad_token = tokenizer.eos_token

    def collate(rows: list[Arrays]) -> dict[str, Tensor]:
        ids, labels = ([torch.from_numpy(row[key]) for row in rows] for key in ("input_ids", "labels"))
        lengths = torch.tensor([len(row) for row in ids])
        return {
            "input_ids": pad_sequence(ids, True, tokenizer.pad_token_id).long(),
            "attention_mask": (torch.arange(lengths.max()) < lengths[:, None]).long(),
            "labels": pad_sequence(labels, True, -100).long(),
        }

    collator = collate if tuned else DataCollatorForSeq2Seq(tokenizer)
    return _time(job, "rows", lambda: _arrays(tokenized_instructions(job, tokenizer)), collator)


def _arrays(dataset: Any) -> list[Arrays]:
    return [{key: np.array(row[key], np.int32) for key in ("input_ids", "labels") if key in row} for row in dataset]


def _time(job: Job, name: str, rows: Callable[[], list[Any]], collator: Any, block_size: int | None = None) -> Figures:
    # By default these are fixed folders in /tmp, which `optimize` empties.
    os.environ["DATA_OPTIMIZER_CACHE_FOLDER"] = str(job.scratch / "chunks")
    os.environ["DATA_OPTIMIZER_DATA_CACHE_FOLDER"] = str(job.scratch / "data")
    folder = job.shared / name
    if not folder.exists():
        _optimize(rows(), folder, TokensLoader() if block_size else None)
    item_loader = TokensLoader(block_size) if block_size else None
    dataset = litdata.StreamingDataset(str(folder), item_loader=item_loader, shuffle=True, drop_last=True)
    return time_loader(
        litdata.StreamingDataLoader(dataset, batch_size=job.batch_size, collate_fn=collator), job.seconds
    )


def _optimize(rows: list[Any], folder: Path, item_loader: TokensLoader | None) -> None:
    def each(_: int) -> Iterator[Any]:
        yield from rows

    litdata.optimize(
        each,
        [0],
        output_dir=str(folder),
        chunk_bytes="64MB",
        num_workers=1,
        start_method="fork",
        item_loader=item_loader,
    )
