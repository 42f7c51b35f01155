"""sentence-transformers' trainer."""

import time
from contextlib import nullcontext

from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.base.losses.merged_forward import column_merging_disabled
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from peers import inputs
from peers.job import TEMPERATURE, Figures, Job
from peers.sides.hf_trainer import arguments, fit, ready


def embedder(job: Job, merge_columns: bool = True, compile: bool = False) -> Figures:
    model = ready(job, SentenceTransformer(job.model, device=job.device), compile)
    model.max_seq_length = job.length
    loss = MultipleNegativesRankingLoss(model, 1 / TEMPERATURE)

    start = time.perf_counter()
    texts = [[row["query"], *row["pos"], *row["neg"]] for row in inputs.read(job.source)]
    rows = Dataset.from_list([{f"text_{index}": text for index, text in enumerate(row)} for row in texts])
    seconds = time.perf_counter() - start

    trainer = SentenceTransformerTrainer(model, SentenceTransformerTrainingArguments(**arguments(job)), rows, loss=loss)
    with nullcontext() if merge_columns else column_merging_disabled():
        return fit(job, trainer) | {"prepare": seconds}
