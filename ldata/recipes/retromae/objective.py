"""The objective of `+data=retromae`."""

import os
from pathlib import Path
from typing import Any

from ldata import BatchSpec, CorpusDataModule, TokenObjective, UserError, hook, hooks_of
from ldata.modeling import Backbone, write_pooling, write_settings
from ldata.objectives import load_for_corpus
from ldata.recipes.retromae.model import RetroMAEModel

_FAMILIES = ("bert", "roberta", "xlm-roberta", "camembert", "modernbert")


class RetroMAEObjective(TokenObjective):
    """The encoder's masked-LM loss, plus that of a one-layer decoder which rebuilds the text from the sentence vector.

    The decoder shares the encoder's embeddings and head. Checkpoints keep it; the export is the encoder alone.

    Args:
        name: A Hub id or folder.
        data: The corpus.
        from_scratch: Takes only the architecture from `name`, and starts from random weights.
        **options: See `Objective`.
    """

    def __init__(
        self, name: str | os.PathLike[str], data: CorpusDataModule, *, from_scratch: bool = False, **options: Any
    ) -> None:
        self.__data = data
        self.__from_scratch = from_scratch
        super().__init__(name, data, **options)
        self.decoder = hooks_of(self).token_model().decoder  # which makes it a submodule, to be trained and saved

    @hook
    def load_pretrained(self, config: Any) -> Any:
        model = load_for_corpus(self, config.name_or_path, self.__data, from_scratch=self.__from_scratch)
        if model.config.model_type not in _FAMILIES:
            raise UserError(
                f"model.name: {model.name_or_path} is a {model.config.model_type} model, and RetroMAE's decoder is "
                f"built for these: {', '.join(_FAMILIES)}. Choose one of them, or use +data=bert_corpus."
            )
        return model

    @hook
    def make_token_model(self, backbone: Backbone) -> RetroMAEModel:
        return RetroMAEModel(backbone, self.__data.tokenizer)

    @hook
    def batch_spec(self) -> BatchSpec:
        return BatchSpec(
            max_length=hooks_of(self.__data).chunking().max_length,
            collators="retromae (data.collator.encoder_masking chooses the masking)",
        )

    def export(self, folder: str | os.PathLike[str]) -> None:
        super().export(folder)
        max_length = hooks_of(self.__data).chunking().max_length
        write_settings(Path(folder), "retromae", {"max_length": max_length})
        write_pooling(Path(folder), "cls", self.model.config.hidden_size, normalized=False, max_length=max_length)
