"""CPU time to build RetroMAE and masked-LM batches: 32 texts, cut at 512 tokens, with BERT's tokenizer.

usage: python scripts/benchmarks/corpus_batches.py TEXTS.jsonl [--baseline 'COMMAND']

COMMAND times another RetroMAE batch builder on the same file and prints {"cpu_ms_per_batch": ...} as its last line.
All builders are run in turn, so that the ratios come from one machine in one state.
"""

import argparse
import json
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import datasets
from timing import spread, time_baseline, time_batches, use_one_thread
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, DataCollatorForLanguageModeling

import ldata

TOKENIZER, BATCH_SIZE, LENGTH = "google-bert/bert-base-uncased", 32, 512
RECIPES = {
    "retromae": ("retromae", []),
    "retromae, compact": ("retromae", ["data.collator.compact=true"]),
    "token": ("bert_corpus", ["data/collator=token"]),
    "whole_word": ("bert_corpus", ["data/collator=whole_word"]),
    "ngram": ("bert_corpus", ["data/collator=ngram"]),
}
RATIOS = [
    ("baseline", "retromae"),
    ("transformers, Dataset", "whole_word"),
    ("transformers, list", "whole_word"),
]


def transformers_loaders(path: Path) -> dict[str, DataLoader]:
    """Whole-word masking over pre-tokenised rows: in a `Dataset`, and in a list, which leaves the collator alone."""
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    texts = [json.loads(line)["text"] for line in path.read_bytes().splitlines()]
    # Padded beforehand, because the collator cannot pad the offsets that it needs.
    extras = {"return_offsets_mapping": True, "return_special_tokens_mask": True}
    encoded = tokenizer(texts, truncation=True, padding="max_length", max_length=LENGTH, **extras)
    dataset = datasets.Dataset.from_dict(dict(encoded))
    collator = DataCollatorForLanguageModeling(tokenizer, whole_word_mask=True)
    return {
        f"transformers, {name}": DataLoader(rows, BATCH_SIZE, shuffle=True, drop_last=True, collate_fn=collator)
        for name, rows in (("Dataset", dataset), ("list", dataset.to_list()))
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("texts", type=Path)
    parser.add_argument("--baseline")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    use_one_thread()

    with tempfile.TemporaryDirectory() as cache:
        settings = [f'data.source.path="{arguments.texts}"', f'data.cache_dir="{cache}"', f"model.name={TOKENIZER}"]
        settings += ["data/split=none", "data.long_texts=truncate", "data.sampler.drop_last=true"]
        loaders = {
            name: ldata.from_config(recipe, [*own, *settings]).train_dataloader()
            for name, (recipe, own) in RECIPES.items()
        }
        timers: dict[str, Callable[[], float]] = {}
        for name, loader in (loaders | transformers_loaders(arguments.texts)).items():
            next(iter(loader))
            timers[name] = partial(time_batches, loader)
        if arguments.baseline:
            timers["baseline"] = partial(time_baseline, arguments.baseline)
        rounds = [{name: timer() for name, timer in timers.items()} for _ in range(arguments.rounds)]

    times = {name: [each[name] for each in rounds] for name in timers}
    ratios = {
        f"{ours} over {theirs}": round(statistics.median(times[theirs]) / statistics.median(times[ours]), 1)
        for theirs, ours in RATIOS
        if theirs in times
    }
    print(
        json.dumps(
            {"cpu_ms_per_batch": {name: spread(times[name]) for name in times}, "times_faster": ratios}, indent=2
        )
    )


if __name__ == "__main__":
    main()
