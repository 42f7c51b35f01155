"""How a model's embeddings are finished and compared, in the terms of sentence-transformers."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")
_ORDER_OF_DISTANCE = {"euclidean": 2, "manhattan": 1}


@dataclass(frozen=True)
class EmbeddingOutput:
    """What an embedder does after its pooling and Dense layers.

    Attributes:
        similarity: One of `SIMILARITIES`. The last two are distances, with a minus sign.
        unit_length: Whether embeddings are scaled to a length of 1.
        truncate_dim: After that, they are cut to this width.
    """

    similarity: str = "cosine"
    unit_length: bool = True
    truncate_dim: int | None = None

    @property
    def trains_by_cosine(self) -> bool:
        """Whether a loss compares directions alone. As in that library, it does so for a distance too."""
        return self.unit_length or self.similarity != "dot"

    def finish(self, pooled: Tensor) -> Tensor:
        """Returns the embeddings that the model gives for those pooled vectors."""
        embeddings = normalize(pooled, dim=-1) if self.unit_length else pooled
        return embeddings[:, : self.truncate_dim]

    def __str__(self) -> str:
        parts = [f"{self.similarity} similarity", "unit length" if self.unit_length else "not normalised"]
        if self.truncate_dim:
            parts.append(f"cut to {self.truncate_dim} dimensions")
        return ", ".join(parts)


def similarity_matrix(queries: Tensor, passages: Tensor, similarity: str) -> Tensor:
    """Returns [..., queries, passages]: the similarity of each query to each passage."""
    if similarity in _ORDER_OF_DISTANCE:
        return -torch.cdist(queries, passages, p=_ORDER_OF_DISTANCE[similarity])
    if similarity == "cosine":
        queries, passages = normalize(queries, dim=-1), normalize(passages, dim=-1)
    return queries @ passages.mT


def similarity_of_pairs(firsts: Tensor, seconds: Tensor, similarity: str) -> Tensor:
    """Returns [pairs]: the similarity of each first embedding to the second one in the same place."""
    return similarity_matrix(firsts[:, None], seconds[:, None], similarity).flatten()
