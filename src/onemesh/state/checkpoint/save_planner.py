"""Which tensors can be stored, and which rank writes which block. Each rank works it out alike."""

import heapq
from collections.abc import Hashable, Mapping

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate

from onemesh._torch import local_parts
from onemesh._util.wording import by_rank, listing
from onemesh.errors import CheckpointError
from onemesh.job.comm.group import Job
from onemesh.state.checkpoint.all_ranks import AllRanks
from onemesh.state.checkpoint.tensor_io import SMALL, dtype_name
from onemesh.tensor import redistribute
from onemesh.tensor.sharded import Sharded, is_sharded


def require_storable(job: Job, tensor: torch.Tensor, key: str) -> None:
    if found := why_not_storable(job, tensor):
        raise CheckpointError(f"cannot save {key!r}: {found[0]}", hint=found[1])


def why_not_storable(job: Job, tensor: torch.Tensor) -> tuple[str, str] | None:
    """A reason and a hint, unless the tensor's values are plain bytes that the ranks of `job` hold."""
    mine = local_parts.local(tensor)
    if nn.parameter.is_lazy(tensor):
        return "it belongs to a lazy module and has no values yet", "run one forward pass first"
    if mine.is_meta:
        return "it is on the meta device and has no values", "call `run.model` on its model first"
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return "it is sparse, nested or quantized", "store a dense tensor, such as its `to_dense()`"
    if type(mine) is not Sharded and mine.numel() and not mine.data_ptr():
        return f"a {type(mine).__name__} has no memory of its own", "store a plain tensor"
    if job.size == 1 and isinstance(tensor, DTensor) and not _is_whole_here(tensor):
        return "other ranks hold parts of it", "save on all ranks, outside `run.alone()`"
    return None


def _is_whole_here(tensor: DTensor) -> bool:
    mesh = tensor.device_mesh
    cuts = zip(mesh.shape, tensor.placements, strict=True)
    return mesh.get_coordinate() is not None and all(n == 1 or each.is_replicate() for n, each in cuts)


def outline(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Each tensor's dtype, shape and placements. `my_parts` needs them to be the same on all ranks."""
    return {
        name: f"{dtype_name(tensor.dtype)} {tuple(tensor.shape)}"
        + (f" {tensor.placements}" if isinstance(tensor, DTensor) else "")
        + (" of a batch" if is_sharded(tensor) else "")
        for name, tensor in tensors.items()
    }


def disagreement(ranks: AllRanks, mine: dict[str, str]) -> CheckpointError:
    """The error that lists how the ranks' outlines differ."""
    outlines = ranks.job.exchange(mine, ranks.kind)
    found = {name: [each.get(name, "absent") for each in outlines] for one in outlines for name in one}
    lines = [f"{name!r} is {by_rank(seen)}" for name, seen in found.items() if len(set(seen)) > 1]
    return CheckpointError(
        listing("all ranks must save the same state, but it differs", lines or ["in the order of its keys"]),
        hint="`run.gather` or `run.sum` what differs by rank, or save it under `run.alone()`",
    )


def nbytes(tensor: torch.Tensor) -> int:
    """The size of the whole tensor, also of a sharded one."""
    return tensor.numel() * tensor.dtype.itemsize


def my_parts(job: Job, tensors: Mapping[str, torch.Tensor]) -> dict[str, list[local_parts.Part]]:
    """The blocks that this rank writes. Of the replicas of a block, the one with the least to write does."""
    loads: dict[Hashable, list[tuple[int, int]]] = {}  # by layout, a heap of (bytes so far, replica)
    mine = {}
    for name, tensor in sorted(tensors.items(), key=lambda item: (-item[1].numel(), item[0])):
        layout: Hashable = None
        replicas, replica = job.size, job.rank
        if type(tensor) is Sharded:  # one at a time, and only its writer keeps it
            tensor = redistribute.whole(tensor.detach())
        elif isinstance(tensor, DTensor):
            tensor = _reduced(tensor)
            mesh = tensor.device_mesh
            if (coordinate := mesh.get_coordinate()) is None:
                continue
            layout, replicas, replica = (mesh, tensor.placements), 1, 0
            for at, count, placement in zip(coordinate, mesh.shape, tensor.placements, strict=True):
                if placement.is_replicate() and job.size > 1:
                    replicas, replica = replicas * count, replica * count + at
        writer = 0
        if (size := nbytes(tensor)) > SMALL:  # rank 0 writes the rest: statistics may differ by rank
            if layout not in loads:
                loads[layout] = [(0, each) for each in range(replicas)]
            load, writer = loads[layout][0]
            heapq.heapreplace(loads[layout], (load + size, writer))
        if writer == replica:
            mine[name] = local_parts.parts(tensor)
    return {name: mine[name] for name in tensors if name in mine}


def _reduced(tensor: DTensor) -> DTensor:
    """`tensor` with each `Partial` placement reduced to `Replicate`."""
    local_parts.before_read(tensor)
    if not any(placement.is_partial() for placement in tensor.placements):
        return tensor
    placements = [Replicate() if placement.is_partial() else placement for placement in tensor.placements]
    with torch.no_grad():
        return tensor.redistribute(placements=placements)
