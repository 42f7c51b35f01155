"""Joins the ranks of a command that trains nothing, such as `ldata.mine`, where each rank works on its own."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from omegaconf import DictConfig, ListConfig

from ldata.common import ranks
from ldata.common.errors import UserError
from ldata.common.launch import Launch
from ldata.common.replicas import Replicas
from ldata.runner.assembly import start
from ldata.runner.watchdog import ending_together


@contextmanager
def side_by_side(config: DictConfig, command: str) -> Iterator[tuple[torch.device, Replicas]]:
    """Yields this rank's device and the ranks that torchrun or srun has started. All end if one of them fails.

    The ranks talk over the host, where one may wait for another for any time.
    """
    if Launch.detect().world_size == 1 and _asks_for_ranks(config.trainer):
        raise UserError(
            f"{command} does not start further ranks itself. Leave out trainer=ddp and trainer.devices, and start it "
            f"as: torchrun --nproc-per-node gpu -m {command} ..."
        )
    config.resume = "auto"  # such a command always goes on, so `start` must not warn of torchrun's restarts
    device = start(config)
    with ending_together():
        replicas = Replicas()
        if ranks.are_joined():
            group = dist.new_group(backend="gloo", timeout=ranks.PATIENCE)
            replicas = Replicas(dist.get_rank(), dist.get_world_size(), group)
        yield device, replicas


def _asks_for_ranks(trainer: DictConfig) -> bool:
    devices = trainer.get("devices", 1)
    is_one_device = devices == 1 or (isinstance(devices, ListConfig) and len(devices) == 1)
    return trainer.get("strategy", "auto") != "auto" or not is_one_device
