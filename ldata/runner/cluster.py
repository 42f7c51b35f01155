"""Joins the other ranks of a job that torchrun or SLURM has started."""

import atexit
import os
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from omegaconf import DictConfig, open_dict
from pytorch_lightning import Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment

from ldata.common.errors import UserError, warn
from ldata.common.launch import Launch
from ldata.datamodule.lightning_internals import process_group_settings

_PARENT = "LDATA_FIRST_RANK"


def join(config: DictConfig, build_trainer: Callable[[], Trainer]) -> torch.device:
    """Fills in the trainer's layout, starts the process group before anything slow, and returns this rank's device."""
    launch, settings = Launch.detect(), config.trainer
    if int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) and config.resume != "auto":
        warn("A restart by torchrun will not go on with this run. Set resume=auto and output_dir.")
    if launch.world_size == 1:
        if settings.get("num_nodes", 1) != 1:
            raise UserError("trainer.num_nodes: start several nodes with torchrun or srun, which also set it.")
        _die_with_first_rank()
        return build_trainer().strategy.root_device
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
    strategy = build_trainer().strategy
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        _start_process_group_afresh(strategy)
    strategy.setup_environment()
    return strategy.root_device


def was_started_by_first_rank() -> bool:
    """Whether Lightning has started this process from `fit`, so that the first rank has checked the run already."""
    return os.environ.get("LOCAL_RANK", "0") != "0" and os.environ.get(_PARENT) == str(os.getppid())


def environment_plugins() -> list[Any]:
    """In a SLURM job of one task, Lightning would wait for ranks that nobody starts."""
    return [LightningEnvironment()] if "SLURM_NTASKS" in os.environ and Launch.detect().world_size == 1 else []


def _start_process_group_afresh(strategy: Any) -> None:
    """torchrun's key-value store outlives a restart, so ranks would find the addresses of their dead predecessors."""
    device = strategy.root_device
    strategy.accelerator.setup_device(device)
    backend, timeout = process_group_settings(strategy)
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    dist.init_process_group(
        backend,
        store=dist.PrefixStore(_agree_on_new_name(store, rank, size), store),
        rank=rank,
        world_size=size,
        timeout=timeout,
        device_id=None if device.type == "cpu" else device,
    )
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def _agree_on_new_name(store: Any, rank: int, size: int) -> str:
    """Each rank asks under a name of its own, where no earlier answer can lie. Nodes count restarts differently."""
    own = uuid.uuid4().hex
    if rank:
        store.set(f"ldata/asks/{rank}", own)
        name = store.get(f"ldata/answer/{own}").decode()
        store.add(f"ldata/told/{name}", 1)
        return name
    deadline = time.monotonic() + store.timeout.total_seconds()
    while store.add(f"ldata/told/{own}", 0) < size - 1 and time.monotonic() < deadline:
        for asker in store.multi_get([f"ldata/asks/{other}" for other in range(1, size)]):
            store.set(f"ldata/answer/{asker.decode()}", own)
        time.sleep(0.1)
    return own


def _die_with_first_rank() -> None:
    """A rank that the first one has started would otherwise hold its GPU until the process group times out."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    if was_started_by_first_rank():
        threading.Thread(target=watch, args=(os.getppid(),), daemon=True).start()
    else:
        os.environ[_PARENT] = str(os.getpid())
