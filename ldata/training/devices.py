"""Moves what the host has laid out to the device, without waiting for it."""

from collections import UserDict
from typing import Any

import torch
from lightning_utilities import apply_to_collection


class HostBatch(UserDict[str, Any]):
    """A batch that DDP leaves where it is. It would move the tensors of a `dict` to the GPU."""


def to_device(node: Any, device: torch.device) -> Any:
    def move(tensor: torch.Tensor) -> torch.Tensor:
        is_upload = device.type == "cuda" and tensor.device.type == "cpu"
        return tensor.pin_memory().to(device, non_blocking=True) if is_upload else tensor.to(device)

    return apply_to_collection(node, torch.Tensor, move, allow_frozen=True)  # it leaves a frozen dataclass as it is
