"""Tells models apart by what they compute, so that the work of one is never taken for another's."""

from typing import Any

import torch
import xxhash


def model_digest(module: torch.nn.Module) -> str:
    """Returns a hash of a module's weights, its layers, and the configs of the Hugging Face models in it."""
    hasher = xxhash.xxh3_128(repr(module).encode())
    part: Any
    for part in module.modules():
        if hasattr(part, "save_pretrained"):
            hasher.update(part.config.to_json_string().encode())
        hasher.update(repr(getattr(part, "scaling", None)).encode())  # LoRA's alpha is in no weight and no config
    for name, tensor in module.state_dict().items():
        hasher.update(f"{name} {tensor.dtype}".encode())
        hasher.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()
