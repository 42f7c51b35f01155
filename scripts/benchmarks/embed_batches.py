"""CPU time to prepare an embedder task and to build its batches, at the settings of the bge-en-icl recipe.

usage: python scripts/benchmarks/embed_batches.py TASK.jsonl [--baseline 'COMMAND']

COMMAND times another batch builder on the same file and prints {"cpu_ms_per_batch": ...} as its last line. It is run
in turn with ldata, so that the ratio comes from one machine in one state.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

from timing import spread, time_baseline, time_batches, use_one_thread

import ldata

SETTINGS = [
    "model.name=HuggingFaceTB/SmolLM2-135M",
    "data/split=none",
    "data.sampler.batch_size=64",
    "data.sampler.drop_last=true",
    "data.train_group_size=8",
    "data.collator.query_max_len=2048",
    "data.collator.passage_max_len=512",
    "data.collator.example_query_max_len=256",
    "data.collator.example_passage_max_len=256",
    "data.collator.sub_batch_size=64",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", type=Path)
    parser.add_argument("--baseline")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    use_one_thread()

    with tempfile.TemporaryDirectory() as cache:
        overrides = [*SETTINGS, f'data.source.path="{arguments.task}"', f'data.cache_dir="{cache}"']
        figures: dict[str, object] = {}
        for stage in ("prepare_cpu_s", "reopen_cpu_s"):
            data = ldata.from_config("embed_same_task", overrides)
            _ = data.tokenizer.pretrained  # any pipeline has to load its tokenizer
            start = time.process_time()
            data.setup("fit")
            figures[stage] = round(time.process_time() - start, 2)
        figures["input_mb"] = round(arguments.task.stat().st_size / 1e6, 1)
        figures["store_mb"] = round(sum(file.stat().st_size for file in Path(cache).rglob("*.arrow")) / 1e6, 1)

        ours, theirs = [], []
        for _ in range(arguments.rounds):
            ours.append(time_batches(data.train_dataloader()))
            if arguments.baseline:
                theirs.append(time_baseline(arguments.baseline))
    figures["cpu_ms_per_batch"] = spread(ours)
    if theirs:
        figures["baseline_cpu_ms_per_batch"] = spread(theirs)
        figures["times_faster"] = round(statistics.median(theirs) / statistics.median(ours))
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
