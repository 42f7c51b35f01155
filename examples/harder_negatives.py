"""Negatives that get harder: +data=embed_same_task data.collator._target_=harder_negatives.HarderNegatives"""

from dataclasses import dataclass

import numpy as np

import ldata


@dataclass(frozen=True)
class HarderNegatives(ldata.InContextCollator):
    """A row lists its hardest negatives first, as ldata.mine does. The draw narrows from all of them to those."""

    ramp_steps: int = 1000

    @ldata.hook
    def draw_negatives(self, rows, rng, count):
        progress = min(rows.global_step / self.ramp_steps, 1)  # 0 in evaluation, which thus never changes
        available = np.maximum(rows["negatives"], 1)
        window = np.maximum(np.round(available * (1 - progress)).astype(int), count)
        return rng.sample("negatives", window, count) % available[:, None]  # a short list is repeated
