"""Saves a Hugging Face model: whole, a few layers at a time, or as a rehearsal that writes no weights."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from ldata.common.files import write_json
from ldata.modeling.deferred import computed, has_deferred_weights
from ldata.modeling.deferred_loading import layers_to_shard

_PIECES = 16  # unless they would be smaller or larger than these bytes
_SMALLEST_PIECE, _LARGEST_PIECE = 64 << 20, 4 << 30


def save_model(model: Any, folder: Path, *, without_weights: bool = False) -> None:
    """Does `save_pretrained`, with the generation config as it is.

    transformers loads such settings as a `temperature` without `do_sample`, and then refuses to save them. They are
    still the defaults of a caller who does ask for sampling, so they are kept.
    """
    save = model.save_pretrained
    if without_weights or is_saving_no_weights(model):
        save = partial(_save_without_weights, model)
    elif has_deferred_weights(model):
        save = partial(_save_in_pieces, model)
    settings = getattr(model, "generation_config", None)
    if settings is None or not model.can_generate():
        save(folder)
        return
    model.generation_config = GenerationConfig()
    try:
        save(folder)
    finally:
        model.generation_config = settings
    settings.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])


def saving_no_weights(root: nn.Module) -> AbstractContextManager[None]:
    """Makes `save_pretrained` of each Hugging Face model within `root` do all but write its weights."""
    return _saving_with(_save_without_weights, root)


def saving_in_pieces(root: nn.Module) -> AbstractContextManager[None]:
    """Makes `save_pretrained` of each Hugging Face model within `root` compute a few deferred weights at a time."""
    return _saving_with(_save_in_pieces, root)


def is_saving_no_weights(model: nn.Module) -> bool:
    """Returns whether the model is within `saving_no_weights`."""
    return getattr(vars(model).get("save_pretrained"), "func", None) is _save_without_weights


@contextmanager
def _saving_with(save: Callable[..., None], root: nn.Module) -> Iterator[None]:
    models = [module for module in root.modules() if isinstance(module, PreTrainedModel)]
    for model in models:
        vars(model)["save_pretrained"] = partial(save, model)  # a deep copy of the model gets one of its own
    try:
        yield
    finally:
        for model in models:
            vars(model).pop("save_pretrained", None)


def _save_in_pieces(model: Any, save_directory: str | os.PathLike[str], **options: Any) -> None:
    """transformers saves each piece as if it were the model, so that it treats ties and layouts as it always does."""
    pieces = _pieces_of(model)
    folder = Path(save_directory)
    save = partial(type(model).save_pretrained, model)
    if len(pieces) == 1 or options.keys() & {"state_dict", "variant", "push_to_hub"}:
        save(folder, **{"state_dict": _with_values(model.state_dict(keep_vars=True))} | options)
        return
    _save_without_weights(model, folder, **options)
    files: dict[str, str] = {}
    for number, piece in enumerate(pieces, 1):
        name = f"model-{number:05d}-of-{len(pieces):05d}.safetensors"
        with tempfile.TemporaryDirectory(dir=folder) as draft:
            save(draft, **options | {"state_dict": _with_values(piece), "max_shard_size": sys.maxsize})
            Path(draft, "model.safetensors").replace(folder / name)
        with safe_open(folder / name, framework="pt") as file:
            files |= dict.fromkeys(file.keys(), name)
    size = sum(weight.nbytes for weight in model.parameters())
    write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": files})


def _pieces_of(model: Any) -> list[dict[str, Tensor]]:
    """Divides the state dict between layers. All that is outside the layers is in the first piece, and so are ties."""
    weights = model.state_dict(keep_vars=True)
    layers = set(layers_to_shard(model))
    prefixes = [f"{name}." for name, module in model.named_modules() if module in layers]
    of_layers = [{key: weights.pop(key) for key in list(weights) if key.startswith(prefix)} for prefix in prefixes]
    total = sum(weight.nbytes for weight in model.parameters())
    most_bytes = min(max(total // _PIECES, _SMALLEST_PIECE), _LARGEST_PIECE)
    pieces = [weights]
    for layer in of_layers:
        if sum(tensor.nbytes for tensor in (pieces[-1] | layer).values()) > most_bytes:
            pieces.append({})
        pieces[-1] |= layer
    return [piece for piece in pieces if piece]


def _with_values(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    values = {weight: computed(weight).detach().cpu() for weight in set(weights.values())}
    return {name: values[weight] for name, weight in weights.items()}


def _save_without_weights(model: Any, save_directory: str | os.PathLike[str], **options: Any) -> None:
    save = partial(type(model).save_pretrained, model, save_directory)
    options |= {"push_to_hub": False}
    # The first call checks ties and converts the weights' layout, on shapes alone. The second writes all other files.
    shapes = {name: weight.to("meta") for name, weight in model.state_dict().items()}
    save(**options | {"state_dict": shapes, "is_main_process": False})
    save(**options | {"state_dict": {}})
    Path(save_directory, "model.safetensors").unlink(missing_ok=True)  # it is empty, and must not pass for the weights
