"""Measures an objective's memory before step 0, and chooses the size of its micro-batches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import nn

from ldata.common.hooks import hooks_of
from ldata.datamodule.lightning_internals import trainer_of
from ldata.modeling import memory
from ldata.modeling.backbone import Backbone
from ldata.modeling.four_bits import FOUR_BITS
from ldata.modeling.lora import LoRA, weights_dtype
from ldata.sharding.strategy import ShardedStrategy

if TYPE_CHECKING:
    from ldata.objectives.base import Objective

_PROCESS_BYTES = 700 << 20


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


@dataclass(frozen=True)
class SetUp:
    """The settings that decide a rank's memory, beside the model and the length of its texts.

    Attributes:
        shards: The ranks over which one copy of the model is spread. None without FSDP.
        optimizer_states: How many tensors of a weight's size the optimiser keeps for it.
    """

    precision: str | None
    ranks: int
    shards: int | None
    lora: LoRA | None
    optimizer_states: float
    recomputes: bool
    compiles: bool

    @staticmethod
    def of(objective: "Objective") -> "SetUp":
        trainer = trainer_of(objective)
        strategy = trainer.strategy if trainer else None
        return SetUp(
            precision=str(trainer.precision) if trainer else None,
            ranks=trainer.num_devices * trainer.num_nodes if trainer else 1,
            shards=strategy.shard_count if isinstance(strategy, ShardedStrategy) else None,
            lora=objective.lora,
            optimizer_states=hooks_of(objective.optimizer).states_per_weight(),
            recomputes=objective.gradient_checkpointing,
            compiles=hooks_of(objective).backbone().compiles,
        )

    def __str__(self) -> str:
        tuned = f"LoRA on {self.lora.frozen_dtype}" if self.lora else "all tuned"
        if self.shards:
            return f"{tuned}, {self.precision}, sharded over {self.shards} of {self.ranks} ranks"
        return f"{tuned}, {self.precision}, " + ("one rank" if self.ranks == 1 else f"whole on {self.ranks} ranks")

    def fixed_bytes(self, model: nn.Module, device: torch.device, loss_buffers: int) -> dict[str, int]:
        """Returns by name all that a step holds beside its activations."""
        states = self.optimizer_states
        if not self.shards:
            return memory.fixed_bytes(model, states, is_ddp=self.ranks > 1, loss_buffers=loss_buffers)
        parts = memory.sharded_bytes(model, states, shards=self.shards, loss_buffers=loss_buffers)
        # On a CPU, a checkpoint's copy of the weights takes the place of the gradients, which are gone by then.
        return parts | {"Python and its libraries": _PROCESS_BYTES if device.type == "cpu" else 0}

    def ways_to_save_memory(self) -> str:
        """Names the settings that would lower the memory, and that are not in use yet."""
        ways = []
        if self.precision == "32-true":
            ways.append("trainer.precision=bf16-mixed")
        if self.compiles:
            ways.append("model.gradient_checkpointing=true in place of model.compile")
        elif not self.recomputes:
            ways.append("model.gradient_checkpointing=true")
        dtype = weights_dtype(self.lora)
        if self.shards:
            ways.append("more GPUs" if self.shards == self.ranks else "trainer.strategy.shards=all")
        elif dtype != FOUR_BITS:
            ways.append("trainer=fsdp" if self.ranks > 1 else "trainer=fsdp on several GPUs")
        if self.lora is None and not self.shards and self.optimizer_states > 1:
            ways.append("optimizer=adamw_8bit")
        if self.lora is None:
            ways.append("model/lora=default")
        if dtype == "float32":
            ways.append("model.lora.frozen_dtype=bfloat16")
        if dtype != FOUR_BITS and not self.shards:
            ways.append(f"model.lora.frozen_dtype={FOUR_BITS}")
        ways.append("shorter texts")
        return f"To save memory, use {', '.join(ways)} or a smaller model."


def size_micro_batches(objective: "Objective") -> tuple[memory.MemoryEstimate, int]:
    """Returns the estimate of a step's memory, and the tokens of a micro-batch. It refuses a model that cannot fit."""
    device, set_up = objective.device, SetUp.of(objective)
    spec = hooks_of(objective).memory_spec()
    tokens = objective.micro_batch_tokens
    if tokens and device.type == "cpu":  # the measurement takes a while there, so it is made only to choose
        activations = memory.Activations()
    else:
        activations = measure_activations(objective, objective.probe, hooks_of(objective).backbone())
    fixed = set_up.fixed_bytes(objective, device, spec.loss_buffer_bytes)
    capacity = memory.capacity_of(device, objective.trainer.num_devices)
    estimate = memory.MemoryEstimate(device, capacity, fixed, activations)
    if not tokens:
        tokens = estimate.tokens_that_fit()
        if device.type == "cpu" and spec.splits_freely:
            tokens = min(tokens, memory.tokens_worth_a_cpu_pass(objective, activations))
    estimate.check(spec.longest_text, tokens, set_up.ways_to_save_memory())
    return estimate, tokens


def ways_to_save_memory(objective: "Objective") -> str:
    """Names the settings that would lower this run's memory, and that it does not use yet."""
    return SetUp.of(objective).ways_to_save_memory()


def measure_activations(module: nn.Module, probe: Callable[[int], int], backbone: Backbone) -> memory.Activations:
    """Returns what a pass holds, also under activation checkpointing. `probe(rows)` runs one, and gives its tokens."""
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
