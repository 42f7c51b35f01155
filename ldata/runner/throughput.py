"""Logs how fast a run goes, and where it loses time."""

import time
from typing import Any

import numpy as np
from pytorch_lightning import Callback, Trainer

from ldata.common import ranks
from ldata.common.hooks import hooks_of


class Throughput(Callback):
    """Logs the tokens a second, the share of padding, and the share of the time that is spent waiting for data.

    Each figure covers the steps since the last log, without validation. They go straight to the loggers, and so stay
    out of `metrics.json`, which is reproducible.
    """

    def __init__(self) -> None:
        self._seconds_validating = 0.0
        # Each is a reading of `_counters`.
        self._at_start = self._at_last_log = self._latest = np.zeros(4)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._at_start = self._at_last_log = self._latest = self._counters(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._seconds_validating -= time.perf_counter()  # the time of its end is added, which leaves the duration

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._seconds_validating += time.perf_counter()

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self._latest = self._counters(trainer)
        if trainer.loggers and trainer.log_every_n_steps and trainer.global_step % trainer.log_every_n_steps == 0:
            figures = _figures(self._latest - self._at_last_log)
            self._at_last_log = self._latest
            for logger in trainer.loggers:
                logger.log_metrics(figures, trainer.global_step - 1)

    def summary(self) -> str:
        """Returns a line with the figures over all steps of this process, or "" without any. Every rank must ask."""
        speed, padding, waiting = _figures(self._latest - self._at_start).values()
        if not speed:
            return ""
        return f"{speed:,.0f} tokens a second, {padding:.1%} padding, {waiting:.1%} of the time waiting for data\n"

    def _counters(self, trainer: Trainer) -> np.ndarray:
        """Returns this rank's real tokens, computed tokens, seconds waited, and a clock that validation stops."""
        objective: Any = trainer.lightning_module
        tokens = hooks_of(objective).backbone().tokens
        waited = getattr(trainer.train_dataloader, "seconds_waited", 0.0)
        return np.array([tokens.real, tokens.computed, waited, time.perf_counter() - self._seconds_validating])


def _figures(increase: np.ndarray) -> dict[str, float]:
    """Returns the figures over all ranks, given how far this rank's counters have risen."""
    real, computed, waited, seconds = ranks.of_all(increase).T  # [ranks] each
    elapsed = max(seconds.max(), 1e-9)
    return {
        "train/tokens_per_second": real.sum() / elapsed,
        "train/padding_share": 1 - real.sum() / max(computed.sum(), 1),
        "train/data_wait_share": waited.max() / elapsed,
    }
