"""One training run, from a composed config to an export."""

import json
import logging
import math
import shutil
import sys
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import Checkpoint, ProgressBar
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from ldata.config import build
from ldata.errors import UserError, first_line
from ldata.report.summary import print_summary
from ldata.store.files import write_json, write_whole
from ldata.training.checkpoints import check_resume, find_resume, load_weights
from ldata.training.objective import Objective

log = logging.getLogger(__name__)


def train(config: DictConfig) -> None:
    # Under DDP, `fit` starts the other ranks, so all that can be refused is refused before it, by one process.
    output_dir = _choose_output_dir(config)
    data = build(config, "data")
    metrics = _Metrics()
    trainer = _build_trainer(config, metrics)
    checkpoint = find_resume(config.resume, output_dir)
    data.prepare_data()
    data.setup("fit")

    torch.manual_seed(config.seed)  # for weights that the pretrained model lacks
    objective: Objective = build(config, "model", data=data)
    objective.check_trainer(trainer)
    if checkpoint:
        check_resume(checkpoint, data, objective)
    elif config.init_from:
        load_weights(Path(str(config.init_from)).expanduser(), objective)

    if trainer.is_global_zero:
        print_summary(data.report())
        try:
            write_whole(output_dir / "config.yaml", OmegaConf.to_yaml(config).encode())
        except OSError as error:
            raise UserError(f"output_dir: cannot write to {output_dir} ({error}). Choose another folder.") from error

    trainer.fit(objective, datamodule=data, ckpt_path=checkpoint, weights_only=True)
    if trainer.is_global_zero:
        _export(objective, output_dir / "export")
    # The figures must be those of the exported weights, also when the run stopped between two validations.
    if data.steps_per_epoch("validation") and metrics.validated_at != trainer.global_step:
        trainer.validate(objective, datamodule=data, verbose=False)
    if data.steps_per_epoch("test"):
        trainer.test(objective, datamodule=data, verbose=False)
    if trainer.is_global_zero:
        _write_metrics(output_dir / "metrics.json", trainer.global_step, metrics.latest)
        figures = ", ".join(f"{name} {value}" for name, value in metrics.latest.items() if name.count("/") == 1)
        log.info("Done after step %d: %s\nThe model is in %s", trainer.global_step, figures, output_dir / "export")


class _Metrics(Callback):
    """The latest value of every logged metric. Lightning forgets them between fitting, validating and testing."""

    def __init__(self) -> None:
        self.latest: dict[str, float | None] = {}
        self.validated_at: int | None = None

    def on_validation_end(self, trainer: Trainer, *args: Any) -> None:
        if not trainer.sanity_checking:
            self.validated_at = trainer.global_step

    def teardown(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        for name, value in trainer.callback_metrics.items():
            self.latest[name] = float(f"{value:.7g}") if math.isfinite(value) else None  # JSON has no NaN


def _is_sweep() -> bool:
    return HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN


def _choose_output_dir(config: DictConfig) -> Path:
    if config.output_dir is None:
        if config.resume == "auto":
            raise UserError("resume=auto looks in output_dir, which is not set. Set output_dir to the run's folder.")
        config.output_dir = f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S_%f}"[:-3]
        if not _is_sweep():
            sys.argv.append(f"output_dir={config.output_dir}")  # the other ranks are started with this command line
    elif _is_sweep():
        config.output_dir = f"{config.output_dir}/{HydraConfig.get().job.num}"
    config.output_dir = str(Path(str(config.output_dir)).expanduser())
    return Path(config.output_dir)


def _build_trainer(config: DictConfig, metrics: Callback) -> Trainer:
    callbacks = [build(config, f"callbacks.{name}") for name, entry in config.callbacks.items() if entry]
    loggers = [build(config, f"logger.{name}") for name, entry in config.logger.items() if entry]
    for switch, kind in (("enable_checkpointing", Checkpoint), ("enable_progress_bar", ProgressBar)):
        if not config.trainer.get(switch, True):
            callbacks = [callback for callback in callbacks if not isinstance(callback, kind)]
    if config.trainer.max_epochs is None and config.trainer.max_steps == -1:
        config.trainer.max_epochs = 1  # Lightning's own default is a thousand
    try:
        trainer: Trainer = build(config, "trainer", callbacks=[*callbacks, metrics], logger=loggers or False)
    except UserError:
        raise
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise UserError(f"trainer: {first_line(error)} Correct the trainer.* setting.") from error
    if trainer.world_size > 1 and _is_sweep():
        raise UserError("--multirun does not work with several ranks, as each would start a sweep. Loop in the shell.")
    return trainer


def _write_metrics(path: Path, step: int, metrics: Mapping[str, float | None]) -> None:
    # Resuming a finished run trains no step, and must not lose the training figures of its last one.
    earlier = json.loads(path.read_bytes()) if path.exists() else {}
    kept = {name: value for name, value in earlier.items() if name.startswith("train/") and earlier["step"] == step}
    write_json(path, {"step": step, **dict(sorted({**kept, **metrics}.items()))})


def _export(objective: Objective, folder: Path) -> None:
    draft = folder.with_suffix(".tmp")
    shutil.rmtree(draft, ignore_errors=True)
    objective.export(draft)
    shutil.rmtree(folder, ignore_errors=True)
    draft.rename(folder)
