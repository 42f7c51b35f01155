"""Saves a Hugging Face model, or rehearses that without writing its weights."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from transformers import GenerationConfig, PreTrainedModel


def save_model(model: Any, folder: Path, *, without_weights: bool = False) -> None:
    """Does `save_pretrained`, with the generation config as it is.

    transformers loads such settings as a `temperature` without `do_sample`, and then refuses to save them. They are
    still the defaults of a caller who does ask for sampling, so they are kept.
    """
    save = partial(_save_without_weights, model) if without_weights else model.save_pretrained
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


@contextmanager
def saving_no_weights(root: nn.Module) -> Iterator[None]:
    """Makes `save_pretrained` of each Hugging Face model within `root` do all but write its weights."""
    models = [module for module in root.modules() if isinstance(module, PreTrainedModel)]
    for model in models:
        vars(model)["save_pretrained"] = _WeightlessSave(model)
    try:
        yield
    finally:
        for model in models:
            vars(model).pop("save_pretrained", None)


def is_saving_no_weights(model: nn.Module) -> bool:
    """Returns whether the model is within `saving_no_weights`."""
    return isinstance(vars(model).get("save_pretrained"), _WeightlessSave)


class _WeightlessSave:
    """Stands in for a model's `save_pretrained`. A copy of the model gets one of its own."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __call__(self, *arguments: Any, **options: Any) -> None:
        _save_without_weights(self._model, *arguments, **options)


def _save_without_weights(model: Any, save_directory: str | os.PathLike[str], **options: Any) -> None:
    save = partial(type(model).save_pretrained, model, save_directory)
    options |= {"push_to_hub": False}
    # The first call checks ties and converts the weights' layout, on shapes alone. The second writes all other files.
    shapes = {name: weight.to("meta") for name, weight in model.state_dict().items()}
    save(**options | {"state_dict": shapes, "is_main_process": False})
    save(**options | {"state_dict": {}})
    Path(save_directory, "model.safetensors").unlink(missing_ok=True)  # it is empty, and must not pass for the weights
