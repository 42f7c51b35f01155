"""Writing `last.ckpt`, and finding and checking the checkpoint that a run starts from."""

import logging
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint

from ldata.common import ranks, resume
from ldata.common.errors import UserError, check_int, first_line, warn
from ldata.common.hooks import hook, hooks_of
from ldata.datamodule.base import DataModule, pipeline_of
from ldata.datamodule.lightning_internals import can_stop_early, is_accumulating, is_validation_due
from ldata.objectives.base import Objective, frozen_weights
from ldata.runner.saving import is_whole, save_whole

log = logging.getLogger(__name__)

_PREVIOUS = "previous.ckpt"


def last_checkpoint(output_dir: str | Path) -> Path:
    return Path(output_dir, "checkpoints", "last.ckpt")


def kept_checkpoints(output_dir: str | Path) -> list[Path]:
    """Those that a run can go on from, the newest first."""
    last = last_checkpoint(output_dir)
    return [path for path in (last, last.with_name(_PREVIOUS)) if path.exists()]


class LastCheckpoint(Checkpoint):
    """Keeps `last.ckpt` current: every `every_n_steps`, after each epoch, and when the run stops within one.

    `ModelCheckpoint` takes only one of these triggers, files a run stopped mid-epoch as an epoch's end, and saves
    before a validation that is due, which a resumed run then skips. The one before is kept as `previous.ckpt`.
    """

    def __init__(self, output_dir: str, every_n_steps: int | None = None) -> None:
        check_int("callbacks.checkpoint.every_n_steps", every_n_steps, optional=True)
        self._path = last_checkpoint(output_dir)
        self._every_n_steps = every_n_steps
        self._saved_step: int | None = None
        self._owes_validation = False

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if self._is_due(trainer) and is_between_steps(trainer):
            hooks_of(self).save_now(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._owes_validation = trainer.state.fn == "fit"

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._owes_validation = False
        is_within_epoch = trainer.state.fn == "fit" and not trainer.sanity_checking and not trainer.is_last_batch
        if is_within_epoch and self._is_due(trainer):
            hooks_of(self).save_now(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        hooks_of(self).save_now(trainer)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._owes_validation and "loops" in checkpoint:
            # Lightning runs it whole on resume if it finds it broken off in its first batch
            progress = checkpoint["loops"]["fit_loop"]["epoch_loop.val_loop.batch_progress"]
            progress["total"] = {"ready": 1, "started": 1, "processed": 0, "completed": 0}
            progress["current"], progress["is_last_batch"] = dict(progress["total"]), False

    def _is_due(self, trainer: Trainer) -> bool:
        step, every = trainer.global_step, self._every_n_steps
        is_stopping = step == trainer.max_steps or (trainer.should_stop and can_stop_early(trainer))
        return (is_stopping or bool(every and step % every == 0)) and not is_accumulating(trainer)

    @hook
    def save_now(self, trainer: Trainer) -> None:
        """Saves the current step, unless that is done. Every rank must call it."""
        if self._saved_step != trainer.global_step:
            save_whole(trainer, self._path, weights_only=False, keep_as=self._path.with_name(_PREVIOUS))
            self._saved_step = trainer.global_step

    @hook
    def checkpoint_path(self) -> Path:
        """Returns the file that it keeps current."""
        return self._path


def is_between_steps(trainer: Trainer) -> bool:
    """At a batch's end: whether the next optimiser step comes next, rather than a validation or the epoch's end."""
    data = getattr(trainer, "datamodule", None)
    validates = pipeline_of(data).validates if isinstance(data, DataModule) else True
    return not (trainer.is_last_batch or (validates and is_validation_due(trainer)) or is_accumulating(trainer))


def find_resume(setting: Any, output_dir: Path, *, is_verified: bool = False) -> Path | None:
    """Returns the checkpoint that `resume` asks for. `is_verified` says that another rank has read it whole."""
    if setting is None:
        return None
    if is_verified:  # which has also put damaged ones aside
        return next(iter(kept_checkpoints(output_dir)), None) if setting == "auto" else Path(str(setting)).expanduser()
    if setting != "auto":
        if (path := Path(str(setting)).expanduser()).is_file() and zipfile.is_zipfile(path) and not is_whole(path):
            raise UserError(f"resume: {path} is damaged. Choose another checkpoint.")
        return path
    if not (kept := kept_checkpoints(output_dir)):
        log.info("resume=auto: there is no %s yet, so the run starts at step 0", last_checkpoint(output_dir))
        return None
    if not (whole := next(filter(is_whole, kept), None)):
        names = " and ".join(map(str, kept))
        raise UserError(f"resume=auto finds only damaged checkpoints: {names}. To start at step 0, remove them.")
    for damaged in kept[: kept.index(whole)]:  # or the next save would keep it in place of the whole one
        aside = damaged.replace(f"{damaged}.damaged")
        warn(f"resume=auto passes over {damaged}, which is damaged. It is now {aside.name}.")
    return whole


def check_resume(path: Path, data: DataModule, objective: Objective) -> None:
    """What Lightning's restore would refuse on every rank at once, refused here once."""
    if ranks.are_joined() and not path.exists():
        raise UserError(f"resume: this node cannot see {path}. Put output_dir on a file system that all nodes share.")
    checkpoint = _read("resume", path)
    name = type(data).__qualname__
    if name not in checkpoint or resume.OBJECTIVE_KEY not in checkpoint:
        raise resume.other_class_error(name)
    data.load_state_dict(checkpoint[name])
    resume.check_same(checkpoint[resume.OBJECTIVE_KEY], objective.run_settings())
    log.info("Resuming from %s, after step %d", path, checkpoint["global_step"])


def check_data_of_run(output_dir: Path, data: DataModule) -> None:
    """Refuses data that would not give the batches of that run, if it has left a checkpoint to tell."""
    checkpoints = kept_checkpoints(output_dir)
    if not checkpoints:
        return
    saved = _read("output_dir", checkpoints[0]).get(type(data).__qualname__)
    changes = resume.changes(saved, pipeline_of(data).fingerprint()) if saved else "  another recipe"
    if changes:
        raise UserError(
            f"The run in {output_dir} had other data or settings, and so other batches:\n{changes}\nRestore them, "
            "or preview with +data=NAME and without output_dir."
        )


def load_weights(path: Path, objective: Objective) -> None:
    try:
        objective.load_state_dict(frozen_weights(objective) | _read("init_from", path)["state_dict"])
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
