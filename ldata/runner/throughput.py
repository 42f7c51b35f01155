"""Logs how fast a run goes, and where it loses time."""

import time
from typing import Any

import numpy as np
from pytorch_lightning import Callback, Trainer

from ldata.common import ranks
from ldata.common.hooks import hooks_of


class Throughput(Callback):
    """Over the steps since the last log, without validation. It leaves out `metrics.json`, which is reproducible."""

    def __init__(self) -> None:
        self._validating = 0.0
        self._first = self._logged = self._latest = np.zeros(4)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._first = self._logged = self._latest = self._counters(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._validating -= time.perf_counter()

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._validating += time.perf_counter()

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self._latest = self._counters(trainer)
        if trainer.loggers and trainer.log_every_n_steps and trainer.global_step % trainer.log_every_n_steps == 0:
            figures, self._logged = _figures(self._latest - self._logged), self._latest
            for logger in trainer.loggers:
                logger.log_metrics(figures, trainer.global_step - 1)

    def summary(self) -> str:
        """Of all steps of this process. Every rank must ask."""
        speed, padding, waiting = _figures(self._latest - self._first).values()
        line = f"{speed:,.0f} tokens a second, {padding:.1%} padding, {waiting:.1%} of the time waiting for data\n"
        return line if speed else ""

    def _counters(self, trainer: Trainer) -> np.ndarray:
        objective: Any = trainer.lightning_module
        tokens = hooks_of(objective).backbone().tokens
        waited = getattr(trainer.train_dataloader, "seconds_waited", 0.0)
        return np.array([tokens.real, tokens.computed, waited, time.perf_counter() - self._validating])


def _figures(counted: np.ndarray) -> dict[str, float]:
    real, computed, waited, seconds = ranks.of_all(counted).T
    return {
        "train/tokens_per_second": real.sum() / max(seconds.max(), 1e-9),
        "train/padding_share": 1 - real.sum() / max(computed.sum(), 1),
        "train/data_wait_share": waited.max() / max(seconds.max(), 1e-9),
    }
