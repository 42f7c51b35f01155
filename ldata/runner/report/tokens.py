"""A text as the pieces that its tokens spell, each with what training does there."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from ldata.datamodule.views import TextView, is_label
from ldata.text.tokenizer import Tokenizer

_MOST_BYTES = 4  # of a character, each of which may be a token


def decode(text: TextView, tokenizer: Tokenizer) -> list[dict[str, Any]]:
    """A piece's `mark` is "masked" (with its `label`), "label", "example", "padding", "special" or None."""
    ids, labelled, pieces = text.ids.tolist(), is_label(text), []
    true_ids = ids if text.labels is None else text.labels.clip(min=0) * labelled + text.ids * ~labelled
    foreign = range(len(ids))[text.marked[1]] if text.marked else ()
    for start, stop, spelling in _spellings(ids, tokenizer):
        piece: dict[str, Any] = {"text": spelling, "ids": ids[start:stop], "mark": None}
        true = list(map(int, true_ids[start:stop]))
        if text.has_classes and labelled[start]:
            piece |= {"mark": "masked", "label": str(true[0])}
        elif true != piece["ids"] and not text.has_classes:
            piece |= {"mark": "masked", "label": tokenizer.decode(true).strip()}
        elif labelled[start:stop].any():
            piece["mark"] = "label"
        elif text.marked and start in foreign:
            piece["mark"] = text.marked[0]
        elif 0 <= ids[start] < len(tokenizer.is_ordinary) and not tokenizer.is_ordinary[ids[start]]:
            piece["mark"] = "special"
        pieces.append(piece)
    return pieces


def _spellings(ids: list[int], tokenizer: Tokenizer) -> Iterator[tuple[int, int, str]]:
    """Each token is decoded after the one before, which decides its space. Those of one character stay together."""
    before, start = 0, 0
    for stop in range(1, len(ids) + 1):
        whole = tokenizer.decode(ids[before:stop])
        if not whole.endswith("\ufffd") or stop - start == _MOST_BYTES or stop == len(ids):
            pairs = zip(whole, tokenizer.decode(ids[before:start]), strict=False)
            yield start, stop, whole[len(list(takewhile(lambda pair: pair[0] == pair[1], pairs))) :]
            before, start = start, stop
