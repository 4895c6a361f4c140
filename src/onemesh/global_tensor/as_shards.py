"""Hand a call to `tensor/`: each dim of the placement is an axis, and each piece a shard or a partial sum."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from onemesh._torch import dtensor, wrappers
from onemesh._torch.operators import Op
from onemesh.global_tensor import network
from onemesh.global_tensor.layouts import Layout
from onemesh.global_tensor.meshes import Mesh
from onemesh.global_tensor.sbp import Sbp, broadcast, partial_sum, split
from onemesh.job.comm.group import Group
from onemesh.tensor import dispatch, partial_sums, redistribute, sharded
from onemesh.tensor import methods as methods  # it gives sharded tensors their behaviour
from onemesh.tensor.axis import Axis
from onemesh.tensor.context import context
from onemesh.tensor.owners import Kind, Placement

Tensor = torch.Tensor


class Line(Group):
    """This rank and its peers along one dim of a placement, in the placement's order.

    Attributes:
        operator: What the running exchanges are for, as `traffic` shows it.
    """

    operator = ""

    def __init__(self, mesh: Mesh, dim: int) -> None:
        self._mesh = line = mesh.line(dim)
        self._ranks = ranks = line.placement.members
        super().__init__(line.index or 0, len(ranks), mesh.device, None, None, mesh.job.call_log, ranks)

    def sum(self, tensor: Tensor, kind: str) -> Tensor:
        return network.all_reduce(tensor, self._mesh, (0,), self.operator)

    def stack(self, tensor: Tensor, kind: str) -> Tensor:
        return network.all_gather(tensor, self._mesh, (0,), self.operator)

    def broadcast(self, tensor: Tensor, kind: str, source: int = 0) -> Tensor:
        incoming = [tensor if rank == source else tensor[:0] for rank in range(self.size)]
        self._exchange(incoming, [incoming[self.rank]] * self.size)
        return tensor

    def all_to_all(self, flat: Tensor, sent: list[int], due: list[int], kind: str) -> Tensor:
        result = flat.new_empty(sum(due))
        incoming, outgoing = result.split_with_sizes(due), flat.split_with_sizes(sent)
        incoming[self.rank].copy_(outgoing[self.rank])
        self._exchange(incoming, outgoing)
        return result

    def _exchange(self, incoming: Sequence[Tensor], outgoing: Sequence[Tensor]) -> None:
        def messages(tensors: Sequence[Tensor]) -> network.Messages:
            pairs = zip(self._ranks, tensors, strict=True)
            return [(rank, x) for rank, x in pairs if x.numel() and rank != self._mesh.job.rank]

        network.exchange(self._mesh, messages(incoming), messages(outgoing), self.operator, self._ranks)


class _MetaLine(Group):
    """A line as its first rank sees it, for meta tensors. It notes in `used` that it would call others."""

    used = False

    def sum(self, tensor: Tensor, kind: str) -> Tensor:
        self.used = True
        return tensor

    def stack(self, tensor: Tensor, kind: str) -> Tensor:
        return self.sum(tensor.new_empty(self.size, *tensor.shape), kind)

    def broadcast(self, tensor: Tensor, kind: str, source: int = 0) -> Tensor:
        return self.sum(tensor, kind)

    def all_to_all(self, flat: Tensor, sent: list[int], due: list[int], kind: str) -> Tensor:
        return self.sum(flat.new_empty(sum(due)), kind)


@functools.cache
def _axes(mesh: Mesh, meta: bool) -> list[Axis]:
    log = mesh.job.call_log
    return [
        Axis(
            str(dim), dim, _MetaLine(0, size, mesh.device, None, None, log) if meta else Line(mesh, dim), True
        )
        for dim, size in enumerate(mesh.placement.shape)
    ]


@functools.lru_cache(maxsize=8192)
def _nested(layout: Layout, meta: bool = False) -> tuple[tuple[Any, ...], Sequence[int]]:
    """The layouts that `tensor/` puts around a piece, outermost first, and the piece's shape."""
    shape: Sequence[int] = layout.shape
    layouts: list[Any] = []
    for axis, entry in zip(_axes(layout.mesh, meta), layout.sbp, strict=True):
        if entry.dim is not None:
            layouts.append(sharded.layout_of(axis, shape, Placement(entry.dim, axis.even(shape[entry.dim]))))
            shape = layouts[-1].local_shape
        elif entry is partial_sum:
            layouts.append(sharded.Partial(shape, axis))
    return tuple(layouts), shape


def try_on_meta(op: Op, args: Any, kwargs: Any, inputs: Sequence[Layout]) -> tuple[Any, list[bool]]:
    """Run a call as the placement's first rank would, without values, which every rank of the job can do.

    Returns:
        The result, and for each dim of the placement whether ranks would call each other along it.
    """
    lines: list[Any] = [axis.group for axis in _axes(inputs[0].mesh, True)]
    for line in lines:
        line.used = False
    tensors = []
    for layout in inputs:
        layouts, shape = _nested(layout, True)
        tensors.append(sharded.rewrap(torch.empty(shape, dtype=layout.dtype, device="meta"), layouts))
    with wrappers.functions_on():
        return _call(op, args, kwargs, tensors), [line.used for line in lines]


def sbp_of(x: Tensor, mesh: Mesh) -> tuple[Sbp, ...]:
    """The sbp for a result of `try_on_meta`. A scalar is summed at once, so that one rank can read a loss."""
    sbp = [broadcast] * mesh.ndim
    for layout in sharded.unwrap(x)[1]:
        if isinstance(layout, sharded.Partial) and x.ndim and x.dtype != torch.bool:
            sbp[layout.over.depth] = partial_sum
        elif layout.axis is not None and layout.owners.kind is not Kind.ITEM:
            sbp[layout.axis.depth] = split(layout.dim)
    return tuple(sbp)


def run(
    op: Op, name: str, args: Any, kwargs: Any, inputs: Iterable[tuple[Tensor, Layout]], outputs: Sequence[Any]
) -> tuple[list[Any], bool]:
    """On a member: the pieces of a call's results under `outputs`, and whether any had to be moved there."""
    Line.operator, pieces, moved = name, [], False
    tensors = _wrapped(inputs)
    with wrappers.functions_on(), dtensor.counting_writes():
        result = _call(op, args, kwargs, tensors)
        for x, layout in zip(result if isinstance(result, list | tuple) else [result], outputs, strict=True):
            if type(layout) is Layout and x is not None:
                plain, layouts = sharded.unwrap(x)
                x, is_moved = (plain, False) if layouts == _nested(layout)[0] else _piece(x, layout)
                moved |= is_moved
            pieces.append(x)
    return pieces, moved


def kernel_of(op: Op, args: Any, kwargs: Any, inputs: Iterable[tuple[Tensor, Layout]]) -> Any:
    """What `run` comes to, if it only calls a function on the pieces; else None."""
    with wrappers.functions_on():
        return dispatch.kernel_of(op, *sharded.replacing(_wrapped(inputs), (args, kwargs)))


def _wrapped(inputs: Iterable[tuple[Tensor, Layout]]) -> list[Tensor]:
    """Detached, since none may pass for a leaf of which a Run must sum the gradient."""
    return [sharded.rewrap(x.detach() if x.requires_grad else x, _nested(of)[0]) for x, of in inputs]


def _call(op: Op, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
    part, context.part = context.part, None  # a Run's microbatch has nothing to do with these
    try:
        each = iter(tensors)  # `replacing`, but with no call for a number or a bare tensor
        given = [
            next(each) if isinstance(x, Tensor) else sharded.replacing(each, x) if type(x) is list else x
            for x in args
        ]
        return dispatch.call(op, given, kwargs and sharded.replacing(each, kwargs))
    finally:
        context.part = part


def _piece(x: Any, layout: Layout) -> tuple[Tensor, bool]:
    """Redistribute a result whose shards are not cut as by `torch.chunk`, or not where `layout` has them."""
    wanted, moved = {getattr(one, "over", one.axis): one for one in _nested(layout)[0]}, False
    for axis in _axes(layout.mesh, False):
        want: Any = wanted.get(axis)
        placement = getattr(want, "placement", None)
        if sharded.is_sharded(x, axis):
            is_there = placement and (x._layout.dim, x._layout.owners.key) == (want.dim, want.owners.key)
        else:
            is_there = not placement and sharded.is_partial(x, axis) == (want is not None)
        if is_there:
            x = x._local if want else x
        else:
            x, moved = redistribute.local_as(x, axis, placement), True
            x = partial_sums.term(x, axis) if isinstance(want, sharded.Partial) else x
    return redistribute.whole(x), moved or type(x) is sharded.Sharded
