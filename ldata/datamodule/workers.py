"""Keeps loader workers alive until their rank has saved, though Ctrl-C or a scheduler signals every process."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = {getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGINT") if hasattr(signal, name)}
_KNOWS_SENDERS = hasattr(signal, "sigwaitinfo")


@contextmanager
def signals_held_back() -> Iterator[None]:
    """Blocks the stop signals for a while. Workers that start meanwhile inherit that, so none can end them early."""
    if not _KNOWS_SENDERS:
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def obey_only_the_rank(rank_process: int) -> None:
    """Makes the calling worker exit on a stop signal only if the process with that id sent it.

    A worker cannot just ignore the signal, since that is how its rank ends it.
    """

    def listen() -> None:
        while signal.sigwaitinfo(STOP_SIGNALS).si_pid != rank_process:
            pass
        os._exit(0)

    if _KNOWS_SENDERS:
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        threading.Thread(target=listen, daemon=True).start()
    else:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # no rank ends its workers with this one
