"""Describes optimisers, each with a warm-up and a schedule for its learning rate."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch.optim.lr_scheduler import LambdaLR

from ldata.common.errors import UserError, check_choice, check_int, check_number, first_line
from ldata.common.hooks import hook, hooks_of
from ldata.common.resume import MAY_CHANGE
from ldata.objectives.schedules import Plateau, WarmStableDecay, as_steps

_SCHEDULES = ("linear", "cosine", "constant", "wsd", "plateau")
_SCHEDULES_OF_OPTION = {"patience": ["plateau"], "min_lr": ["plateau", "cosine", "wsd"], "cooldown": ["wsd"]}


@dataclass(frozen=True)
class Optimizer(ABC):
    """The settings of an optimiser and of its learning rate schedule. A subclass implements `make_optimizer`.

    Args:
        warmup: Steps over which the rate rises from 0; below 1, that share of all steps.
        schedule: After warm-up the rate stays "constant", or falls to 0 on a "linear" or "cosine" path. On "wsd" it
            stays until the `cooldown`. On "plateau" it falls tenfold whenever the validation loss has stopped
            improving.
        weight_decay: Not applied to biases and normalisation weights.
        patience: For "plateau", the validations without a better loss that are put up with.
        min_lr: For "cosine", "wsd" and "plateau", the lowest rate.
        cooldown: For "wsd", the last steps, over which the rate falls linearly; below 1, that share of all steps. A
            resumed run may change it and the run's length, as long as the steps so far keep their rates.
    """

    warmup: float = 0.1
    schedule: str = "linear"
    weight_decay: float = 0.0
    patience: int = field(default=10, kw_only=True)
    min_lr: float = field(default=0.0, kw_only=True)
    cooldown: float = field(default=0.0, kw_only=True, metadata=MAY_CHANGE)

    def __post_init__(self) -> None:
        check_number("optimizer.warmup", self.warmup)
        check_number("optimizer.weight_decay", self.weight_decay)
        check_choice("optimizer.schedule", self.schedule, _SCHEDULES)
        check_int("optimizer.patience", self.patience, 0)
        check_number("optimizer.min_lr", self.min_lr)
        check_number("optimizer.cooldown", self.cooldown)
        for option, schedules in _SCHEDULES_OF_OPTION.items():
            if getattr(self, option) != getattr(Optimizer, option) and self.schedule not in schedules:
                raise UserError(f"optimizer.{option} needs optimizer.schedule={' or '.join(schedules)}. Set that too.")

    def build(self, model: torch.nn.Module, lr: float, steps: float) -> tuple[torch.optim.Optimizer, LambdaLR]:
        """Returns torch's optimiser for the model's trainable weights, and its scheduler.

        Args:
            lr: The learning rate at the end of the warm-up.
            steps: The length of the run, which is negative or infinite if it is not known.
        """
        from transformers import get_scheduler

        if steps < 0 or steps == float("inf"):
            if self.schedule not in ("constant", "plateau") or 0 < self.warmup < 1:
                raise UserError(
                    "The learning rate schedule needs the length of the run. Set trainer.max_epochs or "
                    "trainer.max_steps, or optimizer.schedule=constant with optimizer.warmup in steps."
                )
            steps = 0
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        matrices = [parameter for parameter in trained if parameter.ndim > 1]
        biases_and_norms = [parameter for parameter in trained if parameter.ndim <= 1]
        groups = [
            {"params": matrices, "weight_decay": self.weight_decay},
            {"params": biases_and_norms, "weight_decay": 0.0},
        ]
        optimizer = hooks_of(self).make_optimizer(groups, lr)
        warmup_steps = as_steps(self.warmup, steps)
        lowest_factor = self.min_lr / lr if lr else 0
        if self.schedule == "plateau":
            return optimizer, LambdaLR(optimizer, Plateau(warmup_steps, lowest_factor))
        if lowest_factor > 1:
            raise UserError(f"optimizer.min_lr={self.min_lr} is above model.lr={lr}. Lower it.")
        if self.schedule == "wsd":
            turns = WarmStableDecay.of(self.warmup, self.cooldown, int(steps))
            return optimizer, LambdaLR(optimizer, partial(turns.factor, lowest=lowest_factor))
        if self.min_lr:
            floor = {"min_lr_rate": lowest_factor}
            return optimizer, get_scheduler("cosine_with_min_lr", optimizer, warmup_steps, int(steps), floor)
        name_in_transformers = "constant_with_warmup" if self.schedule == "constant" else self.schedule
        return optimizer, get_scheduler(name_in_transformers, optimizer, warmup_steps, int(steps))

    def observe(self, scheduler: Any, validation_loss: float) -> None:
        """Tells the scheduler that `build` made about a validation loss. Only "plateau" makes use of it."""
        if self.schedule == "plateau":
            scheduler.lr_lambdas[0].observe(validation_loss, self.patience)

    @hook
    def states_per_weight(self) -> float:
        """Returns how many tensors of a weight's size the optimiser keeps for it."""
        return 2

    @abstractmethod
    def make_optimizer(self, groups: list[dict[str, Any]], lr: float) -> torch.optim.Optimizer:
        """Returns torch's optimiser for those parameter groups."""


@dataclass(frozen=True)
class AdamW(Optimizer):
    """Trains with `torch.optim.AdamW`, which is fused on CPUs and CUDA devices."""

    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        for option in ("beta1", "beta2", "eps"):
            check_number(f"optimizer.{option}", getattr(self, option), 0, 0.999999)

    @hook
    def make_optimizer(self, groups: list[dict[str, Any]], lr: float) -> torch.optim.Optimizer:
        device_types = {weight.device.type for group in groups for weight in group["params"]}
        fused = True if device_types <= {"cpu", "cuda"} else None  # None leaves the choice to torch
        betas = (float(self.beta1), float(self.beta2))
        optimizer = torch.optim.AdamW(groups, lr, betas, self.eps, fused=fused)
        # Lightning refuses to clip for an optimiser that would unscale gradients itself, even under bf16.
        optimizer._step_supports_amp_scaling = False  # noqa: SLF001
        return optimizer


@dataclass(frozen=True)
class SGD(Optimizer):
    """Trains with `torch.optim.SGD`, by default without momentum."""

    momentum: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("optimizer.momentum", self.momentum, 0, 1)

    @hook
    def states_per_weight(self) -> int:
        return 1 if self.momentum else 0

    @hook
    def make_optimizer(self, groups: list[dict[str, Any]], lr: float) -> torch.optim.Optimizer:
        return torch.optim.SGD(groups, lr=lr, momentum=self.momentum)


@dataclass(frozen=True, kw_only=True)
class NamedOptimizer(Optimizer):
    """Trains with any subclass of `torch.optim.Optimizer`, under the warm-up and the schedules of the others.

    Args:
        name: The full name of the class, such as "bitsandbytes.optim.AdamW8bit".
        options: Its arguments beside the weights, `lr` and `weight_decay`.
    """

    name: str
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        for option, place in {"lr": "model.lr", "weight_decay": "optimizer.weight_decay"}.items():
            if option in self.options:
                raise UserError(f"optimizer.options.{option} would be overruled. Set {place} instead.")
        groups = [{"params": [torch.nn.Parameter(torch.zeros(shape))]} for shape in ((2, 2), (2,))]
        optimizer = self.__make(groups, 1e-3)  # so that a mistake shows at once
        if self.weight_decay and "weight_decay" not in optimizer.defaults:
            raise UserError(f"optimizer.weight_decay: {self.name} has none. Set it to 0.")

    @hook
    def states_per_weight(self) -> float:
        """Measures it in a step on a small matrix. If that needs a GPU, it returns AdamW's."""
        weight = torch.nn.Parameter(torch.ones(256, 256))
        weight.grad = torch.ones_like(weight)
        optimizer = self.__make([weight], 1e-3)
        try:
            with torch.random.fork_rng([]):
                optimizer.step()
        except (AssertionError, RuntimeError, TypeError, ValueError):
            return super().states_per_weight()
        sizes: list[int] = []
        apply_to_collection(optimizer.state[weight], torch.Tensor, lambda tensor: sizes.append(tensor.nbytes))
        return sum(sizes) / weight.nbytes

    @hook
    def make_optimizer(self, groups: list[dict[str, Any]], lr: float) -> torch.optim.Optimizer:
        return self.__make(groups, lr)

    def __make(self, weights: list[Any], lr: float) -> torch.optim.Optimizer:
        try:
            cls = pkgutil.resolve_name(self.name)
        except (ImportError, AttributeError, TypeError, ValueError) as error:
            raise UserError(
                f"optimizer.name={self.name} cannot be imported ({first_line(error)}). Install its library, or give a "
                "full name such as torch.optim.Adafactor."
            ) from error
        if not (isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer)):
            raise UserError(f"optimizer.name={self.name} is no subclass of torch.optim.Optimizer. Name one that is.")
        try:
            return cls(weights, lr=lr, **self.options)  # type: ignore[call-arg]
        except (TypeError, ValueError) as error:
            raise UserError(
                f"{self.name} refuses: {first_line(error)}. Check optimizer.options. It is given two groups of "
                "weights, matrices and vectors; for others, subclass ldata.AdamW and override make_optimizer."
            ) from error
