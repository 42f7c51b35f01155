"""Measures the time and the memory of grouping an epoch into clusters, without the embedding.

    python scripts/benchmarks/clustering.py --rows 100000 1000000 10000000

The rows are generated pairs, and each gets a random vector in place of a model's. Each size runs in a new process.
"""

import argparse
import json
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
from timing import use_one_thread

import ldata
from ldata.recipes.embed_same_task.clustering.grouping import group_epoch

STORED_ROWS = 200_000  # a weight repeats them, which spares preparing millions


def measure(rows: int, width: int, batch_size: int, folder: Path) -> None:
    use_one_thread()
    stored = min(rows, STORED_ROWS)
    source = folder / "pairs.jsonl"
    source.write_text("".join(json.dumps({"query": f"q {n}", "pos": f"p {n}"}) + "\n" for n in range(stored)))
    options = {"split": ldata.NoSplit(), "tasks": {"pairs": {"weight": rows / stored}}, "cache_dir": folder}
    sampler = ldata.SameTaskSampler(batch_size)
    data = ldata.EmbedSameTaskDataModule(source, "google-bert/bert-base-uncased", sampler=sampler, **options)
    pipeline = ldata.pipeline_of(data)
    plan, rng = pipeline.plans["train"], np.random.default_rng(0)

    def embed_rows(row_ids: np.ndarray, kind: object) -> np.ndarray:
        return rng.random((len(row_ids), width), np.float32)

    start = time.process_time()
    group_epoch(plan, pipeline.prepared, ldata.ClusteredSampler(batch_size), 0, 0, embed_rows, ldata.Replicas())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    seconds = time.process_time() - start
    print(json.dumps({"rows": rows, "CPU seconds": round(seconds), "peak MB": round(peak / 1e6)}), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--width", type=int, default=384)
    parser.add_argument("--batch-size", type=int, default=128)
    given = parser.parse_args()
    for count in given.rows:
        with tempfile.TemporaryDirectory() as name:
            arguments = (count, given.width, given.batch_size, Path(name))
            process = multiprocessing.get_context("spawn").Process(target=measure, args=arguments)
            process.start()
            process.join()
