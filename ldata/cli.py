"""What the commands share: Hydra's command line, short messages, and exit status 2 for a user's mistake."""

import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import hydra
from hydra._internal.utils import get_args_parser
from omegaconf import DictConfig

from ldata.config import CONFIG_DIR, config_errors, hide_credentials, normalize
from ldata.errors import DataWarning, UserError

# Lightning's advice that does not apply to ldata's loaders, or that its user can do nothing about.
_NOISE = (
    ".*does not have many workers",
    ".*is smaller than the logging interval",
    ".*Total length of `list` across ranks is zero",
    ".*Using `DistributedSampler` with the dataloaders",
    ".*isinstance.treespec, LeafSpec",
    "Checkpoint directory .* exists and is not empty",
)


def run(command: Callable[[DictConfig], None], choices: Mapping[str, str] | None = None) -> None:
    """`choices` are the command's own, for the config groups that the user leaves out."""
    overrides = get_args_parser().parse_intermixed_args().overrides
    flags = [argument for argument in sys.argv[1:] if argument not in overrides]
    chosen = {override.lstrip("+").partition("=")[0].replace("experiment", "data") for override in overrides}
    overrides[:0] = [f"+{group}={name}" for group, name in (choices or {}).items() if group not in chosen]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # or Hydra would report errors itself, with status 1

    def start(config: DictConfig) -> None:
        _set_up_messages()
        with _exit_on_mistake():  # here too, before Hydra adds its own lines to the message
            command(config)

    with _exit_on_mistake(overrides):
        # Lightning appends overrides when it starts other ranks, and Hydra rejects overrides on both sides of a flag.
        sys.argv[1:] = [*flags, *(normalize(hide_credentials(override)) for override in overrides)]
        hydra.main(str(CONFIG_DIR), "train", version_base="1.3")(start)()


@contextmanager
def _exit_on_mistake(overrides: Sequence[str] = ()) -> Iterator[None]:
    try:
        with config_errors(overrides):
            yield
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("Interrupted. A rerun keeps the data that was prepared so far.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)


def _set_up_messages() -> None:
    import transformers
    from pytorch_lightning.utilities import rank_zero_only

    is_first_rank = getattr(rank_zero_only, "rank", 0) == 0
    log = logging.getLogger("ldata")
    log.handlers, log.propagate, log.disabled = [logging.StreamHandler(sys.stdout)], False, False
    log.setLevel(logging.INFO if is_first_rank else logging.ERROR)
    logging.getLogger("pytorch_lightning.utilities.rank_zero").setLevel(logging.WARNING)
    transformers.logging.disable_progress_bar()

    for pattern in _NOISE:
        warnings.filterwarnings("ignore", pattern)
    if not is_first_rank:
        warnings.simplefilter("ignore", DataWarning)
        transformers.logging.set_verbosity_error()
    with_source = warnings.formatwarning

    def format_warning(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> str:
        return f"warning: {message}\n" if category is DataWarning else with_source(message, category, *args, **kwargs)

    warnings.formatwarning = format_warning
