"""Rehearses an objective's export before training, without a copy of its weights and without changing it."""

import shutil
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ldata.common.errors import UserError, warn
from ldata.common.hooks import is_part_of_ldata
from ldata.modeling.saving import saving_no_weights

_DICTS = (dict, OrderedDict)


def try_export(objective: Any, folder: Path) -> None:
    """Calls `objective.export(folder)`, and raises a `UserError` if that fails. For a user's own, it warns."""
    try:
        try:
            with _left_as_it_is(objective), saving_no_weights(objective):
                objective.export(folder)
        except OSError:  # a user's export may read its weights back, which only the real thing can show
            shutil.rmtree(folder, ignore_errors=True)
            with _left_as_it_is(objective):
                objective.export(folder)
    except UserError:
        raise
    except Exception as error:
        fault = (
            f"{type(objective).__name__}.export raises {type(error).__name__} ({' '.join(str(error).split())[:300]})"
        )
        owner = next(cls for cls in type(objective).__mro__ if "export" in vars(cls))
        if is_part_of_ldata(owner):
            raise UserError(f"The export would fail after training: {fault}. Mend that.") from error
        # A user's own may need something that only training gives it, and such a program must go on working.
        warn(
            f"The export may fail after training: before it, {fault}. Mend that, or override the hook check_export if "
            "it only works on a trained model."
        )


@contextmanager
def _left_as_it_is(root: nn.Module) -> Iterator[None]:
    """Undoes what an export may well do to a model that it takes to be finished: `eval()`, `half()`, `cpu()`."""
    attributes = [(module, dict(vars(module))) for module in root.modules()]
    # A module keeps its submodules, parameters and buffers in dicts. Handles of hooks point to those very objects.
    contents = [(value, dict(value)) for _, saved in attributes for value in saved.values() if type(value) in _DICTS]
    weights = [(weight, weight.data, weight.requires_grad) for weight in root.parameters()]
    try:
        with torch.random.fork_rng({weight.device for weight in root.parameters() if weight.is_cuda}):
            yield
    finally:
        for module, saved in attributes:
            vars(module).clear()
            vars(module).update(saved)
        for mapping, entries in contents:
            mapping.clear()
            mapping.update(entries)
        for weight, data, requires_grad in weights:
            weight.data = data
            weight.requires_grad_(requires_grad)
