"""What is done with the gradients between the last backward pass and the optimiser's step."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ldata.common import ranks
from ldata.sharding.units import local


def average(tensors: list[Tensor]) -> None:
    """Replaces each tensor with its mean over all ranks, in one call."""
    if not tensors:
        return
    joined = torch.cat([tensor.flatten().float() for tensor in tensors])
    dist.all_reduce(joined)
    joined /= dist.get_world_size()
    for tensor, mean in zip(tensors, joined.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(mean.view_as(tensor))


def gradient_norm(module: nn.Module, mesh: DeviceMesh | None) -> Tensor:
    """Returns the Euclidean norm of the whole gradient. If that is sharded over a mesh, all ranks must call it."""
    gradients = [weight.grad for weight in module.parameters() if weight.grad is not None]
    if mesh is None:
        return nn.utils.get_total_norm(gradients)

    def squared_norm(tensors: list[Tensor]) -> Tensor:
        return nn.utils.get_total_norm(tensors).to(mesh.device_type, torch.float32).square()

    of_shards = squared_norm([local(gradient) for gradient in gradients if isinstance(gradient, DTensor)])
    ranks.meet()
    dist.all_reduce(of_shards, group=mesh.get_group(mesh.ndim - 1))
    of_others = squared_norm([gradient for gradient in gradients if not isinstance(gradient, DTensor)])
    return (of_shards + of_others).sqrt()


def clip_gradients(module: nn.Module, mesh: DeviceMesh, limit: float, algorithm: str) -> None:
    """Clips as one process does: by the whole gradient's "norm", or by each "value". torch's own cannot mix kinds."""
    gradients = [weight.grad for weight in module.parameters() if weight.grad is not None]
    if algorithm == "value":
        for gradient in gradients:
            local(gradient).clamp_(-limit, limit)
        return

    factor = (limit / (gradient_norm(module, mesh) + 1e-6)).clamp(max=1)
    for gradient in gradients:
        local(gradient).mul_(factor)
