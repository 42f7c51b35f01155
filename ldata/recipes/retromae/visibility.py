"""Draws which positions each position of the decoder sees.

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
_PADDING_ENTRY = POOL_SIZE  # the pool's one further entry, which every padding position picks


@dataclass(frozen=True)
class Visibility:
    """The decoder's attention masks for a batch, as a pool of mask rows for each text and each position's choice.

    With the pool [[1, 1, 0], [1, 0, 1]], the choices [1, 0, 0] give the mask [[0, 0, 1], [1, 0, 0], [1, 1, 0]]: the
    chosen entries, with the diagonal cleared.

    Attributes:
        pool: bool [rows, POOL_SIZE + 1, length], true where visible. The last entry is the one for padding.
        choice: [rows, length], each position's index into its text's pool.
    """

    pool: Array
    choice: Array

    @staticmethod
    def draw(texts: PaddedTexts, rate: float, rng: Randomness) -> "Visibility":
        """Returns masks in which each entry of a pool hides the share `rate` of its text, in whole words."""
        entries = POOL_SIZE + 1
        pool_sizes = np.minimum(texts.is_token.sum(axis=1), POOL_SIZE)
        is_hidden = masking.draw_pools(texts, rate, pool_sizes, rng.generators("decoder pool"), entries)
        # On booleans, a < b is `~a & b`: a token, and not hidden. This form needs no second array.
        pool = np.less(is_hidden, texts.is_token[:, None], out=is_hidden)
        is_unused = np.arange(entries) >= pool_sizes[:, None]
        pool[is_unused] = False
        pool[:, _PADDING_ENTRY, 0] = True

        draws = rng.uniform("decoder choice", texts.ids.shape[1])
        choice = (draws * pool_sizes[:, None]).astype(np.int64)
        return Visibility(pool, np.where(texts.is_token, choice, _PADDING_ENTRY))

    def dense(self) -> Tensor:
        """Returns bool [rows, length, length]: whether a position (axis 1) sees another (axis 2)."""
        rows, entries, length = self.pool.shape
        all_entries = self.pool.reshape(-1, length)
        first_entries = np.arange(rows)[:, None] * entries
        matrix = all_entries.take(first_entries + self.choice, axis=0)
        matrix.reshape(rows, -1)[:, :: length + 1] = False  # the diagonal
        return torch.from_numpy(matrix)

    def compact(self) -> tuple[Tensor, Tensor]:
        """Returns the pool and the choices. The pool has eight columns to a byte, the first in the lowest bit."""
        packed_pool = np.packbits(self.pool, axis=2, bitorder="little")
        return torch.from_numpy(packed_pool), torch.from_numpy(self.choice)


def decoder_attention_mask(batch: Mapping[str, Tensor]) -> Tensor:
    """Returns the decoder's bool [rows, length, length] mask for a RetroMAE batch, whether that is dense or compact.

    It says whether a position (axis 1) sees another (axis 2), and is on the batch's device.
    """
    if "decoder_attention_mask" in batch:
        return batch["decoder_attention_mask"]
    packed_pool = batch["decoder_mask_pool"]
    choice = batch["decoder_mask_choice"]
    rows, length = choice.shape
    pool = _unpack_bits(packed_pool, length)
    matrix = pool[torch.arange(rows, device=packed_pool.device)[:, None], choice]
    matrix.diagonal(dim1=1, dim2=2).fill_(False)
    return matrix


def _unpack_bits(packed: Tensor, length: int) -> Tensor:
    """Returns bool [rows, entries, length] for a pool that `Visibility.compact` has packed."""
    shifts = torch.arange(8, dtype=torch.uint8, device=packed.device)
    bits = (packed[..., None] >> shifts) & 1  # [rows, entries, bytes, 8]
    return bits.flatten(2)[..., :length].bool()
