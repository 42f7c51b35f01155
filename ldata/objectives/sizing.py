"""Measures an objective's memory before step 0, and chooses the size of its micro-batches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pytorch_lightning.strategies import DDPStrategy
from torch import nn

from ldata.common.hooks import hooks_of
from ldata.datamodule.lightning_internals import trainer_of
from ldata.modeling import memory
from ldata.modeling.backbone import Backbone
from ldata.modeling.lora import weights_dtype

if TYPE_CHECKING:
    from ldata.objectives.base import Objective


@dataclass(frozen=True)
class MemorySpec:
    """The result of `Objective.memory_spec`.

    Attributes:
        longest_text: The most tokens that a text may have.
        longest_cpu_probe: On a CPU, where that takes a while, memory is measured on rows of at most this length.
        splits_freely: False if micro-batches cost a second forward pass, so that they should be as large as fits.
        loss_buffer_bytes: What the loss holds for a moment, whatever the micro-batch's size.
    """

    longest_text: int
    longest_cpu_probe: int = 2048
    splits_freely: bool = True
    loss_buffer_bytes: int = 0


def size_micro_batches(objective: "Objective") -> tuple[memory.MemoryEstimate, int]:
    """Returns the estimate of a step's memory, and the tokens of a micro-batch. It refuses a model that cannot fit."""
    device, trainer = objective.device, objective.trainer
    spec = hooks_of(objective).memory_spec()
    tokens = objective.micro_batch_tokens
    if tokens and device.type == "cpu":  # the measurement takes a while there, so it is made only to choose
        activations = memory.Activations()
    else:
        activations = _measure_activations(objective, objective.probe, hooks_of(objective).backbone())
    fixed = memory.fixed_bytes(
        objective,
        hooks_of(objective.optimizer).states_per_weight(),
        is_ddp=isinstance(trainer.strategy, DDPStrategy),
        loss_buffers=spec.loss_buffer_bytes,
    )
    estimate = memory.MemoryEstimate(device, memory.capacity_of(device, trainer.num_devices), fixed, activations)
    if not tokens:
        tokens = estimate.tokens_that_fit()
        if device.type == "cpu" and spec.splits_freely:
            tokens = min(tokens, memory.tokens_worth_a_cpu_pass(objective, activations))
    estimate.check(spec.longest_text, tokens, ways_to_save_memory(objective))
    return estimate, tokens


def ways_to_save_memory(objective: "Objective") -> str:
    """Names the settings that would lower this run's memory, and that it does not use yet."""
    ways = []
    trainer = trainer_of(objective)
    if trainer is not None and trainer.precision == "32-true":
        ways.append("trainer.precision=bf16-mixed")
    if hooks_of(objective).backbone().compiles:
        ways.append("model.gradient_checkpointing=true in place of model.compile")
    elif not objective.gradient_checkpointing:
        ways.append("model.gradient_checkpointing=true")
    if objective.lora is None:
        ways.append("model/lora=default")
    if weights_dtype(objective.lora) == "float32":
        ways.append("model.lora.frozen_dtype=bfloat16")
    ways.append("shorter texts")
    return f"To save memory, use {', '.join(ways)} or a smaller model."


def _measure_activations(module: nn.Module, probe: Callable[[int], int], backbone: Backbone) -> memory.Activations:
    kept = memory.measure_activations(module, probe)
    recomputed = [layer for layer in backbone.layers if layer.gradient_checkpointing]
    if not recomputed:
        return kept
    # The backward pass holds the layer that it computes again, and about as much for that layer's gradients.
    for layer in recomputed:
        layer.gradient_checkpointing = False
    whole = memory.measure_activations(module, probe)
    for layer in recomputed:
        layer.gradient_checkpointing = True
    share = 2 / max(len(recomputed), 2)
    return kept._replace(
        per_pass=kept.per_pass + int(share * max(whole.per_pass - kept.per_pass, 0)),
        per_token=kept.per_token + share * max(whole.per_token - kept.per_token, 0),
        read_per_token=2 * kept.read_per_token,
    )
