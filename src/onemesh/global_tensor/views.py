"""Changes of shape that keep a tensor split, whether or not its dims divide.

DTensor refuses to flatten 5 rows of 3 on two ranks: the pieces have 9 and 6 elements, and those of a
flat tensor 8 and 7. Here the one element in between changes ranks.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from onemesh._torch import autograd, dtensor
from onemesh._torch.dtensor import Op
from onemesh.errors import UnimplementedError
from onemesh.global_tensor import execution, network, routes
from onemesh.global_tensor.calls import base_name, by_name
from onemesh.global_tensor.core import GlobalTensor, memory_of, piece_of, rebind, wrap
from onemesh.global_tensor.layouts import Layout, dense_stride, layout_of
from onemesh.global_tensor.memory import Memory, Source
from onemesh.global_tensor.routes import Holding, Shape
from onemesh.global_tensor.sbp import broadcast, split

aten = torch.ops.aten


class _Reshape(NamedTuple):
    """`source` becomes `ready`. With each run of dims flat, that is `before`, and `result` is `after`."""

    source: Layout
    ready: Layout
    before: Holding
    after: Holding
    result: Layout

    def fetch(self, piece: torch.Tensor) -> torch.Tensor:
        if self.ready is not self.source:
            piece = network.convert(piece, self.source, self.ready, "view")
        return self.result.conform(
            self._shift(piece, self.before, self.after).reshape(self.result.piece_shape)
        )

    def store(self, piece: torch.Tensor) -> torch.Tensor:
        piece = self._shift(piece, self.after, self.before).reshape(self.ready.piece_shape)
        return network.convert(piece, self.ready, self.source, "view")

    def _shift(self, piece: torch.Tensor, source: Holding, target: Holding) -> torch.Tensor:
        mesh = self.source.mesh
        if source.boxes == target.boxes or mesh.index is None:
            return piece
        return network.transfer(
            piece.reshape(routes.sizes(source.boxes[mesh.index])), source, target, mesh, "view"
        )


def reshape(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`view`, `squeeze` and their kin: the same elements in the same order, in another shape."""
    x = args[0]
    rest = tuple(tuple(arg) if isinstance(arg, list) else arg for arg in args[1:])
    plan, moves = _plan(op, x._layout, rest)
    piece = piece_of(x)
    if plan.result.box is None:
        return wrap(piece, plan.result)
    if not moves:
        return wrap(piece.reshape(plan.result.piece_shape), plan.result, memory_of(x))
    copy = plan.fetch(piece)
    return wrap(copy, plan.result, Memory(Source(memory_of(x), piece, copy, plan.fetch, plan.store)))


@functools.lru_cache(maxsize=4096)
def _plan(op: Op, source: Layout, args: tuple[Any, ...]) -> tuple[_Reshape, bool]:
    meta = op(torch.empty_strided(source.shape, source.stride, dtype=source.dtype, device="meta"), *args)
    shape = tuple(meta.shape)
    runs = _runs(source.shape, shape) if source.numel else []
    ready, after = [], []
    for entry in source.sbp:
        # Only a split of a run's first dim leaves each rank one stretch of the run's elements.
        run = next(((old, new) for old, new in runs if entry.dim in old), None)
        kept = broadcast if entry.dim is not None else entry
        ready.append(split(run[0][0]) if run else kept)
        after.append(split(run[1][0]) if run else kept)
    first = source if tuple(ready) == source.sbp else source.converted(tuple(ready))
    result = layout_of(source.mesh, tuple(after), shape, source.dtype, meta.stride())
    plan = _Reshape(
        source, first, _flat(first, [old for old, _ in runs]), _flat(result, [n for _, n in runs]), result
    )
    return plan, first is not source or plan.before.boxes != plan.after.boxes


def _runs(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of dims that hold the same elements in both shapes.

    Dims of size 1 belong to none, except the first of both: a batch of one row stays split.
    """
    runs = [([0], [0])] if old[:1] == new[:1] == (1,) else []
    olds, news = ([dim for dim, size in enumerate(shape) if size != 1] for shape in (old, new))
    while olds:
        left, right = [olds.pop(0)], [news.pop(0)]
        while gap := math.prod(old[dim] for dim in left) - math.prod(new[dim] for dim in right):
            right.append(news.pop(0)) if gap > 0 else left.append(olds.pop(0))
        runs.append((left, right))
    return runs


def _flat(layout: Layout, runs: list[list[int]]) -> Holding:
    steps = [math.prod(layout.shape[dim] for dim in run[1:]) for run in runs]
    boxes = tuple(
        tuple((box[run[0]][0] * step, box[run[0]][1] * step) for run, step in zip(runs, steps, strict=True))
        for box in layout.holding.boxes
    )
    return layout.holding._replace(boxes=boxes)


def as_strided(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Strides speak of one device's memory, so they mean something only for a tensor without gaps."""
    named = by_name(op, args, kwargs)
    x, size, stride, layout = args[0], tuple(named["size"]), tuple(named["stride"]), args[0]._layout
    if size == layout.shape and not named["storage_offset"] and _same_order(size, stride, layout.stride):
        return wrap(piece_of(x), layout_of(layout.mesh, layout.sbp, size, layout.dtype, stride), memory_of(x))
    absolute = named["storage_offset"] is not None and autograd.is_view(x)
    if absolute or not _same_order(layout.shape, layout.stride, dense_stride(layout.shape, layout.stride)):
        raise UnimplementedError(
            "as_strided cannot work on a view of a global tensor", hint="clone the view first"
        )
    return execution.run(op, args, kwargs, by_rule=False)


def _same_order(shape: Shape, stride: Shape, other: Shape) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(shape, stride, other, strict=True))


def in_place(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`squeeze_`, `t_` and their kin: the tensor becomes its own view."""
    x, name = args[0], base_name(op)
    if name == "resize" and tuple(args[1]) == x._layout.shape:
        return x
    if name not in ("squeeze", "unsqueeze", "t", "transpose", "as_strided"):
        raise UnimplementedError(
            f"`{name}_` cannot work on a global tensor", hint="make a new tensor instead"
        )
    view: GlobalTensor = getattr(aten, name)(*args, **kwargs)
    rebind(x, view._local_tensor, view._layout, view._memory)
    dtensor.set_geometry(x, view._layout.shape, view._layout.stride)
    return x
