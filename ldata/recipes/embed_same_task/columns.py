"""What the store holds for each row. Texts are stored uncut, so changing a length tokenises nothing.

query            a reference to the rendered query
_as_passage      the identity that the query's text has as a passage
passages         references to the rendered positives, then the negatives
responses        what the row answers as an in-context example: one for each positive, or none
positives, negatives     how many of each `passages` holds
scores, scored   teacher scores parallel to `passages`, or none
long_positives   which positives `shuffle_ratio` may shuffle
query_opening, passage_opening   how many tokens stand before the text itself
instructed       whether the query has an instruction, and so the template
instruction      its text, or "" where the row before has the same
type             an index into TASK_TYPES, or NO_TYPE
batch_size, train_group_size     as the row gives them, or 0
_negatives_left_out              under a cap on stored negatives, how many it took
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from ldata import Ragged, SharedTexts
from ldata.recipes.embed_same_task.records import CLUSTERING, TASK_TYPES, EmbedRecord
from ldata.recipes.embed_same_task.template import Renderer
from ldata.store import identities_of

NO_TYPE = -1
_SHUFFLED_ABOVE_CHARACTERS = 100


def encode_records(records: Sequence[EmbedRecord], renderer: Renderer, most_negatives: int | None) -> dict[str, Any]:
    if most_negatives is None:
        return _encode(records, renderer)
    kept = [
        replace(each, neg=each.neg[:most_negatives], scores=each.scores[: len(each.pos) + most_negatives])
        for each in records
    ]
    left_out = [len(whole.neg) - len(each.neg) for whole, each in zip(records, kept, strict=True)]
    return _encode(kept, renderer) | {"_negatives_left_out": np.array(left_out, np.int32)}


def _encode(records: Sequence[EmbedRecord], renderer: Renderer) -> dict[str, Any]:
    instructions = [renderer.template.instruction(record.prompt) for record in records]
    passage_instruction = renderer.template.passage_instruction_for_retrieval
    templated = [bool(record.type and record.type.templated_passages) for record in records]

    queries, as_passages, passages, responses = [], [], [], []
    for record, instruction, like_query in zip(records, instructions, templated, strict=True):
        form, lead = (renderer.query, instruction) if like_query else (renderer.passage, passage_instruction)
        queries.append([renderer.query.render(instruction, record.query)])
        as_passages.append(form.render(lead, record.query))
        passages.append([form.render(lead, text) for text in record.pos + record.neg])
        responses.append([] if instruction is None else list(map(renderer.response, _answers(record))))

    query_opening = renderer.query.opening_lengths(instructions)
    long_positives = [[len(text) > _SHUFFLED_ABOVE_CHARACTERS for text in record.pos] for record in records]
    return {
        "query": SharedTexts(queries),
        "_as_passage": identities_of(as_passages),
        "passages": SharedTexts(passages),
        "responses": SharedTexts(responses),
        "positives": np.array([len(record.pos) for record in records], np.int32),
        "negatives": np.array([len(record.neg) for record in records], np.int32),
        "scores": Ragged.from_lists([record.scores for record in records], np.float32),
        "scored": np.array([bool(record.scores) for record in records], np.uint8),
        "long_positives": Ragged.from_lists(long_positives, np.uint8),
        "query_opening": query_opening,
        "passage_opening": np.where(templated, query_opening, renderer.passage.opening_lengths([passage_instruction])),
        "instructed": np.array([instruction is not None for instruction in instructions], np.uint8),
        "instruction": [now or "" if now != before else "" for before, now in pairwise([None, *instructions])],
        "type": np.array([TASK_TYPES.index(record.type) if record.type else NO_TYPE for record in records], np.int8),
        "batch_size": np.array([record.batch_size or 0 for record in records], np.int32),
        "train_group_size": np.array([record.train_group_size or 0 for record in records], np.int32),
    }


def _answers(record: EmbedRecord) -> list[str]:
    if record.type != CLUSTERING:
        return record.pos
    return [record.category] * len(record.pos) if record.category else []
