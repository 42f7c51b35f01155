"""`ldata.json`, which says what an export folder is."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ldata.common.errors import UserError, check_format, first_line, warn
from ldata.common.files import write_json

EXPORT_FORMAT = 1
_FILE = "ldata.json"


def write_settings(folder: Path, recipe: str, settings: Mapping[str, Any]) -> None:
    write_json(folder / _FILE, {"format": EXPORT_FORMAT, "recipe": recipe, **settings})


def read_settings(folder: Path, recipe: str) -> dict[str, Any]:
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
    return json.loads((folder / _FILE).read_bytes()) if (folder / _FILE).is_file() else {}


def warn_about_other_template(folder: Path, settings: Mapping[str, Any]) -> None:
    """If `folder` is an export, compares the template that it was trained with to a data module's settings."""
    exported = settings_if_export(folder)
    trained = dict(exported.get("template", {}))
    for name in settings:  # an export has the collator's options beside its template, under their own names
        if name.startswith("collator.") and name.removeprefix("collator.") in exported:
            trained[name] = exported[name.removeprefix("collator.")]
    differing = [
        f"data.{name}={json.dumps(value, ensure_ascii=False)[:200]}"
        for name, value in trained.items()
        if settings.get(name, value) != value
    ]
    if differing:
        warn(
            f"{folder} was trained with another template. To evaluate it as it was trained, set {', '.join(differing)}."
        )
