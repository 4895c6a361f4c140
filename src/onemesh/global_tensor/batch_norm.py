"""Batch normalization of a split batch: the ranks exchange statistics, and no activations.

These run below autograd, as the kernels of `native_batch_norm` and its backward. Every rank's number
of elements is known from the layout, so each direction takes one small exchange.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from onemesh._torch.dtensor import Op
from onemesh.global_tensor import network, routes
from onemesh.global_tensor.layouts import Layout

aten = torch.ops.aten


def forward(op: Op, args: dict[str, Any], inputs: Sequence[Layout], outputs: Sequence[Any]) -> Any:
    """The normalized piece, and the whole batch's mean and inverse deviation."""
    x, layout, eps = args["input"], inputs[0], args["eps"]
    dims, shares, count = _sharing(layout)
    if not (args["training"] and dims):
        return op(**args) if x.numel() else (torch.empty_like(x), *(each.nothing() for each in outputs[1:]))

    wide = x.to(shares.dtype)
    mine = torch.stack(torch.batch_norm_update_stats(wide, None, None, 0.0)) if x.numel() else _zeros(wide)
    means, variances = network.stack(mine, layout.mesh, dims, "batch_norm").unbind(1)
    mean = (shares * means).sum(0)
    variance = (means - mean).square_().add_(variances).mul_(shares).sum(0)
    if args["running_mean"] is not None:
        for name, value in (("running_mean", mean), ("running_var", variance * (count / max(count - 1, 1)))):
            args[name].lerp_(value.to(args[name].dtype), args["momentum"])
    result = _normalize(x, args["weight"], args["bias"], mean, variance, eps)
    return result, mean, (variance + eps).rsqrt_()


def backward(op: Op, args: dict[str, Any], inputs: Sequence[Layout], outputs: Sequence[Any]) -> Any:
    """The gradient of the piece, and the whole gradients of weight and bias."""
    grad, x, weight, mask = args["grad_out"], args["input"], args["weight"], args["output_mask"]
    dims, shares, count = _sharing(inputs[1])
    if not dims:
        return op(**args)

    if x.numel():
        scale = shares.new_ones(x.shape[1]) if weight is None else weight
        found = op(**{**args, "weight": scale, "output_mask": [mask[0] and not args["train"], True, True]})
        grad_x, sums = found[0], torch.stack(found[1:]).to(shares.dtype)
    else:
        grad_x, sums = torch.empty_like(x), _zeros(x).to(shares.dtype)
    sums = network.total(sums, inputs[1].mesh, dims, "batch_norm")
    if mask[0] and args["train"] and x.numel():
        mean, inverse = args["save_mean"].to(sums.dtype), args["save_invstd"].to(sums.dtype)
        gain = inverse if weight is None else inverse * weight
        slope, shift = (sums * gain).div_(-count)
        grad_x = _normalize(x, slope.mul_(inverse), shift, mean, torch.ones_like(mean), 0.0)
        grad_x.addcmul_(grad, gain.view(-1, *[1] * (x.ndim - 2)))
    results = (grad_x, *sums)
    return tuple(
        None if out is None else value.to(out.dtype) for value, out in zip(results, outputs, strict=True)
    )


def _normalize(
    x: torch.Tensor, weight: Any, bias: Any, mean: torch.Tensor, variance: torch.Tensor, eps: float
) -> Any:
    if not x.numel():
        return torch.empty_like(x)
    weight, bias = (None if each is None else each.to(mean.dtype) for each in (weight, bias))
    return aten.native_batch_norm.default(x, weight, bias, mean, variance, False, 0.0, eps)[0]


def _zeros(x: torch.Tensor) -> torch.Tensor:
    return x.new_zeros(2, x.shape[1])


@functools.lru_cache(maxsize=1024)
def _sharing(layout: Layout) -> tuple[list[int], torch.Tensor, int]:
    """The placement's dims that share a channel; each rank's part of it along them; its size in all."""
    placement = layout.mesh.placement
    dims = [
        dim for dim, entry in enumerate(layout.sbp) if entry.dim not in (None, 1) and placement.shape[dim] > 1
    ]
    mine = placement.coordinates[layout.mesh.world.rank]
    counts = [
        math.prod(routes.sizes(box[:1] + box[2:]))
        for seat, box in zip(placement.coordinates.values(), layout.holding.boxes, strict=True)
        if all(dim in dims or seat[dim] == mine[dim] for dim in range(len(seat)))
    ]
    dtype = torch.promote_types(layout.dtype, torch.float32)
    shares = [[count / max(sum(counts), 1)] for count in counts]
    return dims, torch.tensor(shares, dtype=dtype, device=layout.mesh.device), sum(counts)
