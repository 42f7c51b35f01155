"""Optimisers with warm-up and a schedule."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from ldata.errors import UserError, check_choice, check_number

_SCHEDULES = {"linear": "linear", "cosine": "cosine", "constant": "constant_with_warmup"}


@dataclass(frozen=True)
class Optimizer(ABC):
    """
    Args:
        warmup: Steps over which the rate rises from 0; below 1, that share of all steps.
        schedule: After warm-up the rate stays "constant", or falls to 0 on a "linear" or "cosine" path.
        weight_decay: Not applied to biases and normalisation weights.
    """

    warmup: float = 0.1
    schedule: str = "linear"
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        check_number("optimizer.warmup", self.warmup)
        check_number("optimizer.weight_decay", self.weight_decay)
        check_choice("optimizer.schedule", self.schedule, _SCHEDULES)

    def build(self, model: torch.nn.Module, lr: float, steps: float) -> tuple[torch.optim.Optimizer, LambdaLR]:
        from transformers import get_scheduler

        if steps < 0 or steps == float("inf"):
            if self.schedule != "constant" or 0 < self.warmup < 1:
                raise UserError(
                    "The learning rate schedule needs the length of the run. Set trainer.max_epochs or "
                    "trainer.max_steps, or optimizer.schedule=constant with optimizer.warmup in steps."
                )
            steps = 0
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups = [
            {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": self.weight_decay},
            {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0},
        ]
        optimizer = self._make(groups, lr)
        warmup = int(self.warmup * steps if self.warmup < 1 else self.warmup)
        return optimizer, get_scheduler(_SCHEDULES[self.schedule], optimizer, warmup, int(steps))

    @abstractmethod
    def _make(self, groups: list[dict[str, Any]], lr: float) -> torch.optim.Optimizer: ...


@dataclass(frozen=True)
class AdamW(Optimizer):
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        for option in ("beta1", "beta2", "eps"):
            check_number(f"optimizer.{option}", getattr(self, option), 0, 0.999999)

    def _make(self, groups: list[dict[str, Any]], lr: float) -> torch.optim.Optimizer:
        return torch.optim.AdamW(groups, lr=lr, betas=(float(self.beta1), float(self.beta2)), eps=self.eps)


@dataclass(frozen=True)
class SGD(Optimizer):
    momentum: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("optimizer.momentum", self.momentum, 0, 1)

    def _make(self, groups: list[dict[str, Any]], lr: float) -> torch.optim.Optimizer:
        return torch.optim.SGD(groups, lr=lr, momentum=self.momentum)
