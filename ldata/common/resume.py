"""What a checkpoint records about its run, so that resuming a different run is refused."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from ldata.common.errors import UserError, check_format

CHECKPOINT_FORMAT = 1
OBJECTIVE_KEY = "ldata_objective"

MAY_CHANGE = {"may_change_on_resume": True}
"""Dataclass field metadata for an option that leaves the training result as it is."""

START_AFRESH = (
    "To keep the weights and start the data afresh, pass init_from=CHECKPOINT instead of resume, with a new "
    'output_dir. Under your own Trainer, load the checkpoint\'s "state_dict" and pass no ckpt_path.'
)


def settings_of(prefix: str, component: object) -> dict[str, Any]:
    """A component's class and, for a dataclass, its options, under their config keys."""
    settings: dict[str, Any] = {prefix: getattr(component, "__name__", type(component).__name__)}
    if dataclasses.is_dataclass(component):
        for field in dataclasses.fields(component):
            if field.metadata != MAY_CHANGE:
                settings[f"{prefix}.{field.name}"] = getattr(component, field.name)
    return settings


def record(settings: Mapping[str, Any]) -> dict[str, Any]:
    # Through JSON, because checkpoints load with `weights_only`, which admits nothing but built-in types.
    return {"format": CHECKPOINT_FORMAT, "settings": json.loads(json.dumps(settings, default=_plain))}


def check_same(saved: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    if listed := changes(saved, settings):
        raise UserError(f"The checkpoint was made with other data or settings:\n{listed}\nRestore them. {START_AFRESH}")


def changes(saved: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    """Since a checkpoint's record, line by line. An option that is newer than the checkpoint is not compared."""
    check_format("The checkpoint has", saved["format"], CHECKPOINT_FORMAT)
    before, now = saved["settings"], record(settings)["settings"]
    return "\n".join(f"  {line}" for key in before if key in now for line in differences(before[key], now[key], key))


def differences(before: Any, now: Any, key: str = "", form: str = "was {}, is now {}") -> list[str]:
    """A line for each value in which two records' settings differ."""
    if not (isinstance(before, dict) and isinstance(now, dict)):
        return [] if before == now else [f"{key}: {form.format(json.dumps(before), json.dumps(now))}"]
    keys = {name: f"{key}[{name}]" if key else name for name in before | now}
    return [line for name in keys for line in differences(before.get(name), now.get(name), keys[name], form)]


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    # A default `repr` holds a memory address, which would differ in every run.
    text = str(value)
    return getattr(value, "__qualname__", type(value).__qualname__) if " at 0x" in text else text


def other_class_error(class_name: str) -> UserError:
    return UserError(f"The checkpoint was made with another data module class than {class_name}. {START_AFRESH}")
