"""Moves what the host has laid out to the device without waiting for it, and knows the precision in force there."""

from collections import UserDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning_utilities import apply_to_collection


class HostBatch(UserDict[str, Any]):
    """A batch that DDP leaves where it is. It would move the tensors of a `dict` to the GPU."""


def to_device(node: Any, device: torch.device) -> Any:
    """Returns a tensor, or a nested collection of tensors, on the device. An upload to a GPU is not waited for."""

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if device.type == "cuda" and tensor.device.type == "cpu":
            return tensor.pin_memory().to(device, non_blocking=True)
        return tensor.to(device)

    return apply_to_collection(node, torch.Tensor, move, allow_frozen=True)  # it leaves a frozen dataclass as it is


def compute_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """Returns the type in which a matrix product of that type runs on the device now, which autocast may lower."""
    if torch.is_autocast_enabled(device.type) and dtype != torch.float64:
        return torch.get_autocast_dtype(device.type)
    return dtype


@contextmanager
def tf32(device: torch.device, enabled: bool) -> Iterator[None]:
    """Sets for a while whether a GPU may round the inputs of float32 matrix products to 10 bits. A CPU never does."""
    if device.type != "cuda":
        yield
        return
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if enabled else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
