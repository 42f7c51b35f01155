"""One run of training or evaluation, from a composed config to its results."""

import logging
import re
import signal
import sys
from datetime import datetime
from pathlib import Path

import torch
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import Checkpoint, ProgressBar
from pytorch_lightning.utilities.exceptions import MisconfigurationException, SIGTERMException

from ldata.config import build
from ldata.datamodule import DataModule
from ldata.errors import UserError, check_int, first_line, warn
from ldata.recipes.summarize.sample_files import SampleFolder
from ldata.recipes.summarize.scores import score_folder
from ldata.report.summary import print_summary
from ldata.sampling.randomness import derive_key
from ldata.store.files import local_folder
from ldata.training import outputs
from ldata.training.best import BestCheckpoint
from ldata.training.checkpoints import check_finite, check_resume, find_resume, load_weights
from ldata.training.exports import warn_about_other_template
from ldata.training.objective import Objective

log = logging.getLogger(__name__)

_ROOT_KEYS = {
    "seed",
    "output_dir",
    "resume",
    "init_from",
    "input_path",
    "monitor",
    "patience",
    "mine",
    "data",
    "model",
    "optimizer",
    "trainer",
    "logger",
    "callbacks",
}


def train(config: DictConfig) -> None:
    if config.input_path is not None:
        raise UserError("input_path names sample files for ldata.evaluate to score. To train, set data.source.path.")
    # Under DDP, `fit` starts the other ranks, so all that can be refused is refused before it, by one process.
    output_dir, data, metrics, trainer = _assemble(config)
    checkpoint = find_resume(config.resume, output_dir)
    outputs.check_nothing_is_overwritten(output_dir, checkpoint)
    objective = _build_objective(config, data)  # first, as preparing can take hours, and be for a wrong length
    data.prepare_data()
    data.setup("fit")
    _check_intervals(trainer, data)
    objective.check_trainer(trainer)
    if best := _best(trainer):
        if not (data._validates and trainer.limit_val_batches):
            raise UserError("monitor needs a validation. Hold out rows with data.split, or remove it.")
        best.check(objective)
    elif config.monitor is not None:
        raise UserError("monitor keeps a checkpoint, and trainer.enable_checkpointing is false. Remove one.")
    if checkpoint:
        check_resume(checkpoint, data, objective)
    elif config.init_from:
        load_weights(Path(str(config.init_from)).expanduser(), objective)
    if trainer.is_global_zero:
        print_summary(data.report())
        outputs.write_config(output_dir, config)

    try:
        trainer.fit(objective, datamodule=data, ckpt_path=checkpoint, weights_only=True)
    except SIGTERMException:
        sys.exit(128 + signal.SIGTERM)  # Lightning would exit with 0, which a scheduler takes for success
    except MisconfigurationException as error:
        raise UserError(f"trainer: {first_line(error)}") from error
    _finish(trainer, objective, data, metrics, output_dir)


def evaluate(config: DictConfig) -> None:
    if config.resume is not None:
        raise UserError("resume is for training. To evaluate a checkpoint, pass it as init_from.")
    if config.input_path is not None:
        _score_samples(config)
        return
    config.logger = config.callbacks = {}
    config.monitor = config.patience = None
    output_dir, data, metrics, trainer = _assemble(config)
    outputs.check_nothing_is_overwritten(output_dir, None)
    data._only_evaluates = True
    objective = _build_objective(config, data)
    data.setup("test")
    if config.init_from:
        load_weights(Path(str(config.init_from)).expanduser(), objective)
    warn_about_other_template(Path(str(config.model.name)).expanduser(), data._template())
    if trainer.is_global_zero:
        for stage, prefix in (("validation", "val"), ("test", "test")):
            if data.steps_per_epoch(stage):
                split = data._division.stages[stage]
                rows = sum(data._division.records[split].values())
                rows = min(rows, (stage == "test" and getattr(data, "num_queries", None)) or rows)
                log.info(
                    "%s/* is measured on %s",
                    prefix,
                    f"the {rows:,} {split} rows" if split != "train" else f"all {rows:,} rows",
                )
        outputs.write_config(output_dir, config)
    _measure(trainer, objective, data, metrics, output_dir)
    log.info("%s\nThe results are in %s", _headlines(metrics), output_dir)


def mine(config: DictConfig) -> None:
    from ldata.recipes.embed_same_task.embedder import Embedder
    from ldata.recipes.embed_same_task.mining import Miner
    from ldata.recipes.embed_same_task.objective import EmbedObjective

    options, data = build(config, "mine"), build(config, "data")
    targets = options.targets(data._listing.inputs)
    if not isinstance(objective := _build_objective(config, data), EmbedObjective):
        raise UserError("ldata.mine finds negatives for +data=embed_same_task. Choose no other recipe.")
    if config.init_from:
        load_weights(Path(str(config.init_from)).expanduser(), objective)
    device = torch.device("cuda" if torch.cuda.is_available() and config.trainer.accelerator != "cpu" else "cpu")
    miner = Miner(options, data, Embedder(objective.encoder.to(device).eval(), data._texts, {}), device)
    for path, inputs in targets.items():
        miner.write(path, inputs)


def _score_samples(config: DictConfig) -> None:
    """Needs no model, and no data but the sample files."""
    data, output_dir, metrics = build(config, "data"), _choose_output_dir(config), outputs.Metrics()
    if config.init_from is not None:
        raise UserError("input_path scores texts that are generated already, and reads no init_from. Remove one.")
    outputs.check_nothing_is_overwritten(output_dir, None)
    folder = SampleFolder(str(config.input_path), data.source.storage("input_path", data.cache_dir))
    scores = score_folder(folder, getattr(data, "num_queries", None))
    metrics.latest = {f"test/{name}": value for name, value in scores.items()}
    outputs.write_config(output_dir, config)
    metrics.write(output_dir, step=0)
    log.info("%s\nThe results are in %s", _headlines(metrics), output_dir)


def _assemble(config: DictConfig) -> tuple[Path, DataModule, outputs.Metrics, Trainer]:
    for key in config.keys() - _ROOT_KEYS:
        warn(f"ldata does not read the top-level key {key!s}. See the keys that it does with --cfg job.")
    output_dir, metrics = _choose_output_dir(config), outputs.Metrics()
    return output_dir, build(config, "data"), metrics, _build_trainer(config, metrics)


def _build_objective(config: DictConfig, data: DataModule) -> Objective:
    _ = data._reads_source and data._listing, data._encoding  # a wrong path or tokenizer need not wait for the model
    torch.manual_seed(derive_key(config.seed, "new weights"))
    return build(config, "model", data=data)


def _finish(
    trainer: Trainer, objective: Objective, data: DataModule, metrics: outputs.Metrics, output_dir: Path
) -> None:
    check_finite(trainer)
    step = _restore_best(trainer, objective, data, metrics)
    if trainer.is_global_zero:
        outputs.write_export(output_dir, objective)
    _measure(trainer, objective, data, metrics, output_dir)
    which = "The model" if step == trainer.global_step else f"The best model, that of step {step},"
    log.info(
        "Done after step %d: %s\n%s is in %s", trainer.global_step, _headlines(metrics), which, output_dir / "export"
    )


def _best(trainer: Trainer) -> BestCheckpoint | None:
    return next((callback for callback in trainer.checkpoint_callbacks if isinstance(callback, BestCheckpoint)), None)


def _restore_best(trainer: Trainer, objective: Objective, data: DataModule, metrics: outputs.Metrics) -> int:
    """Under `monitor`, puts the best weights in place. Returns the step of the weights."""
    if (best := _best(trainer)) is None:
        return trainer.global_step
    if metrics.validated_at != trainer.global_step:
        trainer.validate(objective, datamodule=data, verbose=False)
    if best.step not in (trainer.global_step, -1):
        trainer.strategy.barrier()
        load_weights(best.path, objective)
        metrics.validated_at = None
    metrics.latest["best_step"] = best.step
    return best.step


def _measure(
    trainer: Trainer, objective: Objective, data: DataModule, metrics: outputs.Metrics, output_dir: Path
) -> None:
    # The figures must be those of the exported weights, also when the run stopped between two validations.
    if data._validates and metrics.validated_at != trainer.global_step:
        trainer.validate(objective, datamodule=data, verbose=False)
    if data.steps_per_epoch("test"):
        trainer.test(objective, datamodule=data, verbose=False)
    if trainer.is_global_zero:
        metrics.write(output_dir, trainer.global_step)
        if objective.predictions:
            outputs.write_predictions(output_dir, objective.predictions)


def _headlines(metrics: outputs.Metrics) -> str:
    """Without the figures of single tasks."""
    return ", ".join(
        f"{name} {value:g}"
        for name, value in metrics.latest.items()
        if re.fullmatch(r"\w+/(rouge/|with_examples/)?[^/]+", name)
    )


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
    config.output_dir = str(local_folder("output_dir", config.output_dir))
    return Path(config.output_dir)


def _build_trainer(config: DictConfig, metrics: Callback) -> Trainer:
    settings = config.trainer
    for group in settings.keys() & {"logger", "callbacks"}:
        raise UserError(f"trainer.{group!s} is set by the runner. Use the top-level {group!s}, as in logger=none.")
    # The export and the metrics are taken from this process, so it must be a rank and hold the whole model.
    if isinstance(strategy := settings.get("strategy"), str) and not re.fullmatch(
        "auto|ddp(_find_unused.*)?", strategy
    ):
        raise UserError(f"trainer.strategy={strategy} does not work with the runner. Use trainer=ddp.")
    check_int("trainer.max_epochs", settings.max_epochs, -1, optional=True)
    check_int("trainer.max_steps", settings.max_steps, -1, optional=True)
    if settings.max_steps is None:
        settings.max_steps = -1
    if settings.max_epochs is None and settings.max_steps == -1:
        settings.max_epochs = 1  # Lightning's own default is a thousand

    callbacks = [build(config, f"callbacks.{name}") for name, entry in config.callbacks.items() if entry]
    if config.monitor is not None:  # first, so that the last checkpoint holds what it has found
        callbacks.insert(0, BestCheckpoint(Path(config.output_dir), config.monitor, config.patience))
    elif config.patience is not None:
        raise UserError("patience counts validations without a better monitor, which is not set. Set monitor=val/loss.")
    loggers = [build(config, f"logger.{name}") for name, entry in config.logger.items() if entry]
    for switch, kind in (("enable_checkpointing", Checkpoint), ("enable_progress_bar", ProgressBar)):
        if not settings.get(switch, True):
            callbacks = [callback for callback in callbacks if not isinstance(callback, kind)]
    try:
        trainer: Trainer = build(config, "trainer", callbacks=[*callbacks, metrics], logger=loggers or False)
    except UserError:
        raise
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise UserError(f"trainer: {first_line(error)} Correct the trainer.* setting.") from error
    if trainer.world_size > 1 and _is_sweep():
        raise UserError("--multirun does not work with several ranks, as each would start a sweep. Loop in the shell.")
    return trainer


def _check_intervals(trainer: Trainer, data: DataModule) -> None:
    interval, steps = trainer.val_check_interval, data.steps_per_epoch()
    if isinstance(interval, int) and interval > steps and trainer.check_val_every_n_epoch and trainer.limit_val_batches:
        raise UserError(
            f"trainer.val_check_interval={interval} is more than the {steps} steps of an epoch. Lower it, or count "
            "across epochs with trainer.check_val_every_n_epoch=null."
        )
    for split, option in (("train", "train"), ("validation", "val"), ("test", "test")):
        share, steps = getattr(trainer, f"limit_{option}_batches"), data.steps_per_epoch(split)
        if isinstance(share, float) and 0 < share * steps < 1:
            raise UserError(f"trainer.limit_{option}_batches={share} leaves none of the {steps} batches. Raise it.")
