"""Loads a model without the matrices of its layers, which stay in their files until each is sharded."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ldata.modeling.deferred import Deferred, computed, defer, replace_weights


def layers_to_shard(root: nn.Module) -> list[nn.Module]:
    """Returns the transformer layers of the Hugging Face models within `root` that share no weight with other parts."""
    from transformers import PreTrainedModel
    from transformers.modeling_layers import GradientCheckpointingLayer

    models = [module for module in root.modules() if isinstance(module, PreTrainedModel)]
    layer_names = {name for model in models for name in getattr(model, "_no_split_modules", None) or ()}
    in_lists = {
        part for model in models for module in model.modules() if isinstance(module, nn.ModuleList) for part in module
    }

    def outermost(module: nn.Module) -> Iterator[nn.Module]:
        is_layer = isinstance(module, GradientCheckpointingLayer) or type(module).__name__ in layer_names
        if is_layer and module in in_lists:
            yield module
        else:
            for child in module.children():
                yield from outermost(child)

    def uses(module: nn.Module) -> Counter[Tensor]:
        return Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))

    in_root = uses(root)
    return [layer for layer in outermost(root) if all(in_root[weight] == n for weight, n in uses(layer).items())]


def matrices_of(module: nn.Module) -> list[nn.Parameter]:
    """Returns the weights that are worth sharding, which are all but biases, norms and single numbers."""
    return [weight for weight in module.parameters() if weight.ndim > 1]


@contextmanager
def deferring_matrices() -> Iterator[None]:
    """Makes the matrices `Deferred` that transformers reads from safetensors files, or that a new layer is given.

    transformers still renames, joins, casts and ties them as it always does. It has no option that leaves a weight in
    its file and yet lets peft and a user's code work with it, so its function that opens the files is replaced.
    """
    with patch("transformers.modeling_utils.safe_open", _DeferredFile), _DeferredEmpty():
        yield


def load_all_but_layers(model: nn.Module) -> None:
    """Reads the embeddings, the head and all small tensors, which every rank holds whole during a step anyway."""
    left = {weight for layer in layers_to_shard(model) for weight in matrices_of(layer)}
    replace_weights(
        model, lambda weight: computed(weight) if isinstance(weight, Deferred) and weight not in left else None
    )
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if isinstance(buffer, Deferred):
                setattr(module, name, computed(buffer))


class _DeferredFile:
    """Has the part of the interface of `safe_open` that transformers uses."""

    def __init__(self, path: str, **options: Any) -> None:
        self._path = path
        self._file = safe_open(path, framework="pt")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> Any:
        return self._file  # as it is opened for a look at types and shapes

    def __exit__(self, *error: Any) -> None:
        self._file.__exit__(None, None, None)

    def get_slice(self, key: str) -> Tensor:
        mapped = self._file.get_tensor(key)  # no page of it is read yet
        return defer(partial(_read, self._path, key), mapped) if mapped.ndim > 1 else mapped.clone()


def _read(path: str, key: str) -> Tensor:
    # The file is opened each time, since the pages of one that stays mapped count as the process's memory.
    with safe_open(path, framework="pt") as file:
        return file.get_tensor(key)


class _DeferredEmpty(TorchFunctionMode):
    """Serves a model that starts from random weights. They are drawn as they would be otherwise."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is torch.empty and result.ndim > 1 and result.is_cpu and not result.requires_grad:
            return defer(partial(torch.zeros, result.shape, dtype=result.dtype), result)
        return result
