"""The three splits. Arrays hold a row's split as its index into `SPLITS`."""

SPLITS = ("train", "validation", "test")
HELD_OUT_SPLITS = ("validation", "test")
TRAIN, VALIDATION, TEST = range(3)
UNPUBLISHED = -1  # the source puts the row in no split
