"""Trains one model with ldata or with sentence-transformers on the same pairs, and scores it.

    python scripts/benchmarks/embed_quality.py squad squad_sentences/ selqa-ass-test.json --systems refreshed peer
    python scripts/benchmarks/embed_quality.py retrieval qed-dev.jsonlines xquad.en.json
    python scripts/benchmarks/embed_quality.py intents train.csv test.csv
    python scripts/benchmarks/embed_quality.py sts stsbenchmark.tsv --systems cosent peer_cosent

It prints a line for each combination of the options that take several values, with the figure of each seed. Every
training is a process with one thread, and its CPU time includes imports, tokenising, mining and clustering. All models
are scored by sentence-transformers' evaluators, so it needs the `dev` extra.
"""

import argparse
import csv
import itertools
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.evaluation import (
    EmbeddingSimilarityEvaluator,
    InformationRetrievalEvaluator,
)

LENGTH = 128
LDATA_SYSTEMS = {
    "random": [],
    "clustered": ["data/sampler=clustered"],
    "refreshed": ["data/sampler=clustered", "data.sampler.refresh=true"],
    "cosent": ["model.loss=cosent"],
}
PEER_SYSTEMS = {
    "peer": [],
    "peer_no_duplicates": ["--no-duplicates"],
    "peer_mined": ["--no-duplicates", "--mined", "1"],
    "peer_cosent": ["--cosent"],
}


@dataclass
class Job:
    """The rows to train on, and sentence-transformers' evaluator for each test set."""

    rows: list[dict[str, Any]]
    tests: dict[str, Any]


@dataclass
class Settings:
    system: str
    model: str
    batch_size: int
    epochs: int
    temperature: float
    rate: float


def ranking(asked: list[tuple[str, set[str]]], passages: list[str]) -> InformationRetrievalEvaluator:
    """Returns the evaluator for queries with the texts that answer them. Equal passages count as one."""
    ids = {text: str(index) for index, text in enumerate(dict.fromkeys(passages))}
    cut_offs = {f"{metric}_at_k": [10] for metric in ("mrr", "ndcg", "accuracy", "precision_recall", "map")}
    return InformationRetrievalEvaluator(
        queries={f"q{index}": query for index, (query, _) in enumerate(asked)},
        corpus={index: text for text, index in ids.items()},
        relevant_docs={f"q{index}": {ids[text] for text in texts} for index, (_, texts) in enumerate(asked)},
        batch_size=128,
        write_csv=False,
        **cut_offs,
    )


def squad(folder: Path, selqa: Path) -> Job:
    """Trains on the sentence pairs of SQuAD's `test` articles, and tests on those of its `dev` articles and SelQA."""

    def pairs(split: str) -> list[tuple[str, str]]:
        sides = [(folder / f"{side}-{split}.txt").read_text(encoding="utf-8").splitlines() for side in ("tgt", "src")]
        return list(zip(*sides, strict=True))

    held_out = pairs("dev")
    questions = json.loads(selqa.read_bytes())
    tests = {
        "SQuAD": ranking([(query, {text}) for query, text in held_out], [text for _, text in held_out]),
        "SelQA": ranking(
            [(row["question"], {row["candidates"][index] for index in row["answers"]}) for row in questions],
            [text for row in questions for text in row["candidates"]],
        ),
    }
    return Job([{"query": query, "pos": text} for query, text in pairs("test")], tests)


def retrieval(qed: Path, xquad: Path) -> Job:
    """Trains on QED's questions and paragraphs, and tests on XQuAD's."""
    rows = map(json.loads, qed.read_text(encoding="utf-8").splitlines())
    paragraphs = [item for article in json.loads(xquad.read_bytes())["data"] for item in article["paragraphs"]]
    asked = [(question["question"], {item["context"]}) for item in paragraphs for question in item["qas"]]
    tests = {"XQuAD": ranking(asked, [item["context"] for item in paragraphs])}
    return Job([{"query": row["question_text"], "pos": row["paragraph_text"]} for row in rows], tests)


def intents(train: Path, test: Path) -> Job:
    """Pairs each text of Banking77 with another of its intent. Test texts are ranked against the training texts."""
    with train.open(newline="", encoding="utf-8") as file, test.open(newline="", encoding="utf-8") as other:
        rows, asked = list(csv.DictReader(file)), list(csv.DictReader(other))
    by_intent = defaultdict(list)
    for row in rows:
        by_intent[row["category"]].append(row["text"])
    rng = random.Random(0)
    pairs = []
    for texts in by_intent.values():
        pairs += [{"query": text, "pos": rng.choice([other for other in texts if other != text])} for text in texts]
    queries = [(row["text"], set(by_intent[row["category"]])) for row in asked]
    return Job(pairs, {"Banking77": ranking(queries, [row["text"] for row in rows])})


def sts(table: Path) -> Job:
    """Trains on the scored pairs of STS-B's training split, and tests on its other two."""
    by_split = defaultdict(list)
    with table.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE):
            pair = {"sentence1": row["sentence1"], "sentence2": row["sentence2"], "score": float(row["score"])}
            by_split[row["split"]].append(pair)
    tests = {}
    for split in ("dev", "test"):
        columns = zip(*(pair.values() for pair in by_split[split]), strict=True)
        tests[f"STS-B {split}"] = EmbeddingSimilarityEvaluator(*columns, batch_size=128, write_csv=False)
    return Job(by_split["train"], tests)


def ldata_command(settings: Settings, seed: int, rows: Path, folder: Path) -> list[str]:
    options = {
        "data.source.path": rows,
        "data/split": "none",
        "data.cache_dir": folder,
        "data.collator.query_max_len": LENGTH,
        "data.collator.passage_max_len": LENGTH,
        "data.sampler.batch_size": settings.batch_size,
        "model.name": settings.model,
        "model.lr": settings.rate,
        "model.temperature": settings.temperature,
        "trainer.max_epochs": settings.epochs,
        "seed": seed,
        "output_dir": folder,
    }
    overrides = [f"{key}={value}" for key, value in options.items()]
    return ["-m", "ldata.train", "+data=embed_same_task", *overrides, *LDATA_SYSTEMS[settings.system]]


def peer_command(settings: Settings, seed: int, rows: Path, folder: Path) -> list[str]:
    options = {name: value for name, value in vars(settings).items() if name != "system"}
    options |= {"seed": seed, "length": LENGTH}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    script = Path(__file__).with_name("embed_quality_peer.py")
    return [str(script), str(rows), str(folder / "export"), *flags, *PEER_SYSTEMS[settings.system]]


def train_and_score(job: Job, settings: Settings, seed: int, extra: list[str]) -> dict[str, float]:
    """Returns the figure on each test set, and the CPU time of the training."""
    with tempfile.TemporaryDirectory() as name:
        rows, folder = Path(name, "pairs.jsonl"), Path(name, "run")
        rows.write_text("".join(json.dumps(row) + "\n" for row in job.rows))
        command = ldata_command if settings.system in LDATA_SYSTEMS else peer_command
        environment = os.environ | {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
        before = seconds_of_children()
        arguments = [sys.executable, *command(settings, seed, rows, folder), *extra]
        subprocess.run(arguments, check=True, stdout=sys.stderr, env=environment)
        seconds = seconds_of_children() - before
        return score(job, str(folder / "export")) | {"CPU seconds": round(seconds)}


def seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def score(job: Job, name: str) -> dict[str, float]:
    """Returns nDCG@10, or Spearman's correlation, on each test set."""
    model = SentenceTransformer(name)
    model.max_seq_length = LENGTH
    return {test: round(evaluator(model)[evaluator.primary_metric], 4) for test, evaluator in job.tests.items()}


def main() -> None:
    jobs = {job.__name__: job for job in (squad, retrieval, intents, sts)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("paths", type=Path, nargs="+")
    systems = ["untuned", *LDATA_SYSTEMS, *PEER_SYSTEMS]
    parser.add_argument("--systems", nargs="+", choices=systems, default=["untuned", "random", "refreshed", "peer"])
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--epochs", type=int, nargs="+", default=[2])
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0.05])
    parser.add_argument("--rates", type=float, nargs="+", default=[3e-4])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    parser.add_argument("--extra", action="append", default=[], help="a further override, or flag of the peer's script")
    given = parser.parse_args()
    torch.set_num_threads(1)
    job = jobs[given.job](*given.paths)
    if "untuned" in given.systems:
        print(json.dumps({"system": "untuned", "model": given.model, **score(job, given.model)}), flush=True)
    trained = [system for system in given.systems if system != "untuned"]
    for system, *values in itertools.product(trained, given.epochs, given.temperatures, given.rates):
        settings = Settings(system, given.model, given.batch_size, *values)
        runs = [train_and_score(job, settings, seed, given.extra) for seed in given.seeds]
        by_seed = {name: [run[name] for run in runs] for name in runs[0]}
        means = {name: round(statistics.mean(figures), 4) for name, figures in by_seed.items()}
        print(json.dumps(vars(settings) | {"extra": given.extra} | means | {"by seed": by_seed}), flush=True)


if __name__ == "__main__":
    main()
