"""Writes and reads `ldata.json`, which says which recipe made an export folder, and with which settings."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ldata.common.errors import UserError, check_format, first_line, warn
from ldata.common.files import write_json

EXPORT_FORMAT = 1
"""The version of the format of `ldata.json`."""
_FILE = "ldata.json"


def write_settings(folder: Path, recipe: str, settings: Mapping[str, Any]) -> None:
    """Writes an export folder's `ldata.json`, with the recipe's name and its settings, which must be JSON values."""
    write_json(folder / _FILE, {"format": EXPORT_FORMAT, "recipe": recipe, **settings})


def read_settings(folder: Path, recipe: str) -> dict[str, Any]:
    """Returns the content of an export folder's `ldata.json`.

    Raises a `UserError` if the file does not open, was written by a later ldata, or comes from another recipe.
    """
    path = folder / _FILE
    try:
        settings = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} does not open ({first_line(error)}). Give the export folder of a run.") from error
    check_format(f"{path} has", settings["format"], EXPORT_FORMAT)
    if settings["recipe"] != recipe:
        raise UserError(
            f"{folder} is an export of +data={settings['recipe']}. Open it with transformers, or train on from it "
            f"with +data={recipe} model.name={folder}."
        )
    return settings


def settings_if_export(folder: Path) -> dict[str, Any]:
    """Returns the content of the folder's `ldata.json`, whatever its recipe, or {} if the folder is no export."""
    path = folder / _FILE
    return json.loads(path.read_bytes()) if path.is_file() else {}


def warn_about_other_template(folder: Path, settings: Mapping[str, Any]) -> None:
    """Warns if `folder` is an export that was trained with another template than a data module's `settings` give."""
    exported = settings_if_export(folder)
    trained_with = dict(exported.get("template", {}))
    for name in settings:  # an export has the collator's options beside its template, under their own names
        option = name.removeprefix("collator.")
        if name.startswith("collator.") and option in exported:
            trained_with[name] = exported[option]
    overrides = [
        f"data.{name}={json.dumps(value, ensure_ascii=False)[:200]}"
        for name, value in trained_with.items()
        if name in settings and settings[name] != value
    ]
    if overrides:
        warn(f"{folder} was trained with another template. To use it as it was trained, set {', '.join(overrides)}.")
