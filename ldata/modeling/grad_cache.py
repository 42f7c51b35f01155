"""Micro-batches for a loss that needs all of them at once (Gao et al. 2021, arXiv:2101.06983)."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

Part = TypeVar("Part")


def cached_terms(
    encode: Callable[[Part], Tensor],
    parts: Sequence[Part],
    loss: Callable[[Sequence[Tensor]], Tensor],
    kept: int,
    parameters: Iterable[Tensor] = (),
) -> Iterator[tuple[Tensor, bool]]:
    """Yields terms for `Objective.loss_terms`, with the value and gradient of `loss([encode(part) for part in parts])`.

    The loss is differentiated here even when all parts are kept, so that ranks which keep different shares make the
    same collective calls.

    Args:
        encode: Runs the model on one part.
        parts: The micro-batches.
        loss: Maps the outputs of all parts to one number.
        kept: The first so many parts keep their activations. The others are encoded a second time, one by one.
        parameters: Any that `loss` may use itself, such as a learned temperature.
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
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    value = loss(leaves)
    with torch.autocast(value.device.type, enabled=False):  # or a float32 loss would get a half-precision gradient
        gradients = torch.autograd.grad(value, leaves + trained, allow_unused=True)
    grad_outputs, grad_trained = gradients[: len(leaves)], gradients[len(leaves) :]

    def term(tensors: list[Tensor], grad_tensors: list[Tensor], is_last: bool) -> tuple[Tensor, bool]:
        if not is_last:
            return _zero_with_gradients(tensors, grad_tensors), False
        return _zero_with_gradients([*tensors, *trained], [*grad_tensors, *grad_trained]) + value.detach(), True

    if kept:
        yield term(outputs[:kept], list(grad_outputs[:kept]), is_last=kept == len(parts))
    for index in range(kept, len(parts)):
        yield term([encode_repeatably(index)], [grad_outputs[index]], is_last=index == len(parts) - 1)


def _zero_with_gradients(tensors: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> Tensor:
    """Returns a 0 whose backward pass gives each tensor its gradient, if it has one."""
    pairs = zip(tensors, gradients, strict=True)
    total = torch.stack([(tensor * gradient).sum() for tensor, gradient in pairs if gradient is not None]).sum()
    return total - total.detach()
