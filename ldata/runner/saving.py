"""Writes checkpoints so that a kill or a full disk leaves the earlier ones whole."""

import errno
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.plugins.io import TorchCheckpointIO

from ldata.common.errors import UserError, first_line
from ldata.common.files import atomic_write, flush_to_disk


class DirectCheckpointIO(TorchCheckpointIO):
    """Writes a checkpoint straight to its folder, and reads it from there.

    Lightning's own plugin holds a copy of the checkpoint in memory, and another in the folder for temporary files.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        # Mapped, all ranks of a node share one copy. On a CPU the optimiser would go on using the file's memory.
        return torch.load(path, map_location="cpu", weights_only=weights_only, mmap=self._device.type != "cpu")

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        draft = Path(f"{path}.part")
        try:
            # The file is not flushed here: `save_whole` does that before it gives the file its final name.
            with atomic_write(Path(path), draft, discard_on=(OSError, RuntimeError)):
                draft.parent.mkdir(parents=True, exist_ok=True)
                with draft.open("wb") as file:
                    torch.save(checkpoint, file)
        except (OSError, RuntimeError) as error:
            raise UserError(
                f"output_dir: cannot write a checkpoint to {draft.parent} ({first_line(error.__context__ or error)}). "
                "Make room there, and go on from the last one with resume=auto."
            ) from error


def save_whole(trainer: Trainer, path: Path, *, weights_only: bool, keep_as: Path | None = None) -> None:
    """Saves a checkpoint, flushes it to the disk, and only then names it `path`. Every rank must call this.

    The checkpoint that it replaces is renamed to `keep_as`, if that is given.
    """
    check_finite(trainer)
    draft = path.with_suffix(".tmp")
    trainer.save_checkpoint(draft, weights_only=weights_only)
    if trainer.is_global_zero:
        with atomic_write(path, draft, keep_as=keep_as, discard_on=()):
            flush_to_disk(draft)
    trainer.strategy.barrier()  # a rank that left now would have the first one killed before it is done


def is_whole(path: Path) -> bool:
    """Returns whether a checkpoint loads and agrees with its archive's checksums, which `torch.load` does not read.

    Raises `UserError` if the file cannot be read at all, since that does not show that it is damaged.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                return False
        torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:  # whole, but with objects that a later step refuses by name
        return True
    except Exception as error:  # a damaged header raises almost anything
        if isinstance(error, OSError) and error.errno != errno.EINVAL:
            raise UserError(f"resume: {path} cannot be read ({error.strerror}). Try again once it can.") from error
        return False
    return True


def check_finite(trainer: Trainer) -> None:
    """Raises `UserError` if any weight is NaN or infinite.

    That keeps diverged weights from replacing a good checkpoint, or from being exported as a success.
    """
    if not all(weight.isfinite().all() for weight in trainer.lightning_module.parameters()):
        raise UserError(
            f"Training has diverged: by step {trainer.global_step}, weights are NaN or infinite. They were not saved. "
            "Lower model.lr, or set trainer.gradient_clip_val."
        )
