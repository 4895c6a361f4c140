"""Calls that no rule serves: they run on gathered arguments, on replicated ones, or through Python."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from onemesh._torch import functions, operators
from onemesh.errors import InvalidArgumentError
from onemesh.tensor import partial_sums, rules, sums_and_means
from onemesh.tensor.aliases import GatheredCopy, shares_memory
from onemesh.tensor.context import context
from onemesh.tensor.microbatch import changed
from onemesh.tensor.owners import Kind
from onemesh.tensor.redistribute import resolve, shard
from onemesh.tensor.rules.table import plain_name, writes
from onemesh.tensor.sharded import (
    Replicated,
    Sharded,
    is_partial,
    is_sharded,
    map_tensors,
    rebind,
    tensors_in,
    unwrap,
    wrap,
)

Tensor = torch.Tensor
Function = Callable[..., Any]

LARGE = 1 << 18  # elements; a gather of fewer is not worth a warning
_READS = frozenset("tolist numpy equal allclose".split())  # noqa: SIM905
_NUMBERS = frozenset("item __int__ __float__ __index__".split())  # noqa: SIM905


def _name(func: Function) -> str:
    return plain_name(getattr(func, "__name__", type(func).__name__).partition(".")[0])


def as_replicated(x: Tensor) -> Tensor:
    """A plain tensor as a wrapped, replicated one, which can keep its `grad_fn` from C++."""
    return x if type(x) is Sharded else wrap(x, Replicated(x.shape))


def warn_of_gather(func: Function | str, tensors: Sequence[Tensor]) -> None:
    """Give a `SpeedWarning` if one of the tensors is large."""
    name = func if isinstance(func, str) else _name(func)
    axes = [(x, x._layout.axis) for x in tensors if x.numel() >= LARGE]  # type: ignore[attr-defined]
    large = [x for x, axis in axes if axis.size > 1 and not axis.below_autograd]
    if large and name not in _READS:
        context.warn(
            "gather",
            f"`{name}` gathers a tensor {list(map(int, large[0].shape))}, so every rank holds all of "
            "it and does all the work on it. The result is right. If the call keeps the rows apart, wrap it "
            "in `om.local_map`.",
        )


def with_weights(func: Any, args: Any, kwargs: dict[str, Any], is_kernel: bool = False) -> Any:
    """The arguments with sharded weights made ready for use, if there are any; else None.

    Their collectives must be made here, on all ranks, since a rank with empty shards may not run the
    function.
    """
    for x in tensors_in((args, kwargs)):
        prepare = getattr(unwrap(x)[0], "before_shards", None)
        if prepare and (prepared := prepare(_name(func), args, kwargs, is_kernel)):
            return prepared
    return None


def gathered(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call a function on all-gathered tensors. What it writes reaches the shards, also through a view."""
    if hasattr(func, "on_wholes"):  # a custom Function whose rule has declined
        return func.on_wholes(args, kwargs)
    handles = {id(x): x for x in tensors_in((args, kwargs)) if type(x) is Sharded}
    if any(not is_sharded(resolve(x)) for x in handles.values()):
        return with_replicated(
            lambda *given, **named: gathered(func, given, named), args, kwargs, _name(func)
        )
    warn_of_gather(func, list(handles.values()))
    first = next(tensors_in((args, kwargs)), None)
    if handles and writes(func) and not is_sharded(first):
        layout = next(iter(handles.values()))._layout
        context.item_axis = layout.axis.base if layout.owners.kind is Kind.ITEM else context.item_axis
    copies = {name: GatheredCopy(x) for name, x in handles.items()}
    given, named = map_tensors(lambda x: copies[id(x)].whole if id(x) in copies else x, (args, kwargs))
    result = func(*given, **named)
    part, reduction = context.part, None
    if part is not None and any(
        x._layout.axis is part.axis and x._layout.owners.kind is not Kind.JOINED for x in handles.values()
    ):
        reduction = part.mixed(f"`{_name(func)}` has no rule that keeps the rows apart")
        if part.checks and writes(func) and id(first) in handles:
            raise changed(reduction.what)
    if part is not None and writes(func) and type(first) is Tensor and first.layout == torch.strided:
        part.written.append(first.untyped_storage())
    for copy in copies.values():
        source: Any = copy.source
        if copy.whole.shape == source.shape and not _reshapes(func):
            copy.flush(_tells_of_writes(func))
        else:
            layout = source._layout
            fits = copy.whole.shape[layout.dim : layout.dim + 1] == (layout.owners.size,)
            rebind(source, shard(copy.whole, layout.axis, layout.placement) if fits else copy.whole)
    return _watch(result, list(copies.values()), {id(m.whole): m.source for m in copies.values()}, reduction)


def _tells_of_writes(func: Function) -> bool:
    """Whether a function bumps the version of what it writes. torch's own do, except for norms."""
    name = functions.native_name(func)
    return name is not None and not ("::" in name.removeprefix("aten::") or "_norm" in name)


def _reshapes(func: Function) -> bool:
    return writes(func) and torch.Tag.inplace_view in operators.tags(_name(func))


def _watch(
    result: Any,
    copies: Sequence[GatheredCopy],
    given: dict[int, Tensor],
    reduction: sums_and_means.Reduction | None,
) -> Any:
    """Wrap the results that are views of a gathered copy, or that come of a microbatch's sums."""

    def watch(x: Tensor) -> Tensor:
        if type(x) is Sharded:
            return x
        if id(x) in given and (given[id(x)]._layout.axis is not None or reduction is None):  # type: ignore[attr-defined]
            return given[id(x)]
        if id(x) in given:
            given[id(x)]._layout.reduction = reduction  # type: ignore[attr-defined]
            return given[id(x)]
        copy = next((one for one in copies if shares_memory(x, one.whole)), None)
        return x if copy is None and reduction is None else wrap(x, Replicated(x.shape, copy, reduction))

    return map_tensors(watch, result)


def with_replicated(func: Function, args: Any, kwargs: dict[str, Any], name: str = "") -> Any:
    """A call some of whose arguments are replicated tensors that are still wrapped. See `Replicated`."""
    name, part = name or _name(func), context.part
    tensors = list(tensors_in((args, kwargs)))
    if any(map(is_partial, tensors)):
        return partial_sums.call(func, name, args, kwargs)
    fresh = [x for x in tensors if type(x) is Sharded and x._layout.axis is None and x._layout.lazy]
    if fresh:
        for x in fresh:
            if x._layout.axis is None and x._layout.lazy:
                x._layout.lazy.decide(
                    x, name, rules.is_pointwise(name), rules.find(func) is not None, tensors
                )
        return func(*args, **kwargs)
    wholes: dict[int, Any] = {id(x): x for x in tensors if type(x) is Sharded and x._layout.axis is None}
    copies = list({x._layout.copy: None for x in wholes.values() if x._layout.copy})
    reduction, call = (
        part.follow(func, name, args, kwargs, rules.is_pointwise(name)) if part else (None, func)
    )
    given, named = map_tensors(lambda x: resolve(x) if id(x) in wholes else x, (args, kwargs))
    result = call(*given, **named)
    for copy in copies:
        copy.flush()
    for x in wholes.values():
        if x._local.shape != x._layout.shape:
            rebind(x, wrap(x._local, Replicated(x._local.shape, x._layout.copy, x._layout.reduction)))
    if reduction is not None and writes(func) and type(args[0]) is not Sharded:
        part.written += [x.untyped_storage() for x in tensors_in(args[0]) if type(x) is not Sharded]
    if reduction is not None and name in _NUMBERS:
        return part.read(result, args[0], name)
    keeps = {id(x._local): x for x in wholes.values() if x._layout.copy or reduction or not writes(func)}
    return _watch(result, copies, keeps, reduction)


class _Inside(threading.local):
    def __init__(self) -> None:
        self.calls: set[tuple[Function, int]] = set()


_inside = _Inside()


def not_own(collective: str) -> InvalidArgumentError:
    """The error for a sharded tensor in a call of torch.distributed."""
    return InvalidArgumentError(
        f"torch.distributed.{collective} takes a rank's own tensor, but this one stands for all ranks' rows",
        hint="drop the call, since every rank sees the whole batch; or have each see its own rows, with "
        "`om.Run(exact=False)`",
    )


def through_body(func: Function, body: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a function that torch writes in Python on the sharded tensors themselves."""
    if func.__module__.startswith("torch.distributed"):
        raise not_own(func.__name__)
    call = func, id(next(tensors_in((args, kwargs))))
    if call in _inside.calls:  # it has asked again, from a function of its own
        return gathered(func, args, kwargs)
    _inside.calls.add(call)
    try:
        return body(*args, **kwargs)
    finally:
        _inside.calls.discard(call)
