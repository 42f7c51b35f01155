"""What the store holds for each row.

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
from ldata.recipes.instruct.template import Rendered
from ldata.store import DROP_REASONS, RECORD_INDEX


@dataclass(frozen=True)
class Limits:
    max_length: int
    min_document_length: int | None
    max_document_length: int | None


@dataclass(frozen=True)
class InstructRecord:
    """A conversation rendered once for each of its references, or a document rendered without an answer."""

    key: str
    renderings: Sequence[Rendered]
    references: Sequence[str] = ()
    id: str | None = None
    tokens: tuple[Array, Array] | None = None  # the ids and the label flags of a row that came tokenised


class Prompt(NamedTuple):
    """Token ids, with the stretches of them that may be cut."""

    ids: Array
    input: Span
    request: Span

    def removed(self, excess: int, limit: int, least: int) -> Array:
        """Up to `excess` positions: the input's last, then the request's while `least` tokens of the prompt stay.

        Each keeps an eighth of `limit`, since an answer to nothing would teach the model to make things up.
        """
        of_input = max(min(excess, self.input[1] - self.input[0] - limit // 8), 0)
        taken = np.arange(self.input[1] - of_input, self.input[1])
        left = np.setdiff1d(np.arange(*self.request), taken)
        of_request = max(min(excess - of_input, len(left) - limit // 8, len(self.ids) - of_input - least), 0)
        return np.concatenate([taken, left[len(left) - of_request :]])

    def cut(self, limit: int, opening: int) -> Array:
        """At most `limit` ids. What the input and the request cannot give comes off the start, after the opening."""
        if len(self.ids) <= limit:
            return self.ids
        request = self.request[1] - self.request[0]
        least = len(self.ids) - request + min(request, limit // 2)
        ids = np.delete(self.ids, self.removed(len(self.ids) - limit, limit, least))
        return np.delete(ids, np.s_[opening : opening + max(len(ids) - limit, 0)])


class _Row(NamedTuple):
    ids: Array
    trained: Array
    lost: int
    prompt: Prompt | None = None


def encode_records(
    records: Sequence[InstructRecord], tokenizer: Tokenizer, limits: Limits, *, encoder_decoder: bool
) -> dict[str, Any]:
    renderings = [rendered for record in records for rendered in record.renderings]
    encoded = iter((_seq2seq_rows if encoder_decoder else _causal_rows)(renderings, tokenizer, limits))
    rows: list[_Row] = []
    owners, references, examples, reasons = [], [], [], {}
    for index, record in enumerate(records):
        is_document = bool(record.renderings) and not record.renderings[0].answers
        reasons[index] = "no_label" if not is_document else "short_document" if record.key else "blank"
        each = [_tokenized_rows(*record.tokens, limits)] if record.tokens else islice(encoded, len(record.renderings))
        for number, own in enumerate(each):
            for row in own:
                is_example = not number and row.prompt is not None
                rows.append(row if is_example else row._replace(prompt=None))
                owners.append(index)
                references.append(json.dumps(record.references, ensure_ascii=False) if is_example else "")
                examples.append(_example_hash(record.id, row.prompt) if is_example else 0)

    prompts = [row.prompt or Prompt(row.ids[:0], (0, 0), (0, 0)) for row in rows]
    uncut = [prompt.ids[: len(prompt.ids) * bool(row.lost)] for row, prompt in zip(rows, prompts, strict=True)]
    return {
        RECORD_INDEX: owners,
        DROP_REASONS: reasons,
        "input_ids": Ragged.from_arrays([row.ids for row in rows], tokenizer.dtype),
        "trained": Ragged.from_arrays([row.trained for row in rows], bool),
        "_length": np.array([len(row.ids) for row in rows], np.int32),
        "_labels": np.array([np.count_nonzero(row.trained) for row in rows], np.int32),
        "_lost": np.array([row.lost for row in rows], np.int64),
        "_references": np.array(references, object),
        "_example": np.array(examples, np.uint64),
        "_prompt": Ragged.from_arrays(uncut, tokenizer.dtype),
        "_places": Ragged.from_lists([[len(ids), *context, *request] for ids, context, request in prompts], np.int32),
    }


def stored_prompt(ids: Array, uncut: Array, places: Array) -> Prompt:
    length, *spans = places.tolist()
    return Prompt(uncut if len(uncut) else ids[:length], tuple(spans[:2]), tuple(spans[2:]))


def _example_hash(identity: str | None, prompt: Any) -> int:
    return 0 if identity is None else xxhash.xxh3_64_intdigest(identity.encode() + prompt.ids.tobytes())


def _tokens(encoding: Encoding, span: Span, shift: int, *, inside: bool = False) -> Span:
    """The tokens that overlap those characters, or only those that lie inside them."""
    if span[0] == span[1]:
        return 0, 0
    every: Any = range(len(encoding))
    offsets: Any = encoding.token_to_chars
    if inside:
        start = bisect_left(every, span[0], key=lambda token: offsets(token)[0])
        stop = bisect_right(every, span[1], key=lambda token: offsets(token)[1])
    else:
        start = bisect_right(every, span[0], key=lambda token: offsets(token)[1])
        stop = bisect_left(every, span[1], key=lambda token: offsets(token)[0])
    return start + shift, max(start, stop) + shift


def _causal_rows(renderings: Sequence[Rendered], tokenizer: Tokenizer, limits: Limits) -> Iterator[list[_Row]]:
    texts, encodings = tokenizer.encode_with_offsets([rendered.text for rendered in renderings])
    for rendered, text, encoding in zip(renderings, texts, encodings, strict=True):
        opening = tokenizer.frame[0][: 0 if rendered.opens_itself else None]
        ids, shift = np.concatenate([opening, text]), len(opening)
        if not rendered.answers:
            yield _document_rows(ids, limits) if len(text) > 1 else []
            continue
        spans = [_tokens(encoding, answer.span, shift) for answer in rendered.answers]
        trained = np.zeros(len(ids), bool)
        for answer, (start, stop) in zip(rendered.answers, spans, strict=True):
            trained[max(start, 1) : stop] = answer.is_trained  # nothing predicts the first token
        context = _tokens(encoding, rendered.input, shift, inside=True)

        first, last = (
            Prompt(
                ids[: spans[turn][0]], context, _tokens(encoding, rendered.answers[turn].request, shift, inside=True)
            )
            for turn in (0, -1)
        )
        length = len(ids)
        if length > limits.max_length:
            # Room is made for the answer that the input goes with, or else the first. Later turns just fall off.
            needed = spans[-1 if context[1] else 0][1]
            removed = first.removed(needed - limits.max_length, limits.max_length, least=limits.max_length // 2)
            ids, trained = (np.delete(values, removed)[: limits.max_length] for values in (ids, trained))
        prompt = last if rendered.answers[-1].is_trained else None
        yield [_Row(ids, trained, length - len(ids), prompt)] if trained[1:].any() else []


def _tokenized_rows(ids: Array, trained: Array, limits: Limits) -> list[_Row]:
    kept, trained = (
        ids[: limits.max_length],
        trained[: limits.max_length] & (np.arange(len(ids)) > 0)[: limits.max_length],
    )
    return [_Row(kept, trained, len(ids) - len(kept))] if trained.any() else []


def _document_rows(ids: Array, limits: Limits) -> list[_Row]:
    if len(ids) - 1 < (limits.min_document_length or 0):  # without its EOS
        return []
    kept = ids[: limits.max_document_length]
    chunks = [kept[start : start + limits.max_length] for start in range(0, len(kept) - 1, limits.max_length)]
    lost = len(ids) - sum(map(len, chunks))  # a last token that is alone in its chunk cannot be predicted
    return [_Row(chunk, np.arange(len(chunk)) > 0, lost * (chunk is chunks[-1])) for chunk in chunks]


def _seq2seq_rows(renderings: Sequence[Rendered], tokenizer: Tokenizer, limits: Limits) -> Iterator[list[_Row]]:
    """A row for each trained answer, with all that comes before it as the input."""
    opening, closing = tokenizer.frame
    ending = closing if len(closing) else np.array([tokenizer.pretrained.eos_token_id], closing.dtype)
    pairs = [(rendered, answer) for rendered in renderings for answer in rendered.answers if answer.is_trained]
    sources, encodings = tokenizer.encode_with_offsets([rendered.text[: answer.span[0]] for rendered, answer in pairs])
    targets = tokenizer.encode([rendered.text[slice(*answer.span)] for rendered, answer in pairs])
    encoded = zip(sources, encodings, targets, strict=True)
    for rendered in renderings:
        rows = []
        for answer in (answer for answer in rendered.answers if answer.is_trained):
            source, encoding, target = next(encoded)
            is_last = answer is rendered.answers[-1]
            start = opening[: 0 if rendered.opens_itself else None]
            places = (rendered.input if is_last else (0, 0), answer.request)
            spans = (_tokens(encoding, span, len(start), inside=True) for span in places)
            prompt = Prompt(np.concatenate([start, source, closing]), *spans)
            whole = np.concatenate([opening, target, ending])
            kept = prompt.cut(limits.max_length, len(start))
            ids = np.concatenate([kept, whole[: limits.max_length]])
            lost = len(prompt.ids) + len(whole) - len(ids)
            rows.append(_Row(ids, np.arange(len(ids)) >= len(kept), lost, prompt if is_last else None))
        yield rows
