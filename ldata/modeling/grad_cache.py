"""Micro-batches for a loss that needs all of them at once (Gao et al. 2021, arXiv:2101.06983)."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

Part = TypeVar("Part")


def cached_terms(
    encode: Callable[[Part], Tensor], parts: Sequence[Part], loss: Callable[[Sequence[Tensor]], Tensor], kept: int
) -> Iterator[tuple[Tensor, bool]]:
    """Terms for `Objective.loss_terms`, with the value and gradient of `loss([encode(part) for part in parts])`.

    The first `kept` parts keep their activations; the others are encoded a second time, one by one. The loss is
    differentiated here even when all are kept, so that ranks which keep different shares exchange like gradients.
    """
    seeds = torch.randint(2**62, (len(parts),)).tolist()

    def encode_repeatably(index: int) -> Tensor:
        torch.manual_seed(seeds[index])  # both passes must drop out the same units
        return encode(parts[index])

    outputs = [encode_repeatably(index) for index in range(kept)]
    with torch.no_grad():
        outputs += [encode_repeatably(index) for index in range(kept, len(parts))]
    torch.clear_autocast_cache()  # weights cast without a graph would get no gradient in the second pass
    leaves = [output.detach().requires_grad_() for output in outputs]
    value = loss(leaves)
    with torch.autocast(value.device.type, enabled=False):  # or a float32 loss would get a half-precision gradient
        gradients = torch.autograd.grad(value, leaves)

    def term(carrier: Tensor, is_last: bool) -> tuple[Tensor, bool]:
        return carrier - carrier.detach() + value.detach() * is_last, is_last

    if kept:
        yield term(torch.stack([(outputs[i] * gradients[i]).sum() for i in range(kept)]).sum(), kept == len(parts))
    for index in range(kept, len(parts)):
        yield term((encode_repeatably(index) * gradients[index]).sum(), index == len(parts) - 1)
