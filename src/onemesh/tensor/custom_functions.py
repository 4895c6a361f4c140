"""Run a script's or a library's `torch.autograd.Function` on sharded tensors.

Its forward and backward see whole shapes and true gradients, while autograd records only the shards. One that
calls code outside torch gets gathered tensors, unless it has a rule.
"""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from onemesh._torch import autograd, functions
from onemesh.errors import UnimplementedError
from onemesh.tensor import dispatch, fallback, leaves, redistribute
from onemesh.tensor.context import context
from onemesh.tensor.gradients import GradientLayout, is_torchs
from onemesh.tensor.rules.table import RULES
from onemesh.tensor.sharded import (
    Replicated,
    Sharded,
    axes_of,
    is_sharded,
    map_tensors,
    rewrap,
    tensors_in,
    unwrap,
)

Tensor = torch.Tensor

_HARMLESS = frozenset(
    [
        "torch",
        "math",
        "operator",
        "functools",
        "itertools",
        "builtins",
        "contextlib",
        "warnings",
        "numpy",
        "onemesh",
    ]
)
_RUNS_SCRIPTS_CODE = ("CheckpointFunction", "ApplyTemplate")


def apply(original: Callable[..., Any], kind: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Stands in for `Function.apply`, whose C++ would record the wrappers, which have no graph."""
    if getattr(kind, "takes_shards", False) or functions.transforming() or kind.__name__ == "_NoopSaveInputs":
        return original(kind, *args, **kwargs)
    handles = [x for x in tensors_in((args, kwargs)) if type(x) is Sharded]
    linear = is_torchs(kind) and kind.__name__ not in _RUNS_SCRIPTS_CODE
    if not handles and (linear or not (context.axes or context.part)):
        return original(kind, *args, **kwargs)
    if not linear and (prepared := fallback.with_weights(kind, args, kwargs, _calls_foreign_code(kind))):
        return apply(original, kind, *prepared)
    if any(map(is_sharded, handles)) and kind.__name__ in RULES:
        return dispatch.call(_as_function(kind), args, kwargs)
    if handles and not linear and _calls_foreign_code(kind):
        return _on_wholes(kind, args, kwargs)
    return _Call(kind, linear, args, kwargs).run()


def refuse_alias(kind: Any) -> None:
    """For a Function that was called past `apply`. Its gradient would be lost, or be one rank's share."""
    if (context.axes or context.part) and not is_torchs(kind):
        raise UnimplementedError(
            f"this alias of `{kind.__name__}.apply` was taken before `om.Run()`, "
            "and on this version of torch it cannot take a batch's tensors",
            hint=f"call `{kind.__name__}.apply(...)` itself, or make the Run before the alias",
        )


def begin_checkpoint(original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Have hooks on saved tensors take a checkpoint's shards: a wrapper would come back without its graph."""
    if not autograd.packs_saved_tensors():
        return original(function, *args, **kwargs)
    plain, layouts = zip(*(unwrap(_ready(arg)) for arg in args), strict=True)

    def again(*saved: Any, **named: Any) -> Any:
        return function(*map(rewrap, saved, layouts[len(layouts) - len(saved) :]), **named)

    return original(again, *plain, **kwargs)


@functools.cache
def _as_function(kind: Any) -> Callable[..., Any]:
    """`kind.apply`, under the name of its rule."""

    def function(*args: Any, **kwargs: Any) -> Any:
        sharded = [x for x in tensors_in((args, kwargs)) if is_sharded(x)]
        if sharded:  # along a deeper axis
            return kind.apply(*args, **kwargs)
        with unmapped(context.axes):
            return kind.apply(*args, **kwargs)

    function.__name__ = function.rule_name = kind.__name__  # type: ignore[attr-defined]
    names = list(inspect.signature(kind.forward).parameters.values())[not autograd.sets_up_context(kind) :]
    function.parameters = {one.name: one.default if one.default is not one.empty else None for one in names}  # type: ignore[attr-defined]
    function.on_wholes = functools.partial(_on_wholes, kind)  # type: ignore[attr-defined]
    return function


@contextlib.contextmanager
def unmapped(axes: Any) -> Iterator[None]:
    """A block in which plain tensors are each rank's own along `axes`, and new ones are not sharded."""
    before = context.unmapped, context.guesses
    context.unmapped, context.guesses = context.unmapped | frozenset(axes), False
    try:
        yield
    finally:
        context.unmapped, context.guesses = before


@functools.cache
def _calls_foreign_code(kind: Any) -> bool:
    """Whether its code names a compiled extension or a kernel. A wrong no costs only gathers."""
    todo, seen = [kind.forward, kind.backward], set[int]()
    for thing in todo:
        if id(thing) in seen:
            continue
        seen.add(id(thing))
        module = thing.__name__ if isinstance(thing, types.ModuleType) else getattr(thing, "__module__", None)
        if isinstance(thing, types.FunctionType) and hasattr(thing, "__wrapped__"):
            todo.append(thing.__wrapped__)
        elif isinstance(module, str) and module.partition(".")[0] in _HARMLESS:
            continue
        elif isinstance(thing, types.FunctionType):
            names = thing.__code__.co_names
            if {"data_ptr", "untyped_storage"} & set(names):
                return True
            todo += [thing.__globals__[name] for name in names if name in thing.__globals__]
            todo += [cell.cell_contents for cell in thing.__closure__ or ()]
        elif isinstance(thing, types.ModuleType | types.BuiltinFunctionType) or str(module).startswith(
            "triton"
        ):
            return True
    return False


def _on_wholes(kind: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    sharded = [x for x in tensors_in((args, kwargs)) if is_sharded(redistribute.resolve(x))]

    def call(*given: Any, **named: Any) -> Any:
        return _Call(kind, False, given, named).run()

    call.__name__ = kind.__name__
    result = fallback.gathered(call, args, kwargs)
    lead = max(sharded, key=Tensor.numel, default=None)

    def divided(x: Tensor) -> Tensor:
        """What follows a kernel need not be done by all ranks too."""
        fits = lead is not None and type(x) is not Sharded and x.shape == lead.shape
        return rewrap(redistribute.conform(x, layouts := unwrap(lead)[1]).clone(), layouts) if fits else x  # type: ignore[arg-type]

    return map_tensors(divided, result)


class _Context:
    """The `ctx` that the Function's own methods get. It keeps the layouts of what they save."""

    def __init__(self, real: Any) -> None:
        vars(self)["_real"] = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._real, name, value)

    def save_for_backward(self, *tensors: Any) -> None:
        peeled = [unwrap(redistribute.resolve(x)) for x in tensors]
        self._real.save_for_backward(*(plain for plain, _ in peeled))
        self._real.onemesh_saved = [layouts for _, layouts in peeled]

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(map(rewrap, self._real.saved_tensors, getattr(self._real, "onemesh_saved", ())))

    saved_variables = saved_tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        self._real.mark_dirty(*(unwrap(x)[0] for x in tensors))

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self._real.mark_non_differentiable(*(unwrap(x)[0] for x in tensors))


class _Call:
    """One call of a custom Function. One that is `linear` in its gradients can take partial sums."""

    def __init__(self, kind: Any, linear: bool, args: Any, kwargs: dict[str, Any]) -> None:
        self._kind, self._linear, self._kwargs, self._unmapped = kind, linear, kwargs, context.unmapped
        self._args: Any = [_ready(arg) for arg in args]
        self._inputs = [GradientLayout(arg) if isinstance(arg, Tensor) else None for arg in self._args]
        self._outputs: list[GradientLayout | None] = []
        self._layouts: list[Any] = []

    def run(self) -> Any:
        plain = [unwrap(arg)[0] if isinstance(arg, Tensor) else arg for arg in self._args]
        for arg in self._args:
            if (
                isinstance(arg, Tensor)
                and not is_sharded(arg)
                and arg.requires_grad
                and torch.is_grad_enabled()
            ):
                leaves.note(unwrap(arg)[0])
        context.collectives += not self._linear and bool(context.axes)
        given = {
            id(inner): arg for inner, arg in zip(plain, self._args, strict=True) if isinstance(arg, Tensor)
        }
        _calls.append(self)
        result = _twin(self._kind).apply(*plain)
        results = [
            x if not isinstance(x, Tensor) else given[id(x)] if id(x) in given else rewrap(x, layouts)
            for x, layouts in zip(
                result if isinstance(result, tuple) else [result], self._layouts, strict=True
            )
        ]
        return tuple(results) if isinstance(result, tuple) else results[0]

    @contextlib.contextmanager
    def _inside(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._unmapped or self._kind.__name__ not in _RUNS_SCRIPTS_CODE:
                stack.enter_context(unmapped(self._unmapped))
            yield

    def forward(self, real: Any) -> Any:
        kind, ctx, args, self._args = self._kind, _Context(real), self._args, None
        doubt = context.part and context.part.doubt
        with self._inside():
            if autograd.sets_up_context(kind):
                result = kind.forward(*args, **self._kwargs)
                kind.setup_context(ctx, tuple(args), result)
            else:
                result = kind.forward(ctx, *args, **self._kwargs)
        results = [_ready(x) for x in (result if isinstance(result, tuple) else [result])]
        if context.part is not None and kind.__name__ not in _RUNS_SCRIPTS_CODE:
            context.part.after_function(doubt, results)
        self._outputs = [GradientLayout(x) if isinstance(x, Tensor) else None for x in results]
        self._layouts = [unwrap(x)[1] if isinstance(x, Tensor) else None for x in results]
        # The axes along which it may make a whole of shards: `leaves.walk_graph` stops there.
        inner = {axis for slot in self._inputs if slot for axis in axes_of(slot.layouts)}
        real.axes = tuple(
            axis for axis in inner if any(s and axis not in axes_of(s.layouts) for s in self._outputs)
        )
        plain = [unwrap(x)[0] if isinstance(x, Tensor) else x for x in results]
        return tuple(plain) if isinstance(result, tuple) else plain[0]

    def backward(self, real: Any, gradients: Any) -> Any:
        linear = self._linear
        true = [slot and slot.true(one, linear) for slot, one in zip(self._outputs, gradients, strict=True)]
        for axis in real.axes:
            axis.alike = False
        leaves.earlier.append(set(leaves.free))
        try:
            with self._inside():
                found = self._kind.backward(_Context(real), *true)
        finally:
            leaves.earlier.pop()
        found = list(found) if isinstance(found, tuple) else [found]
        needed = real.needs_input_grad
        for at, (slot, one) in enumerate(zip(self._inputs, found, strict=False)):
            if slot is not None and isinstance(one, Tensor):
                found[at] = slot.partial(slot.reduced(one), linear) if needed[at] else None
        return tuple(found)


def _ready(arg: Any) -> Any:
    """An argument or result, made plain if it is replicated, unless a microbatch must still follow it."""
    if type(arg) is not Sharded:
        return arg
    x = redistribute.resolve(arg)
    reduction = getattr(arg._layout, "reduction", None)
    return x if reduction is None else rewrap(x, [Replicated(x.shape, reduction=reduction)])


_calls: list[_Call] = []  # from `run` to `forward`, so that the twin's arguments are the Function's own


@functools.cache
def _twin(kind: Any) -> Any:
    """A Function of the same name that autograd records on the shards, and that runs the user's inside."""

    def forward(ctx: Any, *plain: Any) -> Any:
        ctx.onemesh_call = _calls.pop()
        return ctx.onemesh_call.forward(ctx)

    def backward(ctx: Any, *gradients: Any) -> Any:
        return ctx.onemesh_call.backward(ctx, gradients)

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward), "takes_shards": True}
    return type(kind.__name__, (torch.autograd.Function,), members)
