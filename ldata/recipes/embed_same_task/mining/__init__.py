"""Adds hard negatives and teacher scores to rows, for `python -m ldata.mine`."""

from ldata.recipes.embed_same_task.mining.miner import Miner
from ldata.recipes.embed_same_task.mining.options import Mining

__all__ = ["Miner", "Mining"]
