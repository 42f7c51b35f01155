"""CPU time and peak memory of mining and of an evaluation corpus, on generated texts and with a tiny model.

usage: python scripts/benchmarks/mining_memory.py [--sizes 10000 100000] [--width 64] [--queries 1000]

A size is the number of rows to mine, each with a passage of its own, and the number of passages in the corpus. Each
figure comes from a new process with one thread, on Linux. Times leave out the imports. `peak_mb` counts the pages of
mapped files too, which ranks share and the system takes back when it needs them; `own_mb` does not.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import re
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from timing import use_one_thread

from ldata import evaluate, mine
from ldata.recipes.embed_same_task.evaluation.search import TopMatches
from ldata.recipes.embed_same_task.evaluation.sets import EvaluationSet
from ldata.runner import cli, run  # noqa: F401  (an import, so it is not timed)

WORDS = ["".join(letters) for letters in itertools.product("bdgklmnprst", "aeiou", "bdgklmnprst", "aeiou")]


def write_model(folder: Path, width: int) -> None:
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    transformers.BertTokenizer({token: index for index, token in enumerate(tokens)}).save_pretrained(folder)
    config = transformers.BertConfig(
        vocab_size=len(tokens), hidden_size=width, intermediate_size=width, num_hidden_layers=1, num_attention_heads=2
    )
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(folder)


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def write_inputs(folder: Path, size: int, queries: int) -> None:
    """Writes pairs and a BEIR folder. A passage has 30 to 110 tokens, which is about what MS MARCO's have."""
    rng = random.Random(0)

    def text(least: int, most: int) -> str:
        return " ".join(rng.choices(WORDS, k=rng.randint(least, most)))

    write_rows(folder / "pairs.jsonl", ({"query": text(4, 10), "pos": [text(30, 110)]} for _ in range(size)))
    write_rows(folder / "beir/corpus.jsonl", ({"_id": f"d{n}", "text": text(30, 110)} for n in range(size)))
    write_rows(folder / "beir/queries.jsonl", ({"_id": f"q{n}", "text": text(4, 10)} for n in range(queries)))
    qrels = ({"query-id": f"q{n}", "corpus-id": f"d{rng.randrange(size)}", "score": 1} for n in range(queries))
    write_rows(folder / "beir/qrels/test.jsonl", qrels)


def megabytes(name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1000


def add_time_of(cls: type, method: str, figures: dict[str, float], name: str) -> None:
    """Makes each call of a method add its CPU time to `figures[name]`."""
    untimed = getattr(cls, method)

    def timed(*arguments: Any) -> Any:
        start = time.process_time()
        result = untimed(*arguments)
        figures[name] = figures.get(name, 0) + time.process_time() - start
        return result

    setattr(cls, method, timed)


def measure(command: str, overrides: list[str]) -> dict[str, float]:
    """Runs a command in this process, which must be a new one."""
    use_one_thread()
    os.dup2(2, 1)  # the command's lines are no figures
    figures: dict[str, float] = {"own_mb": 0}

    def watch_memory() -> None:
        while True:
            figures["own_mb"] = max(figures["own_mb"], megabytes("RssAnon"))
            time.sleep(0.05)

    threading.Thread(target=watch_memory, daemon=True).start()
    add_time_of(TopMatches, "add", figures, "search_s")
    add_time_of(EvaluationSet, "load", figures, "loading_the_set_s")
    sys.argv = ["ldata", *overrides]
    start = time.process_time()
    cli.run({"mine": mine.main, "evaluate": evaluate.main}[command], mine.CHOICES if command == "mine" else None)
    seconds = time.process_time() - start
    figures |= {"peak_mb": megabytes("VmHWM"), "cpu_s": seconds, "without_search_s": seconds - figures["search_s"]}
    return {name: round(value, 2) for name, value in figures.items()}


def in_new_process(command: str, overrides: list[str]) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, command, overrides).result()


def figures_at(size: int, width: int, queries: int) -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model(folder / "model", width)
        write_inputs(folder, size, queries)
        common = [f"model.name={folder}/model", f"data.cache_dir={folder}/cache", "trainer.accelerator=cpu"]
        mining = [*common, f"data.source.path={folder}/pairs.jsonl", f"mine.output={folder}/mined.jsonl"]
        scoring = [*common, "+data=embed_same_task", f"data.eval.beir={folder}/beir"]
        return {
            "mining": in_new_process("mine", [*mining, "mine.margin=null"]),
            "corpus, first start": in_new_process("evaluate", [*scoring, f"output_dir={folder}/first"]),
            "corpus, later start": in_new_process("evaluate", [*scoring, f"output_dir={folder}/later"]),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--width", type=int, default=64, help="of the model")
    parser.add_argument("--queries", type=int, default=1000, help="of the evaluation set")
    given = parser.parse_args()
    by_size = {size: figures_at(size, given.width, given.queries) for size in given.sizes}
    smallest, largest = by_size[min(by_size)], by_size[max(by_size)]
    for work in smallest:
        for size, figures in by_size.items():
            print(json.dumps({"work": work, "size": size, **figures[work]}))
        growth = {name: round(largest[work][name] / value, 2) for name, value in smallest[work].items() if value}
        print(json.dumps({"work": work, "growth": growth}))
