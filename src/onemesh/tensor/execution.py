"""Run a plan: redistribute the arguments, call the function on the shards, and wrap its results."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from onemesh._torch import autograd
from onemesh.tensor import fallback, redistribute
from onemesh.tensor.owners import Placement
from onemesh.tensor.plans import Plan
from onemesh.tensor.random import stream
from onemesh.tensor.rules.table import writes
from onemesh.tensor.sharded import Sharded, from_local, is_sharded, map_tensors, replacing, tensors_in, unwrap

Tensor = torch.Tensor


def run(plan: Plan, args: Any, kwargs: dict[str, Any]) -> Any:
    """The function's result. NotImplemented for a draw outside a step, which must be made whole."""
    axis, func = plan.axis, plan.func
    assert func is not None
    if plan.draws is not None and not stream.is_keyed():
        return NotImplemented
    if plan.shortcut and (result := plan.shortcut(*args, **kwargs)) is not NotImplemented:
        return result
    if not plan.inputs:
        fallback.warn_of_gather(func, [x for x in tensors_in((args, kwargs)) if is_sharded(x, axis)])
    targets = iter(plan.targets)
    given, named = map_tensors(lambda x: redistribute.local_as(x, axis, next(targets)), (args, kwargs))
    placements = [one for one in (*plan.targets, *plan.outputs) if one]
    helds = [axis.held(one.owners) for one in placements]
    idle = helds and not any(held.count for held in helds)
    with stream.at(axis, placements[0], plan.draws) if plan.draws and helds else contextlib.nullcontext():
        result = _without_rows(plan, given, named) if idle else func(*given, **named)
    if result is NotImplemented:
        return result
    if helds:
        redistribute.note_idle(helds[0], result)
    return finish(plan, result, args, kwargs)


def finish(plan: Plan, result: Any, args: Any, kwargs: Any) -> Any:
    """Wrap what the function gave for the shards, or all-reduce it if it is a partial sum."""
    first = args[0] if args else None
    if type(first) is Sharded and result is first._local:
        return first
    if isinstance(result, Tensor):
        placed: Any = _place(plan, 0, result)
        if plan.direct and not plan.sums:
            plan.layout = placed._layout
        return placed if plan.then is None else plan.then(placed, first)
    numbers = iter(range(1 << 62))
    return map_tensors(lambda x: _place(plan, next(numbers), x), result)


def _place(plan: Plan, number: int, local: Tensor) -> Tensor:
    placement = _nth(plan.outputs, number)
    if plan.sums and placement is None:
        return redistribute.total(local, plan.axis, next(one.owners for one in plan.targets if one))
    result = local if placement is None else from_local(local, plan.axis, placement)
    before = _nth(plan.restores, number) if plan.restores else None
    if before is not None and result.ndim > before.dim and result.shape[before.dim] == before.owners.size:
        return redistribute.shard(result, plan.axis, before)
    return result


def _nth(placements: Sequence[Placement | None], number: int) -> Placement | None:
    return placements[min(number, len(placements) - 1)]


def _without_rows(plan: Plan, args: Any, kwargs: dict[str, Any]) -> Any:
    """The call on a rank whose shards are empty. If torch refuses those, a dummy row shows the shapes."""
    func = plan.func
    assert func is not None
    if not plan.needs_rows and plan.draws is None:
        with contextlib.suppress(RuntimeError, IndexError, ValueError):
            result = func(*args, **kwargs)
            placed = [(x, _nth(plan.outputs, number)) for number, x in enumerate(tensors_in(result))]
            if all(one is None or not x.shape[one.dim] for x, one in placed):
                return result
    targets = iter(plan.targets)
    least = min(one.owners.size for one in plan.targets if one) or 1
    with autograd.unpacked():
        given, named = map_tensors(lambda x: dummy_row(x, next(targets), least), (args, kwargs))
        tried = func(*given, **named)
    inputs, results = list(tensors_in((args, kwargs))), list(tensors_in(tried))
    if writes(func):
        return touch(inputs[0], inputs[1:])
    shapes = [list(x.shape) for x in results]
    for number, shape in enumerate(shapes):
        if (placement := _nth(plan.outputs, number)) is not None:
            shape[placement.dim] = 0
    return replacing(redistribute.zeros_after(inputs, results, shapes), tried)


def dummy_row(x: Tensor, placement: Placement | None, least: int = 0) -> Tensor:
    """One row in place of an empty shard: of ones, or for integers of zeros, which are valid indices."""
    if placement is None:
        return x
    shape = list(x.shape)
    shape[placement.dim] = max(placement.owners.size // least, 1) if least else 1
    row = unwrap(x)[0].new_full(shape, x.is_floating_point() or x.is_complex())
    return row.requires_grad_(x.requires_grad).clone()


def touch(target: Tensor, sources: Sequence[Tensor]) -> Tensor:
    """Record an in-place write to an empty shard, so that this rank's graph matches the others'."""
    plain = unwrap(target)[0]
    trains = plain.is_floating_point() and any(x.requires_grad for x in sources)
    like = plain.new_empty(0).requires_grad_(trains)
    plain.add_(*redistribute.zeros_after(sources, [like], [plain.shape]))
    return target
