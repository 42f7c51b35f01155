"""Embeds many texts and finds each query's nearest, with results that do not depend on the number of ranks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ldata import Ragged, Replicas
from ldata.common import blocks
from ldata.recipes.embed_same_task.similarities import similarity_matrix

Embed = Callable[[Ragged], Tensor]

_TEXTS_AT_ONCE = 256
_QUERIES_AT_ONCE = 2048


class Matches(NamedTuple):
    """The similarities of some passages to each query, and their indices in the corpus. Both are [queries, any]."""

    scores: Tensor
    indices: Tensor


@dataclass(frozen=True)
class Searcher:
    """Embeds and searches texts, with the work shared among the ranks. All ranks must make the same calls.

    Texts go in blocks that are the same on any number of ranks, and each rank takes whole blocks.

    Attributes:
        embed: Maps finished ids to [texts, width].
        similarity: One of `SIMILARITIES`.
    """

    embed: Embed
    replicas: Replicas = field(default_factory=Replicas)
    similarity: str = "dot"

    def embed_all(self, texts: Ragged) -> Tensor:
        """Returns [texts, width]: the embeddings in the order of the texts, on every rank and on the CPU."""
        of_this_rank = [(indices, embeddings.cpu()) for indices, embeddings in self._embed_share(texts)]
        of_all_ranks = self.replicas.gather_lists(of_this_rank)
        indices, embeddings = (torch.cat(parts) for parts in zip(*of_all_ranks, strict=True))
        return embeddings[indices.argsort()]

    def nearest(self, queries: Tensor, corpus: Ragged, count: int) -> Matches:
        """Returns up to `count` matches in `corpus` for each query, the nearest first.

        The corpus's embeddings are never all held.
        """
        of_this_rank = TopMatches(queries, count, self.similarity)
        for indices, embeddings in self._embed_share(corpus):
            of_this_rank.add(indices, embeddings)
        return _merge(self.replicas.gather_lists([of_this_rank.result()]), count)

    def _embed_share(self, texts: Ragged) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the indices and the embeddings of each of this rank's blocks. A block has texts of similar lengths."""
        longest_first = np.argsort(-texts.lengths, kind="stable")
        all_blocks = list(blocks(len(texts), _TEXTS_AT_ONCE))
        for block in all_blocks[self.replicas.index :: self.replicas.count]:
            indices = np.sort(longest_first[block])
            yield torch.from_numpy(indices), self.embed(texts.take(indices))


class TopMatches:
    """Keeps each query's `count` best matches among the blocks of passages that it is given.

    Args:
        queries: [queries, width].
    """

    def __init__(self, queries: Tensor, count: int, similarity: str) -> None:
        self._query_blocks = list(queries.split(_QUERIES_AT_ONCE))
        self._best = [Matches(block[:, :0], block[:, :0].long()) for block in self._query_blocks]  # none yet
        self._count = count
        self._similarity = similarity

    def add(self, indices: Tensor, embeddings: Tensor) -> None:
        """Compares the queries with a block of passages, on the device of its embeddings."""
        device, best = embeddings.device, self._best
        self._query_blocks = [block.to(device) for block in self._query_blocks]
        for position, block in enumerate(self._query_blocks):
            so_far = Matches(best[position].scores.to(device), best[position].indices.to(device))
            with torch.autocast(device.type, enabled=False):
                scores = similarity_matrix(block, embeddings, self._similarity)
            best[position] = _merge([so_far, _match_block(scores, indices, self._count)], self._count)

    def result(self) -> Matches:
        """Returns the matches so far, the best first and on the CPU."""
        return Matches(
            scores=torch.cat([matches.scores for matches in self._best]).cpu(),
            indices=torch.cat([matches.indices for matches in self._best]).cpu(),
        )


def _match_block(scores: Tensor, indices: Tensor, count: int) -> Matches:
    """Returns unsorted matches from one block of passages, with each query's best `count` among them."""
    indices = indices.to(scores.device).expand_as(scores)
    if scores.shape[1] > 4 * count:  # spares sorting a large block, at the price of the order among its ties
        top = scores.topk(count, dim=1, sorted=False)
        return Matches(top.values, indices.gather(1, top.indices))
    return Matches(scores, indices)


def _merge(parts: list[Matches], count: int) -> Matches:
    """Returns each query's best `count` over all parts, the best first. Of equal scores, the lower index is first."""
    scores = torch.cat([part.scores for part in parts], dim=1)
    indices = torch.cat([part.indices for part in parts], dim=1)
    indices, by_index = indices.sort(dim=1)
    scores, order = scores.gather(1, by_index).sort(dim=1, descending=True, stable=True)
    return Matches(scores[:, :count].contiguous(), indices.gather(1, order[:, :count]))
