"""The data module of `+data=retromae`."""

import os
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from ldata.common.errors import UserError
from ldata.common.ragged import Array
from ldata.datamodule.base import Collator
from ldata.datamodule.corpus import CorpusDataModule
from ldata.datamodule.views import RowView
from ldata.recipes.retromae.collator import RetroMAECollator
from ldata.recipes.retromae.visibility import decoder_attention_mask
from ldata.sampling.rows import Rows
from ldata.sources.source import Locations, Source
from ldata.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


class RetroMAEDataModule(CorpusDataModule):
    """Batches for RetroMAE (arXiv:2205.12035), as `RetroMAEBatch`es. It shares its store with `BertCorpusDataModule`.

    Args:
        max_seq_length: The most tokens in a chunk, special tokens included.
        collator: By default `RetroMAECollator()`.
        **options: See `CorpusDataModule`.
    """

    _length_option = "data.max_seq_length"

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

    def _check_tokenizer(self) -> None:
        _ = self.tokenizer.mask_id
        if not len(self.tokenizer.frame[0]):
            raise UserError(
                f"data.tokenizer.name: {self.tokenizer} puts no special token before a text, and RetroMAE takes the "
                "sentence vector from that position. Use a tokenizer with [CLS] or <s>."
            )
        super()._check_tokenizer()

    def _view(self, batch: Mapping[str, Any], rows: Rows) -> list[RowView]:
        views = super()._view(batch, rows)
        for row, view in enumerate(views if batch.keys() & {"decoder_attention_mask", "decoder_mask_pool"} else ()):
            encoder, decoder = view.texts[:2]
            length, own = len(encoder.ids), {key: value[row : row + 1] for key, value in batch.items() if "mask" in key}
            decoder.ids, decoder.labels = decoder.ids[:length], batch["decoder_labels"][row, :length].numpy()
            decoder.visible = partial(_visible, own, length)
        return views

    def _run_settings(self) -> dict[str, Any]:
        settings = super()._run_settings()
        settings[self._length_option] = settings.pop("data.max_length")
        return settings


def _visible(batch: Mapping[str, Any], length: int) -> Array:
    return decoder_attention_mask(batch)[0, :length, :length].bool().numpy()
