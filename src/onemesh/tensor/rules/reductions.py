"""Functions that work along dims. Over the sharded dim, a reduction ends at once in a whole value."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from onemesh.tensor import redistribute
from onemesh.tensor.context import context
from onemesh.tensor.owners import Owners, Placement
from onemesh.tensor.plans import Operand, Plan, along, match, same
from onemesh.tensor.rules.pointwise import each
from onemesh.tensor.rules.table import Answer, Function, python_rule, rule, writes
from onemesh.tensor.sharded import Replicated, from_local, wrap

Tensor = torch.Tensor


def _reduces(x: Operand, dims: Any) -> bool:
    return x.dim in x.wrap_all(dims)


def _shrunk(x: Operand, dims: Any, keepdim: bool) -> Plan:
    """The plan of a reduction over other dims than the sharded one."""
    gone = 0 if keepdim else sum(dim < x.dim for dim in x.wrap_all(dims))
    return same(x, to=Placement(x.dim - gone, x.owners))


def _wide(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def _count(x: Tensor, dims: Sequence[int]) -> int:
    return math.prod(x.shape[dim] for dim in dims)


@rule("sum nansum count_nonzero")
def add_up(
    func: Function, /, input: Operand, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Plan:
    """Over the sharded dim: each rank's sum, and then an all-reduce."""
    return (
        Plan({input: input.sharded}, [None], sums=True)
        if _reduces(input, dim)
        else _shrunk(input, dim, keepdim)
    )


@rule("mean")
def mean(
    func: Function, /, input: Operand, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Answer:
    """Over the sharded dim: the sum over all ranks by the global count, since shards may be uneven."""
    dims = input.wrap_all(dim)

    def of_all(func: Function, /, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        x = input if dtype is None else input.to(dtype)
        if not (x.is_floating_point() or x.is_complex()):
            return NotImplemented
        result = x.sum(dims, keepdim, dtype=torch.promote_types(x.dtype, torch.float32)) / _count(x, dims)
        return result if result.dtype == x.dtype else result.to(x.dtype)

    return of_all if input.dim in dims else _shrunk(input, dim, keepdim)


@rule("nanmean")
def nanmean(func: Function, /, input: Operand, dim: Any = None, keepdim: bool = False) -> Answer:
    if not _reduces(input, dim):
        return _shrunk(input, dim, keepdim)
    return lambda _, /, input, *args, **kwargs: (
        input.nansum(dim, keepdim) / (~input.isnan()).sum(dim, keepdim)
    )


@rule("var std var_mean std_mean")
def variance(
    func: Function,
    /,
    input: Operand,
    dim: Any = None,
    unbiased: Any = True,
    keepdim: bool = False,
    *,
    correction: Any = None,
) -> Answer:
    """Over the sharded dim: two passes, the mean and then the squares, which loses no precision."""
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    dims, lost = input.wrap_all(dim), int(unbiased) if correction is None else correction

    def of_all(func: Function, /, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not input.is_floating_point() or _count(input, dims) <= lost or context.part is not None:
            return NotImplemented
        x = _wide(input)
        middle = x.mean(dims, True)
        spread = (x - middle).square().sum(dims, keepdim) / (_count(x, dims) - lost)
        if func.__name__.startswith("std"):  # whose gradient at 0 is 0
            spread = spread.where(spread != 0, 1).sqrt().where(spread != 0, 0)
        results = spread.to(input.dtype), middle.reshape(spread.shape).to(input.dtype)
        return results if func.__name__.endswith("_mean") else results[0]

    # torch would warn of an empty shard.
    return of_all if input.dim in dims else dataclasses.replace(_shrunk(input, dim, keepdim), needs_rows=True)


def _in_two_steps(x: Any, dims: Sequence[int], keepdim: bool, reduce: Function) -> Any:
    """Reduce each shard, gather the ranks' results, and reduce those. `reduce(x, dims)` keeps the dims."""
    layout = x._layout
    if not x.numel():
        return NotImplemented
    axis, counts = layout.axis.base, layout.held.counts
    shard = redistribute.whole(x._local)
    if layout.held.count:
        mine = reduce(shard, dims)
    else:
        shape = [
            0 if dim == layout.dim else 1 if dim in dims else size for dim, size in enumerate(shard.shape)
        ]
        like = reduce(shard.new_ones([1] * x.ndim).requires_grad_(shard.requires_grad), dims)
        (mine,) = redistribute.zeros_after([shard], [like], [shape])
    redistribute.note_idle(layout.held, mine)
    everyone = from_local(mine, axis, Placement(layout.dim, Owners.of(np.minimum(counts, 1))))
    result = reduce(redistribute.whole(everyone), dims)
    result = result if keepdim else result.squeeze(list(dims))
    if axis is layout.axis:
        return result
    return wrap(
        result,
        Replicated(
            result.shape,
            reduction=context.part.mixed("a largest, a product or a norm is taken over the rows"),
        ),
    )


def _extreme(name: str, x: Tensor, dims: list[int], keepdim: bool) -> Any:
    """`amax` or `amin`. Equal elements share the gradient, also on different ranks."""
    best = _in_two_steps(x.detach(), dims, True, lambda shard, dims: getattr(shard, name)(dims, True))
    if best is not NotImplemented and x.requires_grad and torch.is_grad_enabled():
        if context.part is not None:
            return NotImplemented
        chosen = (x == best) | (x.isnan() & best.isnan())
        best = _WithGradient.apply(best, x.where(chosen, 0).sum(dims, True) / chosen.sum(dims, True))
    return best if keepdim or best is NotImplemented else best.squeeze(list(dims))


class _WithGradient(torch.autograd.Function):
    """`value`, with the gradient of `twin`, which may be rounded otherwise."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, twin: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return None, gradient


@rule("amax amin")
def extreme(func: Function, /, input: Operand, dim: Any = None, keepdim: bool = False) -> Answer:
    dims, name = input.wrap_all(dim), f"a{func.__name__[-3:]}"
    if input.dim not in dims:
        return _shrunk(input, dims, keepdim)
    return lambda _, /, input, *args, **kwargs: _extreme(name, input, dims, keepdim)


@rule("max min")
def max_or_min(
    func: Function, /, input: Operand, dim: Any = None, keepdim: bool = False, *, other: Any = None
) -> Answer:
    if isinstance(dim, Operand) or other is not None:
        return each(func, input, dim or other)
    return extreme(func, input) if dim is None else picked(func, input, dim, keepdim)


@rule("argmax argmin median nanmedian mode")
def picked(func: Function, /, input: Operand, dim: Any = None, keepdim: bool = False) -> Plan | None:
    dim = -1 if dim is None and func.__name__ == "mode" else dim
    return None if dim is None or _reduces(input, dim) else _shrunk(input, dim, keepdim)


@rule("kthvalue")
def kthvalue(func: Function, /, input: Operand, k: Any, dim: int = -1, keepdim: bool = False) -> Plan | None:
    return picked(func, input, dim, keepdim)


@rule("any all prod")
def combined(
    func: Function, /, input: Operand, dim: Any = None, keepdim: bool = False, **options: Any
) -> Answer:
    if dim in ((), []):
        return None
    if not _reduces(input, dim):
        return _shrunk(input, dim, keepdim)

    def reduce(shard: Tensor, dims: Sequence[int]) -> Tensor:
        return functools.reduce(lambda x, dim: func(x, dim, True, **options), dims, shard)

    return lambda _, /, x, *args, **kwargs: _in_two_steps(x, input.wrap_all(dim), keepdim, reduce)


@rule("_is_all_true _is_any_true")
def checked(func: Function, /, input: Operand) -> Answer:
    """torch.distributions checks its arguments with these."""
    return lambda _, x: getattr(x, func.__name__[4:7])()


@rule("linalg_vector_norm")
def vector_norm(
    func: Function, /, x: Operand, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Answer:
    dims = x.wrap_all(dim)
    if x.dim not in dims:
        return _shrunk(x, dims, keepdim)

    def of_all(func: Function, /, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        x = x if dtype is None else x.to(dtype)
        return _in_two_steps(x, dims, keepdim, lambda shard, dims: func(shard, ord, dims, True))

    # Among equal largest elements, two steps would share the gradient otherwise.
    return of_all if 1 <= ord < math.inf or (ord == math.inf and x.axis.below_autograd) else None


@rule("linalg_norm")
def norm(
    func: Function, /, x: Operand, ord: Any = None, dim: Any = None, keepdim: bool = False, **options: Any
) -> Answer:
    dims = x.wrap_all(dim)
    if x.dim not in dims:
        return _shrunk(x, dims, keepdim)
    if ord is not None and len(dims) > 1:
        return None
    return lambda _, x, *args, **kwargs: torch.linalg.vector_norm(
        x, 2 if ord is None else ord, dims, keepdim, **options
    )


def _shifted(x: Tensor, dims: list[int]) -> tuple[Tensor, Tensor]:
    """`x` less its largest element, and that. Without a gradient, since it cancels."""
    largest = x.detach().amax(dims, True)
    largest = largest.where(largest.isfinite(), 0)
    return x - largest, largest


@rule("logsumexp special_logsumexp")
def logsumexp(func: Function, /, input: Operand, dim: Any, keepdim: bool = False) -> Answer:
    dims = input.wrap_all(dim)

    def of_all(func: Function, /, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (input.is_floating_point() and input.numel()) or context.part is not None:
            return NotImplemented
        x, largest = _shifted(_wide(input), dims)
        result = (x.exp_().sum(dims, True).log() + largest).to(input.dtype)
        return result if keepdim else result.squeeze(dims)

    return of_all if input.dim in dims else _shrunk(input, dims, keepdim)


@rule("softmax log_softmax special_softmax special_log_softmax")
def softmax(func: Function, /, input: Operand, dim: int, dtype: Any = None) -> Answer:
    """Over the sharded dim: the largest element and the sum are reduced, and the result stays sharded."""

    def of_all(func: Function, /, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (input.is_floating_point() and input.numel()) or context.part is not None:
            return NotImplemented
        widens = input.is_cuda and torch.is_autocast_enabled("cuda")
        x = _shifted(_wide(input if dtype is None else input.to(dtype)), [dim])[0]
        total = x.exp().sum(dim, True)
        result = x - total.log() if "log" in func.__name__ else x.exp() / total
        return result.to(dtype or (result if widens else input).dtype)

    return of_all if input.wrap(dim) == input.dim else same(input)


@python_rule(F.softmax)
def _softmax(func: Function, /, input: Operand, dim: Any = None, **options: Any) -> Plan | None:
    return None if input.wrap(dim) == input.dim else same(input)


@rule("cumsum cumprod cummax cummin logcumsumexp cumsum_ cumprod_")
def running(func: Function, /, input: Operand, dim: int, **options: Any) -> Answer:
    held = input.axis.held(input.owners)
    in_stretches = held.everyone and held.in_order and input.axis.base is input.axis
    if func.__name__ == "cumsum" and input.wrap(dim) == input.dim and in_stretches:
        return _cumsum
    return along(input, [dim], writes=input if writes(func) else None)


def _cumsum(func: Function, /, input: Any, dim: int, **options: Any) -> Tensor:
    """Each stretch goes on from the totals of those before it."""
    layout, axis = input._layout, input._layout.axis
    narrow = input.dtype in (torch.float16, torch.bfloat16) and not options.get("dtype")
    mine = func(input._local, dim, **({"dtype": torch.float32} if narrow else options))
    totals = from_local(mine.narrow(dim, -1, 1), axis, Placement(layout.dim, axis.even(axis.size)))
    mine = mine + redistribute.whole(totals).narrow(dim, 0, axis.rank).sum(dim, True, dtype=mine.dtype)
    widens = input.is_cuda and torch.is_autocast_enabled("cuda")
    return from_local(mine.to(input.dtype) if narrow and not widens else mine, axis, layout.placement)


@rule("glu")
def glu(func: Function, /, input: Operand, dim: int = -1) -> Answer:
    if input.wrap(dim) != input.dim:
        return same(input)
    return None if input.owners.size % 2 else lambda _, /, input, dim=-1: _gated(*input.chunk(2, dim))


def _gated(values: Tensor, gates: Tensor) -> Tensor:
    return values * gates.sigmoid()


@rule("topk")
def topk(func: Function, /, input: Operand, k: Any, dim: int = -1, *args: Any, **kwargs: Any) -> Plan | None:
    return None if input.wrap(dim) == input.dim else same(input)


@rule("fft_fft fft_ifft fft_rfft fft_irfft")
def fft(func: Function, /, input: Operand, n: Any = None, dim: int = -1, norm: Any = None) -> Plan | None:
    return (
        None
        if input.wrap(dim) == input.dim
        else Plan({input: input.sharded}, [input.sharded], needs_rows=True)
    )


@rule("fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2 fft_fftn fft_ifftn fft_rfftn fft_irfftn")
def fft_of_several(
    func: Function, /, input: Operand, s: Any = None, dim: Any = ..., norm: Any = None
) -> Plan | None:
    dims = ((-2, -1) if func.__name__.endswith("2") else None) if dim is ... else dim
    return None if _reduces(input, dims) else Plan({input: input.sharded}, [input.sharded], needs_rows=True)


@rule("stft")
def stft(func: Function, input: Operand, /, *args: Any, **kwargs: Any) -> Plan | None:
    return (
        Plan({input: input.sharded}, [input.sharded], needs_rows=True)
        if (input.ndim, input.dim) == (2, 0)
        else None
    )


def _paired(a: Operand, b: Operand, dim: int, keepdim: bool) -> Plan | None:
    labels: list[Any] = list(range(max(a.ndim, b.ndim)))
    labels[dim] = "!"
    return match({a: labels, b: labels}, [label for label in labels if keepdim or label != "!"])


@rule("cosine_similarity")
def cosine_similarity(
    func: Function, /, x1: Operand, x2: Operand, dim: int = 1, eps: float = 1e-8
) -> Plan | None:
    return _paired(x1, x2, dim, False)


@rule("pairwise_distance")
def distance(
    func: Function, /, x1: Operand, x2: Operand, p: float = 2, eps: float = 0, keepdim: bool = False
) -> Plan | None:
    return _paired(x1, x2, -1, keepdim)


@rule("searchsorted")
def searchsorted(func: Function, table: Operand, values: Operand, /, **options: Any) -> Plan | None:
    labels = list(range(values.ndim))
    if options.get("sorter") is not None or table.shape[:-1] not in ((), values.shape[:-1]):
        return None
    return match({table: [*labels[:-1], "!table"], values: labels}, labels)


@rule("histc")
def histc(func: Function, /, input: Operand, bins: int = 100, min: float = 0, max: float = 0) -> Plan | None:
    return None if min == max else Plan({input: input.sharded}, [None], sums=True)


@rule("bincount")
def bincount(func: Function, /, input: Operand, weights: Operand | None = None, minlength: int = 0) -> Answer:
    def counted(func: Function, /, input: Any, weights: Any = None, minlength: int = 0) -> Any:
        layout, length = input._layout, max(int(input.max()) + 1, minlength)
        mine = None if weights is None else redistribute.local_as(weights, layout.axis, layout.placement)
        counts = func(input._local, mine, length)
        wide = (
            counts
            if mine is None
            else counts.to(mine.dtype if mine.dtype == torch.float32 else torch.float64)
        )
        return redistribute.total(wide, layout.axis)

    return counted if input.placement and input.numel and (weights or input).shape == input.shape else None
