"""RetroMAE's encoder and decoder as one model with two losses."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ldata import Tokenizer
from ldata.common import spans
from ldata.modeling import Backbone, Batch, LengthGroups, MaskedLM, MicroBatch, to_device
from ldata.recipes.retromae.decoder import EnhancedDecoder
from ldata.text import IGNORED


class RetroMAEModel(MaskedLM):
    """A masked LM with RetroMAE's decoder, and a loss for each of the two.

    The encoder's head predicts both its own hidden tokens and, from the decoder's output, the whole text.
    """

    prefixes = ("encoder_", "decoder_")

    def __init__(self, backbone: Backbone, tokenizer: Tokenizer) -> None:
        super().__init__(backbone, tokenizer)
        self.decoder = EnhancedDecoder(self.model.config)

    def required_keys(self, batch: Batch) -> list[str]:
        mask_key = "decoder_mask_choice" if "decoder_mask_pool" in batch else "decoder_attention_mask"
        return [*super().required_keys(batch), "decoder_input_ids", "decoder_labels", mask_key]

    def select(self, hidden: Tensor, places: list[Tensor], batch: Batch, micro_batch: MicroBatch) -> Tensor:
        """Returns the head's input: the encoder's states at its labels, and then the decoder's output at its own."""
        text_starts = np.cumsum(micro_batch.lengths) - micro_batch.lengths
        first_tokens = to_device(micro_batch.places()[text_starts], hidden.device)
        sentence_vectors = hidden.index_select(0, first_tokens)
        inputs = to_device(_decoder_inputs(batch, micro_batch, hidden.device), hidden.device)
        decoded = self.decoder(self.model.base_model, sentence_vectors, **inputs)
        encoder_places, _ = places
        return torch.cat([hidden.index_select(0, encoder_places), decoded.to(hidden.dtype)])

    def made_up_batch(self, ids: Tensor) -> dict[str, Tensor]:
        rows, length = ids.shape
        sees_all = torch.ones(rows, 1, length, dtype=torch.bool).expand(-1, length, -1)
        return super().made_up_batch(ids) | {"decoder_attention_mask": sees_all}


def _decoder_inputs(batch: Batch, micro_batch: MicroBatch, device: torch.device) -> dict[str, Any]:
    """Returns the arguments of `EnhancedDecoder`, on the host."""
    lengths = micro_batch.lengths
    groups = LengthGroups.of(lengths, device)
    texts = micro_batch.texts.tolist()
    visible = []
    start = 0
    for count, length in groups.shapes:
        visible.append(_decoder_masks(batch, texts[start : start + count], length))
        start += count
    return {
        "ids": micro_batch.tokens_of(batch["decoder_input_ids"]),
        "positions": torch.from_numpy(spans(np.zeros_like(lengths), lengths)),
        "text_indices": torch.from_numpy(np.arange(len(lengths)).repeat(lengths)),
        "groups": groups,
        "visible": visible,
        "wanted": (micro_batch.tokens_of(batch["decoder_labels"]) != IGNORED).nonzero()[:, 0],
    }


def _decoder_masks(batch: Batch, rows: list[int], length: int) -> dict[str, Tensor]:
    """Returns the decoder's masks for the first `length` positions of some rows, dense or compact as the batch's."""
    if "decoder_mask_pool" in batch:  # expanded on the device, where only a group's matrix ever exists
        return {
            "decoder_mask_pool": batch["decoder_mask_pool"][rows],
            "decoder_mask_choice": batch["decoder_mask_choice"][rows, :length],
        }
    return {"decoder_attention_mask": batch["decoder_attention_mask"][rows, :length, :length].bool()}
