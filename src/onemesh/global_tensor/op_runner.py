"""Run an aten operator by its plan: convert the inputs, compute on the pieces, wrap the results.

DTensor's own dispatcher cannot do this. It raises for an operator without a rule, hands empty pieces to
kernels that refuse them, and loses a write to a view for which it had to gather.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from onemesh._torch.dtensor import Op
from onemesh._util import pytree
from onemesh.errors import PlacementError, UnimplementedError
from onemesh.global_tensor import network
from onemesh.global_tensor.core import GlobalTensor, mark_written, memory_of, piece_of, require_member, wrap
from onemesh.global_tensor.layouts import Layout, layout_of, whole_layout
from onemesh.global_tensor.memory import Memory, Source
from onemesh.global_tensor.meshes import Mesh
from onemesh.global_tensor.op_call import Call, base_name, by_name, substitute
from onemesh.global_tensor.picture import describe
from onemesh.global_tensor.planning import Plan, depends_on_values, make_plan
from onemesh.global_tensor.sbp import partial_sum
from onemesh.global_tensor.strategies import ignores_numbers

_MOST_PLANS = 1 << 14
_plans: dict[object, Plan] = {}


def run(op: Op, args: Sequence[Any], kwargs: dict[str, Any], by_rule: bool = True) -> Any:
    """Run `op`, below autograd. Without `by_rule`, every member runs it on the whole tensors."""
    if kwargs and getattr(kwargs.get("device"), "type", None) == "meta" and type(args[0]) is GlobalTensor:
        return op(args[0]._layout.meta(), *args[1:], **kwargs)
    key: list[Any] = [id(op), by_rule, *kwargs]
    by_type, tensors, held = ignores_numbers(op), list[Any](), list[torch.Tensor]()
    local_args, local_kwargs = _unwrap(args, key, by_type, tensors, held), {}
    if kwargs:
        local_kwargs = dict(zip(kwargs, _unwrap(kwargs.values(), key, by_type, tensors, held), strict=True))
    plan = _plans.get(signature := tuple(key))
    if plan is None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = _plans[signature] = make_plan(Call(op, args, kwargs, _layouts(op, tensors)), by_rule)

    pieces = held
    if plan.inputs != plan.sources and plan.sources[0].is_member:
        pieces = [
            piece if want is have else network.convert(piece, have, want, base_name(op))
            for piece, have, want in zip(held, plan.sources, plan.inputs, strict=True)
        ]
        local_args, local_kwargs = substitute(args, kwargs, pieces)
    result = _compute(op, plan, local_args, local_kwargs)
    for i in plan.written:
        if pieces[i] is not held[i]:
            held[i].copy_(network.convert(pieces[i], plan.inputs[i], plan.sources[i], base_name(op)))
        mark_written(tensors[i])

    if plan.failure is not None:
        changed, mesh = {id(pieces[i]): tensors[i] for i in plan.written}, plan.sources[0].mesh
        return pytree.map_tensors(
            lambda x: changed[id(x)] if id(x) in changed else _wrap_whole(x, mesh), result
        )
    memory = _view_memory(op, plan, tensors[0], held[0], pieces[0]) if op.is_view else None
    results = [
        tensors[output] if type(output) is int else _wrap_result(op, piece, output, memory)
        for piece, output in zip(result if plan.container else [result], plan.outputs, strict=True)
    ]
    return plan.container(results) if plan.container else results[0]


def _unwrap(
    values: Iterable[Any], key: list[Any], by_type: bool, tensors: list[Any], pieces: list[Any]
) -> list[Any]:
    """`values` with pieces in place of tensors. It lists both, and puts what a plan depends on in `key`."""
    unwrapped = []
    for value in values:
        kind = type(value)
        if kind is GlobalTensor:
            key.append(value._layout)
            tensors.append(value)
            pieces.append(value := piece_of(value))
        elif kind is int or kind is float or kind is bool:
            key.append(kind if by_type else (kind, value))
        elif kind is list and value and type(value[0]) is int and not by_type:  # sizes or dims
            key.append((tuple, *value))
        elif kind is list or kind is tuple:
            key.append((list, len(value)))
            value = _unwrap(value, key, by_type, tensors, pieces)
        elif isinstance(value, torch.Tensor):
            key.append((value.shape, value.stride(), value.dtype))
            tensors.append(value)
            pieces.append(value)
        else:
            key.append(kind if kind is torch.Generator else value)
        unwrapped.append(value)
    return unwrapped


def _layouts(op: Op, tensors: list[Any]) -> list[Layout]:
    mesh, *others = dict.fromkeys(each._layout.mesh for each in tensors if isinstance(each, GlobalTensor))
    if others:
        raise PlacementError(
            f"`{base_name(op)}` needs its tensors on one placement, but got {mesh.placement} and "
            f"{others[0].placement}",
            hint="move one with `om.to_global(x, placement=other.placement)`",
        )
    return [each._layout if isinstance(each, GlobalTensor) else whole_layout(mesh, each) for each in tensors]


def _compute(op: Op, plan: Plan, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if plan.is_idle:
        zeros = [each.empty_piece().zero_() if isinstance(each, Layout) else None for each in plan.outputs]
        return zeros if plan.container else zeros[0]
    if plan.failure is not None:
        if depends_on_values(plan.failure):
            require_member(plan.sources[0], "item()" if "scalar" in base_name(op) else f"`{base_name(op)}`")
        if isinstance(plan.failure, PlacementError) or not plan.sources[0].is_member:
            raise plan.failure
    if "device" in kwargs:  # a result stays on its placement; `.to` is what changes that
        kwargs["device"] = None
    if plan.kernel is None:
        return op(*args, **kwargs)
    return plan.kernel(op, by_name(op, args, kwargs), plan.inputs, plan.outputs)


def _view_memory(op: Op, plan: Plan, base: Any, held: torch.Tensor, viewed: torch.Tensor) -> Memory:
    """What a view shares with its base. If the base was converted first, the view is one of that copy."""
    if viewed is held:
        return memory_of(base)
    there, back, kind = plan.sources[0], plan.inputs[0], base_name(op)
    fetch = functools.partial(network.convert, source=there, target=back, kind=kind)
    store = functools.partial(network.convert, source=back, target=there, kind=kind)
    return Memory(Source(memory_of(base), held, viewed, fetch, store))


def _wrap_result(op: Op, piece: torch.Tensor | None, layout: Layout | None, memory: Memory | None) -> Any:
    if piece is None or layout is None:
        return None
    # Meta kernels can be wrong about the side results and the dtypes of a device's kernels.
    if piece.shape != layout.piece_shape:
        if layout.is_whole or piece.shape == (0,):
            return _wrap_whole(piece, layout.mesh)
        raise UnimplementedError(
            f"the rule of `{base_name(op)}` gave a piece of shape {list(piece.shape)} for {describe(layout)}",
            hint="convert its inputs to `om.sbp.broadcast` first",
        )
    if piece.dtype != layout.dtype:
        layout = layout_of(layout.mesh, layout.sbp, layout.shape, piece.dtype, layout.stride)
    if memory is not None:
        return wrap(piece, layout, memory)
    if not layout.shape and partial_sum in layout.sbp:
        # A scalar is summed at once, so that one rank can read a loss by itself.
        whole = layout.with_sbp(layout.mesh.whole)
        return wrap(network.convert(piece, layout, whole, base_name(op)), whole)
    return wrap(layout.conform(piece), layout)


def _wrap_whole(result: torch.Tensor, mesh: Mesh) -> GlobalTensor:
    if result.layout != torch.strided:
        raise UnimplementedError(
            f"a global tensor must be dense, but this one would be {result.layout}",
            hint="leave out `sparse=True`, or work on pieces from `om.to_local`",
        )
    return wrap(result, whole_layout(mesh, result))
