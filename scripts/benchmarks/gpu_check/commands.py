"""Checks that go through `ldata.train` itself, each run in processes of its own."""

import contextlib
import importlib
import json
import multiprocessing
import os
import socket
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peers.job import Job
from peers.sides.ldata_data import settings_of
from peers.sides.ldata_training import DeviceWaits
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.utilities import rank_zero_only

from ldata import train
from ldata.runner import cli

# A run imports these on first use, which takes longer than its steps. Here it happens once, before the forks.
_IMPORTED_LATE = ["ldata.runner.run", "pandas", "rouge_score.rouge_scorer", "s3fs"]
if os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # its kernel libraries might start CUDA, which no fork survives
    _IMPORTED_LATE.append("peft")
for _module in _IMPORTED_LATE:
    with contextlib.suppress(ImportError):
        importlib.import_module(_module)

_STEPS = 4
_PATIENCE = 180
_SECONDS_TO_END = 20
# AdamW would turn rounding in near-zero gradients into whole steps.
_SGD = ["optimizer=sgd", "optimizer.momentum=0.5", "optimizer.schedule=constant", "optimizer.warmup=0", "model.lr=0.01"]


def resume(job: Job, recipe: str, overrides: Sequence[str]) -> dict[str, Any]:
    """Runs the recipe as a user would, with validation and test: at once, and stopped half-way and resumed."""
    settings = [*_settings(job, recipe, overrides), "data/split=count", "data.split.validation=3", "data.split.test=2"]
    if recipe == "instruct":
        settings.append("data.max_new_tokens=8")
    if job.device == "cpu":  # on a GPU the defaults are part of the check
        settings.append("trainer.precision=bf16-mixed")
    watch = f"+callbacks.waits={{_target_: {__name__}.RecordedWaits}}"
    _train(job, "whole", [*settings, watch])
    _train(job, "resumed", [*settings, f"trainer.max_steps={_STEPS // 2}"])
    half_way = _weights(job, "resumed")
    _train(job, "resumed", [*settings, "resume=auto"])
    # A GPU's backward kernels add in no fixed order, and half precision magnifies that.
    difference = _distance(_weights(job, "resumed"), _weights(job, "whole")) / _distance(
        half_way, _weights(job, "whole")
    )
    waits = json.loads((job.scratch / "whole" / "waits.json").read_text())
    summary = [line for line in (job.scratch / "whole.log").read_text().splitlines() if line.startswith("Device: ")]
    return {
        "passed": difference <= (0.02 if job.device == "cuda" else 0) and not waits,
        "difference_over_update": difference,
        "waits_for_the_device": waits,
        "summary": summary[0],
    }


def several_ranks(job: Job, recipe: str, overrides: Sequence[str], gpus: int) -> dict[str, Any]:
    """Compares the weights that all GPUs train, in micro-batches, with those of one."""
    precision = "bf16-mixed" if job.bf16 else "32-true"
    settings = [*_settings(job, recipe, overrides), "model.dropout=0", "tf32=false", f"trainer.precision={precision}"]
    _train(job, "start", [*settings, "trainer.max_steps=1", "model.lr=0"])
    _train(job, "one", settings)
    _train(job, "several", [*settings, f"model.micro_batch_tokens={job.length}"], _ranks(job.device, gpus))
    one = _weights(job, "one")
    difference = _distance(_weights(job, "several"), one) / _distance(_weights(job, "start"), one)
    return {"passed": difference < (0.1 if job.bf16 else 1e-3), "difference_over_update": difference}


def failing_rank(job: Job, recipe: str, overrides: Sequence[str], gpus: int) -> dict[str, Any]:
    """Measures how long the other ranks outlive one that raises an error while they wait for its gradients."""
    settings = [*_settings(job, recipe, overrides), f"+callbacks.fail={{_target_: {__name__}.FailOnLastRank}}"]
    statuses = _run(job, "failing", settings, _ranks(job.device, gpus))
    seconds = time.time() - (job.scratch / "failing" / "failed").stat().st_mtime
    return {"passed": all(statuses) and seconds < _SECONDS_TO_END, "seconds": seconds, "statuses": statuses}


class RecordedWaits(DeviceWaits):
    def on_train_end(self, trainer: Trainer, *_: Any) -> None:
        Path(trainer.default_root_dir, "waits.json").write_text(json.dumps(sorted(self.places)))


class FailOnLastRank(Callback):
    def on_before_backward(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == 2 and trainer.global_rank == trainer.world_size - 1:
            Path(trainer.default_root_dir, "failed").touch()
            raise RuntimeError("This failure is part of the check.")


def _settings(job: Job, recipe: str, overrides: Sequence[str]) -> list[str]:
    settings = [f"+data={recipe}", *settings_of(job, recipe), *overrides, *_SGD]
    return [*settings, f"trainer.accelerator={job.device}", f"trainer.max_steps={_STEPS}", "logger=csv"]


def _ranks(device: str, gpus: int) -> list[dict[str, str]]:
    """Returns each rank's environment, as torchrun would set it. All talk over the loopback interface."""
    count = max(gpus, 2)
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1], "TORCHELASTIC_RUN_ID": "check"}
    shared |= {"WORLD_SIZE": count, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    environments = []
    for rank in range(count):
        own = {"RANK": rank, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": count, "GROUP_RANK": 0}
        if device == "cuda" and gpus == 1:  # NCCL lets two ranks share a card only if it takes them for two nodes
            own |= {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "GROUP_RANK": rank}
            own |= {"NCCL_HOSTID": f"node{rank}", "NCCL_IB_DISABLE": 1}
        environments.append({name: str(value) for name, value in (shared | own).items()})
    return environments


def _train(job: Job, name: str, settings: list[str], environments: Sequence[dict[str, str]] = ({},)) -> None:
    if any(_run(job, name, settings, environments)):
        raise SystemExit((job.scratch / f"{name}.log").read_text()[-3000:])


def _run(job: Job, name: str, settings: list[str], environments: Sequence[dict[str, str]]) -> list[int]:
    """Returns the exit status of each rank. One that takes too long is killed."""
    arguments, log = [*settings, f'output_dir="{job.scratch / name}"'], job.scratch / f"{name}.log"
    forks = multiprocessing.get_context("fork")
    processes = [forks.Process(target=_rank, args=(arguments, each, log)) for each in environments]
    for process in processes:
        process.start()
    deadline = time.monotonic() + _PATIENCE
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
        process.join()
    return [process.exitcode for process in processes]


def _rank(arguments: list[str], environment: dict[str, str], log: Path) -> None:
    os.environ.update(environment)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    torch.set_num_threads(1)
    rank_zero_only.rank = int(environment.get("RANK", 0))  # Lightning reads it when it is imported
    sys.argv = ["ldata.train", *arguments]
    cli.run(train.main)


def _weights(job: Job, name: str) -> dict[str, torch.Tensor]:
    torch.set_num_threads(1)  # a pool of threads would not survive the next fork
    return torch.load(job.scratch / name / "checkpoints" / "last.ckpt", "cpu", weights_only=True)["state_dict"]


def _distance(weights: dict[str, torch.Tensor], others: dict[str, torch.Tensor]) -> float:
    return float(torch.nn.utils.get_total_norm([weights[name] - others[name] for name in others]))
