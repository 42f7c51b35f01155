"""The highest memory of a run at several batch sizes, with one sub-batch size.

python scripts/benchmarks/embed_memory.py [--batch-sizes 64 1024] OVERRIDES...
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile

SETTINGS = ["+data=embed_same_task", "data/split=none", "data.sampler.drop_last=true", "trainer.max_steps=2"]


def peak_megabytes(batch_size: int, overrides: list[str]) -> int:
    with tempfile.TemporaryDirectory() as folder:
        own = [f"data.sampler.batch_size={batch_size}", f"output_dir={folder}", "data.collator.sub_batch_size=32"]
        command = [sys.executable, "-m", "ldata.train", *SETTINGS, *own, *overrides]
        process = subprocess.Popen(command, stdout=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The run at batch size {batch_size} failed.")
    return usage.ru_maxrss // 1000


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[64, 1024])
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_intermixed_args()
    peaks = {size: peak_megabytes(size, arguments.overrides) for size in arguments.batch_sizes}
    print(json.dumps({"peak_mb": peaks, "ratio": round(peaks[max(peaks)] / peaks[min(peaks)], 3)}))
