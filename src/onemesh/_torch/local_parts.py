"""Where a rank's part of a DTensor lies in the whole, which torch tells only for some layouts.

Nothing here calls another rank.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from onemesh._torch import dtensor

# What the other ranks hold when the first holds the whole value. For the rest (avg, max...) all hold it.
_NEUTRAL = {"sum": 0, "bxor": 0, "product": 1}


class Part(NamedTuple):
    """A view of local memory that is the block of the whole tensor beginning at index `start`."""

    start: tuple[int, ...]
    view: torch.Tensor


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The memory that this rank holds. Unlike `to_local`, this adds nothing to the autograd graph."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def point_at(tensor: Any, memory: torch.Tensor) -> None:
    """Give a DTensor other memory of the same shape. `set_` and `.data =` change only the wrapper."""
    tensor._local_tensor = memory


def parts(tensor: torch.Tensor) -> list[Part]:
    """The non-empty blocks that this rank holds: one, but for FSDP over tensor parallelism."""
    if not isinstance(tensor, DTensor):
        return [Part((0,) * tensor.ndim, tensor.detach())] if tensor.numel() else []
    spans = _spans(tensor.shape, tensor.device_mesh, tensor.placements)
    if spans is None or not all(spans):
        return []
    mine = local(tensor).detach()
    expected = tuple(sum(map(len, along)) for along in spans)
    if mine.shape != expected:
        raise ValueError(
            f"a DTensor of shape {tuple(tensor.shape)} with {tensor.placements} should hold {expected} "
            f"on this rank, but holds {tuple(mine.shape)}; pass `shape` and `stride` to DTensor.from_local"
        )
    if all(len(along) == 1 for along in spans):
        return [Part(tuple(along[0].start for along in spans), mine)]
    cuts = [zip(along, itertools.accumulate(map(len, along)), strict=True) for along in spans]
    return [
        Part(tuple(span.start for span, _ in cut), mine[tuple(slice(end - len(s), end) for s, end in cut)])
        for cut in itertools.product(*cuts)
    ]


def neutral(tensor: torch.Tensor) -> int | None:
    """What this rank must hold, in place of the value, for a partial tensor to reduce to that value."""
    if isinstance(tensor, DTensor):
        for index, placement in zip(
            tensor.device_mesh.get_coordinate() or (), tensor.placements, strict=False
        ):
            if index and isinstance(placement, Partial) and placement.reduce_op in _NEUTRAL:
                return _NEUTRAL[placement.reduce_op]
    return None


def around(mine: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """A tensor of the class and layout of `like` whose local memory is `mine`, of any dtype and device."""
    if not isinstance(like, DTensor):
        return mine
    if hasattr(like, "_around"):
        return like._around(mine)  # type: ignore[no-any-return]
    return laid_out(mine, like.device_mesh, like.placements, like.shape)


def laid_out(mine: torch.Tensor, mesh: Any, placements: Sequence[Placement], shape: Sequence[int]) -> DTensor:
    """A DTensor whose local memory is `mine`. `from_local` would move offloaded memory to the GPU."""
    spec = dtensor.spec(mesh, placements, shape, torch.empty(shape, device="meta").stride(), mine.dtype)
    # A DTensor takes on the storage offset of what it is made from, after which it cannot be deep-copied.
    tensor = DTensor(mine.as_strided(mine.shape, mine.stride(), 0), spec, requires_grad=False)
    tensor._local_tensor = mine
    return tensor


def dealt(dim: int, runs: int) -> Placement:
    """`Shard(dim)` for a dim that consists of `runs` equal runs, of each of which a rank holds its share."""
    return Shard(dim) if runs == 1 else _StridedShard(dim, split_factor=runs)


def take(whole: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The values of `whole` at the places that this rank holds of `like`. It may be a view."""
    if not isinstance(like, DTensor):
        return whole
    spans = _spans(like.shape, like.device_mesh, like.placements) or [[] for _ in like.shape]
    for dim, along in enumerate(spans):
        blocks = [whole.narrow(dim, span.start, len(span)) for span in along or [range(0)]]
        whole = torch.cat(blocks, dim) if blocks[1:] else blocks[0]
    return whole


def empty_like(tensor: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """An uninitialised tensor with the shape and layout of `tensor`."""
    return around(torch.empty(local(tensor).shape, dtype=dtype, device=device), tensor)


def before_read(tensor: torch.Tensor) -> None:
    """Bring local memory up to date: a view of a global tensor may be a copy. All ranks call it."""
    if hasattr(tensor, "_before_read"):
        tensor._before_read()


def after_write(tensor: torch.Tensor) -> None:
    """Tell autograd, and a global tensor's views, that local memory was overwritten. All ranks call it."""
    torch.autograd.graph.increment_version(tensor)
    torch.clear_autocast_cache()  # it would go on serving casts of the old values
    if hasattr(tensor, "_after_write"):
        tensor._after_write()


def _spans(shape: Sequence[int], mesh: Any, placements: Sequence[Placement]) -> list[list[range]] | None:
    """For each dim, the runs of indices that this rank holds. Only a strided shard itself knows its own.

    None if the rank is outside the mesh.
    """
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return None
    held: list[Any] = [range(length) for length in shape]
    for index, count, placement in zip(coordinate, mesh.shape, placements, strict=True):
        if isinstance(placement, _StridedShard):
            indices = torch.as_tensor(held[placement.dim], dtype=torch.int64, device="cpu")
            along_first = _StridedShard(0, split_factor=placement.split_factor)
            held[placement.dim] = along_first._split_tensor(indices, count, with_padding=False)[0][index]
        elif isinstance(placement, Shard):
            chunk = -(-len(held[placement.dim]) // count)
            held[placement.dim] = held[placement.dim][index * chunk : (index + 1) * chunk]
    return [_runs(indices) for indices in held]


def _runs(indices: range | torch.Tensor) -> list[range]:
    if len(indices) == 0:
        return []
    if isinstance(indices, range):
        return [indices]
    breaks = (indices.diff() != 1).nonzero().flatten() + 1
    return [range(int(run[0]), int(run[-1]) + 1) for run in indices.tensor_split(breaks)]
