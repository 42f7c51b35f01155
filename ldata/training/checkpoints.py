"""Writing `last.ckpt`, and finding and checking the checkpoint that a run starts from."""

import logging
import pickle
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint

from ldata import resume
from ldata.datamodule import DataModule
from ldata.errors import UserError, check_int, first_line
from ldata.training.objective import Objective

log = logging.getLogger(__name__)


def last_checkpoint(output_dir: str | Path) -> Path:
    return Path(output_dir, "checkpoints", "last.ckpt")


class LastCheckpoint(Checkpoint):
    """Keeps `last.ckpt` current: every `every_n_steps`, after each epoch, and when the run stops within one.

    `ModelCheckpoint` takes only one of these triggers, and files a run stopped mid-epoch as an epoch's end.
    """

    def __init__(self, output_dir: str, every_n_steps: int | None = None) -> None:
        check_int("callbacks.checkpoint.every_n_steps", every_n_steps, optional=True)
        self._path = last_checkpoint(output_dir)
        self._every_n_steps = every_n_steps
        self._saved_step: int | None = None

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        step = trainer.global_step
        is_due = _is_stopping(trainer) or (self._every_n_steps and step % self._every_n_steps == 0)
        if is_due and not trainer.is_last_batch:  # an epoch's last batch is saved after its validation
            self._save(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and _is_stopping(trainer) and not trainer.is_last_batch:
            self._save(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        if self._saved_step == trainer.global_step or trainer.sanity_checking:
            return
        save_whole(trainer, self._path, weights_only=False)
        self._saved_step = trainer.global_step


def save_whole(trainer: Trainer, path: Path, *, weights_only: bool) -> None:
    check_finite(trainer)
    draft = path.with_suffix(".tmp")
    trainer.save_checkpoint(draft, weights_only=weights_only)
    if trainer.is_global_zero:
        draft.replace(path)


def _is_stopping(trainer: Trainer) -> bool:
    return trainer.global_step == trainer.max_steps or (trainer.should_stop and trainer.fit_loop._can_stop_early)


def check_finite(trainer: Trainer) -> None:
    """Keeps diverged weights from replacing a good checkpoint, or from being exported as a success."""
    if not all(weight.isfinite().all() for weight in trainer.lightning_module.parameters()):
        raise UserError(
            f"Training has diverged: by step {trainer.global_step}, weights are NaN or infinite. They were not saved. "
            "Lower model.lr, or set trainer.gradient_clip_val."
        )


def find_resume(setting: Any, output_dir: Path) -> Path | None:
    """The checkpoint that `resume` asks for."""
    if setting != "auto":
        return None if setting is None else Path(str(setting)).expanduser()
    if (last := last_checkpoint(output_dir)).exists():
        return last
    log.info("resume=auto: there is no %s yet, so the run starts at step 0", last)
    return None


def check_resume(path: Path, data: DataModule, objective: Objective) -> None:
    """What Lightning's restore would refuse on every rank at once, refused here once."""
    checkpoint = _read("resume", path)
    name = type(data).__qualname__
    if name not in checkpoint or resume.OBJECTIVE_KEY not in checkpoint:
        raise resume.other_class_error(name)
    data.load_state_dict(checkpoint[name])
    resume.check_same(checkpoint[resume.OBJECTIVE_KEY], objective.run_settings())
    log.info("Resuming from %s, after step %d", path, checkpoint["global_step"])


def load_weights(path: Path, objective: Objective) -> None:
    try:
        objective.load_state_dict(objective._frozen() | _read("init_from", path)["state_dict"])
    except RuntimeError as error:
        raise UserError(
            f"init_from: the weights in {path} do not fit the model ({str(error).splitlines()[-1].strip()[:200]}). "
            "Use the model.name and template of that run, or set model.name to its export folder."
        ) from error


def _read(option: str, path: Path) -> dict[str, Any]:
    fix = "Give the path of a run's checkpoints/last.ckpt."
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (OSError, RuntimeError, pickle.UnpicklingError) as error:
        raise UserError(f"{option}: {path} does not open as a checkpoint ({first_line(error)}). {fix}") from error
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise UserError(f"{option}: {path} is not a Lightning checkpoint. {fix}")
    return checkpoint
