"""The batch of `+data=summarize`."""

from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict

import msgspec
import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from ldata import Ragged, Randomness, Rows, pad
from ldata.common import Array
from ldata.text import IGNORED

NO_TOKEN = -1


@dataclass(frozen=True, eq=False)
class BatchShape:
    """What the collator must know of the data module's options.

    Attributes:
        padding: `query_length` ids. A context takes the last of them on its left, or the first on its right.
    """

    query_length: int
    response_length: int
    padding: Array
    pads_left: bool
    masked: bool
    all_fields: bool


class Context(TypedDict):
    """int64 [rows, query length]. The last two come with masked padding."""

    tokens: Tensor
    attention_mask: NotRequired[Tensor]
    position_ids: NotRequired[Tensor]


class Reference(TypedDict):
    """
    Attributes:
        tokens: int64 [rows, response length]: the cut reference, the stop token, and then -1.
        text: The same reference, formatted and uncut.
        all_texts: All references of each row, likewise.
    """

    tokens: Tensor
    text: list[str]
    all_texts: list[list[str]]


class SummarizeBatch(TypedDict):
    context: Context
    reference: Reference
    extra_fields: NotRequired[list[dict[str, Any]]]
    row_ids: NotRequired[Tensor]


@dataclass(frozen=True)
class FixedLengthCollator:
    """Of a row's references, training draws one each epoch, and evaluation takes the first."""

    def __call__(self, rows: Rows, rng: Randomness) -> SummarizeBatch:
        shape = rows.context(BatchShape, "summarize")
        lengths, texts = rows["reference_lengths"], _from_json(rows["texts"])
        has_choice = rows.training and lengths.lengths.max() > 1
        chosen = rng.integers("reference", lengths.lengths) if has_choice else np.zeros(len(rows), np.int64)
        each = Ragged.from_lengths(rows["reference"].flat(), lengths.flat())
        tokens = each.take(np.cumsum(lengths.lengths) - lengths.lengths + chosen)
        reference = Reference(
            tokens=pad(tokens, NO_TOKEN, multiple_of=shape.response_length)["input_ids"],
            text=[own[index] for own, index in zip(texts, chosen.tolist(), strict=True)],
            all_texts=texts,
        )
        batch = SummarizeBatch(context=_context(rows["context"], shape), reference=reference)
        if shape.all_fields:
            batch["extra_fields"] = _from_json(rows["extra_fields"])
        return batch


def summarize_inputs(batch: SummarizeBatch) -> dict[str, Tensor]:
    """A batch for a causal model, as in `model(**summarize_inputs(batch)).loss`. Only references are labelled."""
    tokens = batch["reference"]["tokens"]
    inputs = join_responses(batch["context"], tokens)
    if "row_ids" in batch:
        inputs["labels"][batch["row_ids"] < 0] = IGNORED
    return inputs


def join_responses(context: Context, responses: Tensor) -> dict[str, Tensor]:
    """Each context followed at once by its response, and then by all padding that the model is not to see."""
    tokens = context["tokens"]
    is_response = torch.cat([torch.zeros_like(tokens, dtype=torch.bool), responses != NO_TOKEN], dim=1)
    is_seen = is_response.clone()
    is_seen[:, : tokens.shape[1]] = context["attention_mask"].bool() if "attention_mask" in context else True
    order = (~is_seen).argsort(dim=1, stable=True)
    ids = torch.cat([tokens, responses.clamp(min=0)], dim=1).gather(1, order)
    labels = ids.masked_fill(~is_response.gather(1, order), IGNORED)
    return {"input_ids": ids, "attention_mask": is_seen.gather(1, order).long(), "labels": labels}


def _context(rows: Ragged, shape: BatchShape) -> Context:
    width, lengths = shape.query_length, rows.lengths
    zeros, ones, rising = np.zeros(width, np.int64), np.ones(width, np.int64), np.arange(width)

    def laid_out(padding: Array, real: Array) -> Array:
        """Row by row, the padding that a context needs beside the first of `real`, as copies of whole windows."""
        if shape.pads_left:
            return sliding_window_view(np.concatenate([padding, real]), width)[lengths]
        return sliding_window_view(np.concatenate([real, padding]), width)[width - lengths]

    tokens = laid_out(shape.padding, zeros)
    starts = width - lengths if shape.pads_left else np.zeros_like(lengths)
    rows.copy_to(tokens.ravel(), np.arange(len(rows)) * width + starts)
    context = Context(tokens=torch.from_numpy(tokens))
    if shape.masked:
        mask = laid_out(zeros, ones)
        positions = laid_out(zeros, rising) if shape.pads_left else rising * mask
        context |= {"attention_mask": torch.from_numpy(mask), "position_ids": torch.from_numpy(positions)}
    return context


def _from_json(values: Array) -> list[Any]:
    return msgspec.json.decode(f"[{','.join(values)}]")
