"""What the store holds for each row.

context             its ids, cut and without padding
reference           the ids of all its references, end to end, each cut and with its stop token
reference_lengths   how many each has
texts               the formatted references, uncut, as JSON
extra_fields        under `all_fields`, the raw row without its reference, as JSON
_length             the tokens of the context
_lost               the tokens that cutting took from it
_references_cut     how many of its references were cut
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ldata import BadRow, Ragged, Tokenizer, UnwantedRow, UserError
from ldata.common import Array
from ldata.recipes.summarize.cutting import Cutter
from ldata.recipes.summarize.options import END_OF_TEXT, REFERENCE, QueryOptions, ResponseOptions
from ldata.recipes.summarize.records import SummaryRecord
from ldata.store import DROP_REASONS, RECORD_INDEX
from ldata.text import FormatString


class _Row(NamedTuple):
    context: Array
    lost: int
    references: list[Array]
    references_cut: int


class SummaryEncoder:
    def __init__(self, query: QueryOptions, response: ResponseOptions, tokenizer: Tokenizer) -> None:
        self._query = query
        self._response = response
        self._tokenizer = tokenizer

    def encode(self, records: Sequence[SummaryRecord], shortest: int, *, all_fields: bool) -> dict[str, Any]:
        """`shortest` is the fewest tokens of a context that can be padded."""
        contexts = self._tokenizer.encode([self._context.fill(record.values) for record in records])
        marked = [text for record in records for text in _filled(self._reference, record)]
        references = iter(self._tokenizer.encode(marked))
        rows, faults = {}, {}
        for index, (record, whole) in enumerate(zip(records, contexts, strict=True)):
            own = [next(references) for _ in record.references]
            try:
                responses, context = self._responses(own), self._fitted(record, whole, shortest)
            except BadRow as fault:
                faults[index] = fault
            else:
                cut = sum(len(ids) > self._reference_room for ids in own)
                rows[index] = _Row(context, max(len(whole) - len(context), 0), responses, cut)

        kept, plain = [records[index] for index in rows], FormatString(self._response.ref_format_str)
        dtype = self._tokenizer.dtype
        columns = {
            "context": Ragged.from_arrays([row.context for row in rows.values()], dtype),
            "reference": Ragged.from_arrays([np.concatenate(row.references) for row in rows.values()], dtype),
            "reference_lengths": Ragged.from_lists([list(map(len, row.references)) for row in rows.values()], np.int32),
            "texts": [_json(_filled(plain, record)) for record in kept],
            "_length": np.array([len(row.context) for row in rows.values()], np.int32),
            "_lost": np.array([row.lost for row in rows.values()], np.int64),
            "_references_cut": np.array([row.references_cut for row in rows.values()], np.int32),
        }
        if all_fields:
            columns["extra_fields"] = [_json(record.extra_fields) for record in kept]
        return columns | {RECORD_INDEX: list(rows), DROP_REASONS: faults}

    def space_ids(self) -> Array:
        """A context's length of them."""
        ids = self._tokenizer.encode([" "])[0]
        if not len(ids):  # SentencePiece drops a space on its own, and yet has a token for one
            ids = np.array([self._tokenizer.pretrained.backend_tokenizer.token_to_id("\u2581")])
        if ids[0] is None:
            raise UserError(
                f"{self._tokenizer} has no token for a space to pad with. Set data.query.masked=true, or give "
                "data.query.padding."
            )
        return np.resize(ids, self._query.length)

    @cached_property
    def stop_id(self) -> int | None:
        token, loaded = self._response.truncate_token, self._tokenizer.pretrained
        if token is None:
            return None
        if token == END_OF_TEXT:
            ids = [found for found in (loaded.eos_token_id, loaded.sep_token_id) if found is not None][:1]
        elif isinstance(token, str):
            ids = self._tokenizer.encode([self._tokenizer.mark(token)])[0].tolist()
        else:
            ids = [token] * (token < len(loaded))
        if len(ids) != 1:
            raise UserError(
                f"data.response.truncate_token is {token!r}, which is not one token of {self._tokenizer}. Set it to "
                "the id or the text of one, or to null."
            )
        return ids[0]

    def check_template_fits(self) -> None:
        [ids] = self._tokenizer.encode([self._context.fill(dict.fromkeys(self._query.fields, ""))])
        if len(ids) >= self._query.length:
            raise UserError(
                f"data.query.length={self._query.length} leaves no room beside the {len(ids)} tokens of "
                "data.query.format_str. Raise it."
            )

    @cached_property
    def _context(self) -> FormatString:
        return FormatString(self._query.format_str, self._tokenizer.mark)

    @cached_property
    def _reference(self) -> FormatString:
        return FormatString(self._response.ref_format_str, self._tokenizer.mark)

    @property
    def _reference_room(self) -> int:
        return self._response.length - (self.stop_id is not None)

    def _fitted(self, record: SummaryRecord, whole: Array, shortest: int) -> Array:
        ids = whole if len(whole) <= self._query.length else self._cut(record, len(whole))
        if not len(ids):
            raise BadRow("its context has no tokens. Give it text, or remove the row.", "empty_context")
        if len(ids) < shortest:
            fix = "Lengthen the padding or lower data.query.length"
            raise BadRow(
                f"its context has {len(ids)} tokens, and can be padded to data.query.length={self._query.length} only "
                f"from {shortest}. {fix if self._query.pad_side else 'Set data.query.pad_side=left'}.",
                "too_little_padding",
            )
        return ids

    def _cut(self, record: SummaryRecord, tokens: int) -> Array:
        field, length = self._query.cut_field, self._query.length
        if field is None:
            raise BadRow(
                f"its context has {tokens} tokens, more than data.query.length={length}. Raise that, or set "
                f"data.query.truncate_field to one of: {', '.join(self._query.fields)}.",
                "context_too_long",
            )

        def fill(kept: str) -> str:
            return self._context.fill(record.values | {field: kept})

        cutter = Cutter(record.values[field], fill, self._context.count(field), length, self._tokenizer)
        if (ids := cutter.cut(self._query.truncate_text, self._query.min_fill)) is None:
            raise BadRow(
                f"its context has {cutter.overhead} tokens even without field {field!r}, more than "
                f"data.query.length={length}. Raise that, or shorten the other fields.",
                "context_too_long",
            )
        return ids

    def _responses(self, references: Sequence[Array]) -> list[Array]:
        lengths = list(map(len, references))
        if (bounds := self._response.keep_lengths) and (min(lengths) < bounds[0] or max(lengths) > bounds[1]):
            raise UnwantedRow("its reference is outside data.response.keep_lengths.", "reference_length")
        if self._response.strict and max(lengths) > self._reference_room:
            raise BadRow(
                f"its reference has {max(lengths)} tokens, and data.response.length={self._response.length} holds "
                f"{self._reference_room}. Raise that, or cut references with data.response.strict=false.",
                "reference_too_long",
            )
        stop = np.array([] if self.stop_id is None else [self.stop_id], self._tokenizer.dtype)
        return [np.concatenate([ids[: self._reference_room], stop]) for ids in references]


def _filled(template: FormatString, record: SummaryRecord) -> list[str]:
    return [template.fill(record.values | {REFERENCE: text}) for text in record.references]


def _json(value: Any) -> str:
    return msgspec.json.encode(value, enc_hook=str).decode()
