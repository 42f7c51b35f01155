"""Where this process stands in a job that torchrun or SLURM's srun has started."""

import math
import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Launch:
    """A process's rank, the number of ranks in its job, and the number on its node.

    The default is a process that is alone, or that starts the other ranks itself.
    """

    rank: int = 0
    world_size: int = 1
    local_world_size: int = 1

    @staticmethod
    def detect() -> "Launch":
        """Returns the launch that the environment variables describe."""
        env = os.environ
        if "TORCHELASTIC_RUN_ID" in env:
            return Launch(int(env["RANK"]), int(env["WORLD_SIZE"]), int(env["LOCAL_WORLD_SIZE"]))
        # Only srun sets the step's variables. Lightning takes a job with one of these names for a shell.
        if "SLURM_STEP_NUM_TASKS" in env and env.get("SLURM_JOB_NAME") not in ("bash", "interactive"):
            tasks = int(env["SLURM_STEP_NUM_TASKS"])
            nodes = int(env["SLURM_STEP_NUM_NODES"])
            return Launch(int(env["SLURM_PROCID"]), tasks, math.ceil(tasks / nodes))
        return Launch()

    @staticmethod
    def detect_with_arrays() -> "Launch":
        """Returns the same, but takes the jobs of a SLURM array for ranks too. They can share work, and not a model."""
        launch, env = Launch.detect(), os.environ
        if "SLURM_ARRAY_TASK_ID" not in env:
            return launch
        jobs = int(env["SLURM_ARRAY_TASK_COUNT"])
        job = (int(env["SLURM_ARRAY_TASK_ID"]) - int(env["SLURM_ARRAY_TASK_MIN"])) // int(env["SLURM_ARRAY_TASK_STEP"])
        return Launch(job % jobs * launch.world_size + launch.rank, jobs * launch.world_size, launch.local_world_size)
