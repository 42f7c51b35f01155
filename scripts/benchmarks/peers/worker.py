"""Takes each measurement in a new process, forked from one that has done nothing but import the side's library.

Importing takes longer than most measurements do, and this way it happens once. `Worker` is the caller's end.
"""

import importlib
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from peers.job import CORES

ENVIRONMENT = {
    "OMP_NUM_THREADS": str(CORES),
    # These would go online within a measurement.
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
}
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


class Failure(Exception):
    """A call has failed. The worker can take the next one."""


class Worker:
    def __init__(self, log: Path, environment: Mapping[str, str], python: str | Path = sys.executable) -> None:
        self._log = log
        search_path = [str(Path(__file__).resolve().parents[1]), os.environ.get("PYTHONPATH")]
        paths = {"PYTHONPATH": os.pathsep.join(filter(None, search_path)), "TMPDIR": str(log.parent)}
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                [python, "-m", "peers.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env=os.environ | ENVIRONMENT | paths | dict(environment),
            )

    def close(self) -> None:
        self._process.communicate()

    def call(self, function: str, argument: object, **options: Any) -> Any:
        """Calls the function of that dotted name. Raises `Failure` with the end of what a failed call has printed."""
        start = self._log.stat().st_size
        try:
            pickle.dump((function, argument, options), self._process.stdin)
            self._process.stdin.flush()
            has_succeeded, result = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            has_succeeded, result = False, f"The worker that runs {function} has ended."
        if not has_succeeded:
            printed = self._log.read_bytes()[start:].decode(errors="replace")
            raise Failure(f"{printed[-4000:]}{result}".strip())
        return result


def versions(packages: list[str]) -> dict[str, str]:
    return {package: version(package) for package in packages}


def find(function: str) -> Any:
    module, _, name = function.rpartition(".")
    return getattr(importlib.import_module(module), name)


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what the libraries print goes to the log
    while sys.stdin.buffer.peek():
        name, argument, options = pickle.load(sys.stdin.buffer)
        try:
            answer = _in_new_process(partial(find(name), argument, **options))
        except Exception:  # the library does not import
            answer = False, traceback.format_exc()
        pickle.dump(answer, answers)
        answers.flush()


def _in_new_process(function: Callable[[], Any]) -> tuple[bool, Any]:
    """Returns whether the function has succeeded, and its result or what went wrong."""
    with tempfile.TemporaryFile() as file:
        if child := os.fork():
            if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
                return False, f"The process ended with status {status}."
            file.seek(0)
            return pickle.load(file)
        try:
            try:
                answer = True, function()
            except SystemExit as stop:
                answer = False, str(stop)
            except BaseException:
                answer = False, traceback.format_exc()
            for process in multiprocessing.active_children():  # loader workers, which would keep the device's memory
                process.kill()
            file.write(pickle.dumps(answer))
            file.flush()
            os._exit(0)
        finally:
            os._exit(1)


if __name__ == "__main__":
    _serve()
