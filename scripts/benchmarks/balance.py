"""The padding that each recipe computes, and how evenly 8 ranks of 16 rows share a step's tokens.

usage: python scripts/benchmarks/balance.py DATA_FOLDER

Both are counts, taken from the micro-batches of each recipe's objective on its default model, which is not run.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from peers import inputs
from peers.micro_batches import micro_batches_of

import ldata
from ldata.runner.config import build, compose

RANKS, ROWS, STEPS = 8, 16, 20


def tokens(objective: Any, batch: Any) -> tuple[int, int]:
    """Real and computed."""
    micro_batches, _ = micro_batches_of(objective, batch)
    return sum(int(each.lengths.sum()) for each in micro_batches), sum(each.size for each in micro_batches)


def measure(overrides: list[str]) -> dict[str, float]:
    config = compose(
        [*overrides, "data/split=none", f"data.sampler.batch_size={RANKS * ROWS}", "data.sampler.drop_last=true"]
    )
    objective = build(config, "model", data=(data := build(config, "data")))

    def counts() -> np.ndarray:
        steps = (divmod(step, data.steps_per_epoch()) for step in range(STEPS))
        shares = (
            [data.batch_at(step, epoch=epoch, rank=r, world_size=RANKS) for r in range(RANKS)] for epoch, step in steps
        )
        return np.array([[tokens(objective, batch) for batch in step] for step in shares])

    def imbalance(real: np.ndarray) -> float:
        return round(float((real.max(axis=1) / real.mean(axis=1)).mean()), 3)

    dealt = counts()
    with mock.patch.object(type(data), "row_costs", ldata.hook(lambda data, rows: None)):
        in_order = counts()
    figures = {"padding": round(1 - dealt[..., 0].sum() / dealt[..., 1].sum(), 4)}
    return figures | {"heaviest_over_mean": imbalance(dealt[..., 0]), "without_dealing": imbalance(in_order[..., 0])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA_FOLDER")
    folder = parser.parse_args().data
    with tempfile.TemporaryDirectory() as work:
        retrieval = inputs.retrieval(folder, 1355)
        dolly = inputs.write(inputs.instructions(folder, 990), Path(work, "dolly"))
        cases = [
            ("embed_same_task", inputs.write(inputs.with_distinct_negatives(retrieval), Path(work, "distinct"))),
            ("embed_same_task", inputs.write(retrieval, Path(work, "shared"))),
            ("bert_corpus", folder / inputs.C4),
            ("retromae", folder / inputs.C4),
            ("summarize", folder / "summarize/scitldr/train.jsonl"),
            ("instruct", dolly),
        ]
        for recipe, path in cases:
            figures = measure([f"+data={recipe}", f'data.source.path="{path}"', f"data.cache_dir={work}"])
            print(json.dumps({"recipe": recipe, "file": path.name} | figures), flush=True)


if __name__ == "__main__":
    main()
