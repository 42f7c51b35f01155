"""A unit is a set of weights that FSDP gathers together: the matrices of one layer, or all those outside the layers.

FSDP is not applied to the layer itself, but to a module around it that is no part of the model. So the model keeps its
classes and its hooks, and a rank can do its part in gathering and summing without computing anything.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef

from ldata.common.errors import UserError
from ldata.modeling.deferred import places_of_weights


class Weight:
    """One trained or frozen weight, whose place in its module holds its shard at one time and its whole at another.

    Attributes:
        kept: What the optimiser changes: a `DTensor`, or the whole of a weight that is not sharded.
        is_used: Whether it has got a gradient on this rank in this step.
    """

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module = module
        self.name = name
        self.kept: Any = self.current
        self.is_used = False
        self._storages: dict[Tensor, StorageWeakRef] = {}  # of the shard, and of the whole

    @property
    def current(self) -> nn.Parameter:
        """What the module computes with now."""
        return getattr(self.module, self.name)

    def check_keeps_its_storage(self) -> None:
        """Refuses `weight.data = ...`, after which FSDP would go on with the values from before."""
        weight = self.current
        storage = StorageWeakRef(weight.untyped_storage())
        if self._storages.setdefault(weight, storage) != storage:
            raise UserError(
                f"The `.data` of {type(self.module).__name__}.{self.name} has been assigned to, which trainer=fsdp "
                "cannot follow. Change the weight in place, as with `weight.data.copy_(...)` or `lerp_`."
            )

    def keep_changes(self) -> None:
        """Gives the shard what a user's code has done to the gathered weight, such as freezing or changing it."""
        if self.current is not self.kept:
            self.check_keeps_its_storage()
            self.kept.requires_grad_(self.current.requires_grad)
            local(self.kept).copy_(own_part(self.kept, self.current.detach()))

    def fill_gradient(self) -> None:
        """Gives it a gradient of zeros if it has none, since all ranks must add up the same tensors."""
        weight = self.current
        if weight.grad is not None:
            self.is_used = True
        elif weight.requires_grad:
            weight.grad = torch.zeros_like(weight)


def places_of(root: nn.Module, weights: Iterable[Tensor]) -> list[tuple[nn.Module, str]]:
    """Returns a module that has each of the weights, and its name there."""
    found: dict[Tensor, tuple[nn.Module, str]] = {
        weight: (module, name) for module, name, weight in places_of_weights(root)
    }
    return [found[weight] for weight in weights]


class Unit(nn.Module):
    """Shards `matrices`, which lie within `module`, and gathers them for the time of a call.

    Args:
        inner_units: Those of the layers, for the unit of all other weights. That one stays gathered after a call.
        dtype: The type in which the matrices are gathered. None is their own.
    """

    def __init__(
        self,
        module: nn.Module,
        matrices: list[nn.Parameter],
        mesh: DeviceMesh,
        *,
        inner_units: list["Unit"] | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.module = module
        self.inner_units = nn.ModuleList(inner_units or [])
        self._device = torch.device(mesh.device_type)
        places = places_of(module, matrices)
        for matrix in matrices:
            matrix.data = matrix.data.contiguous()
        with without_new_state_dict_hooks(module):
            fully_shard(
                self,
                mesh=mesh,
                reshard_after_forward=inner_units is None,
                mp_policy=MixedPrecisionPolicy(dtype, torch.float32 if dtype else None, cast_forward_inputs=False),
                ignored_params=set(module.parameters()) - set(matrices),
            )
        self.weights = [Weight(*place) for place in places]

    def run(self, compute: Callable[[], Any], *, with_graph: bool) -> tuple[Any, Tensor]:
        """Returns the result of `compute`, and a handle for the backward pass.

        Autograd runs nodes in the reverse order of their making. So a backward pass that includes the handle gathers
        the weights before any node of `compute`, and sums their gradients over the ranks after the last.
        """
        results = []
        is_inference = torch.is_inference_mode_enabled()

        def in_own_mode() -> None:
            with torch.inference_mode(is_inference), torch.set_grad_enabled(with_graph):
                results.append(compute())

        with torch.inference_mode(False), torch.set_grad_enabled(with_graph):  # FSDP changes its tensors in place
            handle = self(torch.zeros((), device=self._device, requires_grad=with_graph), in_own_mode)
        return results[0], handle

    @contextmanager
    def in_own_types(self) -> Iterator[None]:
        """Casts matrices that were gathered in half precision back, for a call without autocast, as in a callback."""
        lowered = [weight for weight in self.weights if weight.current.dtype != weight.kept.dtype]
        for weight in lowered:
            vars(weight.module)[weight.name] = weight.current.to(weight.kept.dtype)  # which hides the parameter
        try:
            yield
        finally:
            for weight in lowered:
                del vars(weight.module)[weight.name]

    def forward(self, start: Tensor, compute: Callable[[], None]) -> Tensor:
        before = start.clone()
        if before.requires_grad:
            before.register_hook(self._fill_gradients)
        compute()
        return before.clone()

    def _fill_gradients(self, gradient: Tensor) -> None:
        for weight in self.weights:
            weight.fill_gradient()


@contextmanager
def without_new_state_dict_hooks(root: nn.Module) -> Iterator[None]:
    """Removes two hooks of FSDP's.

    One shards the gathered weights whenever `state_dict` is called. The other takes any weight that is loaded for a new
    shard, and ldata loads into stand-ins for whole weights.
    """
    hooks: list[Any] = []
    for module in root.modules():
        hooks += [module._state_dict_pre_hooks, module._load_state_dict_post_hooks]  # noqa: SLF001
    before = [set(of_module) for of_module in hooks]
    yield
    for of_module, earlier in zip(hooks, before, strict=True):
        for key in set(of_module) - earlier:
            del of_module[key]


def own_part(sharded: DTensor, whole: Tensor) -> Tensor:
    """Returns the rows of a whole tensor that this rank holds of a sharded one of its shape."""
    mesh = sharded.device_mesh
    rows = -(-len(whole) // mesh.size(-1))
    first = mesh.get_coordinate()[-1] * rows  # type: ignore[index]
    return whole[first : first + rows]


def local(tensor: Tensor) -> Tensor:
    """Returns what this rank holds of a tensor, in the same memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
