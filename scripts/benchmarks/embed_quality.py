"""Trains one model with ldata and with sentence-transformers on the same pairs, for the same steps, and scores both.

    python scripts/benchmarks/embed_quality.py retrieval qed-dev.jsonlines xquad.en.json
    python scripts/benchmarks/embed_quality.py intents train.csv test.csv         (or random_intents)

All models are scored by sentence-transformers' evaluator. It needs the `dev` extra.
"""

import argparse
import csv
import json
import random
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

MODEL, LENGTH, RATE, TEMPERATURE = "google/bert_uncased_L-2_H-128_A-2", 128, 2e-4, 0.05


@dataclass
class Job:
    pairs: list[tuple[str, str]]
    queries: dict[str, str]
    corpus: dict[str, str]
    relevant: dict[str, set[str]]
    batch_size: int
    steps: int


def retrieval(train: Path, test: Path) -> Job:
    rows = map(json.loads, train.read_text(encoding="utf-8").splitlines())
    paragraphs = [item for article in json.loads(test.read_bytes())["data"] for item in article["paragraphs"]]
    asked = [(question, str(index)) for index, item in enumerate(paragraphs) for question in item["qas"]]
    return Job(
        [(row["question_text"], row["paragraph_text"]) for row in rows],
        {question["id"]: question["question"] for question, _ in asked},
        {str(index): item["context"] for index, item in enumerate(paragraphs)},
        {question["id"]: {index} for question, index in asked},
        batch_size=32,
        steps=86,
    )


def intents(train: Path, test: Path, *, shared: bool) -> Job:
    """Each text is paired with five of its intent: the same five as all others, or five of its own."""
    rng, by_intent = random.Random(0), defaultdict(list)
    with train.open(newline="", encoding="utf-8") as file, test.open(newline="", encoding="utf-8") as other:
        rows, asked = list(csv.DictReader(file)), list(csv.DictReader(other))
    for index, row in enumerate(rows):
        by_intent[row["category"]].append(str(index))
    corpus = {str(index): row["text"] for index, row in enumerate(rows)}
    fixed = {intent: rng.sample(own, 5) for intent, own in by_intent.items()}
    partners = {a: fixed[intent] if shared else rng.sample(own, 5) for intent, own in by_intent.items() for a in own}
    pairs = [(corpus[a], corpus[b]) for a in partners for b in partners[a] if a != b]
    queries = {f"q{index}": row["text"] for index, row in enumerate(asked)}
    relevant = {f"q{index}": set(by_intent[row["category"]]) for index, row in enumerate(asked)}
    return Job(pairs, queries, corpus, relevant, batch_size=256, steps=60)


def train_ldata(job: Job, seed: int, folder: Path, *overrides: str) -> SentenceTransformer:
    (folder / "pairs.jsonl").write_text("".join(json.dumps({"query": a, "pos": b}) + "\n" for a, b in job.pairs))
    settings = [
        *[
            "+data=embed_same_task",
            f"data.source.path={folder}/pairs.jsonl",
            "data/split=none",
            "data.use_prompts=false",
        ],
        *[f"data.collator.query_max_len={LENGTH}", f"data.collator.passage_max_len={LENGTH}", f"seed={seed}"],
        *[f"model.name={MODEL}", f"model.lr={RATE}", f"model.temperature={TEMPERATURE}", f"output_dir={folder}/run"],
        *[f"data.sampler.batch_size={job.batch_size}", f"trainer.max_steps={job.steps}", f"data.cache_dir={folder}"],
    ]
    subprocess.run([sys.executable, "-m", "ldata.train", *settings, *overrides], check=True, stdout=sys.stderr)
    return SentenceTransformer(f"{folder}/run/export")


def train_peer(job: Job, seed: int, folder: Path, batch_sampler: str) -> SentenceTransformer:
    model = untuned()
    arguments = SentenceTransformerTrainingArguments(
        output_dir=str(folder),
        per_device_train_batch_size=job.batch_size,
        max_steps=job.steps,
        learning_rate=RATE,
        warmup_steps=0.1,
        batch_sampler=batch_sampler,
        seed=seed,
        save_strategy="no",
        report_to="none",
    )
    pairs = Dataset.from_list([{"anchor": a, "positive": b} for a, b in job.pairs])
    loss = MultipleNegativesRankingLoss(model, scale=1 / TEMPERATURE)
    SentenceTransformerTrainer(model, arguments, pairs, loss=loss).train()
    return model


def untuned() -> SentenceTransformer:
    model = SentenceTransformer(MODEL)
    model.max_seq_length = LENGTH
    return model


def score(job: Job, model: SentenceTransformer) -> float:
    evaluator = InformationRetrievalEvaluator(job.queries, job.corpus, job.relevant, batch_size=128, write_csv=False)
    return round(evaluator(model)["cosine_ndcg@10"], 4)


JOBS = {
    "retrieval": retrieval,
    "intents": partial(intents, shared=True),
    "random_intents": partial(intents, shared=False),
}
SYSTEMS = {
    "ldata": (train_ldata, []),
    "ldata without its mask": (train_ldata, ["model.mask_false_negatives=false"]),
    "sentence-transformers": (train_peer, ["batch_sampler"]),
    "sentence-transformers, no duplicates": (train_peer, ["no_duplicates"]),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    given = parser.parse_args()
    job = JOBS[given.job](given.train, given.test)
    print(json.dumps({"system": "untuned", "pairs": len(job.pairs), "ndcg@10": score(job, untuned())}), flush=True)
    for name, (train, options) in SYSTEMS.items():
        scores = []
        for seed in given.seeds:
            with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
                scores.append(score(job, train(job, seed, Path(folder), *options)))
        print(json.dumps({"system": name, "ndcg@10": scores, "mean": round(statistics.mean(scores), 4)}), flush=True)
