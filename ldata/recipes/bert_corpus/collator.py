"""The collators of `+data=bert_corpus`, which mask single tokens, whole words, or spans of words."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor

from ldata import Randomness, Rows, hook, hooks_of
from ldata.common import MAY_CHANGE, Array, check_flag, check_int, check_number
from ldata.datamodule import padded_texts
from ldata.text import PaddedTexts, masking


class MaskedLMBatch(TypedDict):
    """A batch for masked language modelling, as int64 [rows, length] tensors that are padded on the right.

    This is a row in which "hold" was chosen:

    input_ids       [CLS] otters [MASK] hands [SEP] [PAD]
    labels           -100   -100   hold  -100  -100  -100
    attention_mask      1      1      1     1     1     0

    `token_type_ids` is all 0. Filler, whose `row_ids` is -1, has no labels.
    """

    input_ids: Tensor
    labels: Tensor
    attention_mask: Tensor
    token_type_ids: Tensor
    row_ids: NotRequired[Tensor]


@dataclass(frozen=True)
class MaskingCollator(ABC):
    """The base of the collators that hide some tokens of each text, and label them.

    Args:
        mask_rate: The share of each text's ordinary tokens that is chosen and labelled.
        if_padding: Pads to the data module's `max_length` rather than to the longest row.
    """

    mask_rate: float = 0.15
    if_padding: bool = field(default=False, metadata=MAY_CHANGE, kw_only=True)

    def __post_init__(self) -> None:
        check_number("data.collator.mask_rate", self.mask_rate, 0, 1)
        check_flag("data.collator.if_padding", self.if_padding)

    def __call__(self, rows: Rows, rng: Randomness) -> MaskedLMBatch:
        """Returns the rows as a `MaskedLMBatch`, with the chosen tokens corrupted and labelled."""
        texts = padded_texts(rows, to_max_length=self.if_padding)
        chosen = hooks_of(self).choose_labels(texts, rng)
        masking.add_a_word_where_none_fits(chosen, texts, self.mask_rate, rng)
        return MaskedLMBatch(
            input_ids=torch.from_numpy(masking.corrupt(texts, chosen, rng, rows.tokenizer)),
            labels=torch.from_numpy(texts.labels(chosen, rows.is_real)),
            attention_mask=torch.from_numpy(texts.is_token.astype(np.int64)),
            token_type_ids=torch.from_numpy(np.zeros_like(texts.ids)),
        )

    @abstractmethod
    def choose_labels(self, texts: PaddedTexts, rng: Randomness) -> Array:
        """Returns bool [rows, length]: the tokens that the model must predict."""


@dataclass(frozen=True)
class TokenMaskCollator(MaskingCollator):
    """Masks single tokens, each chosen without regard to its word."""

    @hook
    def choose_labels(self, texts: PaddedTexts, rng: Randomness) -> Array:
        return masking.choose_tokens(texts, self.mask_rate, rng)


@dataclass(frozen=True)
class WholeWordMaskCollator(MaskingCollator):
    """Masks whole words: it chooses all tokens of a word or none."""

    @hook
    def choose_labels(self, texts: PaddedTexts, rng: Randomness) -> Array:
        return masking.choose_words(texts, self.mask_rate, rng)


@dataclass(frozen=True)
class NgramMaskCollator(MaskingCollator):
    """Masks spans of whole words.

    Args:
        max_ngram: The most words in a span. A span of k words has odds of 1/k.
    """

    max_ngram: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int("data.collator.max_ngram", self.max_ngram)

    @hook
    def choose_labels(self, texts: PaddedTexts, rng: Randomness) -> Array:
        return masking.choose_spans(texts, self.mask_rate, rng, self.max_ngram)
