"""The schedules of the learning rate that have a memory, or a past that a resumed run must not change."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ldata.common.errors import UserError

_PLATEAU_THRESHOLD = 1e-4  # the share by which a loss must fall to count as better


@dataclass
class Plateau:
    """Gives the factor on the learning rate at a step, for the schedule "plateau".

    `LambdaLR` keeps its fields in checkpoints.

    Attributes:
        warmup: The steps over which the rate rises from 0.
        lowest: The factor does not fall below this.
        best: The lowest validation loss so far.
        waited: The validations since the loss last improved or the factor last fell.
    """

    warmup: int
    lowest: float
    factor: float = 1.0
    best: float = math.inf
    waited: int = 0

    def __call__(self, step: int) -> float:
        warmed_up = step / self.warmup if step < self.warmup else 1
        return self.factor * warmed_up

    def observe(self, loss: float, patience: int) -> None:
        """Takes note of a validation loss, and lowers the factor tenfold once `patience` is used up."""
        self.waited += 1
        if loss < self.best * (1 - _PLATEAU_THRESHOLD):
            self.best = loss
            self.waited = 0
        elif self.waited > patience:
            lowered = max(self.factor / 10, self.lowest)
            self.factor = min(lowered, self.factor)  # a `min_lr` above the rate must not raise it
            self.waited = 0


class WarmStableDecay(NamedTuple):
    """The steps at which the schedule "wsd" turns. Between the first two, the rate stays at its peak."""

    stable_from: int
    cool_from: int
    end: int

    @staticmethod
    def of(warmup: float, cooldown: float, steps: int) -> "WarmStableDecay":
        turns = WarmStableDecay(as_steps(warmup, steps), steps - as_steps(cooldown, steps), steps)
        if turns.cool_from < turns.stable_from and cooldown:
            raise UserError(f"optimizer.warmup and optimizer.cooldown overlap in a run of {steps} steps. Shorten one.")
        return turns

    def factor(self, step: int, lowest: float = 0.0) -> float:
        """Returns the factor on the learning rate, which falls linearly to `lowest`."""
        if step < self.stable_from:
            return step / self.stable_from
        if step <= self.cool_from or self.cool_from == self.end:
            return 1.0
        return lowest + (1 - lowest) * max(self.end - step, 0) / (self.end - self.cool_from)

    def check_has_past_of(self, earlier: "WarmStableDecay", steps_done: int) -> None:
        """Refuses to go on from a checkpoint whose steps had other rates than this schedule gives them."""
        if self.stable_from != earlier.stable_from:
            raise UserError(
                f"The checkpoint's warm-up took {earlier.stable_from} steps, and as a share of the new length it would "
                f"take {self.stable_from}. Set optimizer.warmup={earlier.stable_from}."
            )
        last_step = steps_done - 1
        is_warming_up = last_step < self.stable_from
        is_at_peak_in_both = self.factor(last_step) == earlier.factor(last_step) == 1
        if self == earlier or is_warming_up or is_at_peak_in_both:
            return
        if earlier.factor(last_step) < 1:
            raise UserError(
                f"The checkpoint has been cooling down since step {earlier.cool_from}, to end at {earlier.end}. Keep "
                "that, or resume from an earlier checkpoint, such as one of callbacks.checkpoint.keep_every."
            )
        length = self.end - self.cool_from
        raise UserError(
            f"This cool-down would start at step {self.cool_from}, and the checkpoint has done {steps_done} at the "
            f"full rate. Set trainer.max_steps={steps_done + length} or more, with optimizer.cooldown={length}."
        )


def as_steps(setting: float, steps: float) -> int:
    """Returns the steps of a setting that below 1 is a share of all steps."""
    return int(setting * steps if setting < 1 else setting)
