"""The evaluations that need all texts at once: retrieval from a corpus, and the similarity of pairs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ldata import Ragged, Task
from ldata.common import Array
from ldata.modeling import RANKING_METRICS, deepest_rank, score_ranking, spearman
from ldata.recipes.embed_same_task.collator import ContrastiveCollator
from ldata.recipes.embed_same_task.evaluation.run_files import RunFiles
from ldata.recipes.embed_same_task.evaluation.search import Searcher
from ldata.recipes.embed_same_task.known_positives import queries_as_passages
from ldata.recipes.embed_same_task.similarities import similarity_of_pairs
from ldata.recipes.embed_same_task.tasks import EmbedKind, kind_of
from ldata.recipes.embed_same_task.texts import finished_passages, finished_queries
from ldata.store import Store

# Queries are scored in up to two forms. These are the prefixes of their metrics.
PLAIN = ""
WITH_EXAMPLES = "with_examples/"


class Benchmark(Protocol):
    """Texts, held as finished token ids, with a way to score an embedder on them."""

    def names(self) -> list[str]:
        """Returns the keys of `score`'s result."""

    def score(self, searcher: Searcher, run_files: RunFiles | None = None) -> dict[str, float]:
        """Embeds the texts and returns the metrics. All ranks must call it. Any rankings go to `run_files`."""


@dataclass(frozen=True)
class Retrieval:
    """A `Benchmark` that ranks a corpus for each query.

    Attributes:
        queries: The same queries in each form, under the prefix of its metrics.
        corpus: The passages.
        grades: For each query, the gain of each relevant index of `corpus`.
        itself: For each query, the index of its own text in `corpus`, which is not ranked unless it is relevant; or -1.
        query_ids, document_ids: What a run file calls each query and each passage.
        is_classification: Whether the corpus is the names of classes.
        metrics: Those of a ranking, such as "ndcg@10".
    """

    queries: Mapping[str, Ragged]
    corpus: Ragged
    grades: Sequence[Mapping[int, float]]
    itself: Sequence[int]
    query_ids: Sequence[object]
    document_ids: Sequence[object]
    is_classification: bool = False
    metrics: Sequence[str] = RANKING_METRICS

    def names(self) -> list[str]:
        """Returns the keys of `score`'s result."""
        metrics = ["class_accuracy"] if self.is_classification else self.metrics
        return [prefix + metric for prefix in self.queries for metric in metrics]

    def score(self, searcher: Searcher, run_files: RunFiles | None = None) -> dict[str, float]:
        """Returns the ranking metrics, or the accuracy of a classification, for each form of the queries."""
        depth = deepest_rank(self.metrics)
        embeddings = torch.cat([searcher.embed_all(ids) for ids in self.queries.values()])
        nearest = searcher.nearest(embeddings, self.corpus, depth + 1)  # one more, for the query's own text
        by_form = [values.chunk(len(self.queries)) for values in nearest]
        metrics: dict[str, float] = {}
        for prefix, scores, indices in zip(self.queries, *by_form, strict=True):
            rankings = [self._ranking(query, indices[query], scores[query], depth) for query in range(len(indices))]
            of_queries = list(map(self._score_query, rankings, self.grades))
            metrics |= {prefix + name: fmean(each[name] for each in of_queries) for name in of_queries[0]}
            if run_files:
                run_files.write(prefix, self.query_ids, self.document_ids, rankings, self.grades, of_queries)
        return metrics

    def _ranking(self, query: int, indices: Tensor, scores: Tensor, depth: int) -> dict[int, float]:
        """Returns the similarity of each passage that is found for a query, the best first."""
        found = dict(zip(indices.tolist(), scores.tolist(), strict=True))
        if self.itself[query] not in self.grades[query]:
            found.pop(self.itself[query], None)
        return dict(islice(found.items(), depth))

    def _score_query(self, ranking: Mapping[int, float], relevant: Mapping[int, float]) -> dict[str, float]:
        if self.is_classification:
            return {"class_accuracy": float(next(iter(ranking)) in relevant)}
        return score_ranking(list(ranking), relevant, self.metrics)


@dataclass(frozen=True)
class Similarity:
    """A `Benchmark` that compares the similarities of pairs of texts with their true scores.

    Attributes:
        firsts: The first text of each pair, in each form, as a `Retrieval`'s queries are.
        seconds: The second text of each pair.
        scores: The true score of each pair.
    """

    firsts: Mapping[str, Ragged]
    seconds: Ragged
    scores: Array

    def names(self) -> list[str]:
        """Returns the keys of `score`'s result."""
        return [f"{prefix}spearman" for prefix in self.firsts]

    def score(self, searcher: Searcher, run_files: RunFiles | None = None) -> dict[str, float]:
        """Returns Spearman's correlation for each form of the first texts. Pairs have no ranking to write."""
        seconds = searcher.embed_all(self.seconds)
        metrics = {}
        for prefix, ids in self.firsts.items():
            similarities = similarity_of_pairs(searcher.embed_all(ids), seconds, searcher.similarity)
            metrics[f"{prefix}spearman"] = spearman(similarities.numpy(), self.scores)
        return metrics


def from_rows(
    store: Store, task: Task, row_ids: Array, training_ids: Array, collator: ContrastiveCollator
) -> Retrieval:
    """Returns the benchmark that stored rows of one task make.

    Each distinct query is ranked against the positives of all rows, and as many of their negatives as a group holds.

    Args:
        training_ids: The task's training rows, the first of which are the in-context examples.
    """
    kind = kind_of(task)
    renderer = kind.renderer
    instructed = store.read("instructed", row_ids) > 0
    corpus, index_of, positives = _corpus_of_rows(store, row_ids, kind, collator)

    queries = store.read("query", row_ids).flat()
    first_row_of_query: dict[int, int] = {}
    grades: dict[int, dict[int, float]] = defaultdict(dict)  # by the first row of each query
    for row, identity in enumerate(store.texts.identities(queries).tolist()):
        first_row = first_row_of_query.setdefault(identity, row)
        grades[first_row] |= dict.fromkeys(positives[row].tolist(), 1.0)
    first_rows = np.array(list(grades))

    forms = {PLAIN: store.texts.tokens(queries[first_rows])}
    example_count = collator.most_examples(renderer) if collator.uses_examples(kind) else 0
    example_ids = training_ids[:example_count]
    example_ids = example_ids[store.read("responses", example_ids).lengths > 0]
    if len(example_ids) and instructed.all():
        example_queries = store.texts.tokens(store.read("query", example_ids).head(1).flat())
        responses = store.texts.tokens(store.read("responses", example_ids).head(1).flat())
        forms[WITH_EXAMPLES] = collator.after_examples(forms[PLAIN], example_queries, responses, renderer)
    finished = {
        prefix: finished_queries(store, row_ids[first_rows], kind, collator, ids) for prefix, ids in forms.items()
    }
    itself = [index_of.get(identity, -1) for identity in queries_as_passages(store, row_ids[first_rows]).tolist()]
    return Retrieval(finished, corpus, list(grades.values()), itself, row_ids[first_rows].tolist(), range(len(corpus)))


def from_graded_rows(store: Store, task: Task, row_ids: Array, collator: ContrastiveCollator) -> Similarity:
    """Returns the benchmark that stored rows of a graded task make, with as many passages of each as a group holds."""
    kind = kind_of(task)
    passages = store.read("passages", row_ids, first=kind.group_size)
    row_of_pair = row_ids.repeat(passages.lengths)
    return Similarity(
        firsts={PLAIN: finished_queries(store, row_of_pair, kind, collator)},
        seconds=finished_passages(store, row_of_pair, kind, collator, passages.flat()),
        scores=store.read("scores", row_ids).head(kind.group_size).flat(),
    )


def _corpus_of_rows(
    store: Store, row_ids: Array, kind: EmbedKind, collator: ContrastiveCollator
) -> tuple[Ragged, dict[int, int], Ragged]:
    """Collects the distinct passages of the rows.

    Returns:
        Their finished ids, the index of each by its identity, and for each row the indices of its positives.
    """
    positive_counts = store.read("positives", row_ids)
    passages = store.read("passages", row_ids, first=positive_counts + kind.group_size - 1)
    references = passages.flat()
    row_of_reference = np.arange(len(row_ids)).repeat(passages.lengths)
    identities, firsts, indices = np.unique(store.texts.identities(references), return_index=True, return_inverse=True)

    corpus = finished_passages(store, row_ids[row_of_reference[firsts]], kind, collator, references[firsts])
    index_of = {identity: index for index, identity in enumerate(identities.tolist())}
    return corpus, index_of, Ragged.from_lengths(indices, passages.lengths).head(positive_counts)
