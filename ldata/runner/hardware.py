"""Chooses the runner's defaults for the device that a run is on, and keeps the weights on that device."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from omegaconf import DictConfig
from pytorch_lightning import Trainer

from ldata.common.errors import UserError, first_line
from ldata.common.hooks import hooks_of
from ldata.objectives.base import Objective

_M_MMAP_THRESHOLD = -3  # as in malloc.h


def fill_in_defaults(config: DictConfig, device: torch.device) -> None:
    """Sets the precision and the loader's workers where the config leaves them null."""
    if "precision" in config.trainer and config.trainer.precision is None:
        config.trainer.precision = "bf16-mixed" if _has_bfloat16(device) else "32-true"
    if config.get("data", {}).get("num_workers", 0) is None:
        config.data.num_workers = 1 if device.type == "cuda" else 0


def _has_bfloat16(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_bf16_supported(including_emulation=False)


def describe(trainer: Trainer, objective: Objective, workers: int) -> str:
    """Returns the lines of the run's summary that say where and how the model computes."""
    device = trainer.strategy.root_device
    facts = [torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()]
    if trainer.world_size > 1:
        facts.append(f"{trainer.world_size} ranks")
    facts.append(f"precision {trainer.precision}")
    if device.type == "cuda" and torch.get_float32_matmul_precision() != "highest":
        facts.append("TF32")
    facts.append("1 loader worker" if workers == 1 else f"{workers} loader workers")
    with trainer.precision_plugin.forward_context():
        return f"Device: {', '.join(facts)}\nAttention: {hooks_of(objective).describe_attention()}"


def return_freed_memory() -> None:
    """Makes glibc give each large block back to the system when it is freed.

    Gathered layers that come and go between the shards would otherwise leave holes of a third of a CPU rank's memory.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)


def keep_weights_on_device(trainer: Trainer) -> None:
    """Keeps Lightning from moving weights and optimiser to the host after each stage, where all ranks' would add up."""
    strategy: Any = trainer.strategy
    teardown = strategy.teardown

    def teardown_in_place() -> None:
        # Lightning's teardown moves what the strategy holds, and has no option not to. So for its duration, the
        # module's `cpu` does nothing and the strategy holds no optimisers.
        module = strategy.lightning_module
        optimizers = strategy.optimizers
        module.cpu = lambda: module
        strategy.optimizers = []
        try:
            teardown()
        finally:
            del module.cpu
            strategy.optimizers = optimizers

    strategy.teardown = teardown_in_place


@contextmanager
def memory_errors(ways_out: str) -> Iterator[None]:
    """Turns running out of device memory into a `UserError` that ends with `ways_out`, which says what to change."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        first_sentences = ". ".join(first_line(error).split(". ")[:3])
        raise UserError(f"{first_sentences}. {ways_out}") from error
