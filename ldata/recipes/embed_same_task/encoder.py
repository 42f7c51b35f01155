"""Token ids to embeddings: the one encoder behind training, evaluation and inference."""

import inspect
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ldata.common.errors import UserError, check_choice, check_flag
from ldata.common.ragged import Array, Ragged
from ldata.modeling.devices import to_device
from ldata.modeling.micro_batches import Cutter, Layout
from ldata.modeling.models import load_model
from ldata.modeling.pooling import METHODS, pool, read_pooling
from ldata.modeling.unpadded import Unpadded, describe_attention
from ldata.text.padding import ModelInputs

TOKENS_WITHOUT_GRADIENT = 1 << 14  # in one pass


@dataclass(frozen=True)
class MicroBatch:
    """On the host. Its `layout` points into `ids`."""

    ids: Tensor
    layout: Layout


def texts_of(inputs: ModelInputs | Sequence[ModelInputs]) -> Ragged:
    """Without their padding, on whichever side that is."""
    blocks = [inputs] if isinstance(inputs, dict) else inputs
    pairs = [(block["input_ids"].numpy(), block["attention_mask"].numpy() > 0) for block in blocks]
    return Ragged.stack([Ragged.from_lengths(ids[mask], mask.sum(axis=1)) for ids, mask in pairs])


def arrange(parts: Sequence[MicroBatch], embeddings: Sequence[Tensor], sources: Array) -> Tensor:
    """The embeddings of the texts with those indices; zeros for -1."""
    texts, values = np.concatenate([part.layout.texts for part in parts]), torch.cat(list(embeddings))
    places = np.full(max(texts.max(), sources.max()) + 2, len(texts))
    places[texts] = np.arange(len(texts))
    index = to_device(torch.from_numpy(places[sources]), values.device)
    return torch.cat([values, values.new_zeros(1, values.shape[1])]).index_select(0, index)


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
        self._unpadded = Unpadded.install(self.model, torch.arange(200, 232) % self._text_config.vocab_size)

    @property
    def width(self) -> int:
        return self._text_config.hidden_size

    @property
    def _text_config(self) -> Any:
        """A model that also sees images has the sizes of its text part in a config of their own."""
        return self.model.config.get_text_config()

    def describe_attention(self) -> str:
        return describe_attention(self.model, self._unpadded)

    def cut(self, texts: Ragged, most_tokens: int | None, **options: Any) -> list[MicroBatch]:
        """Texts of length 0 are left out. See `Cutter` for the options."""
        ids = torch.from_numpy(texts.values.astype(np.int64))
        layouts = Cutter(self._unpadded, self.model.device, most_tokens, **options)(texts.starts, texts.lengths)
        return [MicroBatch(ids, layout) for layout in layouts]

    def forward(self, part: MicroBatch) -> Tensor:
        """float32 [texts, width]. Every text has the positions that it would have alone."""
        layout, device = part.layout, self.model.device
        inputs = {"input_ids": layout.input_of(part.ids)} | (
            layout.inputs or {"attention_mask": layout.is_token.long()}
        )
        hidden = self.model(**to_device(inputs, device), **self._arguments).last_hidden_state.flatten(0, 1)
        hidden = hidden if layout.inputs else hidden.index_select(0, to_device(layout.places(), device))
        pooled = pool(hidden, to_device(torch.from_numpy(layout.lengths), device), self.pooling)
        return torch.nn.functional.normalize(pooled, dim=-1) if self.normalized else pooled

    @torch.no_grad()
    def embed(self, ids: Ragged, max_tokens: int | None) -> Tensor:
        parts = self.cut(Ragged.from_lengths(ids.flat(), ids.lengths), max_tokens)
        return arrange(parts, list(map(self, parts)), np.arange(len(ids)))
