"""Checks that ldata computes the right thing on this machine's GPUs, and measures how fast.

It needs no network and no data: models have real shapes and random weights, and tokenizers and rows are made on the
spot. Parts are independent, and each result is printed and written as it comes. The exit status is 1 if a check of
ldata fails. The full run needs an 80 GB card, and 25 GB in the folder for temporary files.
"""

import argparse
import json
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from peers.worker import Failure

from gpu_check import tables
from gpu_check.catalogue import PARTS
from gpu_check.running import Runner


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/gpu_check",
        description=__doc__,
        epilog="parts, in the order in which they run:\n" + "\n".join(f"  {n:<10} {t}" for n, t in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="default: %(default)s")
    parser.add_argument("--quick", action="store_true", help="tiny models and no compiling; the speeds mean little")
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
    with (
        tempfile.TemporaryDirectory(prefix="ldata-gpu-check-") as work,
        closing(Runner(Path(work), arguments.device, arguments.quick)) as runner,
    ):
        try:
            machine = runner.describe_machine()
        except Failure as failure:
            print(f"error: {failure}", file=sys.stderr)
            return 2
        print(tables.machine_line(machine), flush=True)
        record = {"machine": machine, "quick": arguments.quick, "results": []}
        for part in PARTS:
            if arguments.only and part not in arguments.only:
                continue
            for result in runner.run(part):
                record["results"].append(result)
                print(tables.result_line(result), flush=True)
                if arguments.json:
                    arguments.json.write_text(json.dumps(record, indent=2) + "\n")
    print(tables.report(record["results"], machine))
    return 1 if tables.failures(record["results"]) else 0


if __name__ == "__main__":
    sys.exit(main())
