"""Find the layouts of a call's results, by running it on meta tensors through the rules of `tensor/`.

A plan depends only on what all ranks know, so all make the same one, also those outside the placement.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from onemesh._torch.operators import Op, arguments, describe
from onemesh._util.callsite import warn_here
from onemesh.errors import PlacementError
from onemesh.global_tensor import as_shards
from onemesh.global_tensor.layouts import Layout, layout_of
from onemesh.global_tensor.sbp import Sbp, broadcast, partial_sum, split, summed
from onemesh.tensor import rules
from onemesh.tensor.sharded import replacing, tensors_in

_READS_VALUES = {"_local_scalar_dense", "equal", "allclose"}


class GatherWarning(UserWarning):
    """An operator has no sharding rule, so every rank runs it on the whole tensors."""


@dataclass
class Plan:
    """How to run a call.

    Attributes:
        sources: The layout that each tensor among the arguments has.
        inputs: The layout that it gets first.
        written: The positions, among those tensors, of the ones that the call changes.
        outputs: For each result its layout, or its position if it is an argument, or None if it is no tensor.
        container: `list` or `tuple` if there are several results.
        kernel: What gives the results' pieces from the inputs', if nothing else is needed.
        failure: What the call raised on meta tensors. `outputs` is then empty, and only members can run it.
    """

    sources: list[Layout]
    inputs: list[Layout]
    written: list[int]
    outputs: list[Any]
    container: type | None = None
    kernel: Callable[..., Any] | None = None
    failure: Exception | None = None
    has_run: bool = False


def make_plan(
    op: Op, args: Sequence[Any], kwargs: dict[str, Any], sources: list[Layout], by_rule: bool
) -> Plan:
    """Plan a call, whose tensors have the layouts `sources`. Without `by_rule`, it runs whole."""
    mesh, name, metas = sources[0].mesh, describe(op).name, [layout.meta() for layout in sources]
    args, kwargs = replacing(metas, (args, kwargs))
    places = {id(meta): at for at, meta in enumerate(metas)}
    written = [places[id(meta)] for meta in _written(op, arguments(op, args, kwargs))]
    inputs = [layout.with_sbp(mesh.whole) for layout in sources]
    try:
        result = _run_on_meta(op, args, kwargs)
        if any(metas[at].shape != sources[at].shape for at in written):
            raise PlacementError(
                f"`{name}` would resize a global tensor", hint="use its result, without `out=`"
            )
    except Exception as failure:  # the real kernel will raise too, unless shapes just depend on values
        if depends_on_values(failure):
            _warn(name, sources)
        return Plan(sources, inputs, written, [], None, op, failure)

    results = _as_list(result)
    sbps: list[Any] = [mesh.whole] * len(results)
    if inputs != sources and not (by_rule and rules.for_operator(op)):
        _warn(name, sources)
    elif inputs != sources:
        inputs, sbps = _by_rule(op, args, kwargs, sources, written, results) or (inputs, sbps)
    outputs = [
        places.get(id(meta), sbp and layout_of(mesh, sbp, meta.shape, meta.dtype, meta.stride()))
        if isinstance(meta, torch.Tensor)
        else None
        for meta, sbp in zip(results, sbps, strict=True)
    ]
    is_local = all(layout.is_whole for layout in inputs) or (rules.is_elementwise(op) and are_alike(inputs))
    is_local |= op.is_view and summed(inputs[0].sbp) == mesh.whole
    container = list if isinstance(result, list) else tuple if isinstance(result, tuple) else None
    return Plan(sources, inputs, written, outputs, container, op if is_local else None)


def are_alike(layouts: Sequence[Layout]) -> bool:
    """Whether the first tensor is no partial sum, and the others lie as it does or are whole scalars."""
    first = layouts[0]
    return partial_sum not in first.sbp and all(
        other.mesh is first.mesh
        and ((other.sbp, other.shape) == (first.sbp, first.shape) or (other.is_whole and not other.shape))
        for other in layouts
    )


def depends_on_values(failure: Exception) -> bool:
    """Whether a call failed on meta tensors for want of values, and not for a mistake in its arguments."""
    return isinstance(failure, NotImplementedError) or "meta" in str(failure).lower()


def _written(op: Op, named: dict[str, Any]) -> list[torch.Tensor]:
    names = describe(op).written
    if describe(op).name == "native_batch_norm" and named["training"]:  # its schema does not admit it
        names = ("running_mean", "running_var")
    return list(tensors_in([named.get(name) for name in names]))


def _as_list(result: Any) -> Sequence[Any]:
    return result if isinstance(result, list | tuple) else [result]


def _run_on_meta(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    args = [None if isinstance(arg, torch.Generator) else arg for arg in args]
    named = {name: value for name, value in kwargs.items() if name != "generator"}
    result = op(*args, **named | ({"device": "meta"} if "device" in describe(op).arguments else {}))
    if isinstance(result, int | float | complex):
        raise NotImplementedError("its result is not a tensor")
    return result


def _by_rule(
    op: Op, args: Any, kwargs: Any, sources: list[Layout], written: list[int], wholes: Sequence[Any]
) -> tuple[list[Layout], list[tuple[Sbp, ...] | None]] | None:
    """The layouts of the inputs, and each result's sbp. None if the rule needs values.

    Where the rule would sum an input, or give a view that is a copy, the input is converted first, so that
    writes are carried back to it.
    """
    mesh = sources[0].mesh
    inputs = [
        one.with_sbp(summed(one.sbp)) if at and at in written else one for at, one in enumerate(sources)
    ]
    others = [_other_splits(sources[0], dim) for dim in range(mesh.ndim)]
    while not all(layout.is_whole for layout in inputs):
        try:
            result, calls = as_shards.try_on_meta(op, args, kwargs, inputs)
        except Exception:
            break
        sbps = [as_shards.sbp_of(x, mesh) if isinstance(x, torch.Tensor) else None for x in _as_list(result)]
        for dim in range(mesh.ndim):
            if op.is_view and (calls[dim] or not _is_viewed_in_place(inputs[0], dim, wholes, sbps)):
                changed = [_with(inputs[0], dim, next(others[dim], broadcast)), *inputs[1:]]
            else:
                changed = [_summed(one, dim, inputs) if calls[dim] else one for one in inputs]
            if changed != inputs:
                inputs = changed
                break
        else:
            return inputs, sbps
    return None


def _other_splits(layout: Layout, dim: int) -> Iterator[Sbp]:
    """What to try before a gather, where a view cuts into the split along a dim of the placement."""
    ranks, taken = layout.mesh.placement.shape[dim], {entry.dim for entry in layout.sbp}
    sizes = enumerate(layout.shape if layout.sbp[dim].dim is not None else ())
    return (split(at) for at, size in sizes if size >= ranks and at not in taken)


def _is_viewed_in_place(base: Layout, dim: int, views: Sequence[torch.Tensor], sbps: list[Any]) -> bool:
    """Whether, along a dim of the placement, each rank's pieces of the views lie in its piece of the base."""
    have = base.sbp[dim]
    if have.dim is None:
        return all(sbp[dim] is have for sbp in sbps)
    kept = ((view, sbp[dim].dim) for view, sbp in zip(views, sbps, strict=True))
    return all(at is not None and view.shape[at] == base.shape[have.dim] for view, at in kept)


def _with(layout: Layout, dim: int, entry: Sbp) -> Layout:
    return layout.with_sbp((*layout.sbp[:dim], entry, *layout.sbp[dim + 1 :]))


def _summed(layout: Layout, dim: int, others: Sequence[Layout]) -> Layout:
    """A partial sum is scattered if another operand of its shape is split, which sends half as much."""
    if layout.sbp[dim] is not partial_sum:
        return layout
    splits = (one.sbp[dim] for one in others if one.shape == layout.shape and one.sbp[dim].dim is not None)
    return _with(layout, dim, next(splits, broadcast))


_warned: set[str] = set()


def _warn(name: str, layouts: Sequence[Layout]) -> None:
    mesh = layouts[0].mesh
    if name in _warned or name in _READS_VALUES or len(mesh.placement.members) == 1 or mesh.index != 0:
        return
    if any(entry.dim is not None for layout in layouts for entry in layout.sbp):
        _warned.add(name)
        warn_here(
            f"`{name}` has no sharding rule for this layout, so each rank gathers its inputs and "
            "computes all of it. The value is right; for speed, run it on pieces between `om.to_local` and "
            "`om.to_global`.",
            GatherWarning,
        )
