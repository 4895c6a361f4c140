"""Which rank writes which block, worked out alike on every rank."""

import heapq
from collections.abc import Hashable, Mapping

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate

from onemesh._torch import local_parts
from onemesh._util.wording import by_rank, listing
from onemesh.errors import CheckpointError
from onemesh.job.comm.group import Job
from onemesh.state.checkpoint.tensor_io import SMALL
from onemesh.state.checkpoint.values import dtype_name
from onemesh.tensor import redistribute
from onemesh.tensor.sharded import Sharded, is_sharded


def check_storable(job: Job, tensor: torch.Tensor, key: str) -> None:
    """Refuse a tensor whose values are not plain bytes that the ranks of `job` hold."""
    mine, reason, hint = local_parts.local(tensor), None, None
    if nn.parameter.is_lazy(tensor):
        reason, hint = "it belongs to a lazy module and has no values yet", "run one forward pass first"
    elif mine.is_meta:
        reason, hint = "it is on the meta device and has no values", "call `run.model` on its model first"
    elif tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        reason, hint = "it is sparse, nested or quantized", "store a dense tensor, such as its `to_dense()`"
    elif type(mine) is not Sharded and mine.numel() and not mine.data_ptr():
        reason, hint = f"a {type(mine).__name__} has no memory of its own", "store a plain tensor"
    elif job.size == 1 and isinstance(tensor, DTensor) and not _is_whole_here(tensor):
        reason, hint = "other ranks hold parts of it", "save on all ranks, outside `run.alone()`"
    if reason:
        raise CheckpointError(f"cannot save {key!r}: {reason}", hint=hint)


def _is_whole_here(tensor: DTensor) -> bool:
    mesh = tensor.device_mesh
    cuts = zip(mesh.shape, tensor.placements, strict=True)
    return mesh.get_coordinate() is not None and all(n == 1 or each.is_replicate() for n, each in cuts)


def outline(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """What the ranks must agree on before they share out the writing."""
    return {
        name: f"{dtype_name(tensor.dtype)} {tuple(tensor.shape)}"
        + (f" {tensor.placements}" if isinstance(tensor, DTensor) else "")
        + (" of a batch" if is_sharded(tensor) else "")
        for name, tensor in tensors.items()
    }


def disagreement(job: Job, kind: str, mine: dict[str, str]) -> CheckpointError:
    """The error that lists how the ranks' outlines differ."""
    outlines = job.exchange(mine, kind)
    found = {name: [each.get(name, "absent") for each in outlines] for one in outlines for name in one}
    lines = [f"{name!r} is {by_rank(seen)}" for name, seen in found.items() if len(set(seen)) > 1]
    return CheckpointError(
        listing("all ranks must save the same state, but it differs", lines or ["in the order of its keys"]),
        hint="`run.gather` or `run.sum` what differs by rank, or save it under `run.alone()`",
    )


def is_small(tensor: torch.Tensor) -> bool:
    """Rank 0 writes all of these, so that statistics which differ by rank come from one rank."""
    return tensor.numel() * tensor.dtype.itemsize <= SMALL


def my_parts(job: Job, tensors: Mapping[str, torch.Tensor]) -> dict[str, list[local_parts.Part]]:
    """The blocks that this rank writes. Of ranks that hold the same block, the least loaded does."""
    loads: dict[Hashable, list[tuple[int, int]]] = {}
    mine = {}
    for name, tensor in sorted(tensors.items(), key=lambda item: (-item[1].numel(), item[0])):
        group: Hashable = None
        copies, index = job.size, job.rank
        if type(tensor) is Sharded:  # one at a time, and only its writer keeps it
            tensor = redistribute.whole(tensor.detach())
        elif isinstance(tensor, DTensor):
            tensor = _reduced(tensor)
            coordinate = tensor.device_mesh.get_coordinate()
            if coordinate is None:
                continue
            group, copies, index = (tensor.device_mesh, tensor.placements), 1, 0
            for at, count, placement in zip(
                coordinate, tensor.device_mesh.shape, tensor.placements, strict=True
            ):
                if placement.is_replicate() and job.size > 1:
                    copies, index = copies * count, index * count + at
        owner, size = 0, tensor.numel() * tensor.dtype.itemsize
        if not is_small(tensor):
            if group not in loads:
                loads[group] = [(0, copy) for copy in range(copies)]
            load, owner = loads[group][0]
            heapq.heapreplace(loads[group], (load + size, owner))
        if owner == index:
            mine[name] = local_parts.parts(tensor)
    return {name: mine[name] for name in tensors if name in mine}


def _reduced(tensor: DTensor) -> DTensor:
    local_parts.before_read(tensor)
    if not any(placement.is_partial() for placement in tensor.placements):
        return tensor
    placements = [Replicate() if placement.is_partial() else placement for placement in tensor.placements]
    with torch.no_grad():
        return tensor.redistribute(placements=placements)
