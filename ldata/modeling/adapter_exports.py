"""Writes a model under LoRA in its two forms: merged, and as an adapter for its base."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from warnings import catch_warnings, filterwarnings

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from ldata.common.pretrained import Pretrained
from ldata.modeling.deferred import computed

_README = """\
---
library_name: peft
tags: [lora]
---

# LoRA adapter for {base}

{note}

```python
from peft import PeftModel
from transformers import AutoTokenizer, {loader}

adapter = "."  # this folder
tokenizer = AutoTokenizer.from_pretrained(adapter{trust})
base = {loader}.from_pretrained({arguments})
{resize}model = PeftModel.from_pretrained(base, adapter)
```

To train it further, give this folder to ldata as `model.name`.
"""


def tied_names(model: nn.Module) -> list[list[str]]:
    """Returns the names of each weight that has several, such as the embeddings that a head shares."""
    names = defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        names[id(weight)].append(name)
    return [group for group in names.values() if len(group) > 1]


def merged_copy(wrapped: Any, ties: list[list[str]], device: str) -> Any:
    """Returns a plain Hugging Face model in float32 that computes what the `PeftModel` does.

    Half precision would round much of a small update away. Where the adapter has changed only one of two layers that
    share a matrix, the copy no longer ties them.

    Args:
        ties: The `tied_names` of the model, from before it was wrapped.
        device: "cpu", since a GPU may have no room for a second model, or "meta" to rehearse the merge.
    """
    # `deepcopy` takes these for copies that it has made already.
    copies: dict[int, Any] = {id(weight): _copy_of(weight, device) for weight in wrapped.parameters()}
    merging: Any = copy.deepcopy(wrapped, copies).to(device)
    seen = set()
    for module in merging.modules():  # peft merges in place, and so would change each layer that shares a weight
        for name, weight in list(module.named_parameters(recurse=False)):
            if id(weight) in seen:
                setattr(module, name, _copy_of(weight, device))
            seen.add(id(weight))
    with catch_warnings():
        filterwarnings("ignore", ".*tie_word_embeddings")  # peft's advice on ties, which are seen to here
        config = merging.get_base_model().config
        was_tied = getattr(config, "tie_word_embeddings", False)
        merged = merging.merge_and_unload()
    if was_tied:
        config.tie_word_embeddings = True  # peft turns it off, since nothing is shared at this point
    _tie_again(merged, ties)
    for part in merged.modules():
        if hasattr(getattr(part, "config", None), "dtype"):
            part.config.dtype = torch.float32
    return merged


def _copy_of(weight: Tensor, device: str) -> nn.Parameter:
    dtype = torch.float32 if weight.is_floating_point() else weight.dtype
    data = weight.detach().to(device, dtype, copy=True, memory_format=torch.contiguous_format)
    return nn.Parameter(data, weight.requires_grad)


def _tie_again(model: Any, ties: list[list[str]]) -> None:
    """Shares the weights that were tied if they are all still equal, and else says in the config that none is."""
    groups = [[model.get_parameter(name) for name in names] for names in ties]
    if all(first.is_meta or torch.equal(first, other) for first, *others in groups for other in others):
        for names, (first, *_) in zip(ties, groups, strict=True):
            for name in names:
                layer, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(layer), attribute, first)
        return
    # Resizing puts one embedding layer in several places, and its weight would be saved under one name only.
    for name in [name for names in ties for name in names if name.endswith(".weight")]:
        layer = name.removesuffix(".weight")
        model.set_submodule(layer, copy.deepcopy(model.get_submodule(layer)))
    configs = {id(part.config): part.config for part in model.modules() if hasattr(part, "config")}
    for config in configs.values():
        if getattr(config, "tie_word_embeddings", False) and _can_be_untied(config):
            config.tie_word_embeddings = False


def _can_be_untied(config: Any) -> bool:
    """T5's config always ties, and reads false as "do not scale the logits". Weights that differ still load apart."""
    return not type(config).from_dict(config.to_dict() | {"tie_word_embeddings": False}).tie_word_embeddings


def write_adapter(
    folder: Path, model: Any, config: Any, weights: Mapping[str, Tensor], base: Pretrained, resize_to: int | None
) -> None:
    """Writes an adapter in peft's format, with a README that has the code to open it.

    Args:
        model: The model that it was trained in.
        config: Its `LoraConfig`, which is changed.
        resize_to: The size of the vocabulary, if it needs more rows than the base has.
    """
    folder.mkdir(parents=True, exist_ok=True)
    on_host = {key: computed(weight).detach().to("cpu", copy=True).contiguous() for key, weight in weights.items()}
    save_file(on_host, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    loader = _loader_of(model)
    config.base_model_name_or_path = str(Path(base.name).resolve()) if Path(base.name).is_dir() else base.name
    config.revision = base.revision
    config.inference_mode = True
    config.save_pretrained(folder, auto_mapping_dict={"base_model_class": loader, "parent_library": "transformers"})

    arguments: dict[str, Any] = {"dtype": str(model.dtype).removeprefix("torch.")}
    if base.revision:
        arguments["revision"] = base.revision
    if base.trust_remote_code:
        arguments["trust_remote_code"] = True
    arguments |= {key: value for key, value in base.from_pretrained.items() if key in ("subfolder", "code_revision")}
    arguments |= base.content_arguments()
    if "Classification" in loader:
        arguments["id2label"] = model.config.id2label
    note = "It opens on the base model as that is."
    if resize_to:
        note = (
            "It has rows for tokens that the base model lacks, so resize that first. peft's `AutoPeftModel` classes do "
            "so by themselves, to the length of the tokenizer."
        )
    readme = _README.format(
        base=config.base_model_name_or_path,
        note=note,
        loader=loader,
        trust=", trust_remote_code=True" if base.trust_remote_code else "",
        arguments=", ".join([repr(config.base_model_name_or_path), *(f"{k}={v!r}" for k, v in arguments.items())]),
        resize=f"base.resize_token_embeddings({resize_to})\n" if resize_to else "",
    )
    (folder / "README.md").write_text(readme, encoding="utf-8")


def _loader_of(model: Any) -> str:
    """Returns the name of the class in transformers that loads the model, also if that has a class of its own."""
    for cls in type(model).__mro__:
        if cls.__module__.startswith("transformers.models."):
            return cls.__name__
        if auto_class := vars(cls).get("_auto_class"):  # it has come with the model
            return auto_class
    return "AutoModel"
