"""Where this process stands in a job that torchrun or SLURM's srun has started."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Launch:
    """By default, a process that is alone, or that starts the other ranks itself."""

    rank: int = 0
    world_size: int = 1
    local_world_size: int = 1

    @staticmethod
    def detect() -> "Launch":
        given = os.environ
        if "TORCHELASTIC_RUN_ID" in given:
            return Launch(int(given["RANK"]), int(given["WORLD_SIZE"]), int(given["LOCAL_WORLD_SIZE"]))
        # Only srun sets the step's variables. Lightning takes a job with one of these names for a shell.
        if "SLURM_STEP_NUM_TASKS" in given and given.get("SLURM_JOB_NAME") not in ("bash", "interactive"):
            tasks, nodes = int(given["SLURM_STEP_NUM_TASKS"]), int(given["SLURM_STEP_NUM_NODES"])
            return Launch(int(given["SLURM_PROCID"]), tasks, -(-tasks // nodes))
        return Launch()
