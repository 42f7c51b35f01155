"""Micro-batches for a loss that needs all of them at once (Gao et al. 2021, arXiv:2101.06983)."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

Part = TypeVar("Part")


def cached_terms(
    encode: Callable[[Part], Tensor], parts: Sequence[Part], loss: Callable[[Sequence[Tensor]], Tensor]
) -> Iterator[tuple[Tensor, bool]]:
    """Terms for `Objective.loss_terms`, with the value and gradient of `loss([encode(part) for part in parts])`."""
    seeds = torch.randint(2**62, (len(parts),)).tolist()

    def encode_repeatably(index: int) -> Tensor:
        torch.manual_seed(seeds[index])  # both passes must drop out the same units
        return encode(parts[index])

    with torch.no_grad():
        outputs = [encode_repeatably(index).clone() for index in range(len(parts))]
    torch.clear_autocast_cache()  # weights cast without a graph would get no gradient in the second pass
    value = loss([output.requires_grad_() for output in outputs])
    gradients = torch.autograd.grad(value, outputs)

    for index, gradient in enumerate(gradients):
        carrier = (encode_repeatably(index) * gradient).sum()
        is_last = index == len(parts) - 1
        yield carrier - carrier.detach() + value.detach() * is_last, is_last
