"""Estimates what a training step holds on its device, and from that how many tokens a micro-batch may have."""

import contextlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from ldata.common.errors import UserError, warn
from ldata.modeling.deferred import Deferred
from ldata.modeling.deferred_loading import layers_to_shard, matrices_of
from ldata.modeling.four_bits import quantised_bytes

_CUDA_RESERVE = 3 << 29  # for the driver's context, NCCL and cuBLAS, which torch's allocator does not see
# Of what is left for activations. The rest is for the gradients of a layer's activations, and for fragmentation.
_GPU_ACTIVATION_SHARE, _CPU_ACTIVATION_SHARE = 0.75, 0.5
# A CPU gains from a larger pass only until the work on the weights, once in each pass, no longer counts.
_CPU_SHARE, _CPU_BYTES = 1 / 3, 256 << 20
_SHORT_ROW = 512


class Activations(NamedTuple):
    """What a forward pass keeps for its backward pass, in bytes.

    Attributes:
        per_pass: What does not grow with the tokens, such as the copies of weights that autocast makes.
        per_token: For each token.
        read_per_token: The same, but a tensor that several operations keep counts once for each.
        tokens: The tokens of the row that was measured.
    """

    per_pass: int = 0
    per_token: float = 1.0
    read_per_token: float = 1.0
    tokens: int = 1


@dataclass(frozen=True)
class MemoryEstimate:
    """The bytes of one rank's training step.

    Attributes:
        capacity: What the rank may use. It goes by the device's total memory rather than by what is free, so that a
            rerun cuts its batches in the same places.
        fixed: By name, all that a step holds beside its activations.
    """

    device: torch.device
    capacity: int
    fixed: dict[str, int]
    activations: Activations

    def peak(self, tokens: int) -> int:
        """Returns the bytes of a step whose largest micro-batch has that many tokens."""
        return sum(self.fixed.values()) + self.activations.per_pass + int(tokens * self.activations.per_token)

    def tokens_that_fit(self) -> int:
        share = _CPU_ACTIVATION_SHARE if self.device.type == "cpu" else _GPU_ACTIVATION_SHARE
        return max(int((self.capacity - self.peak(0)) * share / self.activations.per_token), 1)

    @property
    def tokens_worth_a_pass(self) -> int:
        """The tokens that take as much memory as it does to keep one more pass."""
        return int(self.activations.per_pass / self.activations.per_token)

    def describe(self, tokens: int) -> str:
        parts = self.fixed | {f"activations of {tokens:,} tokens": self.peak(tokens) - sum(self.fixed.values())}
        listed = ", ".join(f"{name} {_gigabytes(size)}" for name, size in parts.items() if size)
        return f"{_gigabytes(self.peak(tokens))} of {_gigabytes(self.capacity)} GB ({listed})"

    def check(self, longest_row: int, micro_batch_tokens: int, ways_out: str) -> None:
        """Refuses a run in which not even a short row fits, and warns of one that depends on its rows being short."""
        short_row = min(self.activations.tokens, _SHORT_ROW)
        if self.peak(short_row) > self.capacity:
            raise UserError(
                f"The model does not fit {self.device}: a step needs {self.describe(short_row)}. {ways_out}"
            )
        if self.peak(longest_row) > self.capacity:
            warn(f"A row of the greatest length allowed would need {self.describe(longest_row)}. {ways_out}")
        elif self.device.type != "cpu" and self.peak(micro_batch_tokens) > self.capacity:
            warn(
                f"A full micro-batch would need {self.describe(micro_batch_tokens)}. Lower model.micro_batch_tokens, "
                "or set it to auto."
            )


def capacity_of(device: torch.device, local_ranks: int) -> int:
    """Returns the bytes that one rank's tensors may take."""
    if device.type != "cuda":
        return _host_memory() // local_ranks
    total = torch.cuda.get_device_properties(device).total_memory
    return min(usable_gpu_bytes(total), int(total * torch.cuda.get_per_process_memory_fraction(device)))


def usable_gpu_bytes(total: int) -> int:
    return total - _CUDA_RESERVE


def fixed_bytes(model: nn.Module, optimizer_states: float, *, is_ddp: bool, loss_buffers: int) -> dict[str, int]:
    """Returns the bytes that do not depend on the micro-batch, by name.

    Args:
        optimizer_states: How many tensors of a weight's size the optimiser keeps for it.
    """
    trained = [weight.nbytes for weight in model.parameters() if weight.requires_grad]
    held = [tensor for tensor in (*model.parameters(), *model.buffers()) if not isinstance(tensor, Deferred)]
    return {
        "weights": sum(tensor.nbytes for tensor in held) + quantised_bytes(model),
        # A micro-batch's gradient of a weight exists beside the sum that it is added to.
        "gradients": sum(trained) + max(trained, default=0),
        "optimiser": int(sum(trained) * optimizer_states),
        "DDP's buckets": sum(trained) if is_ddp else 0,
        "loss": loss_buffers,
    }


def sharded_bytes(model: nn.Module, optimizer_states: float, *, shards: int, loss_buffers: int) -> dict[str, int]:
    """Returns the same for a model whose matrices are spread over that many ranks."""

    def size(weights: Iterable[Tensor], *, only_trained: bool = False) -> int:
        return sum(each.numel() * each.element_size() for each in weights if each.requires_grad or not only_trained)

    layers = [matrices_of(layer) for layer in layers_to_shard(model)]
    matrices = set(matrices_of(model))
    outside = matrices.difference(*layers)
    small = set(model.parameters()) - matrices
    trained = size(matrices, only_trained=True) // shards + size(small, only_trained=True)
    largest_layer = max(layers, key=size, default=[])
    in_loss = loss_buffers + max((size([matrix], only_trained=True) for matrix in outside), default=0)
    return {
        "weights": size(matrices) // shards + size(small) + size(model.buffers()),
        "gradients": trained,
        "optimiser": int(trained * optimizer_states),
        # Collective calls work on flat copies, and the next layer comes while one runs.
        "gathered weights": size(outside) + 3 * size(largest_layer),
        "their gradients": size(outside, only_trained=True),
        "loss or exchange": max(in_loss, 2 * size(largest_layer, only_trained=True), size(outside, only_trained=True)),
    }


def measure_activations(model: nn.Module, forward: Callable[[int], int]) -> Activations:
    """Measures the real model on one row and on two. `forward(rows)` runs it, and returns its tokens."""
    held = list(model.buffers())
    small, small_read, few = _saved_bytes(forward, 1, held)
    large, large_read, many = _saved_bytes(forward, 2, held)
    per_token = max((large - small) / (many - few), 1)
    read_per_token = max((large_read - small_read) / (many - few), 1)
    return Activations(max(int(small - few * per_token), 0), per_token, read_per_token, few)


def tokens_worth_a_cpu_pass(model: nn.Module, activations: Activations) -> int:
    """Returns the size beyond which a CPU's micro-batches get no faster."""
    # A trained weight comes with its gradient and two moments.
    weights = sum(
        weight.numel() * weight.element_size() * (4 if weight.requires_grad else 1) for weight in model.parameters()
    )
    return max(int(max(weights * _CPU_SHARE, _CPU_BYTES) / activations.read_per_token), 1)


def _saved_bytes(forward: Callable[[int], int], rows: int, held: Iterable[Tensor]) -> tuple[int, int, int]:
    """Returns the bytes that a pass keeps beyond weights and `held`, those that its backward pass reads, and tokens."""
    # A weak reference frees the memory, but keeps a later tensor from being taken for the same.
    kept = {StorageWeakRef(tensor.untyped_storage()): 0 for tensor in held}
    read = []

    def count(tensor: Tensor) -> None:
        if not any(isinstance(each, nn.Parameter) for each in (tensor, tensor._base)):  # noqa: SLF001
            storage = tensor.untyped_storage()
            kept.setdefault(StorageWeakRef(storage), storage.nbytes())
        read.append(tensor.nbytes)

    # The hook counts each tensor in place of keeping it, so the measurement itself takes no memory to speak of.
    with torch.autograd.graph.saved_tensors_hooks(count, lambda packed: packed):
        tokens = forward(rows)
    return sum(kept.values()), sum(read), tokens


def _host_memory() -> int:
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with contextlib.suppress(OSError, ValueError):  # no container, or one without a limit
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:,.1f}" if size >= 1e9 else f"{size / 1e9:.2g}"
