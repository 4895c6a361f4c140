"""Run an aten operator by its plan: convert the inputs, let `tensor/` compute, and wrap the results."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from onemesh._torch import operators
from onemesh._torch.operators import Op
from onemesh._util import pytree
from onemesh.errors import PlacementError, UnimplementedError
from onemesh.global_tensor import as_shards, network
from onemesh.global_tensor.core import GlobalTensor, mark_written, memory_of, piece_of, require_member, wrap
from onemesh.global_tensor.layouts import Layout, layout_of, whole_layout
from onemesh.global_tensor.memory import Memory, Source
from onemesh.global_tensor.meshes import Mesh
from onemesh.global_tensor.picture import describe
from onemesh.global_tensor.planning import Plan, depends_on_values, make_plan
from onemesh.tensor import rules
from onemesh.tensor.sharded import replacing

_MOST_PLANS = 1 << 14
_plans: dict[object, Plan] = {}


def run(op: Op, args: Sequence[Any], kwargs: dict[str, Any], by_rule: bool = True) -> Any:
    """Run `op`, below autograd. Without `by_rule`, every member runs it on the whole tensors."""
    if kwargs and "device" in kwargs:
        if getattr(kwargs["device"], "type", None) == "meta" and type(args[0]) is GlobalTensor:
            return op(args[0]._layout.meta(), *args[1:], **kwargs)
        kwargs = {**kwargs, "device": None}  # a result stays on its placement; `.to` is what changes that
    name, by_type, defaults = _traits(op)
    key: list[Any] = [id(op), by_rule, torch.get_default_dtype(), *kwargs]
    tensors, held = list[Any](), list[torch.Tensor]()
    given, named = _unwrap(args, key, by_type, tensors, held), {}
    if kwargs:
        named = dict(zip(kwargs, _unwrap(kwargs.values(), key, by_type, tensors, held), strict=True))
    plan = _plans.get(signature := tuple(key))
    if plan is None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        full = [*given, *defaults[len(given) :]]
        plan = _plans[signature] = make_plan(op, full, named, _layouts(name, tensors), by_rule)

    pieces, first = held, plan.sources[0]
    if plan.failure is not None:
        _raise_unless_it_runs(name, plan.failure, first)
    if plan.inputs != plan.sources and first.is_member:
        pieces = [
            piece if want is have else network.convert(piece, have, want, name)
            for piece, have, want in zip(held, plan.sources, plan.inputs, strict=True)
        ]
        given, named = replacing(pieces, (given, named))
    if not first.is_member:
        results = [each.empty_piece() if isinstance(each, Layout) else None for each in plan.outputs]
    elif plan.kernel is None:
        results = _by_rule(op, name, plan, [*given, *defaults[len(given) :]], named, pieces)
    else:
        result = plan.kernel(*given, *() if plan.kernel is op else defaults[len(given) :], **named)
        results = result if plan.container or plan.failure else [result]
    for i in plan.written:
        if pieces[i] is not held[i]:
            held[i].copy_(network.convert(pieces[i], plan.inputs[i], plan.sources[i], name))
        mark_written(tensors[i])

    if plan.failure is not None:
        changed = {id(pieces[i]): tensors[i] for i in plan.written}
        return pytree.map_tensors(
            lambda x: changed[id(x)] if id(x) in changed else _wrap_whole(x, first.mesh), results
        )
    memory = _view_memory(name, plan, tensors[0], held[0], pieces[0]) if op.is_view else None
    results = [
        tensors[output] if type(output) is int else _wrap_result(name, piece, output, memory)
        for piece, output in zip(results, plan.outputs, strict=True)
    ]
    return plan.container(results) if plan.container else results[0]


def _by_rule(op: Op, name: str, plan: Plan, args: Any, kwargs: Any, pieces: list[torch.Tensor]) -> list[Any]:
    """The results' pieces. The first call also finds out whether later ones can skip the wrappers."""
    inputs = list(zip(pieces, plan.inputs, strict=True))
    results, moved = as_shards.run(op, name, args, kwargs, inputs, plan.outputs)
    if moved and op.is_view and any(piece.numel() for piece in results):
        raise _no_piece(name, "a copy in place of a view", plan.sources[0])
    if not (moved or plan.has_run):
        plan.kernel = as_shards.kernel_of(op, args, kwargs, inputs)
    plan.has_run = True
    return results


@functools.cache
def _traits(op: Op) -> tuple[str, bool, list[Any]]:
    """Its name, whether only the types of its numbers matter, and the defaults that the dispatcher drops."""
    operator = operators.describe(op)
    return operator.name, rules.is_elementwise(op), list(operator.arguments.values())[: operator.positional]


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


def _layouts(name: str, tensors: list[Any]) -> list[Layout]:
    mesh, *others = dict.fromkeys(each._layout.mesh for each in tensors if isinstance(each, GlobalTensor))
    if others:
        raise PlacementError(
            f"`{name}` needs its tensors on one placement, but got {mesh.placement} and "
            f"{others[0].placement}",
            hint="move one with `om.to_global(x, placement=other.placement)`",
        )
    return [each._layout if isinstance(each, GlobalTensor) else whole_layout(mesh, each) for each in tensors]


def _raise_unless_it_runs(name: str, failure: Exception, layout: Layout) -> None:
    """A call that has failed on meta tensors is left to the real kernel, on the ranks that have values."""
    if depends_on_values(failure):
        require_member(layout, "item()" if "scalar" in name else f"`{name}`")
    if isinstance(failure, PlacementError) or not layout.is_member:
        raise failure


def _no_piece(name: str, what: str, layout: Layout) -> UnimplementedError:
    return UnimplementedError(
        f"the rule of `{name}` gave {what} for {describe(layout)}",
        hint="convert its inputs to `om.sbp.broadcast` first",
    )


def _view_memory(name: str, plan: Plan, base: Any, held: torch.Tensor, viewed: torch.Tensor) -> Memory:
    """What a view shares with its base. If the base was converted first, the view is one of that copy."""
    if viewed is held:
        return memory_of(base)
    there, back = plan.sources[0], plan.inputs[0]
    fetch = functools.partial(network.convert, source=there, target=back, kind=name)
    store = functools.partial(network.convert, source=back, target=there, kind=name)
    return Memory(Source(memory_of(base), held, viewed, fetch, store))


def _wrap_result(name: str, piece: Any, layout: Layout | None, memory: Memory | None) -> Any:
    if piece is None or layout is None:
        return None if isinstance(piece, torch.Tensor) else piece
    # Meta kernels can be wrong about the side results and the dtypes of a device's kernels.
    if piece.shape != layout.piece_shape:
        if layout.is_whole:
            return _wrap_whole(piece, layout.mesh)
        raise _no_piece(name, f"a piece of shape {list(piece.shape)}", layout)
    if piece.dtype != layout.dtype:
        layout = layout_of(layout.mesh, layout.sbp, layout.shape, piece.dtype, layout.stride)
    return wrap(piece if memory else layout.conform(piece), layout, memory)


def _wrap_whole(result: torch.Tensor, mesh: Mesh) -> GlobalTensor:
    if result.layout != torch.strided:
        raise UnimplementedError(
            f"a global tensor must be dense, but this one would be {result.layout}",
            hint="leave out `sparse=True`, or work on pieces from `om.to_local`",
        )
    return wrap(result, whole_layout(mesh, result))
