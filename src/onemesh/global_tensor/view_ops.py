"""Changes of shape that keep a tensor split, whether or not its dims divide.

DTensor refuses to flatten 5 rows of 3 on two ranks: the pieces have 9 and 6 elements, and those of a
flat tensor 8 and 7. Here the one element in between changes ranks.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from onemesh._torch import autograd, dtensor
from onemesh._torch.operators import Op, arguments, describe
from onemesh.errors import UnimplementedError
from onemesh.global_tensor import network
from onemesh.global_tensor.core import memory_of, piece_of, rebind, wrap
from onemesh.global_tensor.layouts import Layout, Shape, dense_stride, layout_of, same_strides
from onemesh.global_tensor.memory import Memory, Source
from onemesh.global_tensor.op_runner import run
from onemesh.global_tensor.sbp import broadcast, split

Steps = list[tuple[Layout, Layout]]


def reshape(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`view` and `squeeze`: the same elements in the same order, in another shape."""
    x, rest = args[0], tuple(tuple(arg) if isinstance(arg, list) else arg for arg in args[1:])
    piece, (result, steps) = piece_of(x), _plan(op, x._layout, rest)
    if not (steps and result.is_member):
        return wrap(piece.reshape(result.piece_shape), result, memory_of(x))
    fetch = functools.partial(_follow, steps, result)
    store = functools.partial(_follow, [(after, before) for before, after in reversed(steps)], x._layout)
    copy = fetch(piece)
    return wrap(copy, result, Memory(Source(memory_of(x), piece, copy, fetch, store)))


def _follow(steps: Steps, result: Layout, piece: torch.Tensor) -> torch.Tensor:
    for before, after in steps:
        piece = network.convert(piece.reshape(before.piece_shape), before, after, "view")
    return result.conform(piece.reshape(result.piece_shape))


@functools.lru_cache(maxsize=4096)
def _plan(op: Op, source: Layout, args: tuple[Any, ...]) -> tuple[Layout, Steps]:
    """The layout of the result, and the conversions that lead to it. Mostly there are none."""
    meta = op(source.meta(), *args)
    groups = _groups(source.shape, tuple(meta.shape)) if source.numel else []
    old_sbp, new_sbp = [], []
    for entry in source.sbp:
        # Only a split of a group's first dim leaves each rank one stretch of the group's elements.
        group = next(((old, new) for old, new in groups if entry.dim in old), None)
        kept = broadcast if entry.dim is not None else entry
        old_sbp.append(split(group[0][0]) if group else kept)
        new_sbp.append(split(group[1][0]) if group else kept)
    ready = source if tuple(old_sbp) == source.sbp else source.contiguous(tuple(old_sbp))
    result = layout_of(source.mesh, tuple(new_sbp), meta.shape, source.dtype, meta.stride())
    before, after = _flat(ready, [old for old, _ in groups]), _flat(result, [new for _, new in groups])
    steps = [] if ready is source else [(source, ready)]
    return result, steps if before.boxes == after.boxes else [*steps, (before, after)]


def _groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest groups of dims that hold the same elements in both shapes.

    Dims of size 1 belong to none, except the first of both: a batch of one row stays split.
    """
    groups = [([0], [0])] if old[:1] == new[:1] == (1,) else []
    olds, news = ([dim for dim, size in enumerate(shape) if size != 1] for shape in (old, new))
    while olds:
        left, right = [olds.pop(0)], [news.pop(0)]
        while gap := math.prod(old[dim] for dim in left) - math.prod(new[dim] for dim in right):
            right.append(news.pop(0)) if gap > 0 else left.append(olds.pop(0))
        groups.append((left, right))
    return groups


def _flat(layout: Layout, groups: list[list[int]]) -> Layout:
    """The layout of the same pieces once each group of dims is flattened into one dim."""
    firsts = {group[0]: math.prod(layout.shape[dim] for dim in group[1:]) for group in groups}
    boxes = tuple(
        tuple((box[dim][0] * step, box[dim][1] * step) for dim, step in firsts.items())
        for box in layout.boxes
    )
    sbp = tuple(entry if entry.dim is None else split(list(firsts).index(entry.dim)) for entry in layout.sbp)
    shape = tuple(layout.shape[dim] * step for dim, step in firsts.items())
    return layout_of(layout.mesh, sbp, shape, layout.dtype, boxes=boxes)


def as_strided(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Strides speak of one device's memory, so they mean something only for a tensor without gaps."""
    named = describe(op).arguments | arguments(op, args, kwargs)
    x, size, stride, layout = args[0], tuple(named["size"]), tuple(named["stride"]), args[0]._layout
    if size == layout.shape and not named["storage_offset"] and same_strides(size, stride, layout.stride):
        return wrap(piece_of(x), layout_of(layout.mesh, layout.sbp, size, layout.dtype, stride), memory_of(x))
    absolute = named["storage_offset"] is not None and autograd.is_view(x)
    if absolute or not same_strides(layout.shape, layout.stride, dense_stride(layout.shape, layout.stride)):
        raise UnimplementedError(
            "as_strided cannot work on a view of a global tensor", hint="clone the view first"
        )
    return run(op, args, kwargs, by_rule=False)


def in_place(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`squeeze_`, `t_` and the like: the tensor becomes its own view."""
    x, name = args[0], describe(op).name
    if name == "resize" and tuple(args[1]) == x._layout.shape:
        return x
    if name not in ("squeeze", "unsqueeze", "t", "transpose", "as_strided"):
        raise UnimplementedError(
            f"`{name}_` cannot work on a global tensor", hint="make a new tensor instead"
        )
    view = getattr(torch.ops.aten, name)(*args, **kwargs)
    rebind(x, piece_of(view), view._layout, view._memory)
    dtensor.set_geometry(x, view._layout.shape, view._layout.stride)
    return x
