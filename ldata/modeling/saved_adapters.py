"""Reads an adapter that ldata or peft has saved, so that it can be trained further."""

import re
from typing import Any

import torch
from torch import Tensor

from ldata.common.errors import UserError, first_line, some
from ldata.common.pretrained import ADAPTER_CONFIG, Pretrained
from ldata.modeling.token_rows import grow_vocabulary, vocabulary_layers

KEY_PREFIX = "base_model.model."  # peft puts it before the name of each weight
_INNER = re.compile(r"\.(modules_to_save|original_module|token_adapter)\.")


class SavedAdapter:
    """The config and the weights of a saved LoRA adapter.

    Attributes:
        config: Its `LoraConfig`, ready for training.
        base_weights: The names of the base model's vocabulary weights that it has replaced with its own.
        saved_rows: The number of tokens for which it holds such weights.
    """

    def __init__(self, origin: Pretrained) -> None:
        from peft import LoraConfig, load_peft_weights

        self._origin = origin
        kind = origin.read_json(ADAPTER_CONFIG).get("peft_type")
        if kind != "LORA":
            raise UserError(
                f"model.name: {origin} is an adapter of the kind {kind}, and ldata trains only LoRA. Merge it into its "
                "base with peft, and give that model."
            )
        arguments = {key: value for key, value in origin.file_arguments().items() if value}
        try:
            self.config: Any = LoraConfig.from_pretrained(origin.name, **arguments)
            self._weights = dict(load_peft_weights(origin.name, device="cpu", **arguments))
        except (OSError, ValueError) as error:
            raise UserError(
                f"model.name: the adapter {origin} does not load ({first_line(error)}). Give a folder that has its "
                "adapter_model.safetensors."
            ) from error
        self.config.inference_mode = False
        self.config.task_type = None  # the objective calls the model itself, and not peft's wrapper for a task
        self.config.base_model_name_or_path = None
        self.config.revision = None
        self.base_weights: set[str] = set()
        self.saved_rows = 0

    def token_ids(self, model: Any) -> dict[str, list[int]]:
        """Returns the ids whose rows it trains, by the full name of the layer."""
        indices = self.config.trainable_token_indices or {}
        groups = vocabulary_layers(model)
        if not isinstance(indices, dict):
            return {next(iter(groups[0])): list(indices)}
        names = [name for group in groups for name in group]
        return {
            next((name for name in names if is_named(name, ending)), ending): list(ids)
            for ending, ids in indices.items()
        }

    def restore_vocabulary(self, model: Any) -> None:
        """Gives the base model the size of vocabulary that the adapter was trained with, and any whole matrices."""
        layer_names = [name for group in vocabulary_layers(model) for name in group]
        if not layer_names:
            return
        trained_whole = [*(self.config.modules_to_save or ()), *(getattr(self.config, "modules_to_tie", None) or ())]
        replaced = {}
        for key, saved in list(self._weights.items()):
            name = without_wrappers(key.removeprefix(KEY_PREFIX))
            layer = name.rpartition(".")[0]
            if layer in layer_names and name.endswith((".weight", ".bias")):
                if name.endswith(".weight"):
                    self.saved_rows = max(self.saved_rows, len(saved))
                if not any(is_named(layer, ending) for ending in trained_whole):
                    replaced[name] = self._weights.pop(key)
        highest_id = max((index for ids in self.token_ids(model).values() for index in ids), default=-1)
        grow_vocabulary(model, max(self.saved_rows, highest_id + 1))
        for name, saved in replaced.items():
            weight = model.get_parameter(name)
            weight.data.copy_(self._laid_over(weight.data, saved, name))
        self.base_weights = set(replaced)

    def load_into(self, wrapped: Any, growing: list[str]) -> None:
        """Loads its weights into a `PeftModel`.

        Args:
            growing: The modules that may have gained weights since, or rows, which keep the values that they have.
        """
        from peft import get_peft_model_state_dict, set_peft_model_state_dict

        expected = get_peft_model_state_dict(wrapped, save_embedding_layers=False)
        # With resized embeddings, peft saves the inner parts of its wrappers too, which it never reads again.
        weights = {key: saved for key, saved in self._weights.items() if key in expected or not _INNER.search(key)}
        for key, current in expected.items():
            if any(key.startswith(f"{KEY_PREFIX}{name}.") for name in growing):
                weights[key] = self._laid_over(current, weights[key], key) if key in weights else current
        try:
            result: Any = set_peft_model_state_dict(wrapped, weights)
        except (KeyError, RuntimeError) as error:
            raise self.mismatch(" ".join(str(error).split())[:200]) from error
        if result.unexpected_keys:
            raise self.mismatch(f"the model has no {some(result.unexpected_keys, 1)}")
        trained = {name for name, weight in wrapped.named_parameters() if weight.requires_grad and "lora_" in name}
        if missing := sorted(trained.intersection(result.missing_keys)):
            raise self.mismatch(f"it lacks {some(missing, 1)}")

    def _laid_over(self, current: Tensor, saved: Tensor, name: str) -> Tensor:
        """Returns `saved`, continued with the values of `current` along the one axis on which that may be longer."""
        growth = [now - before for now, before in zip(current.shape, saved.shape, strict=True) if now != before]
        if len(growth) > 1 or min(growth, default=0) < 0:
            raise self.mismatch(f"its {name} has the shape {list(saved.shape)}, and the model's {list(current.shape)}")
        joined = current.detach().to("cpu", torch.float32, copy=True)
        joined[tuple(slice(size) for size in saved.shape)] = saved
        return joined

    def mismatch(self, problem: str) -> UserError:
        """Returns the error for an adapter that was made for another model."""
        return UserError(
            f"model.name: the adapter {self._origin} does not fit the model ({problem}). Use the recipe that it was "
            "trained with, and if you set model.lora.base, the same base model."
        )


def is_named(name: str, ending: str) -> bool:
    """Returns whether a module's full name ends with those whole parts, which is how peft's options name modules."""
    return f".{name}".endswith(f".{ending}")


def without_wrappers(name: str) -> str:
    """Returns the name that a weight had before peft wrapped its layer."""
    return name.replace(".token_adapter.", ".").replace(".base_layer.", ".")
