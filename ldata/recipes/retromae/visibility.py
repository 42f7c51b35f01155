"""Which positions each position of the decoder sees.

A text has a pool of up to 128 independent sets of hidden words, and each of its positions picks one. A position sees
the tokens outside its set, but never itself. Padding sees position 0 alone, so that its attention is defined.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ldata import Randomness
from ldata.common import Array
from ldata.text import PaddedTexts, masking

POOL_SIZE = 128


@dataclass(frozen=True)
class Visibility:
    """
    Attributes:
        pool: bool [rows, POOL_SIZE + 1, length], true where visible. The last entry is the one for padding.
        choice: [rows, length], each position's index into its text's pool.
    """

    pool: Array
    choice: Array

    @staticmethod
    def draw(texts: PaddedTexts, rate: float, rng: Randomness) -> "Visibility":
        sizes = np.minimum(texts.is_token.sum(axis=1), POOL_SIZE)
        pool = masking.draw_pools(
            texts, rate, sizes, rng.generators("decoder pool"), POOL_SIZE + 1
        )  # the last is padding's
        np.less(pool, texts.is_token[:, None], out=pool)  # a token, and not hidden
        pool[np.arange(POOL_SIZE + 1) >= sizes[:, None]] = False
        pool[:, POOL_SIZE, 0] = True
        picks = (rng.uniform("decoder choice", texts.ids.shape[1]) * sizes[:, None]).astype(np.int64)
        return Visibility(pool, np.where(texts.is_token, picks, POOL_SIZE))

    def dense(self) -> Tensor:
        rows, entries, width = self.pool.shape
        matrix = self.pool.reshape(-1, width).take(self.choice + np.arange(rows)[:, None] * entries, axis=0)
        matrix.reshape(rows, -1)[:, :: width + 1] = False
        return torch.from_numpy(matrix)

    def compact(self) -> tuple[Tensor, Tensor]:
        """The pool with eight columns to a byte, the first in the lowest bit; and the choices."""
        return torch.from_numpy(np.packbits(self.pool, axis=2, bitorder="little")), torch.from_numpy(self.choice)


def decoder_attention_mask(batch: Mapping[str, Tensor]) -> Tensor:
    """The bool [rows, length, length] matrix of a RetroMAE batch, dense or compact, on the batch's device."""
    if "decoder_attention_mask" in batch:
        return batch["decoder_attention_mask"]
    packed, choice = batch["decoder_mask_pool"], batch["decoder_mask_choice"]
    rows, width = choice.shape
    shifts = torch.arange(8, dtype=torch.uint8, device=packed.device)
    pool = (packed[..., None] >> shifts & 1).flatten(2)[..., :width].bool()
    matrix = pool[torch.arange(rows, device=packed.device)[:, None], choice]
    matrix.diagonal(dim1=1, dim2=2).fill_(False)
    return matrix
