"""Runs jobs in several processes, with their progress, and with no process outliving the run."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from itertools import islice
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar

from ldata.common.errors import UserError, first_line
from ldata.sources.inputs import Advance

Job = TypeVar("Job")
Result = TypeVar("Result")

_MOST_BY_DEFAULT = 16  # a container may see far more cores than it has memory for
_JOBS_AHEAD = 4  # for each process, so that one slow job does not idle the others
_REPORTED_BYTES = 1 << 16


def count(requested: int | None, expected_jobs: int, local_ranks: int) -> int:
    """Returns how many processes to use.

    Unless a number is requested, that is one for each of this rank's cores, provided that they can be forked, which
    costs nothing, and that there are enough jobs.
    """
    if multiprocessing.current_process().daemon:  # may have no children
        return 1
    if requested is not None:
        return requested
    if not hasattr(os, "sched_getaffinity") or not _are_forked():
        return 1
    cores_per_rank = max(len(os.sched_getaffinity(0)) // local_ranks, 1)
    return min(cores_per_rank, _MOST_BY_DEFAULT, expected_jobs)


def check_can_be_sent(value: object, way_without_processes: str) -> None:
    """Raises `UserError` if new processes are not forked, and could not unpickle the value.

    Such a process would die while it starts, and leave its parent without the cause, or waiting for it forever.
    """
    if _are_forked():
        return
    try:
        with Path(os.devnull).open("wb") as nowhere:
            _TrialPickler(nowhere).dump(value)
    except RuntimeError:  # from multiprocessing's own locks and queues, which pickle only while a process starts
        return
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UserError(
            f"New processes are spawned here, and cannot get the data module ({first_line(error)}). Define its classes "
            f"and functions at the top of a file that you import, or set {way_without_processes}."
        ) from error


def _are_forked() -> bool:
    default_method = multiprocessing.get_all_start_methods()[0]
    return (multiprocessing.get_start_method(allow_none=True) or default_method) == "fork"


class _TrialPickler(pickle.Pickler):
    """Also refuses the classes and functions of a main module that has no file, which no other process can import."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType) and value.__module__ == "__main__":
            main_file = getattr(sys.modules["__main__"], "__file__", None)
            if main_file is None or not Path(main_file).exists():
                raise pickle.PicklingError(f"{value.__qualname__} is defined in a notebook or at a prompt")
        return NotImplemented


def in_order(
    work: Callable[[Job, Advance], Result], jobs: Iterable[Job], processes: int, advance: Advance
) -> Generator[tuple[Job, Result], None, None]:
    """Yields each job with the result of `work` on it, in the jobs' order, and reports progress to `advance`.

    Errors come in that order too, so the first fault of the data is the one named.
    """
    if processes == 1:
        for job in jobs:
            yield job, work(job, advance)
        return
    check_can_be_sent(work, "data.num_proc=1")
    progress = multiprocessing.Value("q", 0)  # the bytes that all workers have read
    stop = multiprocessing.RawValue("b", False)
    has_started = multiprocessing.RawValue("b", False)
    waiting = iter(jobs)
    reported = 0
    running: deque[tuple[Job, Future[Result]]] = deque()
    with ProcessPoolExecutor(
        processes, initializer=_Worker.start, initargs=(has_started, work, progress, stop)
    ) as pool:
        try:
            while True:
                for job in islice(waiting, processes * _JOBS_AHEAD - len(running)):
                    running.append((job, pool.submit(_Worker.run, job)))
                if not running:
                    return
                _, oldest_future = running[0]
                finished = wait([oldest_future], timeout=0.2).done
                total = progress.get_obj().value  # without the lock, which a killed process may hold
                advance(total - reported)
                reported = total
                if finished:
                    job, future = running.popleft()
                    yield job, future.result()
        except BrokenProcessPool as error:
            if not has_started.value and not _are_forked():
                raise UserError(
                    "The processes that prepare data could not start; their own error is above. They are spawned here, "
                    "and import your script anew. Define its classes at the top, and do its work under `if __name__ == "
                    '"__main__":`, or set data.num_proc=1.'
                ) from error
            raise UserError(
                "A process that prepares data was killed, perhaps for want of memory. Run again with a lower "
                "data.num_proc; what is finished is kept."
            ) from error
        finally:
            stop.value = True
            pool.shutdown(cancel_futures=True)


class _Worker:
    """The state of one process of the pool, which finds it in `current`."""

    current: "_Worker"

    def __init__(self, work: Callable[[Any, Advance], Any], progress: Any, stop: Any) -> None:
        self.work = work
        self._progress = progress
        self._stop = stop
        self._unreported = 0

    @classmethod
    def start(cls, has_started: Any, *arguments: Any) -> None:
        """Sets up a new process."""
        has_started.value = True
        cls.current = cls(*arguments)
        gc.freeze()  # a full collection would walk, and so copy, all that the parent has imported
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the parent's threads do not survive a fork
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops us
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a Trainer's handler would only take note of it
        threading.Thread(target=_exit_with_parent, daemon=True).start()

    @classmethod
    def run(cls, job: Any) -> Any:
        """Returns the result of one job."""
        try:
            result = cls.current.work(job, cls.current.advance)
        except Exception as error:
            try:
                pickle.loads(pickle.dumps(error))
            except Exception:  # on its way to the parent, it would break the pool as a killed process does
                raise RuntimeError("".join(traceback.format_exception_only(error))) from error
            raise
        cls.current.report()
        return result

    def advance(self, count: int) -> None:
        """Counts bytes that were read, and reports them once there are enough."""
        self._unreported += count
        if self._unreported >= _REPORTED_BYTES:
            self.report()

    def report(self) -> None:
        """Adds to the shared progress. Raises `InterruptedError` if the parent has asked the workers to stop."""
        if self._stop.value:
            raise InterruptedError
        with self._progress.get_lock():
            self._progress.value += self._unreported
        self._unreported = 0


def _exit_with_parent() -> None:
    """Ends this process when its parent ends. An orphan would wait for jobs forever, or hold the lock of its part."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
