"""What every objective shares, and the runner."""
