"""Lets a command take its recipe from the `config.yaml` of an earlier run."""

import re
from pathlib import Path

import yaml
from hydra.core.config_store import ConfigStore

from ldata.common.errors import UserError, first_line
from ldata.runner.config import normalize

_TAKEN = ("seed", "data", "model", "optimizer")
_CHOICE = "+saved=config"
_NO_DEFAULT_OPTIMIZER = "~optimizer"


def with_saved_config(overrides: list[str], option: str, value: str) -> list[str]:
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
    # Another rank gets what this returns. A group that the user chooses takes the place of what was saved.
    overrides = [
        normalize(each.replace("+data/", "data/")) for each in overrides if each not in (_CHOICE, _NO_DEFAULT_OPTIMIZER)
    ]
    groups = [re.match(r"data/(\w+)=", each) for each in overrides]
    for group in filter(None, groups):
        taken["data"].pop(group[1], None)
    added = [_CHOICE]
    if any(each.startswith("optimizer=") for each in overrides):
        del taken["optimizer"]
    else:  # or the saved one would be merged into AdamW, and get its options
        added.append(_NO_DEFAULT_OPTIMIZER)
    taken["trainer"] = {"precision": saved["trainer"]["precision"]}
    # They were saved resolved, and must follow what the user overrides now.
    for node, key, value, reference in (
        (taken["model"], "optimizer", saved["optimizer"], "${optimizer}"),
        (taken["model"], "samples_dir", f"{saved['output_dir']}/samples", "${output_dir}/samples"),
        (taken["data"], "seed", saved["seed"], "${seed}"),
    ):
        if node.get(key) == value:
            node[key] = reference
    ConfigStore.instance().store("config", taken, group="saved", package="_global_")
    return [*added, *(f"+{each}" if group else each for each, group in zip(overrides, groups, strict=True))]
