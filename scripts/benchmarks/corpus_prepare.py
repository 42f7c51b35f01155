"""Speed and memory of preparing a corpus.

usage: python scripts/benchmarks/corpus_prepare.py speed FILE [--recipe bert_corpus] [OVERRIDE ...]
       python scripts/benchmarks/corpus_prepare.py memory FILE [--megabytes 100 1000] [OVERRIDE ...]

FILE is JSON Lines or a JSON array, or else plain text, whose paragraphs are joined into documents of about 3 kB. It may
be compressed with gzip, as /usr/share/dictd/gcide.dict.dz of Debian's dict-gcide is.
speed    CPU time on one thread, in turn with the tokenizer alone on the same documents, already in memory. Each
         document comes once, and both sides start each round with a new tokenizer that is loaded already.
memory   For each size, the wall time and the highest resident memory of any process of `python -m ldata.prepare`. The
         documents are repeated, each numbered and rotated, up to that size.
"""

import argparse
import copy
import gzip
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import cycle
from pathlib import Path

from timing import spread, use_one_thread

import ldata

TOKENIZER = "google-bert/bert-base-uncased"
DOCUMENT_CHARACTERS = 3000
BATCH_SIZE = 1000  # as in `datasets.map`


def read_documents(source: Path, column: str) -> list[str]:
    data = gzip.decompress(source.read_bytes()) if source.suffix in (".gz", ".dz") else source.read_bytes()
    content = data.decode(errors="replace")  # dict-gcide has a few stray bytes
    if ".json" in source.name:
        rows = json.loads(content) if content.startswith("[") else map(json.loads, content.strip().split("\n"))
        return [row[column] for row in rows]
    documents = [""]
    for line in content.splitlines(keepends=True):
        documents[-1] += line
        if len(documents[-1]) >= DOCUMENT_CHARACTERS and not line.startswith(" "):
            documents.append("")
    return [document for document in documents if document.strip()]


def repeated(documents: list[str], megabytes: int) -> Iterator[str]:
    size = 0
    for number, document in enumerate(cycle(documents)):
        turn = number // len(documents) % len(document)
        text = f"{number} {document[turn:]}{document[:turn]}"
        yield text
        size += len(text.encode())
        if size >= megabytes * 10**6:
            return


def write_corpus(documents: Iterable[str], path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in documents)


def settings(corpus: Path, cache: str, overrides: list[str]) -> list[str]:
    return [f"model.name={TOKENIZER}", f'data.source.path="{corpus}"', f'data.cache_dir="{cache}"', *overrides]


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def speed(corpus: Path, recipe: str, overrides: list[str], rounds: int) -> dict[str, object]:
    use_one_thread()
    texts = [json.loads(line)["text"] for line in corpus.read_bytes().splitlines()]
    batches = [texts[start : start + BATCH_SIZE] for start in range(0, len(texts), BATCH_SIZE)]
    ours, bare = [], []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            data = ldata.from_config(recipe, settings(corpus, cache, [*overrides, "data.num_proc=1"]))
            data.tokenizer.encode([data.tokenizer.digest])  # any pipeline has to load its tokenizer
            ours.append(cpu_seconds(data.prepare_data))
        encode = copy.deepcopy(data.tokenizer.pretrained.backend_tokenizer).encode_batch_fast
        bare.append(sum(cpu_seconds(partial(encode, batch)) for batch in batches))
    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    return {
        "megabytes": round(megabytes, 1),
        "ldata MB/s": round(megabytes / statistics.median(ours), 1),
        "encode_batch_fast MB/s": round(megabytes / statistics.median(bare), 1),
        "times as fast": spread([theirs / own for own, theirs in zip(ours, bare, strict=True)]),
    }


def memory(corpus: Path, recipe: str, overrides: list[str]) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "ldata.prepare", f"+data={recipe}", *settings(corpus, cache, overrides)]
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
    parser.add_argument("--recipe", default="bert_corpus")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_intermixed_args()
    documents = read_documents(given.file, given.column)
    with tempfile.TemporaryDirectory() as folder:
        corpus = Path(folder, "corpus.jsonl")
        if given.measure == "speed":
            write_corpus(documents, corpus)
            print(json.dumps(speed(corpus, given.recipe, given.overrides, given.rounds)))
            return
        for megabytes in given.megabytes:
            write_corpus(repeated(documents, megabytes), corpus)
            print(json.dumps({"megabytes": megabytes, **memory(corpus, given.recipe, given.overrides)}))


if __name__ == "__main__":
    main()
