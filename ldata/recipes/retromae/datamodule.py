"""The data module of `+data=retromae`."""

import os
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from ldata import CorpusDataModule, RecipeSettings, Rows, Source, Tokenizer, UserError, hook
from ldata.common import Array
from ldata.datamodule import Collator, RowView
from ldata.recipes.retromae.collator import RetroMAECollator
from ldata.recipes.retromae.visibility import decoder_attention_mask
from ldata.sources import Locations

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


class RetroMAEDataModule(CorpusDataModule):
    """Batches for RetroMAE (arXiv:2205.12035), as `RetroMAEBatch`es. It shares its store with `BertCorpusDataModule`.

    Args:
        max_seq_length: The most tokens in a chunk, special tokens included.
        collator: By default `RetroMAECollator()`.
        **options: See `CorpusDataModule`.
    """

    def __init__(
        self,
        source: Source | Locations,
        tokenizer: "Tokenizer | str | os.PathLike[str] | PreTrainedTokenizerFast",
        *,
        max_seq_length: int = 512,
        collator: Collator | None = None,
        **options: Any,
    ) -> None:
        if "max_length" in options:
            raise UserError("data.max_length is called data.max_seq_length in this recipe. Set that instead.")
        super().__init__(
            source, tokenizer, max_length=max_seq_length, collator=collator or RetroMAECollator(), **options
        )

    @hook
    def length_option(self) -> str:
        return "data.max_seq_length"

    @hook
    def recipe_settings(self) -> RecipeSettings:
        _ = self.tokenizer.mask_id  # which refuses a tokenizer that has no mask token
        opening, _closing = self.tokenizer.frame
        if not len(opening):
            raise UserError(
                f"data.tokenizer.name: {self.tokenizer} puts no special token before a text, and RetroMAE takes the "
                "sentence vector from that position. Use a tokenizer with [CLS] or <s>."
            )
        return super().recipe_settings()

    @hook
    def view_batch(self, batch: Mapping[str, Any], rows: Rows) -> list[RowView]:
        views = super().view_batch(batch, rows)
        if "decoder_attention_mask" not in batch and "decoder_mask_pool" not in batch:
            return views
        for row, view in enumerate(views):
            encoder, decoder = view.texts[:2]
            length = len(encoder.ids)  # the decoder's texts have no mask that would tell their padding
            decoder.ids = decoder.ids[:length]
            decoder.labels = batch["decoder_labels"][row, :length].numpy()
            masks = {key: value[row : row + 1] for key, value in batch.items() if "mask" in key}
            decoder.visible = partial(_visible, masks, length)
        return views


def _visible(batch: Mapping[str, Any], length: int) -> Array:
    return decoder_attention_mask(batch)[0, :length, :length].bool().numpy()
