"""Keeps loader workers alive through a scheduler's signal, which reaches every process, until their rank has saved."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = {getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)}
_KNOWS_SENDERS = hasattr(signal, "sigwaitinfo")


@contextmanager
def signals_held_back() -> Iterator[None]:
    """Around the start of workers, which inherit that."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS) if _KNOWS_SENDERS else None
    try:
        yield
    finally:
        if before is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def obey_only_the_rank(rank_process: int) -> None:
    """A worker cannot just ignore the signal, since that is how its rank ends it."""

    def listen() -> None:
        while signal.sigwaitinfo(STOP_SIGNALS).si_pid != rank_process:
            pass
        os._exit(0)

    if _KNOWS_SENDERS:
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        threading.Thread(target=listen, daemon=True).start()
