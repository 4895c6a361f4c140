"""Every exchange of tensor data between the ranks of global tensors.

DTensor's `redistribute` cannot leave its mesh, and gathers in the wrong order on ranks such as `[1, 0]`.
"""

import contextlib
import dataclasses
import functools
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from onemesh.global_tensor.layouts import Layout, layout_of
from onemesh.global_tensor.meshes import Mesh, mesh_of
from onemesh.global_tensor.routes import route
from onemesh.global_tensor.sbp import Sbp, broadcast, partial_sum, split

# Up to these sizes, sending straight to each peer beats gloo's collectives, which take several rounds.
_DIRECT_RANKS = 8
_DIRECT_BYTES = 2 << 20
_SMALL_BYTES = 64 << 10

Messages = list[tuple[int, torch.Tensor]]
"""Tensors, each with the rank that sends or receives it."""


class Transfer(NamedTuple):
    """One exchange that this rank took part in.

    Attributes:
        kind: What it was for: "to_global", "gradients", or the operator that needed it.
        bytes: How much this rank handed to the network.
    """

    kind: str
    bytes: int


_logs: list[list[Transfer]] = []


@contextlib.contextmanager
def traffic() -> Iterator[list[Transfer]]:
    """Record this rank's exchanges of tensor data, to see what a layout costs.

    Example:
        ```py
        with om.global_tensor.traffic() as transfers:
            loss_fn(model(x), y).backward()
        print(len(transfers), sum(transfer.bytes for transfer in transfers))
        ```
    """
    log: list[Transfer] = []
    _logs.append(log)
    try:
        yield log
    finally:
        _logs[:] = [other for other in _logs if other is not log]


def convert(piece: torch.Tensor, source: Layout, target: Layout, kind: str) -> torch.Tensor:
    """This rank's piece under `target`, in new memory, from its piece under `source`."""
    if source.mesh.placement.type != target.mesh.placement.type:
        return convert(piece.cpu(), _on_host(source), _on_host(target), kind).to(target.mesh.device)
    dim = _collective_dim(source, target)
    if dim is None:
        return _send_and_receive(piece, source, target, kind)
    after = source.contiguous((*source.sbp[:dim], target.sbp[dim], *source.sbp[dim + 1 :]))
    with _logged(source.mesh, kind, piece.nbytes, source.mesh.placement.members):
        piece = _collective(piece, source.sbp[dim], after, dim)
    return target.conform(piece) if after.sbp == target.sbp else convert(piece, after, target, kind)


def all_reduce(x: torch.Tensor, mesh: Mesh, dims: tuple[int, ...], kind: str) -> torch.Tensor:
    """The sum of the members' equally shaped tensors along `dims` of the placement."""
    if x.nbytes <= _SMALL_BYTES and _direct_peers(mesh, dims):
        return all_gather(x, mesh, dims, kind).sum(0)
    sbp = tuple(partial_sum if dim in dims else broadcast for dim in range(mesh.ndim))
    source = layout_of(mesh, sbp, x.shape, x.dtype)
    return convert(x, source, source.contiguous(mesh.whole), kind)


def all_gather(x: torch.Tensor, mesh: Mesh, dims: tuple[int, ...], kind: str) -> torch.Tensor:
    """The members' equally shaped tensors along `dims` of the placement, stacked."""
    if ranks := _direct_peers(mesh, dims):  # skipping the routes takes a tenth off a small MobileNet's step
        x, me = x.contiguous(), mesh.job.rank
        rows = [x if rank == me else torch.empty_like(x) for rank in ranks]
        incoming = [(rank, row) for rank, row in zip(ranks, rows, strict=True) if rank != me]
        exchange(mesh, incoming, [(rank, x) for rank, _ in incoming], kind, mesh.placement.members)
        return torch.stack(rows)
    sbp = tuple(split(0) if dim in dims else broadcast for dim in range(mesh.ndim))
    count = math.prod(mesh.placement.shape[dim] for dim in dims)
    source = layout_of(mesh, sbp, (count, *x.shape), x.dtype)
    return convert(x.unsqueeze(0), source, source.contiguous(mesh.whole), kind)


@functools.cache
def _direct_peers(mesh: Mesh, dims: tuple[int, ...]) -> list[int]:
    """This rank and its peers along `dims`, if it has some and should send to each of them; else nothing."""
    ranks = mesh.placement.line(mesh.job.rank, dims)
    return ranks if mesh.placement.type == "cpu" and 1 < len(ranks) <= _DIRECT_RANKS else []


def from_first_member(number: int, mesh: Mesh, kind: str) -> int:
    """The number that the placement's first rank passes. It travels on the host, so no GPU waits for it."""
    first, *others = mesh.placement.members
    if mesh.index is None or not others:
        return number
    slot, host = torch.tensor([number], device="cpu"), mesh.job.host
    with mesh.job.call_log.open(kind, ranks=mesh.placement.members):
        tag = _tag(kind, slot.nbytes)
        for work in (
            [host.recv([slot], first, tag)] if mesh.index else [host.send([slot], r, tag) for r in others]
        ):
            work.wait()
    return int(slot)


def _on_host(layout: Layout) -> Layout:
    return layout.contiguous(layout.sbp, mesh_of(dataclasses.replace(layout.mesh.placement, type="cpu")))


def _logged(mesh: Mesh, kind: str, sent: int, ranks: Sequence[int]) -> Any:
    """A block that `traffic` records, and that the report of a hang names."""
    for log in _logs:
        log.append(Transfer(kind, sent))
    return mesh.job.call_log.open(kind, ranks=ranks)


@functools.lru_cache(maxsize=4096)
def _collective_dim(source: Layout, target: Layout) -> int | None:
    """A dim of the placement along which a collective beats sends, if any. All members answer alike."""
    mesh, placement = source.mesh, source.mesh.placement
    if mesh is not target.mesh or source.custom_boxes or target.custom_boxes or source.first_wins:
        return None
    if not (
        source.is_member and source.numel and (source.dtype.is_floating_point or source.dtype is torch.uint8)
    ):
        return None
    changed = [dim for dim in range(mesh.ndim) if source.sbp[dim] is not target.sbp[dim]]
    for dim in changed:
        have, want, count = source.sbp[dim], target.sbp[dim], placement.shape[dim]
        many = count > (_DIRECT_RANKS if placement.type == "cpu" else 1)
        cut = have if want is broadcast else want if have is partial_sum else broadcast
        if cut is partial_sum and (
            many or source.numel * source.dtype.itemsize * (count - 1) > _DIRECT_BYTES
        ):
            return dim
        if cut.dim is not None and many and len(changed) == 1:
            even = source.shape[cut.dim] % count == 0 and cut not in source.sbp[:dim] + source.sbp[dim + 1 :]
            in_order = list(placement.members) == sorted(placement.members)  # a process group sorts its ranks
            return dim if even and in_order else None
    return None


def _collective(piece: torch.Tensor, have: Sbp, target: Layout, dim: int) -> torch.Tensor:
    """An all-gather, reduce-scatter or all-reduce along one dim of the placement."""
    want, count = target.sbp[dim], target.mesh.placement.shape[dim]
    group = target.mesh.device_mesh.get_group(target.mesh.dims[dim])
    if have.dim is not None:
        stacked = piece.new_empty((count, *piece.shape))
        dist.all_gather(list(stacked.unbind()), piece.contiguous(), group=group)
        return stacked.movedim(0, have.dim).reshape(target.piece_shape)
    if want.dim is not None:
        result = piece.new_empty(target.piece_shape)
        dist.reduce_scatter(result, [part.contiguous() for part in piece.chunk(count, want.dim)], group=group)
    else:
        result = piece.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(result, group=group)
    return result


def _send_and_receive(piece: torch.Tensor, source: Layout, target: Layout, kind: str) -> torch.Tensor:
    """Carry out a route, which serves any pair of layouts."""
    mesh, plan = source.mesh, route(source, target)
    result = piece.new_empty_strided(target.piece_shape, target.piece_stride)
    if partial_sum in target.sbp:
        result.zero_()
    incoming, writes = [], []
    for block in plan.blocks:
        place = result[block.target]
        if block.sender == mesh.job.rank:
            writes.append((place, piece[block.source], block.add))
        elif place.is_contiguous() and not block.add:
            incoming.append((block.sender, place))
        else:
            incoming.append((block.sender, result.new_empty(place.shape)))
            writes.append((place, incoming[-1][1], block.add))
    if plan.ranks:
        outgoing = [(peer, piece[index].resolve_conj().contiguous()) for peer, index in plan.sends]
        exchange(mesh, incoming, outgoing, kind, plan.ranks)
    for place, value, add in writes:
        place.add_(value) if add else place.copy_(value)
    return result


def exchange(mesh: Mesh, incoming: Messages, outgoing: Messages, kind: str, ranks: Sequence[int]) -> None:
    """Receive and send these tensors, and wait for all of them."""
    with _logged(mesh, kind, sum([tensor.nbytes for _, tensor in outgoing]), ranks):
        if mesh.placement.type == "cpu":
            works = [mesh.group.recv([tensor], peer, _tag(kind, tensor.nbytes)) for peer, tensor in incoming]
            works += [mesh.group.send([tensor], peer, _tag(kind, tensor.nbytes)) for peer, tensor in outgoing]
        else:  # NCCL deadlocks unless sends and receives are in one batch. As bytes, any dtype can travel.
            batch = [
                dist.P2POp(op, tensor.reshape(-1).view(torch.uint8), peer, mesh.group)
                for op, messages in ((dist.irecv, incoming), (dist.isend, outgoing))
                for peer, tensor in messages
            ]
            works = dist.batch_isend_irecv(batch) if batch else []
        for work in works:
            work.wait()


@functools.lru_cache(maxsize=4096)
def _tag(kind: str, size: int) -> int:
    """Ranks that are out of step then wait, which the hang watch reports, and never swap unrelated data."""
    return zlib.crc32(f"{kind} {size}".encode()) >> 1
