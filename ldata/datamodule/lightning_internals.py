"""Every use of a name that Lightning keeps private. They are why `pyproject.toml` bounds its version so closely."""

from datetime import timedelta
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.strategies import DDPStrategy, ModelParallelStrategy


def trainer_of(module: LightningModule) -> Trainer | None:
    """Returns the module's trainer, or None where `module.trainer` would raise an error."""
    return module._trainer


def has_reached_end_of_epoch(trainer: Trainer) -> bool:
    """Returns whether the training loop has fetched the last batch of its epoch."""
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def is_accumulating(trainer: Trainer) -> bool:
    """Returns whether the current batch ends without an optimiser step."""
    return trainer.fit_loop._should_accumulate()


def can_stop_early(trainer: Trainer) -> bool:
    """Returns whether the run has its `min_steps` and `min_epochs`, so that `should_stop` would end it."""
    return trainer.fit_loop._can_stop_early


def is_validation_due(trainer: Trainer) -> bool:
    """Returns whether a validation follows the current training batch."""
    loop: Any = trainer.fit_loop
    return loop.epoch_loop._should_check_val_fx(loop._data_fetcher)


def logs_this_step(trainer: Trainer) -> bool:
    """Returns whether the loggers get the current step's figures."""
    return trainer._logger_connector.should_update_logs


def turn_off_signal_handling(trainer: Trainer) -> None:
    """Keeps the trainer from installing signal handlers, and from telling other ranks about SIGTERM in each step."""
    connector: Any = trainer._signal_connector
    loop: Any = trainer.fit_loop.epoch_loop
    connector.register_signal_handlers = _do_nothing
    loop._broadcast_sigterm_tensor = _do_nothing


def ddp_options(strategy: DDPStrategy) -> dict[str, Any]:
    """Returns the arguments that `DistributedDataParallel` will get. They can be changed until `fit` starts."""
    return strategy._ddp_kwargs


def ddp_comm_hook(strategy: DDPStrategy) -> Any:
    """Returns the function that replaces DDP's averaging of gradients, or None."""
    return strategy._ddp_comm_hook


def averages_models(strategy: DDPStrategy) -> bool:
    """Returns whether ranks train apart, and average their weights from time to time."""
    return strategy._model_averaging_period is not None


def start_method(strategy: DDPStrategy) -> str:
    """Returns how the other ranks are started: "popen", "spawn", "fork" or "forkserver"."""
    return strategy._start_method


def process_group_settings(strategy: DDPStrategy) -> tuple[str, timedelta | None]:
    """Returns the backend and the time-out with which the strategy would start the process group."""
    return strategy._get_process_group_backend(), strategy._timeout


def join_process_group(strategy: ModelParallelStrategy) -> None:
    """Does the part of `setup_environment` that needs no module: it chooses the device, and starts the group."""
    strategy._setup_distributed()


def _do_nothing() -> None:
    pass
