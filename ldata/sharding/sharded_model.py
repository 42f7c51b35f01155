"""Shards a module's weights, and keeps it usable by code that knows nothing of that.

- The matrices of each layer are gathered while that layer runs.
- The other matrices, such as embeddings and head, are gathered at all times but during the optimiser's step and while a
  checkpoint is taken. A loss may thus read them, and their gradient is summed over the ranks once in a step.
- Biases, norms and single numbers are small, and every rank keeps them whole and in their own precision.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ldata.common.errors import UserError
from ldata.modeling.deferred import Deferred, computed, defer, replace_weights
from ldata.modeling.deferred_loading import layers_to_shard, matrices_of
from ldata.modeling.graphs import nodes_below
from ldata.sharding.gradients import average
from ldata.sharding.stand_ins import standing_in
from ldata.sharding.turns import Kind, Request, Turns
from ldata.sharding.units import Unit, Weight, places_of, without_new_state_dict_hooks

_HANDLES = "ldata handles"  # a key in the metadata of autograd's nodes
_BY_MODULE: "WeakValueDictionary[int, ShardedModel]" = WeakValueDictionary()


def sharded_model_of(module: nn.Module) -> "ShardedModel | None":
    """Returns what has sharded the module, or None if it is whole."""
    return _BY_MODULE.get(id(module))


class ShardedModel:
    """Changes a module in place. It reads deferred weights one layer at a time, and keeps this rank's part of each.

    Args:
        mesh: Its last dimension shares one copy of the weights, and any before it has replicas of that.
        dtype: The type in which the layers' matrices are gathered. None is their own.
    """

    def __init__(self, module: nn.Module, mesh: DeviceMesh, dtype: torch.dtype | None) -> None:
        self.module = module
        self.mesh = mesh
        self._turns = Turns(self._help_with)
        self._handles: list[Tensor] = []  # of this step's calls of layers that have a graph, alike on all ranks
        self._is_in_backward = False
        self._is_ordinary = False

        self._layers = [layer for layer in layers_to_shard(module) if matrices_of(layer)]
        self._units: list[Any] = []
        for layer in self._layers:
            replace_weights(layer, _if_deferred)
            self._units.append(Unit(layer, matrices_of(layer), mesh, dtype=dtype))
        replace_weights(module, _if_deferred)
        others = [weight for weight in matrices_of(module) if not isinstance(weight, DTensor)]
        self._root: Any = Unit(module, others, mesh, inner_units=self._units)
        self._prefetching = _followed_by_next(module, self._layers)
        self._prefetched: set[int] = set()  # the layers that are being gathered, and have not run since
        for index in self._prefetching:
            self._units[index].set_modules_to_forward_prefetch([self._units[index + 1]])
        self._keep_shards_in_state_dicts()
        for part in module.modules():
            # For a model with this mark, transformers' `generate` expects every rank to make the same calls.
            vars(part).pop("_is_fsdp_managed_module", None)

        small = [weight for weight in module.parameters() if not isinstance(weight, DTensor)]
        self._small = [Weight(*place) for place in places_of(module, small)]
        self._sharded = [weight for unit in (self._root, *self._units) for weight in unit.weights]
        for tensor in (*small, *module.buffers()):  # as DDP does, for ranks that were not seeded alike
            if tensor.is_contiguous():
                dist.broadcast(tensor.data, 0)

        self._forwards = [layer.forward for layer in self._layers]
        self._take_over_layers()
        self._defer_summing_of_root(True)
        with without_new_state_dict_hooks(module):  # FSDP sets itself up in the first call
            self.gather_root()
        _BY_MODULE[id(module)] = self

    # The weights outside the layers

    def gather_root(self) -> None:
        """Makes them whole. Every rank must call it."""
        self.meet()
        self._drop_prefetched()
        for weight in self._sharded:
            weight.check_keeps_its_storage()
        is_sharded = not self._root.weights or isinstance(self._root.weights[0].current, DTensor)
        if self._turns.on_any_rank([is_sharded])[0]:  # `load_state_dict` shards them, maybe on one rank alone
            self.shard_root()
            self._root.run(_nothing, with_graph=False)
            for weight in self._root.weights:
                weight.check_keeps_its_storage()

    def shard_root(self) -> None:
        """Makes `parameters()` give what the optimiser changes."""
        self._keep_changes_of_root()
        self._root.reshard()

    def _keep_changes_of_root(self) -> None:
        for weight in self._root.weights:
            weight.keep_changes()

    def _keep_shards_in_state_dicts(self) -> None:
        """A gathered weight must not get into one, since its memory is freed in each step."""

        def with_shards(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
            gathered = {weight.current: weight for weight in self._root.weights}
            for name, tensor in module.named_parameters(recurse=False, remove_duplicate=False):
                if tensor in gathered and not self._is_ordinary:
                    gathered[tensor].keep_changes()
                    state[prefix + name] = gathered[tensor].kept.detach()

        kept = {weight.kept for weight in self._root.weights}
        for module in self.module.modules():
            if not kept.isdisjoint(module.parameters(recurse=False)):
                module.register_state_dict_post_hook(with_shards)  # a function, which a copy of the module shares

    def _defer_summing_of_root(self, defers: bool) -> None:
        self._root.set_requires_gradient_sync(not defers, recurse=False)
        self._root.set_reshard_after_backward(not defers, recurse=False)

    # Forward

    def meet(self) -> None:
        """Helps the other ranks until all have come here. It precedes any other collective call."""
        if not self._is_in_backward:
            self._turns.wait_for(Request(Kind.MEETING))

    def compile_layers(self) -> None:
        """Applies `torch.compile` to each layer, and not to what gathers it."""
        self._forwards = [torch.compile(forward, dynamic=True) for forward in self._forwards]

    def _take_over_layers(self) -> None:
        for index, layer in enumerate(self._layers):
            layer.forward = partial(self._forward, index)

    def _forward(self, index: int, *args: Any, **kwargs: Any) -> Any:
        def compute() -> Any:
            has_autocast = torch.is_autocast_enabled(self.mesh.device_type)
            with nullcontext() if has_autocast else self._units[index].in_own_types():
                return self._forwards[index](*args, **kwargs)

        if self._is_in_backward:  # activation checkpointing runs it again, while it is gathered anyway
            return compute()
        request = Request(Kind.FORWARD, 2 * index + torch.is_grad_enabled())
        self._turns.wait_for(request)
        output = self._run_layer(request, compute)
        if torch.is_grad_enabled():
            apply_to_collection(output, Tensor, partial(self._mark, self._handles[-1]), allow_frozen=True)
        return output

    def _run_layer(self, request: Request, compute: Callable[[], Any]) -> Any:
        index, with_graph = divmod(request.number, 2)
        output, handle = self._units[index].run(compute, with_graph=bool(with_graph))
        self._prefetched.discard(index)
        if index in self._prefetching:
            self._prefetched.add(index + 1)
        if with_graph:
            self._handles.append(handle)
        return output

    def _drop_prefetched(self) -> None:
        """A layer that was gathered ahead and then skipped would otherwise run later, with the weights of that time."""
        for index in sorted(self._prefetched):
            self._units[index].unshard()
            self._units[index].reshard()
        self._prefetched.clear()

    def _mark(self, handle: Tensor, output: Tensor) -> None:
        if output.grad_fn is not None:
            output.grad_fn.metadata.setdefault(_HANDLES, []).append(handle)  # type: ignore[attr-defined]
            output.grad_fn.register_prehook(self._check_is_own_backward)

    def _check_is_own_backward(self, gradients: Any) -> None:
        if not self._is_in_backward:
            raise UserError(
                "Under trainer=fsdp, only the terms of loss_terms can be differentiated through the model's layers. "
                "Yield the term in place of calling backward or torch.autograd.grad, or use trainer=ddp."
            )

    def _help_with(self, request: Request) -> None:
        if request.kind == Kind.FORWARD:
            self._run_layer(request, _nothing)
        elif request.kind == Kind.WHOLE_WEIGHT:
            self._gather(request.number)
        else:
            self._backward(None, Tensor.backward)

    # Backward

    def backward(self, term: Tensor, run_backward: Callable[[Tensor], Any]) -> None:
        """Back-propagates one term of the loss through `run_backward`."""
        self._turns.wait_for(Request(Kind.BACKWARD))
        self._backward(term, run_backward)

    def _backward(self, term: Tensor | None, run_backward: Callable[[Tensor], Any]) -> None:
        """Goes back through each call of a layer on which any rank's term depends."""
        own = set() if term is None else _handles_below(term)
        is_needed = self._turns.on_any_rank([handle in own for handle in self._handles])
        parts = [handle for handle, needed in zip(self._handles, is_needed, strict=True) if needed]
        if term is not None:
            parts.append(term)
        if parts:
            with torch.inference_mode(False), torch.enable_grad(), self._going_backward(parts[0].device):
                run_backward(torch.stack(parts).sum())

    @contextmanager
    def _going_backward(self, device: torch.device) -> Iterator[None]:
        self._is_in_backward = True
        try:
            # With one thread, the order of the nodes is the same on all ranks, and so is that of FSDP's calls.
            with torch.autograd.set_multithreading_enabled(False), torch.autocast(device.type, enabled=False):
                yield
        finally:
            self._is_in_backward = False
            self._prefetched.clear()  # FSDP drops them at the end of a backward pass

    def finish_gradients(self) -> None:
        """Leaves on each weight the mean of all ranks' gradients, or None if no rank has used it."""
        self.meet()
        self._handles.clear()
        self._keep_changes_of_root()
        self._defer_summing_of_root(False)
        _, handle = self._root.run(_nothing, with_graph=True)
        with self._going_backward(handle.device):
            handle.backward()
        self._defer_summing_of_root(True)

        for weight in self._small:
            weight.fill_gradient()
        average([weight.kept.grad for weight in self._small if weight.kept.grad is not None])
        weights = [*self._sharded, *self._small]
        for weight, is_used in zip(weights, self._turns.on_any_rank([each.is_used for each in weights]), strict=True):
            weight.is_used = False
            if not is_used:  # or weight decay would shrink it, as it does not in one process
                weight.kept.grad = None

    # The whole model, a weight at a time

    @contextmanager
    def as_ordinary_module(self, *, keeps_changes: bool) -> Iterator[None]:
        """Makes the module one without FSDP for a while, whose layers' matrices are gathered whenever they are read.

        Every rank must enter, but one alone may read the weights.

        Args:
            keeps_changes: Whether what is written to the weights goes into the shards. Then all ranks must write it.
        """
        self.shard_root()
        wholes = {}
        for number, weight in enumerate(self._sharded):
            whole = defer(partial(self._ask_for, number), weight.kept, weight.kept.device)
            wholes[weight.kept] = computed(whole) if weight in self._root.weights else whole
        for layer in self._layers:
            del layer.forward
        self._is_ordinary = True
        try:
            with standing_in(self.module, wholes, keeps_changes=keeps_changes):
                yield
        finally:
            self._take_over_layers()
            self._is_ordinary = False
        self.gather_root()

    def _ask_for(self, number: int) -> Tensor:
        self._turns.wait_for(Request(Kind.WHOLE_WEIGHT, number))
        return self._gather(number).clone()  # with one rank, it is the shard itself

    def _gather(self, number: int) -> Tensor:
        return self._sharded[number].kept.detach().full_tensor()


def _nothing() -> None:
    pass


def _followed_by_next(root: nn.Module, layers: list[nn.Module]) -> set[int]:
    """Returns the indices of the layers whose successor in `layers` is also theirs in the model."""
    neighbours = {pair for module in root.modules() if isinstance(module, nn.ModuleList) for pair in pairwise(module)}
    return {index for index, pair in enumerate(pairwise(layers)) if pair in neighbours}


def _if_deferred(weight: Tensor) -> Tensor | None:
    return computed(weight) if isinstance(weight, Deferred) else None


def _handles_below(term: Tensor) -> set[Tensor]:
    """Returns the handles of the calls of layers on which a term depends."""
    return {handle for node in nodes_below(term) for handle in node.metadata.get(_HANDLES, ())}
