"""Lets a command take its recipe from the `config.yaml` of an earlier run."""

from pathlib import Path

import yaml
from hydra.core.config_store import ConfigStore

from ldata.errors import UserError, first_line

_TAKEN = ("seed", "data", "model", "optimizer")


def override_for_run(option: str, value: str) -> str:
    """`value` is the run's folder, or a checkpoint in it."""
    given = Path(value).expanduser()
    path = (given.parent.parent if given.suffix == ".ckpt" else given) / "config.yaml"
    try:
        saved = yaml.safe_load(path.read_bytes())
        taken = {key: saved[key] for key in _TAKEN}
    except (OSError, yaml.YAMLError, KeyError, TypeError) as error:
        raise UserError(
            f"{option}: {path} is no config of a run ({first_line(error)}). Correct the path, or name the recipe with "
            "+data=NAME and the options of that run."
        ) from error
    taken["trainer"] = {"precision": saved["trainer"]["precision"]}
    taken["model"]["optimizer"] = "${optimizer}"
    if taken["model"].get("samples_dir") == f"{saved['output_dir']}/samples":
        taken["model"]["samples_dir"] = "${output_dir}/samples"
    ConfigStore.instance().store("config", taken, group="saved", package="_global_")
    return "+saved=config"
