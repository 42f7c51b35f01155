"""The objective of `+data=bert_corpus`."""

import os
from pathlib import Path
from typing import Any

from ldata import BatchSpec, CorpusDataModule, TokenObjective, hook, hooks_of
from ldata.modeling import Backbone, MaskedLM, write_settings
from ldata.objectives import load_for_corpus


class MaskedLMObjective(TokenObjective):
    """Masked language modelling: the mean cross-entropy over all labelled tokens.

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

    @hook
    def load_pretrained(self, config: Any) -> Any:
        return load_for_corpus(self, config.name_or_path, self.__data, from_scratch=self.__from_scratch)

    @hook
    def make_token_model(self, backbone: Backbone) -> MaskedLM:
        return MaskedLM(backbone, self.__data.tokenizer)

    @hook
    def batch_spec(self) -> BatchSpec:
        return BatchSpec(max_length=hooks_of(self.__data).chunking().max_length, collators="token, whole_word or ngram")

    def export(self, folder: str | os.PathLike[str]) -> None:
        super().export(folder)
        write_settings(Path(folder), "bert_corpus", {"max_length": hooks_of(self.__data).chunking().max_length})
