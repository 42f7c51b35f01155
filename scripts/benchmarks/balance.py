"""The padding that each recipe computes, and how evenly 8 ranks of 16 rows share a step's tokens.

usage: python scripts/benchmarks/balance.py DATA_FOLDER

Both are counts, taken from the micro-batches of each recipe's objective on its default model, which is not run.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from peers import inputs

from ldata.runner.config import build, compose

RANKS, ROWS, STEPS = 8, 16, 20


def tokens(objective: Any, batch: Any) -> tuple[int, int]:
    """Real and computed."""
    count = objective._tokens
    count.real = count.computed = 0
    if hasattr(objective, "encoder"):
        objective._micro_batches(batch, objective._present(batch))
    else:
        objective._layouts(objective._prepared(batch))
    return count.real, count.computed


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
    data._costs = lambda rows: None
    figures = {"padding": round(1 - dealt[..., 0].sum() / dealt[..., 1].sum(), 4)}
    return figures | {"heaviest_over_mean": imbalance(dealt[..., 0]), "without_dealing": imbalance(counts()[..., 0])}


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
