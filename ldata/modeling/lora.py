"""The options of LoRA, and the config of peft that they make."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from ldata.common.errors import UserError, check_choice, check_int, check_number
from ldata.common.resume import MAY_CHANGE
from ldata.modeling.four_bits import FOUR_BITS
from ldata.modeling.saved_adapters import is_named
from ldata.modeling.token_rows import ids_of_tokens, untrained_ids
from ldata.text.tokenizer import Tokenizer

_TOKEN_CHOICES = ("auto", "none", "appended")


@dataclass(frozen=True)
class LoRA:
    """Trains low-rank updates of linear layers and the rows of a few tokens, and keeps all other weights as they are.

    Args:
        target_modules: The last parts of the layers' names, or "all-linear".
        frozen_dtype: "bfloat16" halves the memory of the weights that are not trained. "nf4" also keeps the linear
            layers in 4 bits, which needs bitsandbytes.
        tokens: Whose rows in the embeddings and the head are trained. "auto" takes the tokens that are new, and those
            that the run needs and the base model has never trained. A list takes the new ones and those that it
            spells. "appended" takes only the input embeddings by which the matrix has grown, and "none" takes none.
        base: If the model's name is that of an adapter, the base model in place of the one that the adapter names.
    """

    rank: int = 8
    alpha: float = 16
    dropout: float = 0.0
    target_modules: Sequence[str] | str = "all-linear"
    frozen_dtype: str = "float32"
    # A resumed run compares what these two lead to: the ids of the rows, and the frozen weights.
    tokens: Sequence[str | int] | str = field(default="auto", metadata=MAY_CHANGE)
    base: str | None = field(default=None, metadata=MAY_CHANGE)

    def __post_init__(self) -> None:
        check_int("model.lora.rank", self.rank)
        check_number("model.lora.alpha", self.alpha)
        check_number("model.lora.dropout", self.dropout, 0, 1)
        check_choice("model.lora.frozen_dtype", self.frozen_dtype, ("float32", "bfloat16", FOUR_BITS))
        is_list = isinstance(self.tokens, list | tuple) and all(type(token) in (str, int) for token in self.tokens)
        if not is_list and self.tokens not in _TOKEN_CHOICES:
            raise UserError(
                f"model.lora.tokens is {self.tokens!r}. Set it to a list of tokens or ids, or to one of: "
                f"{', '.join(_TOKEN_CHOICES)}."
            )


def weights_dtype(lora: LoRA | None) -> str:
    """Returns the type in which to load a model: float32, unless LoRA freezes it in another."""
    return lora.frozen_dtype if lora else "float32"


@dataclass(frozen=True)
class WantedTokens:
    """The tokens whose rows an objective may have to train.

    Attributes:
        new: Ids that mean nothing to the base model, whatever their rows look like.
        needed: Ids that the run relies on, whose rows are trained if the base model has not.
    """

    tokenizer: Tokenizer
    new: Collection[int] = ()
    needed: Collection[int] = ()

    def choose(self, model: Any, setting: Sequence[str | int] | str) -> list[int]:
        """Returns the ids whose rows are trained under that value of `LoRA.tokens`."""
        if setting == "none":
            return []
        if setting == "appended":
            return list(self.new)
        if setting == "auto":
            further = untrained_ids(model, self.tokenizer, set(self.needed))
        else:
            further = ids_of_tokens("model.lora.tokens", setting, self.tokenizer)
        return sorted({*self.new, *self.tokenizer.added_ids, *further})


def new_config(model: Any, lora: LoRA, new_modules: Sequence[str]) -> Any:
    """Returns the `LoraConfig` of a new adapter."""
    from peft import LoraConfig
    from transformers.pytorch_utils import Conv1D

    targets = _targets_of(lora)
    takes_all = targets == ["all-linear"]
    if not takes_all:
        _check_targets(model, targets)
    return LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,  # type: ignore[arg-type]
        lora_dropout=lora.dropout,
        target_modules="all-linear" if takes_all else targets,
        # No loss uses a pooler, and DDP would wait for its gradient.
        exclude_modules=r"pooler\..*" if getattr(model, "pooler", None) is not None else None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        modules_to_save=list(new_modules) or None,
    )


def continued_config(config: Any, lora: LoRA, new_modules: Sequence[str]) -> Any:
    """Returns a saved adapter's config, and refuses an option that asks for an adapter of another form."""
    default = LoRA()
    targets = _targets_of(lora)
    saved_targets = config.target_modules
    if not isinstance(saved_targets, str):  # which is a regular expression
        saved_targets = sorted({name.rpartition(".")[2] for name in saved_targets or ()})
    has_targets = all(target.rpartition(".")[2] in saved_targets for target in targets)
    differences = {
        "rank": (lora.rank not in (default.rank, config.r), config.r),
        "alpha": (lora.alpha not in (default.alpha, config.lora_alpha), config.lora_alpha),
        "target_modules": (targets != [default.target_modules] and not has_targets, saved_targets),
    }
    for option, (differs, saved) in differences.items():
        if differs:
            raise UserError(
                f"model.lora.{option} is {getattr(lora, option)}, and the adapter of model.name has {saved}. Remove "
                "the option, or start a new adapter on the merged model."
            )
    if lora.dropout != default.dropout:
        config.lora_dropout = lora.dropout
    whole = list(config.modules_to_save or ())
    whole += [name for name in new_modules if not any(is_named(name, ending) for ending in whole)]
    config.modules_to_save = whole or None
    return config


def add_targets(config: Any, names: Sequence[str]) -> None:
    """Makes a `LoraConfig` adapt the layers of those full names too."""
    if not names:
        return
    if isinstance(config.target_modules, str):  # a regular expression
        config.target_modules = "|".join([f"(?:{config.target_modules})", *map(re.escape, names)])
    else:
        config.target_modules = {*config.target_modules, *names}


def _targets_of(lora: LoRA) -> list[str]:
    return [lora.target_modules] if isinstance(lora.target_modules, str) else list(lora.target_modules)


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
        if not any(is_named(name, target) for name in names):
            raise UserError(
                f"model.lora.target_modules: {model.name_or_path} has no layer {target!r}. Choose all-linear, or "
                f"from: {', '.join(sorted(linear_layers))}."
            )
