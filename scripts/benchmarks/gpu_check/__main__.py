"""Checks that ldata computes the right thing on this machine's GPUs, and measures how fast.

It needs no network and no data: models have real shapes and random weights, and tokenizers and rows are made on the
spot. Parts are independent, and each result is printed and written as it comes. The exit status is 1 if a check of
ldata fails. The full run needs an 80 GB card, and 25 GB in the folder for temporary files.
"""

import argparse
import json
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from peers.worker import Failure

from gpu_check import tables
from gpu_check.catalogue import PARTS, WORKLOADS
from gpu_check.running import Result, Runner


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/gpu_check",
        description=__doc__,
        epilog="parts, in the order in which they run:\n" + "\n".join(f"  {n:<10} {t}" for n, t in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="default: %(default)s")
    parser.add_argument("--quick", action="store_true", help="tiny models, two parts at a time; speeds mean little")
    parser.add_argument("--only", action="extend", nargs="+", choices=PARTS, metavar="PART", help="default: all")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every result here too")
    arguments = parser.parse_args()
    if arguments.device == "cpu" and not arguments.quick:
        parser.error("models of real shapes would take days on a CPU. Add --quick.")
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        parser.error(f"--json {arguments.json} must name a file in a folder that exists.")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    parts = [part for part in PARTS if not arguments.only or part in arguments.only]
    with ExitStack() as stack:
        runners = {}
        for lane in _lanes(parts, arguments.quick):
            work = stack.enter_context(tempfile.TemporaryDirectory(prefix="ldata-gpu-check-"))
            runners[lane] = stack.enter_context(closing(Runner(Path(work), arguments.device, arguments.quick)))
        pool = stack.enter_context(ThreadPoolExecutor())
        try:
            machine, *_ = pool.map(Runner.describe_machine, runners.values())
        except Failure as failure:
            print(f"error: {failure}", file=sys.stderr)
            return 2
        record = Record(machine, arguments.quick, arguments.json)

        def run(lane: tuple[str, ...]) -> None:
            for part in lane:
                for result in runners[lane].run(part):
                    record.add(result)

        list(pool.map(run, runners))
    print(tables.report(record.results, machine))
    return 1 if tables.failures(record.results) else 0


def _lanes(parts: list[str], quick: bool) -> list[tuple[str, ...]]:
    """Returns the groups of parts that run side by side. Speeds that count need the machine to themselves."""
    if not quick:
        return [tuple(parts)]
    with_peers = [name for name, each in WORKLOADS.items() if any(side.library != "ldata" for side in each.sides)]
    lanes = [part for part in parts if part in with_peers], [part for part in parts if part not in with_peers]
    return [tuple(lane) for lane in lanes if lane]


class Record:
    """Prints and writes each result as it comes."""

    def __init__(self, machine: dict[str, Any], quick: bool, file: Path | None) -> None:
        self.results: list[Result] = []
        self._content, self._file = {"machine": machine, "quick": quick, "results": self.results}, file
        self._lock = threading.Lock()
        print(tables.machine_line(machine), flush=True)

    def add(self, result: Result) -> None:
        with self._lock:
            self.results.append(result)
            self.results.sort(key=lambda each: list(PARTS).index(each["part"]))
            print(tables.result_line(result), flush=True)
            if self._file:
                self._file.write_text(json.dumps(self._content, indent=2) + "\n")


if __name__ == "__main__":
    sys.exit(main())
