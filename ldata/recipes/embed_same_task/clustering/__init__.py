"""Batches of similar rows, whose positives are hard negatives for one another."""
