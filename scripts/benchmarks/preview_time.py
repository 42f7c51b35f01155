"""Seconds that `ldata.preview` takes on a prepared store of generated rows, after imports, for each recipe.

usage: python scripts/benchmarks/preview_time.py [--rows 1000000]
"""

import argparse
import contextlib
import io
import json
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from scale import anew

import ldata.preview
import ldata.runner.checkpoints
import ldata.runner.report.preview
from ldata.runner.config import compose

RECIPES = ("embed_same_task", "bert_corpus", "retromae", "summarize", "instruct")
WORDS = ("river", "stone", "cloud", "music", "paper", "garden", "winter", "engine", "market", "island", "bridge")


def row_of(recipe: str, rng: random.Random) -> dict[str, Any]:
    first, second, third = (" ".join(rng.choices(WORDS, k=rng.randint(6, 24))) for _ in range(3))
    return {
        "embed_same_task": {"query": first, "pos": [second], "neg": [third]},
        "summarize": {"document": first, "summary": second},
        "instruct": {"instruction": first, "output": second},
    }.get(recipe, {"text": first})


def prepare(settings: list[str], recipe: str) -> None:
    ldata.from_config(recipe, [*settings, "data.num_proc=2"]).prepare_data()


def seconds_to_preview(settings: list[str], recipe: str) -> float:
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        ldata.preview.main(compose([f"+data={recipe}", *settings], root="preview"))
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=10**6)
    rows, rng = parser.parse_args().rows, random.Random(0)
    for name in ldata.__all__:  # ldata imports on first use
        getattr(ldata, name)
    for recipe in RECIPES:
        with tempfile.TemporaryDirectory() as work:
            with (path := Path(work, "rows.jsonl")).open("w") as file:
                file.writelines(json.dumps(row_of(recipe, rng)) + "\n" for _ in range(rows))
            settings = [f"data.source.path={path}", f"data.cache_dir={work}/cache"]
            anew(prepare, settings, recipe)
            first, *later = (anew(seconds_to_preview, settings, recipe) for _ in range(4))
        figures = {"recipe": recipe, "first_time": round(first, 1), "later": round(statistics.median(later), 1)}
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
