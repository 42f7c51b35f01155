"""Keeps rotary position embeddings exact under TF32.

Older versions of transformers compute their angles with a matrix product. Some GPUs run that in TF32, which cannot
tell the positions above 2,048 apart (huggingface/transformers#48428).
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def keep_angles_exact(model: nn.Module) -> None:
    for module in model.modules():
        is_rotary = any(name.endswith("inv_freq") for name, _ in module.named_buffers(recurse=False))
        if is_rotary and getattr(module.forward, "func", None) is not _with_exact_outer_products:
            module.forward = partial(_with_exact_outer_products, module.forward)


def _with_exact_outer_products(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _ExactOuterProducts():
        return forward(*args, **kwargs)


class _ExactOuterProducts(TorchFunctionMode):
    """Computes a column times a row element by element, which TF32 does not touch."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.matmul and all(each.ndim > 1 for each in args) and args[0].shape[-1] == 1:
            return args[0] * args[1]
        return function(*args, **(kwargs or {}))
