"""What it costs to prepare 100 negatives a row of which training draws 7, with and without a cap on them.

usage: python scripts/benchmarks/negatives.py DATA_FOLDER

The negatives are QED's paragraphs: shared among rows, or numbered so that each is a text of its own. The baseline
tokenises only the texts of each batch, anew in every epoch. CPU time.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

from peers import inputs
from timing import use_one_thread

import ldata

ROWS, NEGATIVES, DRAWN = 400, 100, 7
# ldata gives this tokenizer whole texts. Word by word, it would gain unduly from the numbered copies' repeated words.
MODEL = "google/flan-t5-small"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA_FOLDER")
    pairs, rng = inputs.read(parser.parse_args().data / inputs.QED), random.Random(0)
    use_one_thread()
    tokenizer = ldata.Tokenizer(MODEL).pretrained
    paragraphs = [each["paragraph_text"] for each in pairs]
    shared = [
        {"query": each["question_text"], "pos": [each["paragraph_text"]], "neg": rng.sample(paragraphs, NEGATIVES)}
        for each in pairs[:ROWS]
    ]
    for kind, rows in {"shared": shared, "distinct": inputs.with_distinct_negatives(shared)}.items():
        start = time.process_time()
        for row in rows:
            tokenizer([row["query"], *row["pos"], *rng.sample(row["neg"], DRAWN)], truncation=True, max_length=256)
        epoch = time.process_time() - start
        for cap in (None, 15):
            with tempfile.TemporaryDirectory() as work:
                path, cache = inputs.write(rows, Path(work, "rows")), Path(work, "cache")
                data = ldata.EmbedSameTaskDataModule(path, MODEL, cache_dir=cache, max_stored_negatives=cap)
                _ = data.tokenizer.pretrained
                start = time.process_time()
                data.prepare_data()
                seconds = time.process_time() - start
                size = sum(file.stat().st_size for file in cache.glob("**/*.arrow"))
            figures = {
                "seconds": round(seconds, 1),
                "megabytes": round(size / 1e6, 1),
                "epochs_to_pay": round(seconds / epoch, 1),
            }
            print(json.dumps({"negatives": kind, "cap": cap, "baseline_seconds_an_epoch": round(epoch, 2)} | figures))


if __name__ == "__main__":
    main()
