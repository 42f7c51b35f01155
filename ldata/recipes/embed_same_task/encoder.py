"""Token ids to embeddings: the one encoder behind training, evaluation and inference."""

import inspect
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ldata.errors import UserError, check_choice, check_flag
from ldata.ragged import Ragged
from ldata.text.padding import ModelInputs, pad
from ldata.training.length_groups import TokenCount, length_groups
from ldata.training.models import load_model
from ldata.training.pooling import METHODS, pool, read_pooling

TOKENS_WITHOUT_GRADIENT = 1 << 14  # in one pass


@dataclass(frozen=True)
class MicroBatch:
    """Texts of similar length, padded on the right. `rows` says where each stands among the texts given."""

    input_ids: Tensor
    lengths: Tensor
    rows: Tensor


def micro_batches(
    inputs: ModelInputs | Sequence[ModelInputs],
    wanted: Tensor,
    max_tokens: int | None = None,
    count: TokenCount | None = None,
) -> list[MicroBatch]:
    """The wanted texts, regrouped by length within each sub-batch so that little work goes to padding."""
    batches, first = [], 0
    for block in [inputs] if isinstance(inputs, dict) else inputs:
        ids, mask = block["input_ids"], block["attention_mask"]
        lengths = mask.sum(dim=1) * wanted[first : first + len(ids)]
        for rows, longest in length_groups(lengths, max_tokens, count=count):
            # From each row's first real token, which turns left padding into right padding.
            columns = mask[rows].argmax(dim=1, keepdim=True) + torch.arange(longest, device=ids.device)
            aligned = ids[rows].gather(1, columns % ids.shape[1])
            batches.append(MicroBatch(aligned, lengths[rows], rows + first))
        first += len(ids)
    return batches


def arrange(batches: Sequence[MicroBatch], embeddings: Sequence[Tensor], count: int) -> Tensor:
    """[count, width] in the texts' own order, with zeros for those that were not wanted."""
    rows, values = torch.cat([batch.rows for batch in batches]), torch.cat(list(embeddings))
    return values.new_zeros(count, values.shape[1]).index_copy(0, rows, values)


class Encoder(torch.nn.Module):
    def __init__(
        self,
        name: str | os.PathLike[str],
        pooling: str | None,
        normalized: bool,
        dropout: float | None = None,
        dtype: str = "float32",
    ) -> None:
        super().__init__()
        check_choice("model.sentence_pooling_method", pooling, (*METHODS, None))
        check_flag("model.normalized", normalized)
        self.model = load_model(name, dropout, dtype)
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

    @torch.no_grad()
    def embed(self, ids: Ragged, pad_id: int, max_tokens: int | None) -> Tensor:
        inputs: Any = {name: torch.as_tensor(x, device=self.model.device) for name, x in pad(ids, pad_id).items()}
        parts = micro_batches(inputs, torch.ones(len(ids), dtype=torch.bool, device=self.model.device), max_tokens)
        return arrange(parts, [self(part).clone() for part in parts], len(ids))  # a view would keep all hidden states
