"""Run any function on one row's own tensors, such as `x[i]`, on the rank that holds them.

The other ranks need only the results' shapes. They work them out on the `meta` device, or ask the owner where
the shapes depend on values.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from onemesh._torch import compiler, functions, operators, wrappers
from onemesh.tensor import collectives, execution, redistribute
from onemesh.tensor.aliases import shares_memory
from onemesh.tensor.axis import Axis
from onemesh.tensor.context import context
from onemesh.tensor.owners import Owners, Placement
from onemesh.tensor.rules.table import writes
from onemesh.tensor.sharded import from_local, is_sharded, map_tensors, replacing, tensors_in, unwrap

Tensor = torch.Tensor

# These give no tensor, or change an argument other than the first.
_OTHERS = frozenset(
    """item tolist numpy equal allclose is_nonzero __bool__ __int__ __float__ __index__ __complex__ batch_norm
    instance_norm native_batch_norm to cpu cuda type_as new new_zeros new_ones new_empty new_full""".split()  # noqa: SIM905
)


@functools.cache
def _is_pure(func: Callable[..., Any]) -> bool:
    """Whether the owner may run it by itself: it is torch's, draws nothing, and has no hidden effect."""
    name = functions.native_name(func)
    if name is None or "::" in name or name in _OTHERS:
        return False
    return not operators.tags(name) & {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view}


def on_owner(func: Callable[..., Any], args: Any, kwargs: Any, axis: Axis, owners: Sequence[Owners]) -> Any:
    """The call's result. NotImplemented unless one rank holds all sharded arguments, and may work alone."""
    holders = {int(one.holders[0]) for one in owners}
    if len(holders) > 1 or not _is_pure(func) or (writes(func) and not is_sharded(args[0], axis)):
        return NotImplemented
    holder = holders.pop()
    owner, inputs = axis.rank_of(holder), list(tensors_in((args, kwargs)))
    given, named = map_tensors(lambda x: x._local if is_sharded(x, axis) else x, (args, kwargs))
    outline, bases = _on_meta(func, args, kwargs)
    if outline is NotImplemented and compiler.is_tracing():
        return NotImplemented
    if any(base is not None and not x.ndim for x, base in zip(tensors_in(outline), bases, strict=True)):
        return NotImplemented  # a single number is whole on all ranks, and then no view
    result: Any = NotImplemented
    if outline is NotImplemented and not writes(func):
        if owner == axis.rank:
            result, outline = _tried(func, given, named)
        told = collectives.exchange(axis, [outline] * (outline is not NotImplemented))[owner]
        if not told:
            return NotImplemented
        outline, bases = told[0], [None] * len(list(tensors_in(told[0])))
    elif owner == axis.rank:
        result = func(*given, **named)
    context.irregular |= torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    if writes(func):
        if owner != axis.rank:
            execution.touch(given[0], inputs[1:])
        return None if func.__name__ == "__setitem__" else args[0]
    shapes = list(tensors_in(outline))
    mine = list(tensors_in(result)) if owner == axis.rank else _nothing(inputs, shapes, bases, axis)
    placed = (
        from_local(local, axis, Placement(0, Owners.item(len(x), holder)))
        if x.ndim
        else redistribute.total(local, axis, Owners.item(0, holder))
        for x, local in zip(shapes, mine, strict=True)
    )
    return replacing(placed, outline)


def _nothing(
    inputs: list[Tensor], results: list[Tensor], bases: Sequence[int | None], axis: Axis
) -> list[Tensor]:
    """The other ranks' empty shards of the `results`. A view stays a view, and so shares its version."""
    shapes = [[0, *x.shape[1:]] if x.ndim else [] for x in results]
    inputs = sorted(inputs, key=lambda x: not is_sharded(x, axis)) if not any(bases) else inputs
    zeros = redistribute.zeros_after(inputs, results, shapes)
    return [
        zero if base is None or zero.dtype != inputs[base].dtype else unwrap(inputs[base])[0].view(zero.shape)
        for zero, base in zip(zeros, bases, strict=True)
    ]


def _meta(x: Tensor) -> Tensor:
    trains = x.requires_grad and torch.is_grad_enabled()
    return torch.empty(tuple(map(int, x.shape)), dtype=x.dtype, device="meta", requires_grad=trains).clone()


def _on_meta(func: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, list[int | None]]:
    """The result without values, and for each of its tensors the sharded argument that it is a view of."""
    inputs = list(tensors_in((args, kwargs)))
    if torch.is_autocast_enabled(inputs[0].device.type) or kwargs.get("device") is not None:
        return NotImplemented, []
    metas = [_meta(x) for x in inputs]
    try:
        with wrappers.unwatched():
            given, named = replacing(metas, (args, kwargs))
            result = func(*given, **named)
    except Exception:  # a fault in the arguments is raised again, by the real call
        return NotImplemented, []
    views = [
        [n for n, x in enumerate(metas) if shares_memory(x, y) and is_sharded(inputs[n])]
        for y in tensors_in(result)
    ]
    return result, [next(iter(found), None) for found in views]


def _tried(func: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The owner's result, and the same on `meta`. If it fails, all ranks gather, and so all raise."""
    try:
        result = func(*args, **kwargs)
    except (RuntimeError, IndexError, ValueError, TypeError):
        return NotImplemented, NotImplemented
    found = list(tensors_in(result))
    plain = all(
        x.layout == torch.strided and x.device == next(tensors_in((args, kwargs))).device for x in found
    )
    viewed = any(
        shares_memory(unwrap(x)[0], unwrap(y)[0])
        for x in tensors_in((args, kwargs))
        for y in found
        if not y.ndim
    )
    if not found or not plain or viewed:
        return NotImplemented, NotImplemented
    return result, map_tensors(lambda x: _meta(x).detach().requires_grad_(x.requires_grad), result)
