"""The form in which the cache keeps a tokenised evaluation set: dicts, lists and flat arrays."""

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict

from ldata.common import Array
from ldata.recipes.embed_same_task.evaluation.benchmarks import Benchmark, Retrieval, Similarity
from ldata.recipes.embed_same_task.spools import RaggedFields, StoredTexts, as_ragged

VERSION = 1  # raise it when the same files and options would be kept differently


class Judged(TypedDict):
    """What a retrieval set has beside its ids. The fields are those of `Retrieval`.

    The grades of a query are (index, grade) pairs, since JSON has no numbers as keys. A set without `document_ids`
    numbers its passages.
    """

    grades: Sequence[Sequence[tuple[int, float]]]
    itself: Sequence[int]
    query_ids: Sequence[Any]
    document_ids: RaggedFields | None
    is_classification: bool


class KeptSet(TypedDict):
    """A tokenised set. It has `scores` if it is made of scored pairs, and else `judged`."""

    first_prompt: str | None
    queries: Mapping[str, RaggedFields]  # in each form; of scored pairs, the first texts
    passages: RaggedFields
    scores: NotRequired[Array]
    judged: NotRequired[Judged]


def benchmark_of(kept: KeptSet) -> Benchmark:
    """Returns the benchmark of a kept set. Its ids stay mapped from the cache."""
    queries = {form: as_ragged(fields) for form, fields in kept["queries"].items()}
    passages = as_ragged(kept["passages"])
    if "scores" in kept:
        return Similarity(queries, passages, kept["scores"])
    judged = kept["judged"]
    document_ids = judged["document_ids"]
    return Retrieval(
        queries,
        passages,
        grades=list(map(dict, judged["grades"])),
        itself=judged["itself"],
        query_ids=judged["query_ids"],
        document_ids=range(len(passages)) if document_ids is None else StoredTexts(document_ids),
        is_classification=judged["is_classification"],
    )
