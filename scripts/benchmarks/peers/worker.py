"""Takes each measurement in a new process, forked from one that has done nothing but import the side's library.

Importing takes longer than most measurements do, and this way it happens once. `Worker` is the caller's end.
"""

import importlib
import os
import pickle
import subprocess
import sys
import traceback
from importlib.metadata import version
from pathlib import Path
from typing import Any

from peers.job import CORES

ENVIRONMENT = {
    "OMP_NUM_THREADS": str(CORES),
    "CUDA_VISIBLE_DEVICES": "",
    # These would go online within a measurement.
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
}


class Worker:
    def __init__(self, python: Path, log: Path) -> None:
        self._log = log
        search_path = [str(Path(__file__).resolve().parents[1]), os.environ.get("PYTHONPATH")]
        paths = {"PYTHONPATH": os.pathsep.join(filter(None, search_path)), "TMPDIR": str(log.parent)}
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                [python, "-m", "peers.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env=os.environ | ENVIRONMENT | paths,
            )

    def close(self) -> None:
        self._process.communicate()

    def call(self, function: str, argument: object, **options: Any) -> Any:
        """`function` is a dotted name within `peers`."""
        pickle.dump((function, argument, options), self._process.stdin)
        self._process.stdin.flush()
        try:
            return pickle.load(self._process.stdout)
        except EOFError:
            sys.exit(f"{self._log.read_text(errors='replace')[-4000:]}\n{function} failed.")


def versions(packages: list[str]) -> dict[str, str]:
    return {package: version(package) for package in packages}


def find(function: str) -> Any:
    module, _, name = function.rpartition(".")
    return getattr(importlib.import_module(f"peers.{module}"), name)


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what the libraries print goes to the log
    while sys.stdin.buffer.peek():
        name, argument, options = pickle.load(sys.stdin.buffer)
        function = find(name)
        if child := os.fork():
            if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
                sys.exit(f"The process ended with status {status}.")
            continue
        try:
            pickle.dump(function(argument, **options), answers)
            answers.flush()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)


if __name__ == "__main__":
    _serve()
