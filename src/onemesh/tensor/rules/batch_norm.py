"""Batch normalisation, with statistics over all ranks' rows: one small call in each direction."""

import functools
from typing import Any

import torch

from onemesh._torch import compiler
from onemesh.tensor import redistribute
from onemesh.tensor.collectives import AllGather, AllReduce
from onemesh.tensor.context import context
from onemesh.tensor.microbatch import changed
from onemesh.tensor.norm_math import across, along, input_gradient, merge, update_running, wide
from onemesh.tensor.owners import Held, Placement
from onemesh.tensor.plans import Operand, same
from onemesh.tensor.rules.table import Answer, Function, operator, rule
from onemesh.tensor.sharded import Sharded, from_local, is_sharded, layout_of, rewrap, unwrap

Tensor = torch.Tensor


@rule("batch_norm")
def batch_norm(func: Function, input: Operand, /, *args: Any) -> Answer:
    if input.ndim < 2 or input.dim == 1 or any(x and x.placement for x in args[:4]):
        return None
    return _train if args[4] and input.numel else same(input)


def _train(func: Function, input: Any, /, *args: Any) -> Tensor:
    """Gather each rank's mean and variance, merge them, and normalise the shard with the result."""
    weight, bias, running_mean, running_var, _, momentum, eps, _ = args
    layout, axis = input._layout, input._layout.axis.base
    if layout.axis is not axis and context.part.checks:
        raise changed(
            "BatchNorm takes its statistics from each one alone", more="use GroupNorm or LayerNorm; or "
        )
    x, count = redistribute.whole(input._local), int(input.numel()) // input.shape[1]
    gather = AllGather(axis, Placement(0, axis.even(axis.size)), checked=not x.is_cuda)
    context.collectives += 1
    if x.is_cuda and layout.held.everyone and not compiler.is_tracing():
        counts = tuple(count // layout.owners.size * rows for rows in layout.held.counts)
        state = gather, counts, running_mean, running_var, momentum, eps
        return from_local(_OnGpus.apply(x, weight, bias, *state), layout.axis, layout.placement)
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        values = wide(x)
        mean = variance = values.new_zeros(x.shape[1])
        if x.numel() and compiler.is_tracing():
            variance, mean = torch.var_mean(values, across(x), correction=0)
        elif x.numel():
            mean, variance = torch.batch_norm_update_stats(values, None, None, 0.0)
        means, variances = gather(torch.stack([mean, variance])[None]).unbind(1)
        mean, variance = merge(means, variances, _shares(layout.held, mean.dtype, x.device))
        update_running(running_mean, running_var, mean, variance, count, momentum)
    result = _Normalize.apply(x, weight, bias, mean, variance, count, eps, AllReduce(axis))
    redistribute.note_idle(layout.held, result)
    return from_local(result, layout.axis, layout.placement)


def _shares(held: Held, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[ranks, 1]: each one's fraction of the sharded dim."""
    shares = [[count / max(held.owners.size, 1)] for count in held.counts]
    return torch.tensor(shares, dtype=dtype, device="cpu").to(device, non_blocking=True)


class _Normalize(torch.autograd.Function):
    """The gradients of weight and bias are partial sums, as any other parameter's are."""

    takes_shards = True

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *rest: Any
    ) -> Tensor:
        ctx.save_for_backward(x, weight, mean, variance)
        ctx.count, ctx.eps, ctx.total = rest
        if not x.numel():
            return x.clone()
        weight, bias = (None if t is None else t.to(mean.dtype) for t in (weight, bias))
        return torch.batch_norm(
            x, weight, bias, mean, variance, False, 0.0, ctx.eps, torch.backends.cudnn.enabled
        )

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return *_gradients(ctx, gradient, *ctx.saved_tensors), *[None] * 5


def _gradients(ctx: Any, gradient: Tensor, x: Tensor, weight: Any, mean: Tensor, variance: Any) -> Any:
    x, gradient, dims = wide(x), wide(gradient), across(x)
    # A gradient penalty differentiates all this, statistics included, which the fused kernels cannot.
    fused = not torch.is_grad_enabled() and x.numel() > 0
    if torch.is_grad_enabled():
        mean = ctx.total(x.sum(dims)) / ctx.count
        variance = ctx.total((x - along(mean, x)).square().sum(dims)) / ctx.count
    inverse = (variance + ctx.eps).rsqrt()
    if fused:
        _, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
            gradient, x, inverse, None, None, mean, inverse, True, ctx.eps, [False, True, True]
        )
    else:
        of_weight, of_bias = (gradient * (x - along(mean, x))).sum(dims) * inverse, gradient.sum(dims)
    of_x, needs = None, ctx.needs_input_grad
    if needs[0]:
        averages = ctx.total(torch.stack([of_weight, of_bias])) / ctx.count
        of_x = input_gradient(gradient, x, mean, inverse, weight, averages, fused=fused)
    return of_x, of_weight if needs[1] else None, of_bias if needs[2] else None


class _OnGpus(torch.autograd.Function):
    """The same with the kernels of `SyncBatchNorm`, which take no empty shard."""

    takes_shards = True

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, *state: Any) -> Tensor:
        gather, ctx.counts, running_mean, running_var, momentum, ctx.eps = state
        ctx.count, ctx.total, dense = sum(ctx.counts), AllReduce(gather.axis), _dense(x)
        means, inverses = gather(torch.stack(torch.batch_norm_stats(dense, ctx.eps))[None]).unbind(1)
        counts = _counts(ctx.counts, (means if running_mean is None else running_mean).dtype, x.device)
        mean, inverse = torch.batch_norm_gather_stats_with_counts(
            dense, means, inverses, running_mean, running_var, momentum, ctx.eps, counts
        )
        ctx.save_for_backward(x, weight, mean, inverse)
        return torch.batch_norm_elemt(dense, weight, bias, mean, inverse, ctx.eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        x, weight, mean, inverse = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *_gradients(ctx, gradient, x, weight, mean, None), *[None] * 6
        given, needs, of_x = (_dense(gradient), _dense(x), mean, inverse, weight), ctx.needs_input_grad, None
        *sums, of_weight, of_bias = torch.batch_norm_backward_reduce(*given, *needs[:3])
        if needs[0]:
            given = *given[:4], None if weight is None else weight.to(mean.dtype)
            counts = _counts(ctx.counts, torch.int32, x.device)
            of_x = torch.batch_norm_backward_elemt(*given, *ctx.total(torch.stack(sums)), counts)  # type: ignore[call-arg]
        return of_x, of_weight if needs[1] else None, of_bias if needs[2] else None, *[None] * 6


def _dense(x: Tensor) -> Tensor:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return x if x.ndim in formats and x.is_contiguous(memory_format=formats[x.ndim]) else x.contiguous()


def _counts(counts: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(counts, dtype=dtype, device="cpu").to(device, non_blocking=True)


_kept_shares = functools.lru_cache(256)(_shares)


def _sides(x: Tensor) -> tuple[Tensor, tuple[Any, ...], list[Any], list[Any]]:
    """The shard, its layouts, those of a vector by channel, and those that divide each channel."""
    plain, layouts = unwrap(x)
    channels = [layout_of(one.axis, [0], Placement(0, one.owners)) for one in layouts if one.dim == 1]
    rows = [one for one in layouts[::-1] if one.dim != 1 and one.axis.size > 1 and plain.shape[1]]
    return plain, layouts, channels, rows


def _mine(channels: list[Any], *vectors: Any) -> list[Any]:
    """This rank's channels of each. Outside training, the saved statistics are empty."""
    return [
        redistribute.conform(x, channels)
        if x is not None and (channels or type(x) is Sharded) and len(x)
        else x
        for x in vectors
    ]


def _as(x: Any, dtype: torch.dtype) -> Any:
    return x if x is None or x.dtype is dtype else x.to(dtype)


@operator("native_batch_norm", composite=True)
def _operator(func: Function, input: Tensor, /, *args: Any) -> Any:
    """The result, and the whole batch's mean and inverse deviation, by one all-gather along each axis."""
    if any(one.axis is None for one in unwrap(input)[1]):
        return NotImplemented
    (x, layouts, channels, rows), (training, momentum, eps) = _sides(input), args[4:]
    weight, bias, *running = _mine(channels, *args[:4])
    if not training:
        (mean, variance), saved = running, [x.new_empty(0)] * 2
    else:
        dtype = torch.promote_types(x.dtype, torch.float32)
        if x.numel() and not x.is_meta:
            mean, variance = torch.batch_norm_update_stats(_as(x, dtype), None, None, 0.0)
        else:
            mean = variance = x.new_zeros(x.shape[1], dtype=dtype)
        for one in rows:
            everyone = one.axis.group.stack(torch.stack([mean, variance]), "batch_norm")
            means, variances = everyone.unbind(1)
            mean, variance = merge(means, variances, _kept_shares(one.held, dtype, x.device))
        count = max(input.numel() // input.shape[1], 2)
        update_running(running[0], running[1], mean, variance, count, momentum)
        for buffer, mine in zip(args[2:4], running, strict=True):
            if buffer is not None and (channels or is_sharded(buffer)):
                buffer.copy_(rewrap(mine.clone(), channels))
        weight, bias = _as(weight, dtype), _as(bias, dtype)
        saved = [rewrap(mean, channels), rewrap((variance + eps).rsqrt_(), channels)]
    y = (
        torch.native_batch_norm(x, weight, bias, mean, variance, False, 0.0, eps)[0]
        if x.numel()
        else x.clone()
    )
    return rewrap(y, layouts), *saved


@operator("native_batch_norm_backward", composite=True)
def _operator_backward(func: Any, gradient: Tensor, input: Tensor, /, *args: Any) -> Any:
    """The gradients of weight and bias are whole, since that of the input needs their sums anyway."""
    if any(one.axis is None for one in unwrap(input)[1]):
        return NotImplemented
    (x, layouts, channels, rows), (training, eps, wanted) = _sides(input), args[5:]
    (shard, around), (weight, *statistics) = unwrap(gradient), _mine(channels, *args[:5])
    gradient = shard if around == layouts else redistribute.conform(gradient, layouts)
    dtype = torch.promote_types(x.dtype, torch.float32)
    if x.numel():
        given = x.new_ones(x.shape[1], dtype=dtype) if weight is None else weight
        mask = [wanted[0] and not training, True, True]
        of_x, *parts = func.default(gradient, x, given, *statistics, training, eps, mask)
        sums = _as(torch.stack(parts), dtype)
    else:
        of_x, sums = x.clone(), x.new_zeros(2, x.shape[1], dtype=dtype)
    for one in rows:
        sums = one.axis.group.sum(sums, "batch_norm")
    if wanted[0] and training and x.numel():
        mean, inverse = (_as(one, dtype) for one in statistics[2:])
        averages = sums / (input.numel() // input.shape[1])
        of_x = _as(input_gradient(gradient, x, mean, inverse, weight, averages, fused=True), x.dtype)
    sums = _as(sums, x.dtype if weight is None else weight.dtype)
    results = zip((of_x, *sums.unbind()), (layouts, channels, channels), wanted, strict=True)
    return tuple(rewrap(local, placed) if wants else None for local, placed, wants in results)
