"""Lets a command take its recipe from the `config.yaml` of an earlier run."""

import re
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore

from ldata.common.errors import UserError, first_line
from ldata.runner.config import normalize

_KEYS_TAKEN = ("seed", "data", "model", "optimizer")
_SAVED_CHOICE = "+saved=config"
_NO_DEFAULT_OPTIMIZER = "~optimizer"


def with_saved_config(overrides: list[str], option: str, value: str) -> list[str]:
    """Registers an earlier run's config with Hydra, and returns the overrides that put the user's own on top of it.

    Args:
        overrides: The user's overrides.
        option: The setting that points to the run, which a message blames.
        value: The run's folder, or a checkpoint in it.
    """
    saved, recipe = _read_run_config(option, value)
    # Another rank is started with what this function returns, so what it adds is taken off first.
    users_overrides = [
        normalize(override.replace("+data/", "data/"))
        for override in overrides
        if override not in (_SAVED_CHOICE, _NO_DEFAULT_OPTIMIZER)
    ]

    # A group that the user chooses takes the place of what was saved.
    new_overrides = [_SAVED_CHOICE]
    if any(override.startswith("optimizer=") for override in users_overrides):
        del recipe["optimizer"]
    else:  # or the saved one would be merged into AdamW, and get its options
        new_overrides.append(_NO_DEFAULT_OPTIMIZER)
    for override in users_overrides:
        if data_group := re.match(r"data/(\w+)=", override):
            recipe["data"].pop(data_group[1], None)
            new_overrides.append(f"+{override}")
        else:
            new_overrides.append(override)

    recipe["trainer"] = {"precision": saved["trainer"]["precision"]}
    _restore_interpolations(recipe, saved)
    ConfigStore.instance().store("config", recipe, group="saved", package="_global_")
    return new_overrides


def _read_run_config(option: str, value: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns a run's whole config, and the part of it that stands in for a recipe."""
    location = Path(value).expanduser()
    run_folder = location.parent.parent if location.suffix == ".ckpt" else location
    path = run_folder / "config.yaml"
    try:
        saved = yaml.safe_load(path.read_bytes())
        return saved, {key: saved[key] for key in _KEYS_TAKEN}
    except (OSError, yaml.YAMLError, KeyError, TypeError) as error:
        raise UserError(
            f"{option}: {path} is no config of a run ({first_line(error)}). Correct the path, or name the recipe with "
            "+data=NAME and the options of that run."
        ) from error


def _restore_interpolations(recipe: dict[str, Any], saved: dict[str, Any]) -> None:
    """Turns values that were saved resolved back into interpolations, so that they follow the user's overrides."""
    for node, key, resolved, interpolation in (
        (recipe["model"], "optimizer", saved["optimizer"], "${optimizer}"),
        (recipe["model"], "samples_dir", f"{saved['output_dir']}/samples", "${output_dir}/samples"),
        (recipe["data"], "loss", recipe["model"].get("loss"), "${oc.select:model.loss,null}"),
        (recipe["data"], "seed", saved["seed"], "${seed}"),
        (recipe["data"].get("sampler") or {}, "output_dir", saved["output_dir"], "${output_dir}"),
    ):
        if key in node and node[key] == resolved:
            node[key] = interpolation
