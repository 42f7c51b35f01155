"""The objective of `+data=retromae`."""

import os
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ldata.common.errors import UserError
from ldata.common.ragged import spans
from ldata.datamodule.corpus import CorpusDataModule
from ldata.modeling.micro_batches import Layout
from ldata.modeling.pooling import write_pooling
from ldata.modeling.segments import Groups
from ldata.objectives.base import Batch
from ldata.objectives.by_token import at
from ldata.objectives.masked_lm import MaskedObjective
from ldata.recipes.retromae.decoder import EnhancedDecoder
from ldata.text.masking import IGNORED

_FAMILIES = ("bert", "roberta", "xlm-roberta", "camembert", "modernbert")


class RetroMAEObjective(MaskedObjective):
    """The encoder's masked-LM loss, plus that of a one-layer decoder which rebuilds the text from the sentence vector.

    The decoder shares the encoder's embeddings and head. Checkpoints keep it; the export is the encoder alone. See
    `MaskedObjective` for the options.
    """

    _recipe = "retromae"
    _prefixes = ("encoder_", "decoder_")
    _wanted_keys = (
        "encoder_input_ids",
        "encoder_attention_mask",
        "encoder_labels",
        "decoder_input_ids",
        "decoder_labels",
    )
    _wanted_collators = "retromae (data.collator.encoder_masking chooses the masking)"

    def __init__(self, name: str | os.PathLike[str], data: CorpusDataModule, **options: Any) -> None:
        super().__init__(name, data, **options)
        self.decoder = EnhancedDecoder(self.model.config)

    def export(self, folder: str | os.PathLike[str]) -> None:
        super().export(folder)
        write_pooling(Path(folder), "cls", self.model.config.hidden_size, normalized=False, max_length=self._max_length)

    def _check_architecture(self) -> None:
        if (family := self.model.config.model_type) not in _FAMILIES:
            raise UserError(
                f"model.name: {self.model.name_or_path} is a {family} model, and RetroMAE's decoder is built for "
                f"these: {', '.join(_FAMILIES)}. Choose one of them, or use +data=bert_corpus."
            )

    def _wanted(self, batch: Batch) -> Sequence[str]:
        return (*self._wanted_keys, "decoder_mask_choice" if "decoder_mask_pool" in batch else "decoder_attention_mask")

    def _select(self, hidden: Tensor, part: Batch) -> Tensor:
        decoded = self.decoder(self.model.base_model, at(hidden, part["firsts"]), **part["decoder"])
        return torch.cat([at(hidden, part["encoder_places"]), decoded])

    def _part(self, batch: Batch, layout: Layout) -> dict[str, Any]:
        lengths = layout.lengths
        groups, texts, visible = Groups.of(lengths, self.device), iter(layout.texts.tolist()), []
        for count, length in groups.shapes:
            rows = list(islice(texts, count))
            if "decoder_mask_pool" in batch:  # expanded on the device, where only a group's matrix ever exists
                pool, choice = batch["decoder_mask_pool"][rows], batch["decoder_mask_choice"][rows, :length]
                visible.append({"decoder_mask_pool": pool, "decoder_mask_choice": choice})
            else:
                visible.append(
                    {"decoder_attention_mask": batch["decoder_attention_mask"][rows, :length, :length].bool()}
                )
        decoder = {
            "ids": layout.tokens_of(batch["decoder_input_ids"]),
            "positions": torch.from_numpy(spans(np.zeros_like(lengths), lengths)),
            "owners": torch.from_numpy(np.arange(len(lengths)).repeat(lengths)),
            "groups": groups,
            "visible": visible,
            "wanted": (layout.tokens_of(batch["decoder_labels"]) != IGNORED).nonzero()[:, 0],
        }
        firsts = layout.places()[np.cumsum(lengths) - lengths]
        return super()._part(batch, layout) | {"firsts": firsts, "decoder": decoder}

    def _made_up_batch(self, ids: Tensor) -> dict[str, Tensor]:
        matrix = torch.ones(len(ids), 1, ids.shape[1], dtype=torch.bool).expand(-1, ids.shape[1], -1)
        return super()._made_up_batch(ids) | {"decoder_attention_mask": matrix}
