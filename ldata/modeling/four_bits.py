"""Keeps the frozen linear layers of a model in 4 bits, with the NF4 kernels of bitsandbytes (arXiv:2305.14314).

A layer keeps its class and its `weight`, which is `Deferred` and so takes no memory. Only its `forward` changes. peft
thus sees an ordinary layer, and an export merges the adapter into weights that were never quantised.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from ldata.common.errors import UserError
from ldata.modeling.deferred import Deferred, computed, defer, replace_weights
from ldata.modeling.deferred_loading import layers_to_shard

FOUR_BITS = "nf4"
BYTES_PER_WEIGHT = 0.516  # with a scale of 8 bits for each 64 weights, and one of 32 bits for each 256 of those


def linear_layers(model: nn.Module) -> list[Any]:
    """Returns the layers that are quantised: the linear ones within the transformer's layers."""
    from transformers.pytorch_utils import Conv1D

    return [part for layer in layers_to_shard(model) for part in layer.modules() if type(part) in (nn.Linear, Conv1D)]


def quantise(model: nn.Module) -> None:
    """Quantises one deferred matrix after another, and reads those that stay as they are."""
    layers = linear_layers(model)
    if not layers:
        raise UserError(
            f"model.lora.frozen_dtype={FOUR_BITS}: {type(model).__name__} has no linear layers of its own in its "
            "transformer layers. Use bfloat16."
        )
    for layer in layers:
        if not isinstance(layer.forward, _FourBitLinear):
            layer.forward = _FourBitLinear(layer)
    quantised = {layer.weight for layer in layers}

    def new_values(weight: Tensor) -> Tensor | None:
        if weight not in quantised:
            return computed(weight) if isinstance(weight, Deferred) else None
        if isinstance(weight, Deferred):
            return None
        on_host, device = weight.detach().cpu(), weight.device  # of a model without safetensors files
        return defer(lambda: on_host.to(device, copy=True), weight, device)

    replace_weights(model, new_values)


def quantised_bytes(root: nn.Module) -> int:
    """Returns the memory of all 4-bit matrices within a module."""
    layers: list[Any] = [module for module in root.modules() if isinstance(module.forward, _FourBitLinear)]
    return int(BYTES_PER_WEIGHT * sum(layer.weight.numel() for layer in layers))


class _FourBitLinear:
    """Takes the place of a layer's `forward`."""

    def __init__(self, layer: Any) -> None:
        try:
            import bitsandbytes
        except ImportError as error:
            raise UserError(
                f"model.lora.frozen_dtype={FOUR_BITS} needs bitsandbytes. Install it: pip install bitsandbytes, or "
                "ldata's extra '4bit'."
            ) from error
        self._multiply = bitsandbytes.matmul_4bit
        self._layer = layer
        matrix = computed(layer.weight).detach()
        matrix = matrix if isinstance(layer, nn.Linear) else matrix.T.contiguous()  # GPT-2's are stored transposed
        self._packed, self._scales = bitsandbytes.functional.quantize_4bit(
            matrix, blocksize=64, compress_statistics=True, quant_type=FOUR_BITS
        )

    def __call__(self, inputs: Tensor) -> Tensor:
        if self._packed.device != inputs.device:  # the model has been moved
            self._packed = self._packed.to(inputs.device)
            self._scales.to(inputs.device)
        dtype, bias = self._scales.dtype, self._layer.bias
        with torch.autocast(inputs.device.type, enabled=False):
            return self._multiply(
                inputs.to(dtype), self._packed.t(), self._scales, bias=bias if bias is None else bias.to(dtype)
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> "_FourBitLinear":
        """A copy of the model shares the packed weights, which never change."""
        copied = copy.copy(self)
        copied._layer = copy.deepcopy(self._layer, memo)  # noqa: SLF001
        return copied
