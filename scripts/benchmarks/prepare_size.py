"""Measures how the time, the memory and the store of `ldata.prepare` grow with generated rows for the embedder.

    python scripts/benchmarks/prepare_size.py pairs --rows 1000000 10000000
    python scripts/benchmarks/prepare_size.py scored labelled joined table array --rows 10000 100000

Each size runs in a new process with one thread, up to the summary, and so includes the passes over all rows. Queries
have 8 words and passages 20, drawn from 50,000 by Zipf's law. Memory is the highest resident size, imports included.
"""

import argparse
import json
import os
import random
import string
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

TOKENIZER = "google-bert/bert-base-uncased"
WORDS = 50_000
QUERIES_OF_SCORED_PAIRS = 100
CLASSES = 1000


class Texts:
    """Makes distinct texts, and counts their bytes."""

    def __init__(self) -> None:
        rng = random.Random(0)
        syllables = [first + second for first in string.ascii_lowercase for second in "aeiou"]
        self._words = np.array(["".join(rng.choices(syllables, k=rng.randint(1, 4))) for _ in range(WORDS)], object)
        self._shares = np.cumsum(1 / np.arange(1, WORDS + 1))
        self._rng = np.random.default_rng(0)
        self.bytes = 0

    def make(self, count: int, words: int) -> Iterator[str]:
        for start in range(0, count, 10_000):
            draws = self._rng.random((min(10_000, count - start), words)) * self._shares[-1]
            for row in self._words[np.searchsorted(self._shares, draws)].tolist():
                text = " ".join(row)
                self.bytes += len(text)
                yield text

    def pairs(self, count: int) -> Iterator[dict[str, object]]:
        return (
            {"query": query, "pos": pos} for query, pos in zip(self.make(count, 8), self.make(count, 20), strict=True)
        )


def write_lines(path: Path, rows: Iterable[dict[str, object]]) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def write_table(path: Path, header: str, rows: Iterable[Iterable[object]]) -> None:
    with path.open("w") as file:
        file.write(header + "\n")
        file.writelines(",".join(map(str, row)) + "\n" for row in rows)


def pairs(folder: Path, count: int, texts: Texts) -> None:
    write_lines(folder / "pairs.jsonl", texts.pairs(count))


def table(folder: Path, count: int, texts: Texts) -> None:
    write_table(folder / "pairs.csv", "query,pos", (row.values() for row in texts.pairs(count)))


def array(folder: Path, count: int, texts: Texts) -> None:
    (folder / "pairs.json").write_text(json.dumps(list(texts.pairs(count))))


def scored(folder: Path, count: int, texts: Texts) -> None:
    """A fixed number of queries, so that each has ever more positives and negatives."""
    queries = list(texts.make(QUERIES_OF_SCORED_PAIRS, 8))
    rng = random.Random(0)
    rows = ((rng.choice(queries), text, rng.randint(0, 1)) for text in texts.make(count, 20))
    write_table(folder / "scored.csv", "sentence1,sentence2,score", rows)


def labelled(folder: Path, count: int, texts: Texts) -> None:
    classes = list(texts.make(CLASSES, 4))
    rng = random.Random(0)
    write_table(folder / "labelled.csv", "text,label", ((text, rng.choice(classes)) for text in texts.make(count, 20)))


def joined(folder: Path, count: int, texts: Texts) -> None:
    for name, words in (("queries", 8), ("corpus", 20)):
        write_lines(
            folder / f"{name}.jsonl", ({"_id": n, "text": text} for n, text in enumerate(texts.make(count, words)))
        )
    passages = np.random.default_rng(0).permutation(count).tolist()
    write_table(folder / "qrels.csv", "query_id,corpus_id,score", ((n, passages[n], 1) for n in range(count)))


CASES = {case.__name__: case for case in (pairs, table, array, scored, labelled, joined)}


def write(case: str, count: int, folder: Path) -> None:
    texts = Texts()
    CASES[case](folder, count, texts)
    print(texts.bytes)


def measure(case: str, count: int) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as name:
        data, cache = Path(name, "data"), Path(name, "cache")
        data.mkdir()
        # In another process, since a child starts with its parent's memory.
        writing = [sys.executable, __file__, case, "--rows", str(count), "--write", str(data)]
        text_bytes = int(subprocess.run(writing, check=True, stdout=subprocess.PIPE).stdout)
        options = [f"model.name={TOKENIZER}", f'data.source.path="{data}"', f'data.cache_dir="{cache}"']
        command = [sys.executable, "-m", "ldata.prepare", "+data=embed_same_task", *options]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "TQDM_DISABLE": "1"}
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{' '.join(command)} failed")
        store_bytes = sum(file.stat().st_size for file in cache.rglob("*.arrow"))
    return {
        "case": case,
        "rows": count,
        "text MB": round(text_bytes / 1e6, 1),
        "CPU seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak MB": round(usage.ru_maxrss * 1024 / 1e6),
        "store over text": round(store_bytes / text_bytes, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--write", type=Path, help="only writes the first case, at the first size, into this folder")
    given = parser.parse_args()
    if given.write:
        write(given.cases[0], given.rows[0], given.write)
        return
    for case in given.cases:
        for count in given.rows:
            print(json.dumps(measure(case, count)), flush=True)


if __name__ == "__main__":
    main()
