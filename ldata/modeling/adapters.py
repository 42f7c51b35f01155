"""Adds LoRA layers to a model with peft, and exports the result."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ldata.common.errors import UserError, check_choice, check_int, check_number, first_line

ADAPTER_FOLDER = "adapter"


@dataclass(frozen=True)
class LoRA:
    """Trains low-rank updates of linear layers, and keeps all other weights of the model as they are.

    Args:
        target_modules: The last parts of the layers' names, or "all-linear".
        frozen_dtype: "bfloat16" halves the memory of the weights that are not trained.
    """

    rank: int = 8
    alpha: float = 16
    dropout: float = 0.0
    target_modules: Sequence[str] | str = "all-linear"
    frozen_dtype: str = "float32"

    def __post_init__(self) -> None:
        check_int("model.lora.rank", self.rank)
        check_number("model.lora.alpha", self.alpha)
        check_number("model.lora.dropout", self.dropout, 0, 1)
        check_choice("model.lora.frozen_dtype", self.frozen_dtype, ("float32", "bfloat16"))


def weights_dtype(lora: LoRA | None) -> str:
    """Returns the type in which to load a model: float32, unless LoRA freezes it in another."""
    return lora.frozen_dtype if lora else "float32"


class Adapter:
    """Adds LoRA layers to a model in place, so that it stays the Hugging Face model that it was.

    Args:
        new_tokens: Ids whose embeddings are trained too.
        new_modules: The names of modules that are trained whole and in float32, such as a classifier.
    """

    def __init__(self, model: Any, lora: LoRA, new_tokens: Sequence[int] = (), new_modules: Sequence[str] = ()) -> None:
        try:
            from peft import LoraConfig, get_peft_model
        except ImportError as error:
            raise UserError("model/lora needs peft. Install it: pip install peft, or ldata's extra 'lora'.") from error
        from transformers.pytorch_utils import Conv1D

        targets = [lora.target_modules] if isinstance(lora.target_modules, str) else list(lora.target_modules)
        takes_all = targets == ["all-linear"]
        config = LoraConfig(
            r=lora.rank,
            lora_alpha=lora.alpha,  # type: ignore[arg-type]
            lora_dropout=lora.dropout,
            target_modules="all-linear" if takes_all else targets,
            # No loss uses a pooler, and DDP would wait for its gradient.
            exclude_modules=r"pooler\..*" if getattr(model, "pooler", None) is not None else None,
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
            trainable_token_indices=list(new_tokens) or None,
            modules_to_save=list(new_modules) or None,
        )
        if not takes_all:
            _check_targets(model, targets)
        try:
            self._wrapped = get_peft_model(model, config)
        except ValueError as error:
            raise UserError(f"model.lora: {first_line(error)} Choose other target_modules.") from error
        for module in model.modules():
            if hasattr(module, "cast_input_dtype_enabled"):
                module.cast_input_dtype_enabled = _OutsideAutocast()
        if lora.frozen_dtype != "float32":
            for name in new_modules:
                model.get_submodule(name).float().register_forward_pre_hook(_with_float32_inputs)

    def export(self, folder: Path) -> None:
        """Writes the merged model to the folder, and the adapter alone to a subfolder."""
        self._wrapped.save_pretrained(str(folder / ADAPTER_FOLDER), save_embedding_layers=False)
        # The copy is made on the host, since the device may have no room for a second model. `deepcopy` takes these
        # weights for copies that it has made already.
        on_host = {
            id(weight): nn.Parameter(weight.detach().to("cpu", copy=True), weight.requires_grad)
            for weight in self._wrapped.parameters()
        }
        merged: Any = copy.deepcopy(self._wrapped, on_host).cpu()
        merged.merge_and_unload().save_pretrained(folder)


class _OutsideAutocast:
    """A flag that is true unless a GPU's autocast is on.

    peft casts each layer's input to its adapter's float32. Autocast would cast it back, and keep that copy.
    """

    def __bool__(self) -> bool:
        return not torch.is_autocast_enabled("cuda")


def _check_targets(model: Any, targets: Sequence[str]) -> None:
    """Raises a `UserError` if any target names no module of the model. peft minds only if all are missing."""
    from transformers.pytorch_utils import Conv1D

    names = []
    linear_layers = set()
    for name, module in model.named_modules():
        names.append(name)
        if isinstance(module, Conv1D) or hasattr(module, "in_features"):
            linear_layers.add(name.rpartition(".")[2])
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            raise UserError(
                f"model.lora.target_modules: {model.name_or_path} has no layer {target!r}. Choose all-linear, or "
                f"from: {', '.join(sorted(linear_layers))}."
            )


def _with_float32_inputs(module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        argument.float() if torch.is_tensor(argument) and argument.is_floating_point() else argument
        for argument in arguments
    )
