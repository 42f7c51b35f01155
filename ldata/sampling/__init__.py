"""From (seed, epoch, step) to a global batch of row ids, and from there to each rank."""
