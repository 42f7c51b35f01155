"""Speed and memory of preparing a corpus.

usage: python scripts/benchmarks/corpus_prepare.py speed FILE [--megabytes 20] [OVERRIDE ...]
       python scripts/benchmarks/corpus_prepare.py memory FILE [--megabytes 100 1000] [OVERRIDE ...]

FILE's documents are repeated, each numbered and rotated, into one JSON Lines file of that size.
speed    CPU time on one thread, in turn with the tokenizer alone on the same documents, already in memory.
memory   For each size, the wall time and the highest resident memory of any process of `python -m ldata.prepare`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import cycle
from pathlib import Path

from timing import spread, use_one_thread

import ldata

TOKENIZER = "google-bert/bert-base-uncased"
BATCH_SIZE = 1000  # as in `datasets.map`


def write_corpus(source: Path, column: str, megabytes: int, path: Path) -> None:
    content = source.read_text(encoding="utf-8")
    if source.suffix == ".txt":
        documents = [line for line in content.split("\n") if line.strip()]
    else:
        rows = json.loads(content) if content.startswith("[") else map(json.loads, content.strip().split("\n"))
        documents = [row[column] for row in rows]
    with path.open("wb") as file:
        for number, document in enumerate(cycle(documents)):
            # Text without spaces counts as one word, and ldata would tokenise its exact repeats only once.
            turn = number // len(documents) % max(len(document), 1)
            text = f"{number} {document[turn:]}{document[:turn]}"
            file.write(json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n")
            if file.tell() >= megabytes * 10**6:
                return


def settings(corpus: Path, cache: str, overrides: list[str]) -> list[str]:
    return [f"model.name={TOKENIZER}", f'data.source.path="{corpus}"', f'data.cache_dir="{cache}"', *overrides]


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def speed(corpus: Path, overrides: list[str], rounds: int) -> dict[str, object]:
    use_one_thread()
    texts = [json.loads(line)["text"] for line in corpus.read_bytes().splitlines()]
    batches = [texts[start : start + BATCH_SIZE] for start in range(0, len(texts), BATCH_SIZE)]
    tokenizer = ldata.from_config("bert_corpus", settings(corpus, "", overrides)).tokenizer
    backend = tokenizer.pretrained.backend_tokenizer
    bare = {
        "tokenizer(texts)": lambda batch: tokenizer.pretrained(batch, verbose=False),
        "encode_batch": backend.encode_batch,
        "encode_batch_fast": backend.encode_batch_fast,
    }
    times: dict[str, list[float]] = {name: [] for name in ("ldata", *bare)}
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            data = ldata.from_config("bert_corpus", settings(corpus, cache, [*overrides, "data.num_proc=1"]))
            data.tokenizer = tokenizer  # any pipeline has to load its tokenizer
            times["ldata"].append(cpu_seconds(data.prepare_data))
        for name, encode in bare.items():
            times[name].append(sum(cpu_seconds(lambda: len(encode(batch))) for batch in batches))  # noqa: B023
    ours = statistics.median(times["ldata"])
    return {
        "cpu_s": {name: spread(values) for name, values in times.items()},
        "share_of_its_throughput": {name: round(statistics.median(times[name]) / ours, 2) for name in bare},
    }


def memory(corpus: Path, overrides: list[str]) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "ldata.prepare", "+data=bert_corpus", *settings(corpus, cache, overrides)]
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)  # the peak is the highest of the process and of its children
        if status:
            sys.exit(f"{' '.join(command)} failed")
        return {
            "wall_s": round(time.perf_counter() - start),
            "cpu_s": round(usage.ru_utime + usage.ru_stime),
            "peak_mb": round(usage.ru_maxrss * 1024 / 1e6),
            "store_mb": round(sum(file.stat().st_size for file in Path(cache).rglob("*.arrow")) / 1e6),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["speed", "memory"])
    parser.add_argument("file", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--column", default="text")
    parser.add_argument("--megabytes", type=int, nargs="+")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_intermixed_args()
    is_speed = arguments.measure == "speed"
    for megabytes in arguments.megabytes or ([20] if is_speed else [100, 1000]):
        with tempfile.TemporaryDirectory() as folder:
            corpus = Path(folder, "corpus.jsonl")
            write_corpus(arguments.file, arguments.column, megabytes, corpus)
            figures = (
                speed(corpus, arguments.overrides, arguments.rounds)
                if is_speed
                else memory(corpus, arguments.overrides)
            )
        print(json.dumps({"megabytes": megabytes, **figures}))


if __name__ == "__main__":
    main()
