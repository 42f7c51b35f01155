"""Tokenises rendered records, labels their answers and cuts them to length.

The store holds these columns for each row:

input_ids     its tokens, cut to the maximum length; for an encoder-decoder the input and then the target
trained       true for each token that is a label
_length, _labels      how many of each, so that planning and counting read no tokens
_lost         the tokens that cutting took
_references   for a row that is generated from, the original answers as JSON; else ""
_example      a hash that is equal for such rows with the same id and prompt, or 0
_prompt       the uncut ids of the prompt; empty where `input_ids` starts with them
_places       the prompt's length, then the start and stop in it of the input and of the request
"""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import xxhash
from tokenizers import Encoding

from ldata import Ragged, Tokenizer
from ldata.common import Array
from ldata.recipes.instruct.chat import Span
from ldata.recipes.instruct.template import Answer, Rendered
from ldata.store import DROP_REASONS, RECORD_INDEX

_EMPTY_SPAN = (0, 0)


@dataclass(frozen=True)
class Limits:
    """The options of `InstructDataModule` that bound a row's length, in tokens."""

    max_length: int
    min_document_length: int | None
    max_document_length: int | None


@dataclass(frozen=True)
class InstructRecord:
    """A conversation rendered once for each of its references, or a document rendered without an answer.

    Attributes:
        key: Records with equal keys land in the same split.
        references: The original answers to the last user turn.
        id: The source row's id. Test rows with the same id and prompt are one example with several references.
        tokens: The ids and the label flags of a row that came tokenised. Such a record has no renderings.
    """

    key: str
    renderings: Sequence[Rendered]
    references: Sequence[str] = ()
    id: str | None = None
    tokens: tuple[Array, Array] | None = None


class Prompt(NamedTuple):
    """The token ids before an answer, with the two stretches of them that may be cut.

    Attributes:
        input: The context that goes with the request, such as a document to answer from.
        request: What the user said before the answer. It may hold the input.
    """

    ids: Array
    input: Span
    request: Span

    def positions_to_cut(self, excess: int, limit: int, min_length: int) -> Array:
        """Returns up to `excess` positions to delete: first the end of the input, then the end of the request.

        Each of the two keeps an eighth of `limit`, since an answer to nothing would teach the model to make things up.
        The request is cut only while `min_length` tokens of the prompt stay.

        Of 20 ids with the request at (2, 8) and the input at (10, 15), an excess of 5 over a limit of 16 takes
        [12, 13, 14] from the input and [6, 7] from the request.
        """
        min_kept = limit // 8
        input_start, input_stop = self.input
        input_spare = input_stop - input_start - min_kept
        cut_from_input = max(min(excess, input_spare), 0)
        input_positions = np.arange(input_stop - cut_from_input, input_stop)

        request_positions = np.setdiff1d(np.arange(*self.request), input_positions)
        request_spare = len(request_positions) - min_kept
        prompt_spare = len(self.ids) - cut_from_input - min_length
        cut_from_request = max(min(excess - cut_from_input, request_spare, prompt_spare), 0)
        return np.concatenate([input_positions, request_positions[len(request_positions) - cut_from_request :]])

    def cut(self, limit: int, kept_at_start: int) -> Array:
        """Returns at most `limit` of the ids.

        What the input and the request cannot give comes off the start, after the first `kept_at_start` tokens.
        """
        if len(self.ids) <= limit:
            return self.ids
        request_length = self.request[1] - self.request[0]
        min_length = len(self.ids) - request_length + min(request_length, limit // 2)
        ids = np.delete(self.ids, self.positions_to_cut(len(self.ids) - limit, limit, min_length))
        excess = max(len(ids) - limit, 0)
        return np.delete(ids, slice(kept_at_start, kept_at_start + excess))


class _Row(NamedTuple):
    """A row to store. `lost` counts the tokens that cutting took, and `prompt` is given if it can be generated from."""

    ids: Array
    trained: Array
    lost: int
    prompt: Prompt | None = None


def encode_records(
    records: Sequence[InstructRecord], tokenizer: Tokenizer, limits: Limits, *, encoder_decoder: bool
) -> dict[str, Any]:
    """Returns the store's columns for the records, each of which may give any number of rows."""
    renderings = [rendered for record in records for rendered in record.renderings]
    encode = _seq2seq_rows if encoder_decoder else _causal_rows
    rows_of_renderings = encode(renderings, tokenizer, limits)

    rows = []
    record_indices = []
    references = []
    example_hashes = []
    for index, record in enumerate(records):
        for row in _rows_of_record(record, rows_of_renderings, limits):
            rows.append(row)
            record_indices.append(index)
            if row.prompt is None:
                references.append("")
                example_hashes.append(0)
            else:
                references.append(json.dumps(record.references, ensure_ascii=False))
                example_hashes.append(_example_hash(record.id, row.prompt))

    return {
        RECORD_INDEX: record_indices,
        DROP_REASONS: {index: _reason_if_dropped(record) for index, record in enumerate(records)},
        "input_ids": Ragged.from_arrays([row.ids for row in rows], tokenizer.dtype),
        "trained": Ragged.from_arrays([row.trained for row in rows], bool),
        "_length": np.array([len(row.ids) for row in rows], np.int32),
        "_labels": np.array([np.count_nonzero(row.trained) for row in rows], np.int32),
        "_lost": np.array([row.lost for row in rows], np.int64),
        "_references": np.array(references, object),
        "_example": np.array(example_hashes, np.uint64),
        "_prompt": Ragged.from_arrays([_uncut_prompt(row) for row in rows], tokenizer.dtype),
        "_places": Ragged.from_lists([_prompt_places(row.prompt) for row in rows], np.int32),
    }


def stored_prompt(ids: Array, uncut: Array, places: Array) -> Prompt:
    """Returns a row's prompt, given its values in the columns `input_ids`, `_prompt` and `_places`."""
    length, input_start, input_stop, request_start, request_stop = places.tolist()
    prompt_ids = uncut if len(uncut) else ids[:length]
    return Prompt(prompt_ids, (input_start, input_stop), (request_start, request_stop))


def _rows_of_record(record: InstructRecord, rows_of_renderings: Iterator[list[_Row]], limits: Limits) -> list[_Row]:
    """Returns a record's rows. It takes an item from `rows_of_renderings` for each of the record's renderings."""
    if record.tokens:
        return _tokenized_rows(*record.tokens, limits)
    rows = []
    for number, rendering_rows in enumerate(islice(rows_of_renderings, len(record.renderings))):
        if number == 0:
            rows.extend(rendering_rows)
        else:  # a further reference to the same prompt, which is generated from only once
            rows.extend(row._replace(prompt=None) for row in rendering_rows)
    return rows


def _reason_if_dropped(record: InstructRecord) -> str:
    """Returns the reason under which the record is counted if it gives no row."""
    is_document = bool(record.renderings) and not record.renderings[0].answers
    if not is_document:
        return "no_label"
    return "short_document" if record.key else "blank"


def _example_hash(record_id: str | None, prompt: Prompt) -> int:
    if record_id is None:
        return 0
    return xxhash.xxh3_64_intdigest(record_id.encode() + prompt.ids.tobytes())


def _uncut_prompt(row: _Row) -> Array:
    if row.prompt is not None and row.lost:
        return row.prompt.ids
    return row.ids[:0]


def _prompt_places(prompt: Prompt | None) -> list[int]:
    if prompt is None:
        return [0, *_EMPTY_SPAN, *_EMPTY_SPAN]
    return [len(prompt.ids), *prompt.input, *prompt.request]


# Rows for a causal model


def _causal_rows(renderings: Sequence[Rendered], tokenizer: Tokenizer, limits: Limits) -> Iterator[list[_Row]]:
    """Yields the rows of each rendering: at most one for a conversation, and one for each chunk of a document."""
    texts, encodings = tokenizer.encode_with_offsets([rendered.text for rendered in renderings])
    for rendered, text_ids, encoding in zip(renderings, texts, encodings, strict=True):
        opening = _opening_ids(rendered, tokenizer)
        ids = np.concatenate([opening, text_ids])
        if rendered.answers:
            yield _conversation_rows(rendered, ids, encoding, len(opening), limits.max_length)
        elif len(text_ids) > 1:
            yield _document_rows(ids, limits)
        else:  # a blank document, which is its EOS alone
            yield []


def _conversation_rows(rendered: Rendered, ids: Array, encoding: Encoding, shift: int, max_length: int) -> list[_Row]:
    """Returns the conversation as one row, or no row if no label is left. `shift` ids come before `encoding`'s."""
    answer_spans = [_tokens_overlapping(encoding, answer.span, shift) for answer in rendered.answers]
    trained = np.zeros(len(ids), bool)
    for answer, (start, stop) in zip(rendered.answers, answer_spans, strict=True):
        trained[max(start, 1) : stop] = answer.is_trained  # nothing predicts the first token
    input_span = _tokens_inside(encoding, rendered.input, shift)

    def prompt_of_answer(index: int) -> Prompt:
        answer_start, _ = answer_spans[index]
        request_span = _tokens_inside(encoding, rendered.answers[index].request, shift)
        return Prompt(ids[:answer_start], input_span, request_span)

    kept_ids = ids
    if len(ids) > max_length:
        # Room is made for the answer that the input goes with, or else the first. Later turns just fall off.
        has_input = input_span[1] > 0
        _, answer_stop = answer_spans[-1] if has_input else answer_spans[0]
        excess = answer_stop - max_length
        positions = prompt_of_answer(0).positions_to_cut(excess, max_length, min_length=max_length // 2)
        kept_ids = np.delete(ids, positions)[:max_length]
        trained = np.delete(trained, positions)[:max_length]
    if not trained[1:].any():
        return []
    prompt = prompt_of_answer(-1) if rendered.answers[-1].is_trained else None
    return [_Row(kept_ids, trained, len(ids) - len(kept_ids), prompt)]


def _tokenized_rows(ids: Array, trained: Array, limits: Limits) -> list[_Row]:
    """Returns a row that came tokenised, cut at its end, or no row if no label is left."""
    kept_ids = ids[: limits.max_length]
    trained = trained[: limits.max_length] & _all_but_first(len(kept_ids))
    if not trained.any():
        return []
    return [_Row(kept_ids, trained, len(ids) - len(kept_ids))]


def _document_rows(ids: Array, limits: Limits) -> list[_Row]:
    """Returns a plain document in chunks of `max_length` tokens. The last counts all that the document has lost."""
    if len(ids) - 1 < (limits.min_document_length or 0):  # without its EOS
        return []
    kept_ids = ids[: limits.max_document_length]
    # A last token that is alone in its chunk cannot be predicted, so no chunk starts there.
    starts = range(0, len(kept_ids) - 1, limits.max_length)
    chunks = [kept_ids[start : start + limits.max_length] for start in starts]
    rows = [_Row(chunk, _all_but_first(len(chunk)), lost=0) for chunk in chunks]
    rows[-1] = rows[-1]._replace(lost=len(ids) - sum(map(len, chunks)))
    return rows


def _all_but_first(length: int) -> Array:
    """Returns flags for the tokens of a row that can be predicted."""
    return np.arange(length) > 0


# Rows for an encoder-decoder


def _seq2seq_rows(renderings: Sequence[Rendered], tokenizer: Tokenizer, limits: Limits) -> Iterator[list[_Row]]:
    """Yields the rows of each rendering: one for each trained answer, with all that comes before it as the input."""
    source_texts = []
    target_texts = []
    for rendered in renderings:
        for answer in _trained_answers(rendered):
            start, stop = answer.span
            source_texts.append(rendered.text[:start])
            target_texts.append(rendered.text[start:stop])

    opening, closing = tokenizer.frame
    target_closing = closing if len(closing) else np.array([tokenizer.pretrained.eos_token_id], closing.dtype)
    sources, encodings = tokenizer.encode_with_offsets(source_texts)
    encoded_answers = zip(sources, encodings, tokenizer.encode(target_texts), strict=True)
    for rendered in renderings:
        source_opening = _opening_ids(rendered, tokenizer)
        shift = len(source_opening)
        rows = []
        for answer in _trained_answers(rendered):
            source_ids, encoding, answer_ids = next(encoded_answers)
            is_last = answer is rendered.answers[-1]
            prompt = Prompt(
                np.concatenate([source_opening, source_ids, closing]),
                input=_tokens_inside(encoding, rendered.input, shift) if is_last else _EMPTY_SPAN,
                request=_tokens_inside(encoding, answer.request, shift),
            )
            target_ids = np.concatenate([opening, answer_ids, target_closing])

            input_ids = prompt.cut(limits.max_length, kept_at_start=shift)
            ids = np.concatenate([input_ids, target_ids[: limits.max_length]])
            trained = np.arange(len(ids)) >= len(input_ids)
            lost = len(prompt.ids) + len(target_ids) - len(ids)
            rows.append(_Row(ids, trained, lost, prompt if is_last else None))
        yield rows


def _trained_answers(rendered: Rendered) -> list[Answer]:
    return [answer for answer in rendered.answers if answer.is_trained]


# From characters to tokens


def _opening_ids(rendered: Rendered, tokenizer: Tokenizer) -> Array:
    """Returns the ids to put before a text, such as BOS. There are none if the text brings its own."""
    opening, _ = tokenizer.frame
    return opening[:0] if rendered.opens_itself else opening


def _tokens_overlapping(encoding: Encoding, characters: Span, shift: int) -> Span:
    """Returns the span of the tokens that hold any of those characters, moved right by `shift`.

    With the tokens "ab", "cd" and "ef", the characters (1, 4) give the tokens (0, 2).
    """
    if characters[0] == characters[1]:
        return _EMPTY_SPAN
    tokens = range(len(encoding))
    offsets: Any = encoding.token_to_chars
    start = bisect_right(tokens, characters[0], key=lambda token: offsets(token)[1])
    stop = bisect_left(tokens, characters[1], key=lambda token: offsets(token)[0])
    return start + shift, max(start, stop) + shift


def _tokens_inside(encoding: Encoding, characters: Span, shift: int) -> Span:
    """Returns the span of the tokens that lie wholly within those characters, moved right by `shift`.

    With the tokens "ab", "cd" and "ef", the characters (1, 4) give the tokens (1, 2).
    """
    if characters[0] == characters[1]:
        return _EMPTY_SPAN
    tokens = range(len(encoding))
    offsets: Any = encoding.token_to_chars
    start = bisect_left(tokens, characters[0], key=lambda token: offsets(token)[0])
    stop = bisect_right(tokens, characters[1], key=lambda token: offsets(token)[1])
    return start + shift, max(start, stop) + shift
