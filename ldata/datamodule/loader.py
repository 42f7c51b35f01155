"""A `DataLoader` whose items are whole batches and which saves no position of its own."""

import os
import time
import warnings
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from pytorch_lightning import Trainer
from torch.utils.data import DataLoader, Dataset, DistributedSampler, get_worker_info

from ldata.common.errors import DataWarning
from ldata.common.replicas import replica_of
from ldata.datamodule.workers import obey_only_the_rank, signals_held_back

if TYPE_CHECKING:
    from ldata.datamodule.base import DataModule


class Batches(Dataset):
    """Maps (epoch, step) to the batch of one replica."""

    def __init__(self, module: "DataModule", split: str, replica: tuple[int, int] | None) -> None:
        self.module = module
        self.split = split
        self.replica = replica

    def __len__(self) -> int:
        return self.module.steps_per_epoch(self.split)

    def __getitem__(self, index: tuple[int, int] | int) -> Any:
        epoch, step = (0, index) if isinstance(index, int) else index  # `overfit_batches` sends plain numbers
        rank, world_size = self.replica or (0, 1)
        return self.module.batch_at(step, epoch=epoch, split=self.split, rank=rank, world_size=world_size)


class Steps(DistributedSampler):
    """Yields (epoch, step) for one pass. Its base class only keeps Lightning from sharding a second time."""

    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        return ((0, step) for step in range(self.count))


class OwnLoopSteps(Steps):
    """Training steps without a `Trainer`: a pass runs to the end of an epoch, and once finished moves on."""

    def __init__(self, count: int, start: int) -> None:
        super().__init__(count)
        self.start = start
        self.epoch = start // count
        self._skipped: int | None = None

    def set_epoch(self, epoch: int) -> None:
        if self._skipped is None:  # Fabric counts a loader's passes from 0, wherever it starts
            self._skipped = max(self.start // self.count - epoch, 0)
        self.epoch = epoch + self._skipped

    def __iter__(self) -> Iterator[Any]:
        epoch = self.epoch
        first = self.start % self.count if epoch == self.start // self.count else 0
        return ((epoch, step) for step in range(first, self.count))


class TrainerSteps(Steps):
    """Training steps that go on from the number of batches that the `Trainer` has processed.

    That counter is in every checkpoint and means the same on any number of ranks and workers. A position saved by the
    loader would not do: Lightning skips restoring it after an epoch-end checkpoint.
    """

    def __init__(self, count: int, trainer: Trainer) -> None:
        super().__init__(count)
        self.loop: Any = trainer.fit_loop

    @property
    def processed(self) -> int:
        return self.loop.epoch_loop.batch_progress.total.processed

    def __iter__(self) -> Iterator[Any]:
        start = self.processed
        return (divmod(index, self.count) for index in range(start, start + self.count))

    def set_epoch(self, epoch: int) -> None:
        # Resumed from an epoch's last batch, Lightning closes that epoch yet believes it is still inside it. It then
        # skips the next one's start, and a second resume trains up to an epoch too much or too little.
        progress = self.loop.epoch_progress.total
        if self.loop.restarted_mid_epoch and progress.started == progress.processed:
            self.loop.reset_restart_stage()
        # Under `max_steps` it would end a finished epoch again, and perhaps add a batch to it first.
        if self.loop.restarted_on_epoch_end and self.loop.epoch_loop._num_ready_batches_reached():
            self.loop.epoch_progress.increment_completed()
            self.loop.reset_restart_stage()
            self.loop.epoch_loop.restarting = False


class Loader(DataLoader):
    dataset: Batches
    seconds_waited = 0.0

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # A generator, so nothing happens before the first batch is asked for. Lightning can call `iter` before it
        # restores its counters (through `estimated_stepping_batches`), and workers would prefetch from step 0.
        asked = time.perf_counter()
        self._before_first_batch()
        with signals_held_back():
            batches = super().__iter__()
        for batch in batches:
            self.seconds_waited += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()
        if isinstance(self.sampler, OwnLoopSteps):
            self.sampler.epoch += 1

    def _before_first_batch(self) -> None:
        if self.dataset.replica is None:
            self.dataset.replica = _current_replica(self.dataset.module.trainer)


class TrainerLoader(Loader):
    """Has the two methods by which Lightning recognises a loader that can resume."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def _before_first_batch(self) -> None:
        super()._before_first_batch()
        if isinstance(self.sampler, TrainerSteps) and self.sampler.processed:
            self.dataset.module._check_state_was_loaded()


def make_loader(module: "DataModule", split: str, replica: tuple[int, int] | None, start_step: int | None) -> Loader:
    batches, trainer = Batches(module, split, replica), module.trainer
    if split != "train":
        steps = Steps(len(batches))
    elif trainer is not None and trainer.state.fn == "fit" and not trainer.state.stopped and start_step is None:
        steps = TrainerSteps(len(batches), trainer)
    else:
        steps = OwnLoopSteps(len(batches), start_step or 0)
    return (TrainerLoader if isinstance(steps, TrainerSteps) else Loader)(
        batches,
        batch_size=None,
        sampler=steps,
        collate_fn=_unchanged,
        num_workers=module.num_workers,
        worker_init_fn=partial(_start_worker, os.getpid()),
        persistent_workers=module.num_workers > 0,
        pin_memory=trainer is not None and trainer.strategy.root_device.type == "cuda",
        generator=torch.Generator(),  # without one, starting a pass draws from the generator that dropout uses
    )


def placeholder_loader() -> DataLoader:
    """One batch without rows, on every rank."""
    batches: Any = {(0, 0): {"row_ids": torch.empty(0, dtype=torch.int64)}}
    return DataLoader(batches, batch_size=None, sampler=Steps(1), collate_fn=_unchanged, generator=torch.Generator())


def _start_worker(rank_process: int, worker: int) -> None:
    obey_only_the_rank(rank_process)
    info: Any = get_worker_info()
    with warnings.catch_warnings(action="ignore", category=DataWarning):  # its rank has given them
        len(info.dataset)  # a spawned worker makes its own plans


def _current_replica(trainer: Trainer | None) -> tuple[int, int]:
    if trainer is not None:
        layout = trainer.distributed_sampler_kwargs  # a model-parallel strategy gives its data-parallel layout here
        return (layout["rank"], layout["num_replicas"]) if layout else (0, 1)
    return replica_of(None, None)


def _unchanged(batch: Any) -> Any:
    return batch
