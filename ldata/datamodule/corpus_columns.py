"""What the store holds for each chunk.

input_ids       its tokens, within the tokenizer's frame, such as [CLS] and [SEP]
word_starts     true for each token that starts a word; false for the others and for the frame
text            its characters, if `keep_text` is set
_length         of `input_ids`, so that counting tokens reads none
_cuts_sentence  whether it ends inside a sentence that the next chunk goes on with
_lost           the tokens that truncation took from its document
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ldata.common.ragged import Array, Ragged
from ldata.store.encode import RECORD_INDEX
from ldata.store.shards import concatenate
from ldata.text.chunks import SECTION_CHARACTERS, Tokenized, sections
from ldata.text.tokenizer import Tokenizer
from ldata.text.words import word_starts


@dataclass(frozen=True)
class Chunking:
    """The options of a `CorpusDataModule` that decide its chunks. It is also the context of its batches."""

    max_length: int
    long_texts: str
    chinese_words: str
    keep_text: bool


class _Chunk(NamedTuple):
    section: int
    start: int
    stop: int
    cuts_sentence: bool
    text: str


def encode_documents(documents: Sequence[str], tokenizer: Tokenizer, chunking: Chunking) -> dict[str, Any]:
    groups = [_encode_sections(*group, tokenizer, chunking) for group in _grouped_sections(documents)]
    columns = {name: concatenate([group[name] for group in groups]) for name in groups[0]}
    if chunking.long_texts == "truncate":  # the later sections of a very long document are lost as well
        _, first, own = np.unique(columns[RECORD_INDEX], return_index=True, return_inverse=True)
        tokens = columns["_length"] - sum(map(len, tokenizer.frame))
        totals = np.bincount(own, tokens + columns["_lost"]).astype(np.int64)
        columns = {name: values.take(first) for name, values in columns.items()} | {
            "_lost": (totals - tokens[first]).astype(np.int32)
        }
    return columns


def _grouped_sections(documents: Sequence[str]) -> Iterator[tuple[list[int], list[str]]]:
    """The index of each section's document, and the sections."""
    owners: list[int] = []
    texts: list[str] = []
    size = 0
    for index, document in enumerate(documents):
        for section in sections(document):
            if size >= SECTION_CHARACTERS:
                yield owners, texts
                owners, texts, size = [], [], 0
            owners.append(index)
            texts.append(section)
            size += len(section)
    yield owners, texts


def _encode_sections(owners: list[int], texts: list[str], tokenizer: Tokenizer, chunking: Chunking) -> dict[str, Any]:
    placed = tokenizer.encode_with_places(texts)
    ids, starts = placed.ids, word_starts(texts, placed, tokenizer, chunking.chinese_words)
    limit, truncates = chunking.max_length - sum(map(len, tokenizer.frame)), chunking.long_texts == "truncate"

    chunks = []
    for index, (text, length) in enumerate(zip(texts, ids.lengths.tolist(), strict=True)):
        if length <= limit:
            chunks.append(_Chunk(index, 0, length, False, text))
            continue
        whole, start = Tokenized(text, partial(placed.span, index), starts[index]), 0
        for stop, cuts_sentence in [(limit, False)] if truncates else whole.cuts(limit):
            chunks.append(_Chunk(index, start, stop, cuts_sentence, whole.between(start, stop)))
            start = stop
    chunks = [
        chunk for chunk in chunks if chunk.stop and not (texts[chunk.section] if truncates else chunk.text).isspace()
    ]

    section, first, last, cuts = np.array([chunk[:4] for chunk in chunks], np.int64).reshape(-1, 4).T
    starts.values[ids.starts[section] + first] = True  # even where a word was too long for one chunk
    opening, closing = tokenizer.frame
    no_words = [np.zeros(len(side), bool) for side in tokenizer.frame]
    framed = _framed(ids.take(section).head(last).skip(first), opening, closing)
    words = _framed(starts.take(section).head(last).skip(first), *no_words)
    return {
        RECORD_INDEX: np.array(owners)[section],
        "input_ids": framed,
        "word_starts": words,
        "_length": framed.lengths.astype(np.int32),
        "_cuts_sentence": cuts.astype(np.uint8),
        "_lost": ((ids.lengths[section] - last) * truncates).astype(np.int32),
    } | ({"text": np.array([chunk.text for chunk in chunks], object)} if chunking.keep_text else {})


def _framed(rows: Ragged, opening: Array, closing: Array) -> Ragged:
    if not len(rows):
        return Ragged.from_lengths(rows.flat(), [])
    return Ragged.join([Ragged.repeat(opening, len(rows)), rows, Ragged.repeat(closing, len(rows))])
