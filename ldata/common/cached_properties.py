"""Resets the cached properties of an object after a change to what they were computed from."""

from functools import cached_property


def forget_cached_properties(instance: object) -> None:
    """Removes the value of each `cached_property`, so that its next use computes it again."""
    for name in list(vars(instance)):
        if isinstance(getattr(type(instance), name, None), cached_property):
            del vars(instance)[name]
