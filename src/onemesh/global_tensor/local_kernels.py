"""What a rank runs on its pieces, where that is not the operator itself with the same arguments."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from onemesh._torch.dtensor import Op
from onemesh.global_tensor import network
from onemesh.global_tensor.layouts import Layout, sizes
from onemesh.global_tensor.op_call import base_name
from onemesh.global_tensor.strategies import EXTREMES
from onemesh.tensor import norm_math

Layouts = Sequence[Layout]
Kernel = Callable[[Op, dict[str, Any], Layouts, Layouts], Any]
"""Takes the operator, its local arguments by name, and the layouts of its tensors and of its results."""

RESIZED = {"expand", "select_backward", "slice_backward"}
RESIZED |= {"new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"}
"""Operators that are told the shape of their result."""


def kernel_for(op: Op) -> Kernel | None:
    """The kernel that stands in for an operator whose tensors are not all whole."""
    name = base_name(op)
    if name in RESIZED or ("upsample_" in name and name.endswith("_backward")):
        return _resized
    return _extreme if op in EXTREMES else _KERNELS.get(name)


def _resized(op: Op, args: dict[str, Any], inputs: Layouts, outputs: Layouts) -> Any:
    """Pass the piece's shape in place of the whole result's."""
    for name in ("size", "input_size", "input_sizes"):
        if name in args:
            args[name] = outputs[0].piece_shape
    if "stride" in args:
        args["stride"] = outputs[0].piece_stride
    return op(**args)


def _group_norm(op: Op, args: dict[str, Any], inputs: Layouts, outputs: Layouts) -> Any:
    return op(**{**args, "N": len(args["input"])})


def _convolution_backward(op: Op, args: dict[str, Any], inputs: Layouts, outputs: Layouts) -> Any:
    return op(**{**args, "bias_sizes": args["bias_sizes"] and [args["grad_output"].shape[1]]})


def _embedding(op: Op, args: dict[str, Any], inputs: Layouts, outputs: Layouts) -> Any:
    """Where the table is split by rows, a rank gives zeros for the indices that others hold."""
    weight, indices, rows, start = args["weight"], args["indices"], inputs[0].shape[0], inputs[0].offsets[0]
    if len(weight) == rows:
        return op(weight, indices)
    mine = indices - start
    # An index outside the whole table stays outside, and raises as on one device.
    elsewhere = ((mine < 0) | (mine >= len(weight))) & (indices >= 0) & (indices < rows)
    return op(weight, mine.masked_fill_(elsewhere, 0)).masked_fill_(elsewhere.unsqueeze(-1), 0)


def _extreme(op: Op, args: dict[str, Any], inputs: Layouts, outputs: Layouts) -> Any:
    """`max()` or `min()`: the extreme among those of the pieces that have elements."""
    piece, layout = args["self"], inputs[0]
    mine = op(piece) if piece.numel() else piece.new_zeros(())
    extremes = network.all_gather(mine, layout.mesh, tuple(range(layout.mesh.ndim)), base_name(op))
    held = [all(start < stop for start, stop in box) for box in layout.boxes]
    return op(extremes if all(held) else torch.stack([e for e, h in zip(extremes, held, strict=True) if h]))


def _batch_norm(op: Op, args: dict[str, Any], inputs: Layouts, outputs: Layouts) -> Any:
    """The normalized piece, and the whole batch's mean and inverse deviation, by one small all-gather."""
    x, eps, momentum = args["input"], args["eps"], args["momentum"]
    dims, shares, size = _channel_shares(inputs[0])
    if not (args["training"] and dims):
        return op(**args) if x.numel() else [each.empty_piece() for each in outputs]

    if x.numel():
        mine = torch.stack(torch.batch_norm_update_stats(_as(x, shares), None, None, 0.0))
    else:
        mine = shares.new_zeros(2, x.shape[1])
    means, variances = network.all_gather(mine, inputs[0].mesh, dims, "batch_norm").unbind(1)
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


def _batch_norm_backward(op: Op, args: dict[str, Any], inputs: Layouts, outputs: Layouts) -> Any:
    """The gradient of the piece, and the whole gradients of weight and bias, by one small all-reduce."""
    grad, x, weight, train = args["grad_out"], args["input"], args["weight"], args["train"]
    dims, shares, size = _channel_shares(inputs[1])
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
    sums = network.all_reduce(sums, inputs[1].mesh, dims, "batch_norm")
    if wanted and train and x.numel():
        mean, inverse = _as(args["save_mean"], sums), _as(args["save_invstd"], sums)
        grad_x = norm_math.input_gradient(grad, x, mean, inverse, weight, sums / size, fused=True)
    return [out and _as(value, out) for value, out in zip((grad_x, *sums.unbind()), outputs, strict=True)]


def _as(tensor: Any, like: torch.Tensor | Layout) -> Any:
    return tensor if tensor is None or tensor.dtype is like.dtype else tensor.to(like.dtype)


@functools.lru_cache(maxsize=1024)
def _channel_shares(layout: Layout) -> tuple[tuple[int, ...], torch.Tensor, int]:
    """The mesh dims that divide a channel's elements, each rank's fraction of those, and their number."""
    placement = layout.mesh.placement
    dims = tuple(d for d, sbp in enumerate(layout.sbp) if sbp.dim not in (None, 1) and placement.shape[d] > 1)
    boxes = dict(zip(placement.members, layout.boxes, strict=True))
    line = [boxes[rank] for rank in placement.line(layout.mesh.job.rank, dims)]
    counts = [math.prod(sizes(box[:1] + box[2:])) for box in line]
    dtype = torch.promote_types(layout.dtype, torch.float32)
    shares = [[count / max(sum(counts), 1)] for count in counts]
    with torch.inference_mode(False):
        return dims, torch.tensor(shares, dtype=dtype, device=layout.mesh.device), sum(counts)


_KERNELS: dict[str, Kernel] = {
    "convolution_backward": _convolution_backward,
    "embedding": _embedding,
    "native_batch_norm": _batch_norm,
    "native_batch_norm_backward": _batch_norm_backward,
    "native_group_norm": _group_norm,
    "native_group_norm_backward": _group_norm,
}
COLLECTIVE = (_batch_norm, _batch_norm_backward, _extreme)
"""Kernels that call other ranks, so that a rank without elements must run them too."""
