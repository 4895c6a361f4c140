"""Decide how one call runs: by DTensor's sharding propagation or `strategies.py`, else whole on every rank.

A plan depends only on what all ranks know, so all make the same one.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from onemesh._torch import dtensor
from onemesh._util.callsite import warn_here
from onemesh.errors import PlacementError
from onemesh.global_tensor import local_kernels
from onemesh.global_tensor.layouts import Layout, layout_of
from onemesh.global_tensor.op_call import Call, Operand, as_list, substitute
from onemesh.global_tensor.sbp import Sbp, broadcast, from_dtensor, partial_sum, summed, to_dtensor
from onemesh.global_tensor.strategies import Strategy, strategies_for

# DTensor's rules may keep a partial sum only through these, which are linear beyond doubt.
_LINEAR = {"mm", "bmm", "addmm", "sum", "t", "transpose", "permute", "unsqueeze", "expand", "stack", "split"}
_READS_VALUES = {"_local_scalar_dense", "equal", "allclose"}


class GatherWarning(UserWarning):
    """An operator has no sharding rule, so every rank runs it on the whole tensors."""


@dataclass
class Plan:
    """How to run a call.

    Attributes:
        sources: The layout that each tensor among the arguments has.
        inputs: The layout that it needs.
        written: The positions, among those tensors, of the ones that the call changes.
        outputs: For each result its layout, or its position if it is an argument, or None if it is left out.
        container: `list` or `tuple` if there are several results.
        kernel: What runs on the pieces in place of the operator.
        is_idle: Whether this rank has nothing to compute: its results are empty, or zeros of a sum.
        failure: What the call raised on meta tensors. `outputs` is then empty, and only members can run it.
    """

    sources: list[Layout]
    inputs: list[Layout]
    written: list[int]
    outputs: list[Any]
    container: type | None = None
    kernel: local_kernels.Kernel | None = None
    is_idle: bool = False
    failure: Exception | None = None


def make_plan(call: Call, by_rule: bool) -> Plan:
    """Plan a call. Without `by_rule`, it runs whole."""
    sources, whole = [each.layout for each in call.operands], call.mesh.whole
    written = [call.operands.index(each) for each in call.written]
    try:
        container, returned = _run_on_meta(call)
    except Exception as failure:  # the real kernel will raise too, unless shapes just depend on values
        if depends_on_values(failure):
            _warn(call)
        return Plan(sources, [layout.with_sbp(whole) for layout in sources], written, [], failure=failure)

    sbps = None
    if by_rule and not all(layout.is_whole for layout in sources):
        strategies = strategies_for(call.op)
        sbps = _cheapest(call, strategies(call)) if strategies else _ask_dtensor(call)
    if sbps is None:
        _warn(call)
        sbps = [whole] * (len(sources) + len(call.results))
    inputs = [layout.with_sbp(sbp) for layout, sbp in zip(sources, sbps, strict=False)]
    layouts = [
        None if meta is None else layout_of(call.mesh, sbp or whole, meta.shape, meta.dtype, meta.stride())
        for meta, sbp in zip(call.results, sbps[len(sources) :], strict=True)
    ]
    outputs = [returned.get(id(meta), layout) for meta, layout in zip(call.results, layouts, strict=True)]
    plan = Plan(sources, inputs, written, outputs, container, is_idle=not sources[0].is_member)
    if not all(layout.is_whole for layout in inputs):
        plan.kernel = local_kernels.kernel_for(call.op)
        if plan.kernel not in local_kernels.COLLECTIVE:
            results = [*filter(None, layouts), *(inputs[index] for index in written)]
            plan.is_idle |= _is_idle(inputs, results, bool(written))
    return plan


def depends_on_values(failure: Exception) -> bool:
    """Whether a call failed on meta tensors for want of values, and not for a mistake in its arguments."""
    return isinstance(failure, NotImplementedError) or "meta" in str(failure).lower()


def _run_on_meta(call: Call) -> tuple[type | None, dict[int, int]]:
    """Fill `call.results`. Returns their container, and each written meta tensor's position by its id."""
    metas = {each: each.layout.meta() for each in call.operands}
    args, kwargs = substitute(call.args, call.kwargs, metas.values())
    args = [None if isinstance(arg, torch.Generator) else arg for arg in args]
    kwargs.pop("generator", None)
    result = call.op(*args, **{**kwargs, **({"device": "meta"} if "device" in call.named else {})})
    call.results = list(as_list(result))
    if not all(each is None or isinstance(each, torch.Tensor) for each in call.results):
        raise NotImplementedError("its result is not a tensor")
    if any(metas[each].shape != each.shape for each in call.written):
        raise PlacementError(
            f"`{call.name}` would resize a global tensor", hint="use its result, without `out=`"
        )
    container = list if isinstance(result, list) else tuple if isinstance(result, tuple) else None
    return container, {id(metas[each]): call.operands.index(each) for each in call.written}


def _ask_dtensor(call: Call) -> list[Any] | None:
    """The sbp of each operand and then of each result, by DTensor's rule; None if we cannot follow it."""
    if call.name == "squeeze_copy":  # it would also drop a dim of which a rank happens to hold one index
        return None
    tensors = [*call.operands, *call.results]
    linear = call.name in _LINEAR and all(each.dtype.is_floating_point for each in tensors)

    def spec(operand: Operand) -> Any:
        layout = operand.layout
        placements = map(to_dtensor, layout.sbp if linear else summed(layout.sbp))
        return dtensor.spec(call.mesh.as_first_member, placements, layout.shape, layout.stride, layout.dtype)

    args, kwargs = substitute(call.args, call.kwargs, map(spec, call.operands))
    answer = dtensor.propagate(call.op, args, kwargs, resized=call.name in local_kernels.RESIZED)
    if answer is None or len(answer[0]) != len(call.operands) or len(answer[1]) != len(call.results):
        return None
    sbps: list[Any] = [each and tuple(from_dtensor(one) for one in each) for each in answer[0] + answer[1]]

    # Some rules use placements that we lack, or pair up pieces that do not correspond.
    split_sizes: dict[int, int] = {}
    for tensor, sbp in zip(tensors, sbps, strict=True):
        for level, entry in enumerate(sbp if sbp and tensor is not None else ()):
            addable = tensor.dtype.is_floating_point or (call.name == "sum" and tensor.dtype != torch.bool)
            if entry is None or (entry is partial_sum and not addable):
                return None
            if entry.dim is not None:
                size = tensor.shape[entry.dim] if 0 <= entry.dim < tensor.ndim else None
                if size is None or split_sizes.setdefault(level, size) != size:
                    return None
    return sbps


def _cheapest(call: Call, strategies: Iterable[Strategy]) -> list[tuple[Sbp, ...]]:
    """The sbp of each operand and then of each result, by the cheapest strategy along each mesh dim."""
    options = [Strategy({}, broadcast), *strategies]
    chosen = [
        min(options, key=lambda option: sum(_cost(call, each, dim, option) for each in call.operands))
        for dim in range(call.mesh.ndim)
    ]
    return [tuple(option.inputs.get(each, broadcast) for option in chosen) for each in call.operands] + [
        tuple(out if isinstance(out, Sbp) else out[index] for _, out in chosen)
        for index in range(len(call.results))
    ]


def _cost(call: Call, operand: Operand, dim: int, strategy: Strategy) -> float:
    have, want = operand.layout.sbp[dim], strategy.inputs.get(operand, broadcast)
    if have is want:
        return 0
    if want is partial_sum:  # free now, but it puts off a sum that later operators may each have to make
        weight = 3.0
    elif have is broadcast:
        weight = 1e-6
    else:
        weight = (1 if have is partial_sum else 0.5) * (2 if want is broadcast else 1)
    return (weight + (1e6 if operand in call.written else 0)) * (operand.layout.numel + 1)


def _is_idle(inputs: list[Layout], results: list[Layout], writes: bool) -> bool:
    """Many kernels refuse empty tensors, so a rank that has no share of the work must not call them."""
    filled = [layout for layout in results if 0 not in layout.piece_shape]
    if not filled:
        return True
    left_out = any(0 in layout.piece_shape and layout.numel for layout in inputs)
    sums_only = all(partial_sum in layout.sbp for layout in filled)
    return left_out and sums_only and not writes and not any(partial_sum in layout.sbp for layout in inputs)


_warned: set[str] = set()


def _warn(call: Call) -> None:
    members = call.mesh.placement.members
    if call.name in _warned or call.name in _READS_VALUES or len(members) == 1 or call.mesh.index != 0:
        return
    if any(entry.dim is not None for each in call.operands for entry in each.layout.sbp):
        _warned.add(call.name)
        warn_here(
            f"`{call.name}` has no sharding rule for this layout, so each rank gathers its inputs and "
            "computes all of it. The value is right; for speed, run it on pieces between `om.to_local` and "
            "`om.to_global`.",
            GatherWarning,
        )
