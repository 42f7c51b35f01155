"""The side of sentence-transformers in `embed_quality.py`: trains a model on JSON Lines of pairs, and saves it."""

import argparse
import json
from pathlib import Path

from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import CoSENTLoss, MultipleNegativesRankingLoss
from sentence_transformers.util import mine_hard_negatives


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("output")
    parser.add_argument("--model", required=True)
    for name in ("batch-size", "epochs", "seed", "length"):
        parser.add_argument(f"--{name}", type=int, required=True)
    for name in ("rate", "temperature"):
        parser.add_argument(f"--{name}", type=float, required=True)
    parser.add_argument("--cosent", action="store_true")
    parser.add_argument("--no-duplicates", action="store_true")
    parser.add_argument("--mined", type=int, default=0, help="negatives that the base model finds for each pair")
    parser.add_argument("--mining", type=json.loads, default={}, help="further arguments of mine_hard_negatives")
    given = parser.parse_args()

    model = SentenceTransformer(given.model)
    model.max_seq_length = given.length
    rows = Dataset.from_list([json.loads(line) for line in given.rows.read_text().splitlines()])
    if given.mined:
        options = {"num_negatives": given.mined, "output_format": "n-tuple", "batch_size": 128} | given.mining
        rows = mine_hard_negatives(rows, model, **options)
    loss_class = CoSENTLoss if given.cosent else MultipleNegativesRankingLoss
    arguments = SentenceTransformerTrainingArguments(
        output_dir=given.output,
        per_device_train_batch_size=given.batch_size,
        num_train_epochs=given.epochs,
        learning_rate=given.rate,
        warmup_steps=0.1,
        batch_sampler="no_duplicates" if given.no_duplicates else "batch_sampler",
        seed=given.seed,
        save_strategy="no",
        report_to="none",
    )
    SentenceTransformerTrainer(model, arguments, rows, loss=loss_class(model, scale=1 / given.temperature)).train()
    model.save(given.output)


if __name__ == "__main__":
    main()
