"""Embedding many texts and finding each query's nearest, with results that do not depend on the number of ranks."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ldata import Ragged, Replicas
from ldata.common import Array, blocks

Embed = Callable[[Ragged], Tensor]

_TEXTS_AT_ONCE = 256
_QUERIES_AT_ONCE = 2048


@dataclass(frozen=True)
class Searcher:
    """Texts go in blocks that are the same on any number of ranks, and each rank takes whole blocks."""

    embed: Embed
    replicas: Replicas = field(default_factory=Replicas)

    def embed_all(self, texts: Ragged) -> Tensor:
        """On every rank, and on the CPU."""
        pieces = self.replicas.gather_lists([(rows, values.cpu()) for rows, values in self.own_blocks(texts)])
        rows, values = (torch.cat(parts) for parts in zip(*pieces, strict=True))
        return values[rows.argsort()]

    def own_blocks(self, texts: Ragged) -> Iterator[tuple[Tensor, Tensor]]:
        """The indices and the embeddings of texts of similar lengths."""
        order = np.argsort(-texts.lengths, kind="stable")
        for block in list(blocks(len(texts), _TEXTS_AT_ONCE))[self.replicas.index :: self.replicas.count]:
            rows = np.sort(order[block])
            yield torch.from_numpy(rows), self.embed(texts.take(rows))

    def nearest(self, queries: Tensor, corpus: Ragged, count: int) -> Array:
        """[queries, up to count] indices, the nearest first. The corpus's embeddings are never all held."""
        found = self.replicas.gather_lists([top_matches(queries, self.own_blocks(corpus), count)])
        return _best(found, count)[1].numpy()


def top_matches(queries: Tensor, corpus: Iterable[tuple[Tensor, Tensor]], count: int) -> tuple[Tensor, Tensor]:
    """Scores and indices on the CPU, [queries, up to count], from blocks of indices and embeddings."""
    parts = list(queries.split(_QUERIES_AT_ONCE))
    best = [(part[:, :0], part[:, :0].long()) for part in parts]
    for rows, embeddings in corpus:
        for index, (part, so_far) in enumerate(zip(parts, best, strict=True)):
            parts[index] = part = part.to(embeddings.device)
            with torch.autocast(part.device.type, enabled=False):
                scores = part @ embeddings.T
            new = scores, rows.to(part.device).expand_as(scores)
            if len(rows) > 4 * count:  # spares sorting a large block, at the price of the order among its ties
                top = scores.topk(count, dim=1, sorted=False)
                new = top.values, new[1].gather(1, top.indices)
            best[index] = _best([(so_far[0].to(part.device), so_far[1].to(part.device)), new], count)
    scores, indices = (torch.cat(parts).cpu() for parts in zip(*best, strict=True))
    return scores, indices


def _best(found: list[tuple[Tensor, Tensor]], count: int) -> tuple[Tensor, Tensor]:
    """Of equal scores, the lower index comes first."""
    scores, indices = (torch.cat(parts, dim=1) for parts in zip(*found, strict=True))
    indices, by_index = indices.sort(dim=1)
    scores, order = scores.gather(1, by_index).sort(dim=1, descending=True, stable=True)
    return scores[:, :count], indices.gather(1, order[:, :count])
