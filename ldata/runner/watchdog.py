"""Ends all ranks within seconds when one of them fails.

Left alone, the others would wait in an NCCL collective until it times out, and the failed one would wait for them in
`destroy_process_group`. A launcher's SIGTERM does not help, since a rank answers it only at the end of a step.
"""

import atexit
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
import torch.distributed as dist

from ldata.common import ranks
from ldata.common.errors import UserError
from ldata.runner.preemption import Stopped

_SECONDS_BETWEEN_CALLS = 1
_SECONDS_OF_GRACE = 4  # in which a rank that meets the same mistake reports it itself


@contextmanager
def ending_together() -> Iterator[None]:
    """Wraps a rank's whole work, and ends the rank if another one fails meanwhile.

    Ranks that Lightning starts later, within `fit`, are watched by their first rank instead.
    """
    watchdog = _Watchdog() if ranks.are_joined() else None
    try:
        yield
    except Stopped:
        if watchdog:
            watchdog.finish()
        raise
    except BaseException as error:
        if ranks.are_joined():
            # Exit handlers run after the error is printed, and the last one to be registered runs first.
            atexit.register(_exit_now, _status_of(error))
        raise
    if watchdog:
        watchdog.finish()


class _Watchdog:
    """A thread that asks every second whether all ranks have finished, over a gloo group of its own.

    A process that ends closes its sockets, which makes that call fail. There is no time-out, so a rank that is merely
    slow is never taken for dead.
    """

    def __init__(self) -> None:
        self._group = dist.new_group(backend="gloo", timeout=ranks.PATIENCE)
        self._has_finished = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Waits until all ranks have finished, so that none takes this one's exit for a failure."""
        self._has_finished.set()
        self._thread.join()

    def _watch(self) -> None:
        try:
            while not self._have_all_finished():
                self._has_finished.wait(_SECONDS_BETWEEN_CALLS)
        except RuntimeError:
            time.sleep(_SECONDS_OF_GRACE)
            print(f"error: rank {dist.get_rank()} stops, since another rank has failed.", file=sys.stderr)
            _exit_now(1)

    def _have_all_finished(self) -> bool:
        # The flags go through the first rank rather than around a ring, so that a failure reaches any rank in two hops.
        flag = torch.tensor([self._has_finished.is_set()], dtype=torch.uint8)
        if dist.get_rank() == 0:
            flags = [torch.empty_like(flag) for _ in range(dist.get_world_size())]
            dist.gather(flag, flags, 0, self._group)
            all_finished = torch.cat(flags).amin(dim=0, keepdim=True)
            dist.scatter(flag, [all_finished] * len(flags), 0, self._group)
        else:
            dist.gather(flag, None, 0, self._group)
            dist.scatter(flag, None, 0, self._group)
        return bool(flag)


def _status_of(error: BaseException) -> int:
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return error.code
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT
    return 2 if isinstance(error, UserError) else 1


def _exit_now(status: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):  # it may go to a disk that is full
            stream.flush()
    os._exit(status)
