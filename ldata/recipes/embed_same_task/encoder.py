"""Token ids to embeddings: the one encoder behind training, evaluation and inference."""

import inspect
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ldata.errors import UserError, check_choice, check_flag, check_number
from ldata.recipes.embed_same_task.pooling import METHODS, pool, read_pooling
from ldata.text.padding import ModelInputs
from ldata.training.models import load_model

_TOKENS_WORTH_A_PASS = 1024  # the padding that a further pass through the model must save; an estimate


@dataclass(frozen=True)
class MicroBatch:
    """Texts of similar length, padded on the right. `rows` says where each stands among the texts given."""

    input_ids: Tensor
    lengths: Tensor
    rows: Tensor


def micro_batches(
    inputs: ModelInputs | Sequence[ModelInputs], wanted: Tensor, max_tokens: int | None = None
) -> list[MicroBatch]:
    """The wanted texts, regrouped by length within each sub-batch so that little work goes to padding."""
    batches, first = [], 0
    for block in [inputs] if isinstance(inputs, dict) else inputs:
        ids, mask = block["input_ids"], block["attention_mask"]
        lengths, order = (mask.sum(dim=1) * wanted[first : first + len(ids)]).sort(descending=True, stable=True)
        known_lengths = lengths.cpu().numpy()
        for start, stop in _similar_lengths(known_lengths[known_lengths > 0], max_tokens):
            rows = order[start:stop]
            # From each row's first real token, which turns left padding into right padding.
            columns = mask[rows].argmax(dim=1, keepdim=True) + torch.arange(known_lengths[start], device=ids.device)
            aligned = ids[rows].gather(1, columns % ids.shape[1])
            batches.append(MicroBatch(aligned, lengths[start:stop], rows + first))
        first += len(ids)
    return batches


def arrange(batches: Sequence[MicroBatch], embeddings: Sequence[Tensor], count: int) -> Tensor:
    """[count, width] in the texts' own order, with zeros for those that were not wanted."""
    rows, values = torch.cat([batch.rows for batch in batches]), torch.cat(list(embeddings))
    return values.new_zeros(count, values.shape[1]).index_copy(0, rows, values)


def _similar_lengths(lengths: np.ndarray, max_tokens: int | None, start: int = 0) -> list[tuple[int, int]]:
    """Cuts falling lengths where that saves most padding, for as long as it saves enough; then to `max_tokens`."""
    if not len(lengths):
        return []
    saved = (lengths[0] - lengths) * np.arange(len(lengths), 0, -1)
    best, stop = int(saved.argmax()), start + len(lengths)
    if saved[best] >= _TOKENS_WORTH_A_PASS:
        longer, shorter = lengths[:best], lengths[best:]
        return _similar_lengths(longer, max_tokens, start) + _similar_lengths(shorter, max_tokens, start + best)
    rows = max(max_tokens // int(lengths[0]), 1) if max_tokens else len(lengths)
    return [(first, min(first + rows, stop)) for first in range(start, stop, rows)]


class Encoder(torch.nn.Module):
    def __init__(
        self, name: str | os.PathLike[str], pooling: str | None, normalized: bool, dropout: float | None = None
    ) -> None:
        super().__init__()
        check_choice("model.sentence_pooling_method", pooling, (*METHODS, None))
        check_flag("model.normalized", normalized)
        if dropout is not None:
            check_number("model.dropout", dropout, 0, 1)
        self.model = load_model(name, dropout)
        is_causal = any(getattr(module, "is_causal", False) is True for module in self.model.modules())
        self.pooling = pooling or read_pooling(self.model.name_or_path) or ("last_token" if is_causal else "mean")
        self.normalized = normalized
        if is_causal and self.pooling == "cls":
            raise UserError(
                f"model.sentence_pooling_method=cls reads the first token, which in the causal model {name} sees no "
                "other. Use last_token or mean."
            )
        if getattr(self.model, "pooler", None) is not None:
            self.model.pooler.requires_grad_(False)  # no embedding uses it, and DDP would wait for its gradient
        takes_cache = is_causal and "use_cache" in inspect.signature(self.model.forward).parameters
        self._arguments = {"use_cache": False} if takes_cache else {}

    @property
    def width(self) -> int:
        return self.model.config.hidden_size

    def forward(self, batch: MicroBatch) -> Tensor:
        """float32 [rows, width]. Right padding gives every text the positions that it would have alone."""
        mask = torch.arange(batch.input_ids.shape[1], device=batch.lengths.device) < batch.lengths[:, None]
        hidden = self.model(input_ids=batch.input_ids, attention_mask=mask.long(), **self._arguments).last_hidden_state
        pooled = pool(hidden, batch.lengths, self.pooling)
        return torch.nn.functional.normalize(pooled, dim=-1) if self.normalized else pooled
