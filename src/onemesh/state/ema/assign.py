"""Copy a tensor into one that may have another mesh or other placements."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from onemesh._torch import local_parts
from onemesh._torch.local_parts import local
from onemesh.job.join import any_job


def layout(tensor: torch.Tensor) -> Any:
    """The mesh and placements of a DTensor; None for a plain tensor."""
    return (tensor.device_mesh, tensor.placements) if isinstance(tensor, DTensor) else None


@torch.no_grad()
def assign(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copy between any two layouts. Only a DTensor source in another layout needs the other ranks."""
    if layout(target) == layout(source):
        local(target).copy_(local(source))
    else:
        whole = _gathered(source) if isinstance(source, DTensor) else source
        neutral = local_parts.neutral(target)
        for start, view in local_parts.parts(target):
            block = whole[tuple(slice(at, at + length) for at, length in zip(start, view.shape, strict=True))]
            view.copy_(block) if neutral is None else view.fill_(neutral)
    local_parts.after_write(target)


def _gathered(tensor: DTensor) -> torch.Tensor:
    """`full_tensor()`, also for memory that is offloaded, and on ranks outside the tensor's mesh."""
    mesh = tensor.device_mesh
    on_device: Any = local_parts.around(local(tensor).detach().to(mesh.device_type), tensor)
    whole: torch.Tensor = on_device.full_tensor()
    if dist.is_initialized() and mesh.size() < dist.get_world_size():
        job, holder = any_job(), int(mesh.mesh.flatten()[0])
        mine = whole.cpu().clone() if job.rank == holder else torch.empty(0, device="cpu")
        whole = job.exchange(mine, "a tensor from another placement")[holder]
    return whole
