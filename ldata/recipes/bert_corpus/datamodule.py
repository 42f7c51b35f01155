"""The data module of `+data=bert_corpus`."""

import os
from typing import TYPE_CHECKING, Any

from ldata import CorpusDataModule, RecipeSettings, Source, Tokenizer, hook
from ldata.datamodule import Collator
from ldata.recipes.bert_corpus.collator import MaskingCollator, NgramMaskCollator
from ldata.sources import Locations

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


class BertCorpusDataModule(CorpusDataModule):
    """Masked-LM batches (`MaskedLMBatch`) from a corpus of documents: `{"text": ...}`, or the lines of a text file.

    Args:
        collator: By default `NgramMaskCollator()`. One of your own reads the columns `input_ids` and `word_starts`.
        **options: See `CorpusDataModule`.
    """

    def __init__(
        self,
        source: Source | Locations,
        tokenizer: "Tokenizer | str | os.PathLike[str] | PreTrainedTokenizerFast",
        *,
        collator: Collator | None = None,
        **options: Any,
    ) -> None:
        super().__init__(source, tokenizer, collator=collator or NgramMaskCollator(), **options)

    @hook
    def recipe_settings(self) -> RecipeSettings:
        if isinstance(self.collator, MaskingCollator):
            _ = self.tokenizer.mask_id  # which refuses a tokenizer that has no mask token
        return super().recipe_settings()
