"""Cuts a corpus's documents into chunks, and makes the columns that the store holds for each chunk.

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
from ldata.text.placed import Placed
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
    """The tokens from `start` up to `stop` of the section with that index, and their characters."""

    section: int
    start: int
    stop: int
    cuts_sentence: bool
    text: str


def encode_documents(documents: Sequence[str], tokenizer: Tokenizer, chunking: Chunking) -> dict[str, Any]:
    """Returns the columns of the documents' chunks, with the index of each chunk's document under `RECORD_INDEX`."""
    groups = [
        _encode_sections(document_indices, texts, tokenizer, chunking)
        for document_indices, texts in _grouped_sections(documents)
    ]
    columns = {name: concatenate([group[name] for group in groups]) for name in groups[0]}
    if chunking.long_texts == "truncate":
        return _first_chunks_only(columns, tokenizer)
    return columns


def _first_chunks_only(columns: dict[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    """Keeps each document's first chunk, and counts the later sections of a very long one as lost as well."""
    _, first_chunks, document_of_chunk = np.unique(columns[RECORD_INDEX], return_index=True, return_inverse=True)
    chunk_tokens = columns["_length"] - sum(map(len, tokenizer.frame))
    document_tokens = np.bincount(document_of_chunk, chunk_tokens + columns["_lost"]).astype(np.int64)
    kept = {name: values.take(first_chunks) for name, values in columns.items()}
    kept["_lost"] = (document_tokens - chunk_tokens[first_chunks]).astype(np.int32)
    return kept


def _grouped_sections(documents: Sequence[str]) -> Iterator[tuple[list[int], list[str]]]:
    """Yields groups that are small enough to tokenise at once: the index of each section's document, and its text."""
    document_indices: list[int] = []
    texts: list[str] = []
    characters = 0
    for index, document in enumerate(documents):
        for section in sections(document):
            if characters >= SECTION_CHARACTERS:
                yield document_indices, texts
                document_indices = []
                texts = []
                characters = 0
            document_indices.append(index)
            texts.append(section)
            characters += len(section)
    yield document_indices, texts


def _encode_sections(
    document_indices: list[int], texts: list[str], tokenizer: Tokenizer, chunking: Chunking
) -> dict[str, Any]:
    """Returns the columns of the chunks of one group of sections."""
    placed = tokenizer.encode_with_places(texts)
    ids = placed.ids
    opens_word = word_starts(texts, placed, tokenizer, chunking.chinese_words)
    opening, closing = tokenizer.frame
    truncates = chunking.long_texts == "truncate"
    limit = chunking.max_length - len(opening) - len(closing)
    chunks = _cut_into_chunks(texts, placed, opens_word, limit, truncates=truncates)

    numbers = [(chunk.section, chunk.start, chunk.stop, chunk.cuts_sentence) for chunk in chunks]
    section, start, stop, cuts_sentence = np.array(numbers, np.int64).reshape(-1, 4).T
    opens_word.values[ids.starts[section] + start] = True  # even where a word was too long for one chunk
    chunk_ids = ids.take(section).head(stop).skip(start)
    chunk_word_starts = opens_word.take(section).head(stop).skip(start)
    framed_ids = _framed(chunk_ids, opening, closing)
    lost = ids.lengths[section] - stop if truncates else np.zeros(len(chunks))

    columns = {
        RECORD_INDEX: np.array(document_indices)[section],
        "input_ids": framed_ids,
        "word_starts": _framed(chunk_word_starts, np.zeros(len(opening), bool), np.zeros(len(closing), bool)),
        "_length": framed_ids.lengths.astype(np.int32),
        "_cuts_sentence": cuts_sentence.astype(np.uint8),
        "_lost": lost.astype(np.int32),
    }
    if chunking.keep_text:
        columns["text"] = np.array([chunk.text for chunk in chunks], object)
    return columns


def _cut_into_chunks(
    texts: list[str], placed: Placed, opens_word: Ragged, limit: int, *, truncates: bool
) -> list[_Chunk]:
    """Returns chunks of at most `limit` tokens, less those that are empty or blank."""
    chunks = []
    for index, (text, length) in enumerate(zip(texts, placed.ids.lengths.tolist(), strict=True)):
        if length <= limit:
            chunks.append(_Chunk(index, 0, length, False, text))
            continue
        tokenized = Tokenized(text, partial(placed.span, index), opens_word[index])
        if truncates:
            chunks.append(_Chunk(index, 0, limit, False, tokenized.between(0, limit)))
            continue
        start = 0
        for stop, cuts_sentence in tokenized.cuts(limit):
            chunks.append(_Chunk(index, start, stop, cuts_sentence, tokenized.between(start, stop)))
            start = stop

    if truncates:  # a chunk stands for its whole section, and is blank only if all of that is
        return [chunk for chunk in chunks if chunk.stop > 0 and not texts[chunk.section].isspace()]
    return [chunk for chunk in chunks if chunk.stop > 0 and not chunk.text.isspace()]


def _framed(rows: Ragged, opening: Array, closing: Array) -> Ragged:
    if not len(rows):
        return Ragged.from_lengths(rows.flat(), [])
    return Ragged.join([Ragged.repeat(opening, len(rows)), rows, Ragged.repeat(closing, len(rows))])
