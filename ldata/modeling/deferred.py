"""A tensor that holds no values, only the way to compute them. It lets a model exist that would not fit in memory.

To other code it is an ordinary tensor on its device. An operation that joins it with a real tensor computes its values,
uses them and drops them, so a forward pass holds one weight at a time. Any other operation, such as a cast, a view or a
change in place, is only noted, and is done again at each reading.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

_aten = torch.ops.aten
# After these, a tensor's earlier values do not matter.
_OVERWRITES = (_aten.copy_, _aten.fill_, _aten.zero_, _aten.normal_, _aten.uniform_)


@dataclass
class _Storage:
    """What a tensor and its views share. `compute` returns a new tensor in each call."""

    compute: Callable[[], Tensor]


class Deferred(Tensor):
    """Is made by `defer`, and read by `computed`.

    Attributes:
        storage_of_values: Shared with its views.
        view_of_storage: Maps the storage's tensor to this one. None if they are the same.
    """

    storage_of_values: _Storage
    view_of_storage: Callable[[Tensor], Tensor] | None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]  # noqa: SLF001

    @staticmethod
    def __new__(
        cls: Any, like: Tensor, device: torch.device, storage: _Storage, view: Callable[[Tensor], Tensor] | None = None
    ) -> "Deferred":
        self = Tensor._make_wrapper_subclass(  # noqa: SLF001
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )
        self.storage_of_values = storage
        self.view_of_storage = view
        return self

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if operation.is_view:
            return _view(operation, args, kwargs)
        if _is_in_place(operation) and isinstance(args[0], Deferred):
            return _change(operation, args, kwargs)
        if isinstance(kwargs.get("out"), Deferred) or operation.__name__.startswith("_foreach"):
            raise NotImplementedError(f"{operation} does not work on weights that are not loaded yet.")
        later = _later(operation, args, kwargs)
        return operation(*computed(args), **computed(kwargs)) if later is None else later

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        new = value if isinstance(value, Deferred) else defer(value.detach().clone, value, value.device)
        Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
        self.storage_of_values = new.storage_of_values
        self.view_of_storage = new.view_of_storage

    def tolist(self) -> Any:
        return computed(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return computed(self).numpy(force=force)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        copied = defer(_reader(self), self, self.device)
        return nn.Parameter(copied, self.requires_grad) if isinstance(self, nn.Parameter) else copied

    def __reduce_ex__(self, protocol: Any) -> Any:
        return computed(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"


def defer(compute: Callable[[], Tensor], like: Tensor, device: torch.device | str = "cpu") -> Deferred:
    """Returns a tensor of the shape and type of `like`, whose values `compute` gives as a new tensor on that device."""
    contiguous = torch.empty(like.shape, dtype=like.dtype, device="meta")
    return Deferred(contiguous, torch.device(device), _Storage(lambda: compute().contiguous()))


def computed(node: Any) -> Any:
    """Returns a tensor, or a nested collection of tensors, with real ones in place of those that are deferred."""
    return apply_to_collection(node, Deferred, lambda tensor: _reader(tensor)())


def has_deferred_weights(module: nn.Module) -> bool:
    return any(isinstance(weight, Deferred) for weight in module.parameters())


def places_of_weights(root: nn.Module) -> list[tuple[nn.Module, str, nn.Parameter]]:
    """Returns each weight with a module that has it and its name there. A tied weight comes once for each place."""
    return [
        (module, name, weight)
        for module in root.modules()
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False)
    ]


def replace_weights(root: nn.Module, new_values: Callable[[Tensor], Tensor | None]) -> None:
    """Gives the modules within `root` new parameters, except where `new_values` gives None. Tied weights stay tied."""
    replacements: dict[Tensor, Tensor] = {}
    for module, name, weight in places_of_weights(root):
        if weight not in replacements:
            values = new_values(weight)
            replacements[weight] = weight if values is None else nn.Parameter(values, weight.requires_grad)
        setattr(module, name, replacements[weight])


def _reader(tensor: Deferred) -> Callable[[], Tensor]:
    """Returns a function that computes the values which the tensor has now, whatever is done to it later."""
    compute, view, device = tensor.storage_of_values.compute, tensor.view_of_storage, tensor.device

    def read() -> Tensor:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            return compute() if view is None else view(compute())

    return read


def _as_they_are_now(arguments: Any) -> Any:
    return apply_to_collection(arguments, Tensor, lambda tensor: copy.deepcopy(tensor.detach()))


def _on_meta(arguments: Any) -> Any:
    def shape_of(tensor: Tensor) -> Tensor:
        size = tensor.storage_offset() + sum(n * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        storage = torch.empty(size + 1, dtype=tensor.dtype, device="meta")
        return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return apply_to_collection(arguments, Tensor, shape_of)


def _is_in_place(operation: Any) -> bool:
    return operation.overloadpacket.__name__.endswith("_")


def _is_random(operation: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operation.tags


def _view(operation: Any, args: Any, kwargs: Any) -> Any:
    tensor, *rest = args
    result = operation(_on_meta(tensor), *rest, **kwargs)
    earlier = tensor.view_of_storage
    if operation.overloadpacket in (_aten.detach, _aten.alias):
        return Deferred(result, tensor.device, tensor.storage_of_values, earlier)

    def view(values: Tensor) -> Any:
        return operation(values if earlier is None else earlier(values), *rest, **kwargs)

    def piece(index: int) -> Deferred:
        return Deferred(result[index], tensor.device, tensor.storage_of_values, lambda values: view(values)[index])

    if isinstance(result, Tensor):
        return Deferred(result, tensor.device, tensor.storage_of_values, view)
    return [piece(index) for index in range(len(result))]


def _change(operation: Any, args: Any, kwargs: Any) -> Deferred:
    tensor, *rest = args
    if torch.Tag.inplace_view in operation.tags:
        raise NotImplementedError(f"{operation} does not work on weights that are not loaded yet.")
    storage, view = tensor.storage_of_values, tensor.view_of_storage
    if operation is _aten.copy_.default and view is None and _is_whole_of(storage, rest[0]):
        return tensor
    rest, kwargs = _as_they_are_now((rest, kwargs))
    before = storage.compute
    if view is None and operation.overloadpacket in _OVERWRITES:
        shape, options = (tensor.shape, tensor.stride()), {"dtype": tensor.dtype, "device": tensor.device}
        before = lambda: torch.empty_strided(*shape, **options)  # noqa: E731

    def changed() -> Tensor:
        values = before()
        operation(values if view is None else view(values), *computed(rest), **computed(kwargs))
        return values

    if not _is_random(operation):
        storage.compute = changed
    elif tensor.device.type == "cpu" and kwargs.get("generator") is None:
        storage.compute = _with_these_draws(changed)
    else:
        storage.compute = changed().clone
    return tensor


def _is_whole_of(storage: _Storage, tensor: Tensor) -> bool:
    return isinstance(tensor, Deferred) and tensor.storage_of_values is storage and tensor.view_of_storage is None


def _with_these_draws(compute: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Returns a function that always draws what `compute` draws now. The generator moves on as if that were kept."""
    state = torch.get_rng_state()
    compute()

    def again() -> Tensor:
        with torch.random.fork_rng([]):
            torch.set_rng_state(state)
            return compute()

    return again


def _later(operation: Any, args: Any, kwargs: Any) -> Tensor | None:
    """Returns the deferred result of an operation that makes a matrix of deferred tensors alone, and else None."""
    tensors: list[Tensor] = []
    apply_to_collection((args, kwargs), Tensor, tensors.append)
    if _is_random(operation) or not all(isinstance(tensor, Deferred) for tensor in tensors):
        return None
    device = torch.device(kwargs.get("device") or tensors[0].device)
    try:
        on_meta = operation(*_on_meta(args), **_on_meta(kwargs) | ({"device": "meta"} if "device" in kwargs else {}))
    except (NotImplementedError, RuntimeError):  # the result's shape depends on the values
        return None
    if not isinstance(on_meta, Tensor) or on_meta.ndim < 2:
        return None
    if device.type == "meta":
        return on_meta
    args, kwargs = _as_they_are_now((args, kwargs))
    return defer(lambda: operation(*computed(args), **computed(kwargs)), on_meta, device)
