"""Gives every command Hydra's command line, short messages, and exit status 2 for a user's mistake."""

import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import hydra
from hydra._internal.utils import get_args_parser
from omegaconf import DictConfig

from ldata.common.errors import DataWarning, UserError
from ldata.common.printable import printable
from ldata.runner.config import CONFIG_DIR, config_errors, config_folders, hide_credentials, normalize
from ldata.runner.saved_config import with_saved_config

# Lightning's advice that does not apply to ldata's loaders, or that its user can do nothing about.
_NOISE = (
    ".*does not have many workers",
    ".*is smaller than the logging interval",
    ".*Total length of `list` across ranks is zero",
    ".*Using `DistributedSampler` with the dataloaders",
    ".*isinstance.treespec, LeafSpec",
    "Checkpoint directory .* exists and is not empty",
)


def run(
    command: Callable[[DictConfig], None],
    choices: Mapping[str, str] | None = None,
    *,
    root: str = "train",
    run_from: str | None = None,
) -> None:
    """Composes a config from the command line, and calls `command` with it.

    Args:
        choices: The command's own choices for the config groups that the user leaves out.
        root: The name of the root config.
        run_from: The key that may point to an earlier run, whose config then stands in for a recipe.
    """
    arguments = get_args_parser().parse_intermixed_args()
    overrides = arguments.overrides
    flags = [argument for argument in sys.argv[1:] if argument not in overrides]
    user_values = _values_by_key(overrides)
    default_choices = [f"+{group}={name}" for group, name in (choices or {}).items() if group not in user_values]
    overrides = [*default_choices, *overrides]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # or Hydra would report errors itself, with status 1

    def start(config: DictConfig) -> None:
        _set_up_messages()
        with _exit_on_mistake():  # here too, before Hydra adds its own lines to the message
            command(config)

    with _exit_on_mistake(), config_errors(overrides, arguments.config_dir, root):
        config_folders(arguments.config_dir)  # for its checks
        if run_from and run_from in user_values and "data" not in user_values:
            # The list is changed in place, since `config_errors` holds it to explain a mistake with.
            overrides[:] = with_saved_config(overrides, run_from, user_values[run_from].strip("'\""))
        # Lightning appends overrides when it starts other ranks, and Hydra rejects overrides on both sides of a flag.
        sys.argv[1:] = [*flags, *(normalize(hide_credentials(override)) for override in overrides)]
        hydra.main(str(CONFIG_DIR), root, version_base="1.3")(start)()


def _values_by_key(overrides: list[str]) -> dict[str, str]:
    """Returns the value of each override. An experiment counts as "data", since it chooses a recipe too."""
    values = {}
    for override in overrides:
        key, _, value = override.lstrip("+").partition("=")
        values[key.replace("experiment", "data")] = value
    return values


@contextmanager
def _exit_on_mistake() -> Iterator[None]:
    try:
        with config_errors():
            yield
    except UserError as error:
        print("error:", printable(str(error), keep="\n"), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("Interrupted. A rerun keeps the data that was prepared so far.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)


def _set_up_messages() -> None:
    """Leaves ldata's progress lines and warnings to the first rank, and quietens the libraries."""
    import transformers
    from pytorch_lightning.utilities import rank_zero_only

    is_first_rank = getattr(rank_zero_only, "rank", 0) == 0
    log = logging.getLogger("ldata")
    log.handlers = [logging.StreamHandler(sys.stdout)]
    log.propagate = False
    log.disabled = False
    log.setLevel(logging.INFO if is_first_rank else logging.ERROR)
    logging.getLogger("pytorch_lightning.utilities.rank_zero").setLevel(logging.WARNING)
    transformers.logging.disable_progress_bar()

    for pattern in _NOISE:
        warnings.filterwarnings("ignore", pattern)
    if not is_first_rank:
        warnings.simplefilter("ignore", DataWarning)
        transformers.logging.set_verbosity_error()
    _shorten_data_warnings()


def _shorten_data_warnings() -> None:
    """Prints a `DataWarning` as one line, without the line of source code that Python adds."""
    format_with_source = warnings.formatwarning

    def format_warning(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> str:
        if category is DataWarning:
            return f"warning: {printable(str(message))}\n"
        return format_with_source(message, category, *args, **kwargs)

    warnings.formatwarning = format_warning
