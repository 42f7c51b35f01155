"""Embeds stored rows for clustering. A row's vector is the sum of the directions of its query and first positive."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from ldata import Pretrained, Ragged, Replicas, UserError
from ldata.common import Array
from ldata.modeling import loading_onto
from ldata.recipes.embed_same_task.collator import LENGTH_OPTIONS, ContrastiveCollator
from ldata.recipes.embed_same_task.embedder import saved_text_encoder
from ldata.recipes.embed_same_task.encoder import Encoder
from ldata.recipes.embed_same_task.evaluation.search import Embed, Searcher
from ldata.recipes.embed_same_task.tasks import EmbedKind
from ldata.recipes.embed_same_task.texts import TextEncoder, finished_passages, finished_queries
from ldata.store import Store


@dataclass(frozen=True)
class RowVectors:
    """Is called with the ids of rows and their kind. The ranks share the work, so all of them must call it.

    Attributes:
        texts: Encodes text for a model other than the one that is trained. None if `embed` takes the stored ids.
    """

    store: Store
    lengths: ContrastiveCollator
    embed: Embed
    replicas: Replicas
    texts: TextEncoder | None = None

    @staticmethod
    def of_model(
        model: Pretrained, device: torch.device, store: Store, lengths: ContrastiveCollator, replicas: Replicas
    ) -> "RowVectors":
        """Loads a model, which then embeds the rows' texts with its own tokenizer and prompts."""
        if model.base().adapter:
            raise UserError(
                f"The rows cannot be clustered with {model}, which is an adapter. Set data.sampler.model to the merged "
                f"export above it, or to its base {model.base()}."
            )
        dtype = "bfloat16" if device.type == "cuda" and torch.cuda.is_bf16_supported() else "float32"
        try:
            # Loading draws weights for the layers that a file lacks, which must not shift anyone else's draws.
            with torch.random.fork_rng([]), loading_onto(device):
                texts, output = saved_text_encoder(model)
                encoder = Encoder(model, None, output, dtype=dtype).to(device).eval()
        except UserError as error:
            raise UserError(f"The rows cannot be clustered with {model}. Set data.sampler.model. {error}") from None
        shorter = {name: min(getattr(lengths, name), getattr(texts.lengths, name)) for name in LENGTH_OPTIONS}
        texts = replace(texts, lengths=ContrastiveCollator(**shorter))
        return RowVectors(store, lengths, encoder.embed, replicas, texts)

    def __call__(self, row_ids: Array, kind: EmbedKind) -> Array:
        """Returns float32 [rows, width]."""
        positives = self.store.read("passages", row_ids, first=1).flat()
        identities = self.store.texts.identities(positives)
        _, firsts, positive_of_row = np.unique(identities, return_index=True, return_inverse=True)
        vectors = self._directions(self._queries(row_ids, kind))
        vectors += self._directions(self._passages(row_ids[firsts], positives[firsts], kind))[positive_of_row]
        if not vectors.isfinite().all():
            raise UserError("The embeddings for data/sampler=clustered are not finite. Lower model.lr.")
        return vectors.numpy()

    def _directions(self, ids: Ragged) -> Tensor:
        return normalize(Searcher(self.embed, self.replicas).embed_all(ids), dim=-1)

    def _queries(self, row_ids: Array, kind: EmbedKind) -> Ragged:
        if self.texts is None:
            return finished_queries(self.store, row_ids, kind, self.lengths)
        references = self.store.read("query", row_ids).flat()
        texts = self._decode(references, self.store.read("query_opening", row_ids), self.lengths.query_max_len, kind)
        return self.texts.queries(texts, [None] * len(texts), symmetric=kind.type.templated_passages)

    def _passages(self, row_ids: Array, references: Array, kind: EmbedKind) -> Ragged:
        if self.texts is None:
            return finished_passages(self.store, row_ids, kind, self.lengths, references)
        texts = self._decode(
            references, self.store.read("passage_opening", row_ids), self.lengths.passage_max_len, kind
        )
        if kind.type.templated_passages:
            return self.texts.queries(texts, [None] * len(texts), symmetric=True)
        return self.texts.passages(texts)

    def _decode(self, references: Array, openings: Array, most_tokens: int, kind: EmbedKind) -> list[str]:
        """Returns the start of each stored text without its instruction. The source need not be there any more."""
        ids = self.store.texts.tokens(references).skip(openings).head(most_tokens)
        return [kind.renderer.tokenizer.decode(row.tolist(), skip_special_tokens=True) for row in ids]
