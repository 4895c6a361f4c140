"""Batch normalization of a split batch: the ranks exchange statistics, and no activations.

These run below autograd, as the kernels of `native_batch_norm` and its backward. Every rank's number
of elements is known from the layout, so each direction takes one small exchange.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from onemesh._torch.dtensor import Op
from onemesh.global_tensor import network, routes
from onemesh.global_tensor.layouts import Layout
from onemesh.tensor import norm_math


class _Sharing(NamedTuple):
    """The placement's dims that share a channel; each rank's fraction of it along them; its size in all."""

    dims: tuple[int, ...]
    shares: torch.Tensor
    size: int


def forward(op: Op, args: dict[str, Any], inputs: Sequence[Layout], outputs: Sequence[Any]) -> Any:
    """The normalized piece, and the whole batch's mean and inverse deviation."""
    x, eps, momentum = args["input"], args["eps"], args["momentum"]
    dims, shares, size = _sharing(inputs[0])
    if not (args["training"] and dims):
        return op(**args) if x.numel() else (torch.empty_like(x), *(each.nothing() for each in outputs[1:]))

    if x.numel():
        mine = torch.stack(torch.batch_norm_update_stats(_as(x, shares), None, None, 0.0))
    else:
        mine = shares.new_zeros(2, x.shape[1])
    means, variances = network.stack(mine, inputs[0].mesh, dims, "batch_norm").unbind(1)
    mean, variance = norm_math.merge(means, variances, shares)
    norm_math.update_running(
        args["running_mean"], args["running_var"], mean, variance, max(size, 2), momentum
    )
    if x.numel():
        weight, bias = _as(args["weight"], mean), _as(args["bias"], mean)
        result = torch.native_batch_norm(x, weight, bias, mean, variance, False, 0.0, eps)[0]
    else:
        result = torch.empty_like(x)
    return result, mean, variance.add_(eps).rsqrt_()


def backward(op: Op, args: dict[str, Any], inputs: Sequence[Layout], outputs: Sequence[Any]) -> Any:
    """The gradient of the piece, and the whole gradients of weight and bias."""
    grad, x, weight, train = args["grad_out"], args["input"], args["weight"], args["train"]
    dims, shares, size = _sharing(inputs[1])
    if not dims:
        return op(**args)

    wanted = args["output_mask"][0]
    if x.numel():
        args["weight"] = shares.new_ones(x.shape[1]) if weight is None else weight
        args["output_mask"] = [wanted and not train, True, True]
        grad_x, *parts = op(*args.values())
        sums = _as(torch.stack(parts), shares)
    else:
        grad_x, sums = torch.empty_like(x), shares.new_zeros(2, x.shape[1])
    sums = network.total(sums, inputs[1].mesh, dims, "batch_norm")
    if wanted and train and x.numel():
        mean, inverse = _as(args["save_mean"], sums), _as(args["save_invstd"], sums)
        grad_x = norm_math.input_gradient(grad, x, mean, inverse, weight, sums / size, fused=True)
    return tuple(
        out and _as(value, out) for value, out in zip((grad_x, *sums.unbind()), outputs, strict=True)
    )


def _as(tensor: Any, like: torch.Tensor | Layout) -> Any:
    return tensor if tensor is None or tensor.dtype is like.dtype else tensor.to(like.dtype)


@functools.lru_cache(maxsize=1024)
def _sharing(layout: Layout) -> _Sharing:
    placement = layout.mesh.placement
    dims = tuple(d for d, sbp in enumerate(layout.sbp) if sbp.dim not in (None, 1) and placement.shape[d] > 1)
    boxes = dict(zip(placement.members, layout.holding.boxes, strict=True))
    line = [boxes[rank] for rank in placement.line(layout.mesh.job.rank, dims)]
    counts = [math.prod(routes.sizes(box[:1] + box[2:])) for box in line]
    dtype = torch.promote_types(layout.dtype, torch.float32)
    shares = [[count / max(sum(counts), 1)] for count in counts]
    with torch.inference_mode(False):
        return _Sharing(dims, torch.tensor(shares, dtype=dtype, device=layout.mesh.device), sum(counts))
