"""Run one of torch's functions on sharded tensors: find its rule, and follow the plan on the shards.

A function without a rule gathers its arguments first, so a missing rule costs time and never a number.
"""

import functools
from collections.abc import Callable
from operator import index
from typing import Any

import numpy as np
import torch

from onemesh._torch import compiler, functions, wrappers
from onemesh.tensor import execution, fallback, leaves, row_tensors, rules
from onemesh.tensor.axis import Axis
from onemesh.tensor.context import context
from onemesh.tensor.owners import Kind
from onemesh.tensor.plans import Operand, Plan
from onemesh.tensor.redistribute import resolve
from onemesh.tensor.sharded import (
    Sharded,
    is_sharded,
    map_tensors,
    rebind,
    tensors_in,
    unwrap,
)

Tensor = torch.Tensor
Function = Callable[..., Any]

_MOST_PLANS = 8192
_SIMPLE = frozenset({int, float, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format})
_PLAIN = frozenset({Tensor, torch.nn.Parameter})
_TRUTH = {False: object(), True: object()}  # as keys, True and 1 would be the same
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_UNEXPECTED = (TypeError, ValueError, IndexError, AttributeError, ArithmeticError, RuntimeError)

_plans: dict[tuple[Any, ...], Plan] = {}
# For calls that need more than unwrap, call and wrap, but always the same: a function of `args` and `kwargs`.
_runners: dict[tuple[Any, ...], Callable[[Any, dict[str, Any]], Any]] = {}
_answers: dict[tuple[Any, ...], Any] = {}
_new, _STRIDED, _known, _transforming = wrappers.make, torch.strided, leaves.known, functions.transforming


def call(func: Function, args: Any, kwargs: Any) -> Any:
    """`func(*args, **kwargs)`, as on one device.

    This is the host's cost of every operator, so it is written for speed: it builds a key from the layouts
    and the other arguments, and with a cached plan it only unwraps, calls and wraps.
    """
    key, inner = [func], []
    for arg in args:
        kind = type(arg)
        if kind is Sharded:
            key.append(arg._layout)
            inner.append(arg._local)
        elif kind in _SIMPLE:
            key.append(arg)
            inner.append(arg)
        elif kind in _PLAIN and id(arg) in _known:
            key.append(arg.shape)
            inner.append(arg)
        else:
            inner.append(_unwrap_argument(arg, key))
    if kwargs:
        key += kwargs
        named = {name: _unwrap_argument(arg, key) for name, arg in kwargs.items()}
    plan = _plans.get(signature := tuple(key))
    if plan is None or context.exposed or _transforming():
        return _slow_path(func, args, kwargs or {}, signature)
    result = plan.func(*inner, **named) if kwargs else plan.func(*inner)  # type: ignore[misc]
    layout = plan.layout
    if inner and result is inner[0] and type(args[0]) is Sharded:
        return args[0]
    if layout is None or result is NotImplemented:
        return execution.finish(plan, result, args, kwargs)
    x = _new(Sharded, layout.shape, None, None, None, result.dtype, _STRIDED, result.device)
    x._local = result
    x._layout = layout
    return x


def _unwrap_argument(arg: Any, key: list[Any]) -> Any:
    """An argument for the call on the shards. All that a rule can see of it is added to the cache `key`."""
    kind = type(arg)
    if kind is Sharded:
        key.append(arg._layout)
        return arg._local
    if kind in _SIMPLE:
        key.append(arg)
    elif kind is bool:
        key.append(_TRUTH[arg])
    elif isinstance(arg, Tensor):
        key.append(arg.shape if kind in _PLAIN else (kind, arg.shape))
        if arg.requires_grad and id(arg) not in _known and not (_transforming() or compiler.is_tracing()):
            leaves.note(arg)
    elif isinstance(arg, list | tuple):
        key += kind, len(arg)
        if _SIMPLE.issuperset(map(type, arg)):
            key += arg
            return arg
        members = [_unwrap_argument(member, key) for member in arg]
        return members if isinstance(arg, list) else arg if kind is torch.Size else tuple(members)
    elif kind is slice:
        ends = arg.start, arg.stop, arg.step
        key.append(slice)
        key += (
            ends
            if _SIMPLE.issuperset(map(type, ends))
            else [end if end is None else index(end) for end in ends]
        )
    else:
        key += kind, arg if isinstance(arg, int | float | np.generic) else object()
    return arg


def _slow_path(func: Function, args: Any, kwargs: dict[str, Any], signature: tuple[Any, ...]) -> Any:
    """A call whose plan is not cached yet, or needs collectives, or that has no rule."""
    if (way := _runners.get(signature)) and not (context.exposed or _transforming()):
        result = way(args, kwargs)
        return _without_a_rule(func, args, kwargs) if result is NotImplemented else result
    handles = [x for x in tensors_in((args, kwargs)) if type(x) is Sharded]
    if not handles or _transforming():  # `__torch_dispatch__` will meet them, one operator at a time
        with wrappers.functions_off():
            return func(*args, **kwargs)
    if (body := functions.body(func)) is not None and func not in rules.PYTHON:
        return fallback.through_body(func, body, args, kwargs)
    if kwargs.get("out") is not None:
        return _into(func, args, kwargs)
    if prepared := fallback.with_weights(func, args, kwargs):
        return func(*prepared[0], **prepared[1])
    layouts = [x._layout for x in handles]
    for x in handles:
        if x._layout.axis is not None:
            resolve(x)
    if any(x._layout.axis is None for x in handles):
        return fallback.with_replicated(func, args, kwargs)
    if any(x._layout is not layout for x, layout in zip(handles, layouts, strict=True)):
        return func(*args, **kwargs)
    axis: Axis = min((layout.axis for layout in layouts), key=lambda axis: (axis.depth, axis.base is axis))
    if (answer := _answers.get(signature, _slow_path)) is _slow_path:
        if len(_answers) > _MOST_PLANS:
            forget()
        answer = _answers[signature] = _plan_for(func, args, kwargs, axis)
        if isinstance(answer, Plan) and answer.direct:
            _plans[signature] = answer
    owners = [layout.owners for layout in layouts if layout.axis is axis]
    result, are_items = NotImplemented, all(one.kind is Kind.ITEM for one in owners)
    if are_items and not (isinstance(answer, Plan) and answer.local):
        result = row_tensors.on_owner(func, args, kwargs, axis, owners)
    if result is NotImplemented and answer is not None:
        is_plan = isinstance(answer, Plan)
        way = (
            functools.partial(execution.run, answer) if is_plan else functools.partial(_compose, answer, func)
        )
        ordinary = all(type(unwrap(x)[0]) in _PLAIN for x in tensors_in((args, kwargs)))
        if ordinary and not are_items and all(layout.axis.base is layout.axis for layout in layouts):
            _runners[signature] = way
        result = way(args, kwargs)
    return _without_a_rule(func, args, kwargs) if result is NotImplemented else result


def _without_a_rule(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run the function's Python body on the sharded tensors if it has one, or else gather them."""
    if (body := functions.body(func)) is not None:
        return fallback.through_body(func, body, args, kwargs)
    given, named = functions.by_position(func, args, kwargs) if rules.find(func) else (args, kwargs)
    return fallback.gathered(func, args, kwargs) if named is kwargs else func(*given, **named)


def _compose(function: Function, func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call a rule that is written in other torch functions. NotImplemented if it takes other arguments."""
    kwargs = {_NUMPY_NAMES.get(name, name): value for name, value in kwargs.items() if name != "out"}
    try:
        return function(func, *args, **kwargs)
    except TypeError as error:
        if (
            error.__traceback__ is not None and error.__traceback__.tb_next is None
        ):  # it takes other arguments
            return NotImplemented
        raise


def _plan_for(func: Function, args: Any, kwargs: dict[str, Any], axis: Axis) -> Any:
    """Ask the rule for a plan, and note whether that needs any communication."""
    rule = (axis.below_autograd and rules.for_operator(func)) or rules.find(func)
    if rule is None or (any(isinstance(arg, np.ndarray) for arg in args) and "item__" not in func.__name__):
        return None
    operands: list[Operand] = []

    def describe(x: Any) -> Operand:
        placement = x._layout.placement if is_sharded(x, axis) else None
        operands.append(Operand(len(operands), tuple(map(int, x.shape)), axis, placement))
        return operands[-1]

    given, named = map_tensors(describe, (args, kwargs))
    try:
        plan = rule(func, *given, **{_NUMPY_NAMES.get(k, k): v for k, v in named.items() if k != "out"})
    except _UNEXPECTED:
        return None
    if isinstance(plan, Plan):
        plan.func, plan.axis = plan.func or func, axis
        plan.targets = [plan.inputs.get(x) for x in operands]
        moves = [x for x, target in zip(operands, plan.targets, strict=True) if x.placement != target]
        mine = not (plan.sums or plan.restores) and plan.outputs[0] is not None
        plan.local = mine and all(x.placement is None for x in moves)
        nested = any(type(x) is Sharded and x._layout.axis is not axis for x in tensors_in((args, kwargs)))
        filled = all(axis.held(one.owners).everyone for one in (*plan.targets, *plan.outputs) if one)
        sized = any(not x.ndim and x not in plan.inputs for x in operands)  # as by a `k` that is a tensor
        simple = not (moves or nested or sized) and plan.draws is None
        plan.direct = (mine or (plan.sums and not plan.restores)) and filled and simple
    return plan


def kernel_of(func: Function, args: Any, kwargs: dict[str, Any]) -> Function | None:
    """What gives a call's local results from its plain shards as they are, if nothing else is to be done."""
    layouts = [layout for x in tensors_in((args, kwargs)) for layout in unwrap(x)[1]]
    if len(axes := {layout.axis for layout in layouts}) != 1 or None in axes:
        return None
    plan = _plan_for(func, args, kwargs, axes.pop())
    return plan.func if isinstance(plan, Plan) and plan.direct and plan.then is None else None


def _into(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """A call with `out=`: compute the result, and then copy it."""
    out = kwargs["out"]
    result = func(*args, **{name: value for name, value in kwargs.items() if name != "out"})
    for target, values in zip(tensors_in(out), tensors_in(result), strict=True):
        if target.shape == values.shape:
            target.copy_(values)
        elif type(target) is Sharded:
            rebind(target, values.to(target.dtype, copy=True))
        else:
            target.resize_(values.shape).copy_(values)
    return type(result)(out) if isinstance(result, tuple) else out


def from_cpp(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`__torch_dispatch__`: an operator that C++ has called on the wrapper, as `torch.tensor(x)` does.

    Autograd has seen no gradient in the wrapper, so results that have one are wrapped, and keep it inside.
    """
    with torch.overrides.enable_reentrant_dispatch(), wrappers.functions_on():
        name = op.overloadpacket.__name__
        if op.namespace == "c10d":
            raise fallback.not_own(name.strip("_"))
        result = (
            call(op, args, kwargs) if rules.trusts_operator(name) else fallback.gathered(op, args, kwargs)
        )
        return map_tensors(lambda x: fallback.as_replicated(x) if x.requires_grad else x, result)


def forget() -> None:
    """Empty the caches of plans, which refer to a Run's process groups."""
    _plans.clear()
    _runners.clear()
    _answers.clear()


compiler.only_inline(call, from_cpp)
