"""Progress bars that can be turned off, and that are brief where they go to a file."""

import os
import sys
from typing import Any

from tqdm.auto import tqdm

SECONDS_BETWEEN_LINES = 60


def are_bars_off() -> bool:
    """Returns whether `TQDM_DISABLE` is set. tqdm itself passes over it wherever it is told whether to show a bar."""
    return os.environ.get("TQDM_DISABLE", "").lower() not in ("", "0", "false")


def is_watched(stream: Any) -> bool:
    """Returns whether a bar there is redrawn in place, as in a terminal or a notebook."""
    return stream.isatty() or "ipykernel" in sys.modules


def progress_bar(*arguments: Any, is_first_rank: bool = True, **options: Any) -> tqdm:
    """Returns tqdm's bar, which only the first rank shows."""
    if not is_watched(sys.stderr):
        options |= {"mininterval": SECONDS_BETWEEN_LINES, "maxinterval": SECONDS_BETWEEN_LINES}
    return tqdm(*arguments, disable=are_bars_off() or not is_first_rank, **options)
