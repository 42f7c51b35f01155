"""Evaluation that needs all texts at once. A benchmark holds finished token ids."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from ldata import Ragged, Task
from ldata.common import Array
from ldata.modeling import DEEPEST_RANK, RANKING_METRICS, score_rankings, spearman
from ldata.recipes.embed_same_task.collator import ContrastiveCollator
from ldata.recipes.embed_same_task.evaluation.search import Searcher
from ldata.recipes.embed_same_task.known_positives import queries_as_passages
from ldata.recipes.embed_same_task.tasks import kind_of
from ldata.store import Store

PLAIN, WITH_EXAMPLES = "", "with_examples/"


class Benchmark(Protocol):
    def names(self) -> list[str]: ...

    def score(self, searcher: Searcher) -> dict[str, float]: ...


@dataclass(frozen=True)
class Retrieval:
    """
    Attributes:
        queries: The same queries in each form, under the prefix of its metrics.
        grades: For each query, the gain of each relevant index of `corpus`.
        itself: For each query, the index of its own text in `corpus`, which is not ranked unless it is relevant; or -1.
        is_classification: Whether the corpus is the names of classes.
    """

    queries: Mapping[str, Ragged]
    corpus: Ragged
    grades: Sequence[Mapping[int, float]]
    itself: Sequence[int]
    is_classification: bool = False

    def names(self) -> list[str]:
        kinds = ["class_accuracy"] if self.is_classification else RANKING_METRICS
        return [prefix + kind for prefix in self.queries for kind in kinds]

    def score(self, searcher: Searcher) -> dict[str, float]:
        embeddings = torch.cat([searcher.embed_all(ids) for ids in self.queries.values()])
        nearest = np.split(searcher.nearest(embeddings, self.corpus, DEEPEST_RANK + 1), len(self.queries))
        metrics: dict[str, float] = {}
        for prefix, found in zip(self.queries, nearest, strict=True):
            rankings = [
                [index for index in ranking if index != own or index in relevant][:DEEPEST_RANK]
                for ranking, own, relevant in zip(found.tolist(), self.itself, self.grades, strict=True)
            ]
            if self.is_classification:
                right = [ranking[0] in relevant for ranking, relevant in zip(rankings, self.grades, strict=True)]
                scores = {"class_accuracy": float(np.mean(right))}
            else:
                scores = score_rankings(rankings, self.grades)
            metrics |= {prefix + name: value for name, value in scores.items()}
        return metrics


@dataclass(frozen=True)
class Similarity:
    """`firsts` are in each form, as a `Retrieval`'s queries are."""

    firsts: Mapping[str, Ragged]
    seconds: Ragged
    scores: Array

    def names(self) -> list[str]:
        return [f"{prefix}spearman" for prefix in self.firsts]

    def score(self, searcher: Searcher) -> dict[str, float]:
        seconds = searcher.embed_all(self.seconds)
        similarities = {prefix: (searcher.embed_all(ids) * seconds).sum(dim=1) for prefix, ids in self.firsts.items()}
        return {f"{prefix}spearman": spearman(values.numpy(), self.scores) for prefix, values in similarities.items()}


def from_rows(
    store: Store, task: Task, row_ids: Array, training_ids: Array, collator: ContrastiveCollator
) -> Retrieval:
    """Each distinct query against the positives of all rows, and as many of their negatives as a group holds.

    Its examples are the task's first training rows.
    """
    kind, texts, positives = kind_of(task), store.texts, store.read("positives", row_ids)
    renderer, instructed = kind.renderer, store.read("instructed", row_ids) > 0
    passages = store.read("passages", row_ids).head(positives + kind.group_size - 1)
    references, owners = passages.flat(), np.arange(len(row_ids)).repeat(passages.lengths)
    ids, firsts, places = np.unique(texts.identities(references), return_index=True, return_inverse=True)
    ending, has_ending = kind.passage_ending(instructed[owners[firsts]])
    corpus = renderer.finish(texts.tokens(references[firsts]), collator.passage_max_len, ending, has_ending)

    queries = store.read("query", row_ids).flat()
    query_ids, rows = texts.identities(queries).tolist(), dict[int, int]()
    grades: dict[int, dict[int, float]] = defaultdict(dict)
    for row, own in enumerate(Ragged.from_lengths(places, passages.lengths).head(positives)):
        grades[rows.setdefault(query_ids[row], row)] |= dict.fromkeys(own.tolist(), 1.0)
    chosen, index_of = np.array(list(grades)), {text: index for index, text in enumerate(ids.tolist())}

    forms = {PLAIN: texts.tokens(queries[chosen])}
    givers = training_ids[: collator.most_examples(renderer) * collator.uses_examples(kind)]
    givers = givers[store.read("responses", givers).lengths > 0]
    if len(givers) and instructed.all():
        asked, answers = (texts.tokens(store.read(name, givers).head(1).flat()) for name in ("query", "responses"))
        forms[WITH_EXAMPLES] = collator.after_examples(forms[PLAIN], asked, answers, renderer)
    finished = {
        prefix: renderer.finish(form, collator.query_max_len, renderer.query.ending, instructed[chosen])
        for prefix, form in forms.items()
    }
    return Retrieval(
        finished,
        corpus,
        list(grades.values()),
        [index_of.get(text, -1) for text in queries_as_passages(store, row_ids[chosen]).tolist()],
    )
