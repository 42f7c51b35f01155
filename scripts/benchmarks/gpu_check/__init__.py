"""The parts of `scripts/gpu_check`. Its timed runs are those of the benchmark in `peers`."""
