"""Joins the other ranks of a job that torchrun or SLURM has started."""

import os
import threading
import time
from collections.abc import Callable
from typing import Any

from omegaconf import DictConfig, open_dict
from pytorch_lightning import Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment

from ldata.errors import UserError, warn
from ldata.launch import Launch

_PARENT = "LDATA_FIRST_RANK"


def join(config: DictConfig, build_trainer: Callable[[], Trainer]) -> None:
    """Fills in the trainer's layout, and starts the process group before anything that may take long."""
    launch, settings = Launch.detect(), config.trainer
    if int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) and config.resume != "auto":
        warn("A restart by torchrun will not go on with this run. Set resume=auto and output_dir.")
    if launch.world_size == 1:
        if settings.get("num_nodes", 1) != 1:
            raise UserError("trainer.num_nodes: start several nodes with torchrun or srun, which also set it.")
        _die_with_first_rank()
        return
    nodes, uneven = divmod(launch.world_size, launch.local_world_size)
    if uneven or ("SLURM_NTASKS_PER_NODE" not in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ):
        raise UserError("Every node needs the same number of ranks. Set --ntasks-per-node, or --nproc-per-node.")
    with open_dict(settings):
        for key, value in (("devices", launch.local_world_size), ("num_nodes", nodes)):
            if (given := settings.get(key, 1)) in (1, -1, "auto"):
                settings[key] = value
            elif isinstance(given, int) and given != value:
                raise UserError(f"trainer.{key}={given}, but the job was started with {value}. Leave it out.")
        if settings.get("strategy", "auto") == "auto":
            settings.strategy = "ddp"
    build_trainer().strategy.setup_environment()


def environment_plugins() -> list[Any]:
    """In a SLURM job of one task, Lightning would wait for ranks that nobody starts."""
    return [LightningEnvironment()] if "SLURM_NTASKS" in os.environ and Launch.detect().world_size == 1 else []


def _die_with_first_rank() -> None:
    """A rank that the first one has started would otherwise hold its GPU until the process group times out."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    if os.environ.get("LOCAL_RANK", "0") != "0" and os.environ.get(_PARENT) == str(os.getppid()):
        threading.Thread(target=watch, args=(os.getppid(),), daemon=True).start()
    os.environ[_PARENT] = str(os.getpid())
