"""The time of the embedder's loss and its gradient, with and without rows that share a query.

python scripts/benchmarks/false_negative_mask.py [--batch-size 4096] [--shared 0.05]
"""

import argparse
import json
import statistics
import time

import torch

from ldata.recipes.embed_same_task.losses import Contrast, Groups, Rivals

WIDTH = 384
REPEATS = 7


def seconds(batch_size: int, sharing: int) -> float:
    """Returns the time for pairs of which the first `sharing` have one query, and so know one another's positives."""
    queries, passages = (torch.randn(batch_size, WIDTH, requires_grad=True) for _ in range(2))
    ids = torch.randperm(batch_size)
    known = (-1 - ids)[:, None].repeat(1, max(sharing, 1) + 1)  # a query's own identity pads its row
    known[:, 0] = ids
    known[:sharing, :sharing] = ids[:sharing]
    present = torch.ones(batch_size, dtype=torch.bool)
    start = time.perf_counter()
    queries, passages = (torch.nn.functional.normalize(texts) for texts in (queries, passages))
    groups = Groups(passages[:, None], ids[:, None], present[:, None], known, None, None)
    scores = Contrast(0.02, True, "kl_div", None)(queries, groups, Rivals(passages, ids, present, 0))
    scores.loss.sum().backward()
    return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=4096)
    parser.add_argument("--shared", type=float, default=0.05)
    arguments = parser.parse_args()
    size, sharing = arguments.batch_size, round(arguments.batch_size * arguments.shared)
    pairs = [(seconds(size, 0), seconds(size, sharing)) for _ in range(REPEATS)]
    without, with_shared = map(statistics.median, zip(*pairs, strict=True))
    print(
        json.dumps(
            {"without": round(without, 3), "with": round(with_shared, 3), "ratio": round(with_shared / without, 2)}
        )
    )
