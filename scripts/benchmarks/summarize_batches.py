"""Times summarisation batches against formatting and tokenising each row for each batch, and the cut of a long post.

python scripts/benchmarks/summarize_batches.py FILE.jsonl
"""

import json
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
from timing import spread, time_batches, use_one_thread
from transformers import AutoTokenizer

import ldata

MODEL, BATCH_SIZE, QUERY, RESPONSE, ROUNDS = "distilbert/distilgpt2", 128, 512, 48, 5


class PerBatch:
    """The least that a loader without a store does: a row that is too long costs it no second pass."""

    def __init__(self, records: list[Any]) -> None:
        self.records = records
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self.records) - BATCH_SIZE + 1, BATCH_SIZE):
            contexts, references = [], []
            for record in self.records[start : start + BATCH_SIZE]:
                ids = self.tokenizer.encode("{document}\n\nTL;DR:".format(**record.values), verbose=False)[-QUERY:]
                contexts.append([220] * (QUERY - len(ids)) + ids)
                ids = [*self.tokenizer.encode(f" {record.references[0]}")[: RESPONSE - 1], 50256]
                references.append(ids + [-1] * (RESPONSE - len(ids)))
            yield torch.tensor(contexts), torch.tensor(references)


def module(source: Any, *, masked: bool = False) -> Any:
    sampler = ldata.ShuffleSampler(BATCH_SIZE, drop_last=True)
    return ldata.SummarizeDataModule(source, MODEL, query={"masked": masked}, sampler=sampler, split=ldata.NoSplit())


def time_cut(data: Any, post: str) -> float:
    record, start = data.parse({"document": post, "summary": "Short."}), time.process_time()
    data.encode([record])
    return (time.process_time() - start) * 1000


def main(path: str) -> None:
    use_one_thread()
    data = module(path)
    records = [data.parse(row) for _, row in data.source.rows_at(path, "FILE", (), None)]
    loaders = {"spaces": data.train_dataloader(), "masked": module(path, masked=True).train_dataloader()}
    baseline, times = PerBatch(records), {name: list[float]() for name in ("per_batch", *loaders)}
    for _ in range(ROUNDS):
        times["per_batch"].append(time_batches(baseline, 1))
        for name, loader in loaders.items():
            times[name].append(time_batches(loader, 30))
    result: dict[str, Any] = {f"{name}_ms": spread(values) for name, values in times.items()}
    for name in loaders:
        result[f"{name}_ratio"] = spread([a / b for a, b in zip(times["per_batch"], times[name], strict=True)])

    text = " ".join(" ".join(record.values["document"] for record in records).split())
    for size in (10**4, 10**5, 10**6):
        post = (text * (size // len(text) + 1))[:size]
        result[f"cut_{size}_characters_ms"] = spread([time_cut(data, post) for _ in range(ROUNDS)])
    print(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1])
