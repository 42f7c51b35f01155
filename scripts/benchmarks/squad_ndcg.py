"""nDCG@10 of exported embedders at finding each question's paragraph in a SQuAD-format file, such as XQuAD's.

usage: python scripts/benchmarks/squad_ndcg.py SQUAD.json EXPORT_FOLDER...

A run with model.lr=0 exports the untuned model.
"""

import json
import sys
from pathlib import Path

import torch

import ldata


def ndcg_at_10(embedder: ldata.Embedder, paragraphs: list[dict]) -> float:
    questions = [(qa["question"], index) for index, paragraph in enumerate(paragraphs) for qa in paragraph["qas"]]
    texts, answers = zip(*questions, strict=True)
    scores = embedder.embed_queries(texts) @ embedder.embed_passages([item["context"] for item in paragraphs]).T
    # Ties count against the right paragraph. With one relevant paragraph, the ideal gain is 1.
    ranks = (scores >= scores.gather(1, torch.tensor(answers)[:, None])).sum(dim=1)
    return float(((ranks <= 10) / torch.log2(ranks + 1.0)).mean())


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    articles = json.loads(Path(sys.argv[1]).read_bytes())["data"]
    paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
    for folder in sys.argv[2:]:
        print(f"{ndcg_at_10(ldata.Embedder.load(folder), paragraphs):.4f}  {folder}")
