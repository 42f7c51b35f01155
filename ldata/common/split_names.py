"""The three splits. Arrays hold a row's split as its index into `SPLITS`."""

SPLITS = ("train", "validation", "test")
"""The names "train", "validation" and "test"."""
HELD_OUT_SPLITS = ("validation", "test")
"""The names of the splits that are not trained on."""
TRAIN, VALIDATION, TEST = range(3)
"""A split's index in `SPLITS`."""
UNPUBLISHED = -1
"""Stands in place of a split's index for a row that the source puts in none."""
