"""The objective of `+data=retromae`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ldata.corpus.datamodule import CorpusDataModule
from ldata.errors import UserError
from ldata.recipes.retromae.decoder import EnhancedDecoder
from ldata.recipes.retromae.visibility import decoder_attention_mask
from ldata.text.masking import IGNORED
from ldata.training.masked_lm import MaskedObjective
from ldata.training.objective import Batch
from ldata.training.pooling import write_pooling

_FAMILIES = ("bert", "roberta", "xlm-roberta", "camembert")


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
        decoded = self.decoder(
            self.model.base_model.embeddings,
            hidden[:, 0],
            part["decoder_input_ids"],
            part["decoder_attention_mask"],
            part["decoder_labels"] != IGNORED,
        )
        return torch.cat([hidden[part["encoder_labels"] != IGNORED], decoded])

    def _part(self, batch: Batch, rows: Tensor, length: int) -> dict[str, Tensor]:
        part = super()._part(batch, rows, length)
        if "decoder_mask_pool" in batch:  # expanded here, so that only a micro-batch's matrix ever exists
            matrix = decoder_attention_mask(part | {"decoder_mask_pool": batch["decoder_mask_pool"][rows]})
        else:
            matrix = batch["decoder_attention_mask"][rows, :length, :length].bool()
        return part | {"decoder_attention_mask": matrix}

    def _made_up_batch(self, ids: Tensor, mask: Tensor) -> dict[str, Tensor]:
        matrix = mask.bool()[:, None].expand(-1, ids.shape[1], -1)
        return super()._made_up_batch(ids, mask) | {"decoder_attention_mask": matrix}
