"""Times the reading of a file's rows, repeated to several sizes in each container. Each read has a process of its own.

python scripts/benchmarks/reading.py FILE.jsonl [--megabytes 100 1000] [--forms jsonl json csv jsonl.gz]
"""

import argparse
import csv
import gzip
import json
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from pathlib import Path
from typing import Any

from ldata.sources.columns import ColumnMap
from ldata.sources.source import Source


def write(rows: list[dict[str, Any]], path: Path, size: int) -> tuple[int, int]:
    """The rows and the bytes of text that were written."""
    with gzip.open(path, "wt", 1, newline="") if path.suffix == ".gz" else path.open("w", newline="") as file:
        table = csv.DictWriter(file, list(rows[0]))
        if path.suffix == ".csv":
            table.writeheader()
        for count, row in enumerate(cycle(rows), 1):
            if path.suffix == ".csv":
                table.writerow(row)
            else:
                opening = ("," if count > 1 else "[") * (path.suffix == ".json")
                file.write(f"{opening}{json.dumps(row, ensure_ascii=False)}\n")
            if not count % 100 and file.buffer.tell() >= size:
                file.write("]" * (path.suffix == ".json"))
                return count, file.buffer.tell()
    raise ValueError("the file has no rows")


def read(path: Path) -> tuple[int, float, int]:
    """Rows, CPU seconds, and the most megabytes of memory. It includes hashing each part, and mapping columns."""
    start = time.process_time()
    [item] = Source(path).scan(known=["text"]).inputs
    count = sum(isinstance(row, dict) for _, row in item.all_rows(ColumnMap({}, ["text"])))
    seconds = time.process_time() - start
    return count, seconds, int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--forms", nargs="+", default=["jsonl", "json", "csv", "jsonl.gz"])
    arguments = parser.parse_args()
    rows = [row for item in Source(arguments.file).scan().inputs for _, row in item.all_rows()]
    for form in arguments.forms:
        for megabytes in arguments.megabytes:
            with tempfile.TemporaryDirectory() as folder:
                written, size = write(rows, path := Path(folder, f"rows.{form}"), megabytes * 10**6)
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    count, seconds, memory = process.submit(read, path).result()
            assert count == written
            figures = {
                "row_bytes": size // count,
                "seconds": round(seconds, 2),
                "mb_per_s": round(size / seconds / 1e6),
            }
            print(json.dumps({"form": form, "megabytes": megabytes, **figures, "peak_mb": memory}), flush=True)


if __name__ == "__main__":
    main()
