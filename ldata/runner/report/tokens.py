"""Decodes a text into the pieces that its tokens spell, each marked with what training does there."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ldata.datamodule.views import TextView, is_label
from ldata.text.tokenizer import Tokenizer

_MOST_BYTES = 4  # of a character, each of which may be a token


def decode(text: TextView, tokenizer: Tokenizer) -> list[dict[str, Any]]:
    """Returns the pieces of a text. A piece is a token, or the tokens that spell one character together.

    Each has its "text", its "ids", and one of these as its "mark":

    - "masked": the model is to predict something else than it sees there, which is the piece's "label".
    - "label": the model is to predict the piece itself.
    - "example" or "padding": the piece is not the row's own.
    - "special": it is a special token.
    - None: it is plain input.
    """
    ids = text.ids.tolist()
    is_labelled = is_label(text)
    # At each place this is the label if there is one, and else the input.
    targets = text.ids if text.labels is None else np.where(is_labelled, text.labels.clip(min=0), text.ids)
    marked_places = range(len(ids))[text.marked[1]] if text.marked else ()
    pieces = []
    for start, stop, spelling in _spellings(ids, tokenizer):
        piece: dict[str, Any] = {"text": spelling, "ids": ids[start:stop], "mark": None}
        target_ids = [int(target) for target in targets[start:stop]]
        if text.has_classes and is_labelled[start]:
            piece |= {"mark": "masked", "label": str(target_ids[0])}
        elif target_ids != piece["ids"] and not text.has_classes:
            piece |= {"mark": "masked", "label": tokenizer.decode(target_ids).strip()}
        elif is_labelled[start:stop].any():
            piece["mark"] = "label"
        elif text.marked and start in marked_places:
            piece["mark"] = text.marked[0]
        elif 0 <= ids[start] < len(tokenizer.is_ordinary) and not tokenizer.is_ordinary[ids[start]]:
            piece["mark"] = "special"
        pieces.append(piece)
    return pieces


def _spellings(ids: list[int], tokenizer: Tokenizer) -> Iterator[tuple[int, int, str]]:
    """Yields where each piece starts and stops among the ids, and what it spells.

    Each is decoded together with the piece before it, which decides whether it starts with a space.
    """
    previous_start = 0
    start = 0
    for stop in range(1, len(ids) + 1):
        with_previous = tokenizer.decode(ids[previous_start:stop])
        is_within_character = with_previous.endswith("\ufffd")
        if is_within_character and stop - start < _MOST_BYTES and stop < len(ids):
            continue
        previous = tokenizer.decode(ids[previous_start:start])
        yield start, stop, with_previous[_common_prefix_length(with_previous, previous) :]
        previous_start = start
        start = stop


def _common_prefix_length(first: str, second: str) -> int:
    shorter = min(len(first), len(second))
    for index in range(shorter):
        if first[index] != second[index]:
            return index
    return shorter
