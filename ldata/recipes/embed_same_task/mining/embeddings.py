"""The embeddings of all passages, which are computed once and lie on disk in pieces."""

import logging
import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ldata import Ragged
from ldata.common import Array, blocks
from ldata.recipes.embed_same_task.evaluation.search import Searcher
from ldata.recipes.embed_same_task.mining.rows import MiningRows
from ldata.recipes.embed_same_task.mining.work import Work
from ldata.recipes.embed_same_task.spools import as_ragged
from ldata.recipes.embed_same_task.texts import TextEncoder

log = logging.getLogger(__name__)

# A multiple of the texts that a `Searcher` embeds at once, so that each has the company that it would have without
# pieces. That company decides how its embedding is rounded.
_PASSAGES_IN_A_PIECE = 4096
_PIECES = "embeddings"


class PassageEmbeddings:
    """Reads the embeddings that `embed_passages` has kept.

    Args:
        places: For each passage, its position when all pieces are laid end to end.
    """

    def __init__(self, work: Work, places: Array) -> None:
        self._work = work
        self._places = places

    def read(self, passages: Array) -> Tensor:
        """Returns [passages, width]. No piece stays mapped, so its pages do not count as the process's memory."""
        pieces, rows = np.divmod(self._places[passages], _PASSAGES_IN_A_PIECE)
        by_piece = np.argsort(pieces, kind="stable")
        parts = []
        for selection in np.split(by_piece, np.flatnonzero(np.diff(pieces[by_piece])) + 1):
            piece = self._work.read([_PIECES, int(pieces[selection[0]])])
            parts.append(piece["values"].reshape(-1, piece["width"])[rows[selection]])
        return torch.from_numpy(np.concatenate(parts))[by_piece.argsort()]


def embed_passages(work: Work, rows: MiningRows, encoder: TextEncoder, searcher: Searcher) -> PassageEmbeddings:
    """Embeds this rank's share of the pieces that are not kept yet, and waits for the other ranks."""
    log.info("Embedding %s passages", f"{len(rows.passages):,}")
    work.keep("tokens", partial(_tokenize, rows, encoder))
    tokens = work.read("tokens")
    ids = as_ragged(tokens["ids"])
    share = work.share_of(work.unfinished(_PIECES, _count_pieces(rows)))
    for piece in work.progress(share, "Embedding", len(share)):
        passages = tokens["order"][piece * _PASSAGES_IN_A_PIECE :][:_PASSAGES_IN_A_PIECE]
        work.keep([_PIECES, piece], partial(_embed, ids.take(passages), searcher))
    work.wait_for_all()
    return PassageEmbeddings(work, tokens["places"])


def forget_embeddings(work: Work, rows: MiningRows) -> None:
    """Frees the disk of what `embed_passages` has kept."""
    work.cache.forget("tokens")
    for piece in range(_count_pieces(rows)):
        work.cache.forget([_PIECES, piece])


def _count_pieces(rows: MiningRows) -> int:
    return math.ceil(len(rows.passages) / _PASSAGES_IN_A_PIECE)


def _tokenize(rows: MiningRows, encoder: TextEncoder) -> dict[str, Any]:
    """Returns the ids of all passages, their order in the pieces, and the place of each in that order.

    A piece has passages of similar lengths, which saves padding. Within it they are in the order of their numbers, so
    that any run of passages takes one run from each piece.
    """
    [first] = rows.records(slice(1))
    ids = encoder.corpus(rows.passages, first.prompt, like_queries=bool(first.type and first.type.templated_passages))
    order = np.argsort(-ids["lengths"], kind="stable")
    places = np.empty_like(order)
    for piece in blocks(len(order), _PASSAGES_IN_A_PIECE):
        order[piece].sort()
        places[order[piece]] = piece.start + np.arange(len(order[piece]))
    return {"ids": ids, "order": order, "places": places}


def _embed(ids: Ragged, searcher: Searcher) -> dict[str, Any]:
    embeddings = searcher.embed_all(ids)
    return {"values": embeddings.numpy().ravel(), "width": embeddings.shape[1]}
