"""What the check runs on."""

import platform
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch
from lightning_fabric.utilities.throughput import get_available_flops
from peers.tables import hardware

_PACKAGES = (
    "torch",
    "transformers",
    "pytorch-lightning",
    "peft",
    "bitsandbytes",
    "sentence-transformers",
    "trl",
    "liger-kernel",
)


def describe(device: str) -> dict[str, Any]:
    """Returns the hardware, the precision that the runs take, and the versions of the installed libraries."""
    versions = {"Python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            continue
    if device == "cpu":
        return {"hardware": hardware(), "gpus": 0, "bf16": True, "peak_flops": None, "versions": versions}
    if not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} finds no GPU. Without one, run --device cpu --quick.")
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return {
        "hardware": f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}",
        "gpus": torch.cuda.device_count(),
        "bf16": has_bf16,
        "peak_flops": get_available_flops(torch.device("cuda"), torch.bfloat16 if has_bf16 else torch.float32),
        "versions": versions,
    }
