"""Moves what the host has laid out to the device, without waiting for it."""

from collections.abc import Mapping
from typing import Any

import torch


def to_device(node: Any, device: torch.device) -> Any:
    if isinstance(node, torch.Tensor):
        is_upload = device.type == "cuda" and node.device.type == "cpu"
        return node.pin_memory().to(device, non_blocking=True) if is_upload else node.to(device)
    if isinstance(node, Mapping):
        return {key: to_device(value, device) for key, value in node.items()}
    if isinstance(node, list):
        return [to_device(value, device) for value in node]
    return node.to(device) if hasattr(node, "to") else node
