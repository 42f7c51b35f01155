"""What a run writes to its `output_dir`, other than checkpoints and logs."""

import json
import math
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from pytorch_lightning import Callback, Trainer

from ldata.common.errors import UserError, first_line
from ldata.common.files import write_json, write_whole
from ldata.objectives.base import Objective
from ldata.runner.checkpoints import kept_checkpoints, last_checkpoint
from ldata.runner.config import without_credentials
from ldata.runner.saving import flush_to_disk

_HEADLINE = re.compile(r"\w+/(rouge/|with_examples/)?[^/]+")
_CONFIG_HEADER = b"# The config of an ldata run.\n"


def check_nothing_is_overwritten(output_dir: Path, resumed: Path | None) -> None:
    if resumed and resumed.resolve().is_relative_to(last_checkpoint(output_dir).parent.resolve()):
        return
    if kept_checkpoints(output_dir):
        raise UserError(
            f"output_dir: {output_dir} holds a run. Continue it with resume=auto, or choose another folder."
        )
    taken = [
        path
        for path in (output_dir / "export", output_dir / "metrics.json", output_dir / "predictions.jsonl")
        if path.exists()
    ]
    # Our own config alone is a run that stopped before its first checkpoint, or the first rank of this one.
    if (config := output_dir / "config.yaml").exists() and not config.read_bytes().startswith(_CONFIG_HEADER):
        taken.append(config)
    if taken:
        raise UserError(f"output_dir: the run would overwrite {taken[0]}. Choose another folder.")


def write_config(output_dir: Path, config: DictConfig) -> None:
    shown = OmegaConf.to_yaml(without_credentials(OmegaConf.to_container(config, resolve=True)))
    try:
        write_whole(output_dir / "config.yaml", _CONFIG_HEADER + shown.encode())
    except OSError as error:
        raise UserError(f"output_dir: cannot write to {output_dir} ({error}). Choose another folder.") from error


def write_export(output_dir: Path, objective: Objective) -> None:
    """`export` is whole or absent at every moment."""
    draft, old, folder = output_dir / ".export.tmp", output_dir / ".export.old", output_dir / "export"
    for left_over in (draft, old):
        shutil.rmtree(left_over, ignore_errors=True)
    try:
        objective.export(draft)
        flush_to_disk(draft)
    except Exception as error:
        shutil.rmtree(draft, ignore_errors=True)
        if isinstance(error, OSError) or "os error" in str(error):  # as the Rust libraries put it
            raise UserError(
                f"output_dir: cannot write {folder} ({first_line(error)}). Make room, and run again with resume=auto."
            ) from error
        raise
    if folder.exists():
        folder.rename(old)
    draft.rename(folder)
    shutil.rmtree(old, ignore_errors=True)


def write_predictions(output_dir: Path, predictions: Sequence[Mapping[str, Any]]) -> None:
    lines = (json.dumps(record, ensure_ascii=False) + "\n" for record in predictions)
    write_whole(output_dir / "predictions.jsonl", "".join(lines).encode())


class Metrics(Callback):
    """The latest value of every logged metric. Lightning forgets them between fitting, validating and testing."""

    def __init__(self) -> None:
        self.latest: dict[str, float] = {}
        self.validated_at: int | None = None

    def on_validation_end(self, trainer: Trainer, *args: Any) -> None:
        if not trainer.sanity_checking:
            self.validated_at = trainer.global_step

    def teardown(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self.latest |= {name: float(value) for name, value in trainer.callback_metrics.items()}

    def headlines(self) -> str:
        """Without the figures of single tasks."""
        return ", ".join(f"{name} {value:g}" for name, value in self.latest.items() if _HEADLINE.fullmatch(name))

    def write(self, output_dir: Path, step: int) -> None:
        path = output_dir / "metrics.json"
        # Resuming a finished run trains no step, and must not lose the training figures of its last one.
        earlier = json.loads(path.read_bytes()) if path.exists() else {}
        values = {
            name: value for name, value in earlier.items() if name.startswith("train/") and earlier["step"] == step
        }
        for name, value in self.latest.items():  # they were logged as float32, and JSON has no NaN
            rounded = value if isinstance(value, int) else float(f"{value:.7g}")
            values[name] = rounded if math.isfinite(value) else None
        write_json(path, {"step": step, **dict(sorted(values.items()))})
