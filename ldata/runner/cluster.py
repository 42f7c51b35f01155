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

_FIRST_RANK_PID = "LDATA_FIRST_RANK"  # an environment variable, which the ranks that Lightning starts inherit


def join(config: DictConfig, build_trainer: Callable[[], Trainer]) -> torch.device:
    """Fills in the trainer's layout, starts the process group before anything slow, and returns this rank's device."""
    launch = Launch.detect()
    if int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) and config.resume != "auto":
        warn("A restart by torchrun will not go on with this run. Set resume=auto and output_dir.")
    if launch.world_size == 1:
        if config.trainer.get("num_nodes", 1) != 1:
            raise UserError("trainer.num_nodes: start several nodes with torchrun or srun, which also set it.")
        _die_with_first_rank()
        return build_trainer().strategy.root_device
    _fill_in_layout(config.trainer, launch)
    strategy = build_trainer().strategy
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        _start_process_group_afresh(strategy)
    strategy.setup_environment()
    return strategy.root_device


def was_started_by_first_rank() -> bool:
    """Returns whether Lightning has started this process from `fit`. The first rank has then checked the run."""
    return os.environ.get("LOCAL_RANK", "0") != "0" and os.environ.get(_FIRST_RANK_PID) == str(os.getppid())


def environment_plugins() -> list[Any]:
    """Returns the trainer's plug-ins for this job, which are none unless it is a SLURM job of one task.

    There, Lightning would wait for ranks that nobody starts, so it is told to start them itself.
    """
    if "SLURM_NTASKS" in os.environ and Launch.detect().world_size == 1:
        return [LightningEnvironment()]
    return []


def _fill_in_layout(settings: DictConfig, launch: Launch) -> None:
    """Sets the trainer's devices, nodes and strategy to what the job was started with."""
    nodes, ranks_left_over = divmod(launch.world_size, launch.local_world_size)
    knows_ranks_per_node = "SLURM_NTASKS_PER_NODE" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ
    if ranks_left_over or not knows_ranks_per_node:
        raise UserError("Every node needs the same number of ranks. Set --ntasks-per-node, or --nproc-per-node.")
    with open_dict(settings):
        for key, launched in (("devices", launch.local_world_size), ("num_nodes", nodes)):
            configured = settings.get(key, 1)
            if configured in (1, -1, "auto"):
                settings[key] = launched
            elif isinstance(configured, int) and configured != launched:
                raise UserError(f"trainer.{key}={configured}, but the job was started with {launched}. Leave it out.")
        if settings.get("strategy", "auto") == "auto":
            settings.strategy = "ddp"


def _start_process_group_afresh(strategy: Any) -> None:
    """Starts the process group under a new prefix in torchrun's key-value store.

    The store outlives a restart, so ranks would otherwise find the addresses of their dead predecessors.
    """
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
    atexit.register(_destroy_process_group)


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _agree_on_new_name(store: Any, rank: int, size: int) -> str:
    """Returns a name that is the same on all ranks, and that no earlier start of the job has used.

    The number of restarts would not do, since nodes count them differently. So rank 0 draws the name, and each other
    rank asks for it under a random name of its own, where no earlier answer can lie.
    """
    random_name = uuid.uuid4().hex
    if rank != 0:
        store.set(f"ldata/asks/{rank}", random_name)
        agreed_name = store.get(f"ldata/answer/{random_name}").decode()
        store.add(f"ldata/told/{agreed_name}", 1)
        return agreed_name
    deadline = time.monotonic() + store.timeout.total_seconds()
    while store.add(f"ldata/told/{random_name}", 0) < size - 1 and time.monotonic() < deadline:  # adding 0 reads it
        for asker in store.multi_get([f"ldata/asks/{other_rank}" for other_rank in range(1, size)]):
            store.set(f"ldata/answer/{asker.decode()}", random_name)
        time.sleep(0.1)
    return random_name


def _die_with_first_rank() -> None:
    """Makes a rank that the first one has started exit with it. On the first rank, it publishes the process id.

    Such a rank would otherwise hold its GPU until the process group times out.
    """

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    if was_started_by_first_rank():
        threading.Thread(target=watch, args=(os.getppid(),), daemon=True).start()
    else:
        os.environ[_FIRST_RANK_PID] = str(os.getpid())
