"""The original batch builders, which are not part of this repository."""

import shlex

from timing import time_baseline

from peers.job import Figures, Job


def batches(job: Job, command: str, kind: str) -> Figures:
    return {"time": time_baseline(f"{command} {kind} {shlex.quote(str(job.source))}")}
