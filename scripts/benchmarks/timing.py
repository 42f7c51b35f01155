"""What the benchmarks share."""

import json
import os
import shlex
import statistics
import subprocess
import time
from collections.abc import Iterable

import torch


def use_one_thread() -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)


def time_batches(loader: Iterable[object], epochs: int = 10) -> float:
    """CPU milliseconds a batch."""
    start = time.process_time()
    batches = sum(1 for _ in range(epochs) for _ in loader)
    return (time.process_time() - start) / batches * 1000


def time_baseline(command: str) -> float:
    output = subprocess.run(shlex.split(command), check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])["cpu_ms_per_batch"]


def spread(values: list[float]) -> dict[str, float]:
    return {"median": round(statistics.median(values), 2), "min": round(min(values), 2), "max": round(max(values), 2)}
