"""The collator of `+data=retromae`."""

from dataclasses import dataclass, field
from typing import NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor

from ldata import Randomness, Rows
from ldata.common import MAY_CHANGE, check_choice, check_number
from ldata.datamodule import chunking_of, padded_texts
from ldata.recipes.retromae.visibility import Visibility
from ldata.text import masking

_MASKINGS = {"token": masking.choose_tokens, "whole_word": masking.choose_words, "ngram": masking.choose_spans}
_DENSE_UP_TO = 512  # tokens; a dense mask grows with the square of the length


class RetroMAEBatch(TypedDict):
    """A batch of `+data=retromae`, with inputs and labels for the encoder and for the decoder.

    Tensors are int64 [rows, length] unless noted, padded on the right. Filler, whose `row_ids` is -1, has no labels.

    Attributes:
        encoder_input_ids: The corrupted ids.
        encoder_labels: The true id where a token was chosen, else -100.
        decoder_input_ids: The true ids.
        decoder_labels: The true id of every ordinary token, else -100.
        decoder_attention_mask: bool [rows, length, length]: whether a position (axis 1) sees another (axis 2).
            For `[CLS] hi [SEP] [PAD]` it is [[0, 0, 1, 0], [1, 0, 1, 0], [1, 0, 0, 0], [1, 0, 0, 0]].
        decoder_mask_pool: In a compact batch, this and `decoder_mask_choice` stand in for that matrix, which
            `decoder_attention_mask(batch)` makes from them.
    """

    encoder_input_ids: Tensor
    encoder_attention_mask: Tensor
    encoder_labels: Tensor
    decoder_input_ids: Tensor
    decoder_labels: Tensor
    decoder_attention_mask: NotRequired[Tensor]
    decoder_mask_pool: NotRequired[Tensor]
    decoder_mask_choice: NotRequired[Tensor]
    row_ids: NotRequired[Tensor]


@dataclass(frozen=True)
class RetroMAECollator:
    """Masks each text twice: lightly for the encoder, and heavily, anew for each position, for the decoder.

    Args:
        encoder_mlm_probability: The share of a text's ordinary tokens that the encoder must predict.
        decoder_mlm_probability: The share that is hidden from each position of the decoder, in whole words.
        encoder_masking: "token", "whole_word" or "ngram", as the masked-LM collators of those names choose.
        compact: Whether batches carry the decoder's mask in its compact form. By default they do when
            `max_seq_length` is above 512.
    """

    encoder_mlm_probability: float = 0.3
    decoder_mlm_probability: float = 0.5
    encoder_masking: str = "whole_word"
    compact: bool | None = field(default=None, metadata=MAY_CHANGE)

    def __post_init__(self) -> None:
        check_number("data.collator.encoder_mlm_probability", self.encoder_mlm_probability, 0, 1)
        check_number("data.collator.decoder_mlm_probability", self.decoder_mlm_probability, 0, 1)
        check_choice("data.collator.encoder_masking", self.encoder_masking, _MASKINGS)
        check_choice("data.collator.compact", self.compact, (True, False, None))

    def __call__(self, rows: Rows, rng: Randomness) -> RetroMAEBatch:
        """Returns the rows as a `RetroMAEBatch`."""
        texts = padded_texts(rows)
        choose_labels = _MASKINGS[self.encoder_masking]
        chosen = choose_labels(texts, self.encoder_mlm_probability, rng)
        batch = RetroMAEBatch(
            encoder_input_ids=torch.from_numpy(masking.corrupt(texts, chosen, rng, rows.tokenizer)),
            encoder_attention_mask=torch.from_numpy(texts.is_token.astype(np.int64)),
            encoder_labels=torch.from_numpy(texts.labels(chosen, rows.is_real)),
            decoder_input_ids=torch.from_numpy(texts.ids),
            decoder_labels=torch.from_numpy(texts.labels(texts.maskable, rows.is_real)),
        )
        visibility = Visibility.draw(texts, self.decoder_mlm_probability, rng)
        compact = self.compact
        if compact is None:
            compact = chunking_of(rows).max_length > _DENSE_UP_TO
        if compact:
            batch["decoder_mask_pool"], batch["decoder_mask_choice"] = visibility.compact()
        else:
            batch["decoder_attention_mask"] = visibility.dense()
        return batch
