"""Which function runs each aten operator, private ones too, since torch's own code calls those.

Most go to `op_runner.run`; some are first rewritten in terms of others.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from onemesh._torch import dtensor
from onemesh._torch.dtensor import Op
from onemesh.errors import UnimplementedError
from onemesh.global_tensor import leaf_gradients, random_ops, view_ops
from onemesh.global_tensor.core import GlobalTensor, convert, mark_written, piece_of, wrap
from onemesh.global_tensor.layouts import dense_stride, layout_of
from onemesh.global_tensor.op_call import as_list, base_name, by_name, written_names
from onemesh.global_tensor.op_runner import run
from onemesh.global_tensor.sbp import partial_sum, summed
from onemesh.global_tensor.strategies import ELEMENTWISE_LOSSES, MEAN, NO_REDUCTION, SUM, is_pointwise

aten = torch.ops.aten

Handler = Callable[[Op, Sequence[Any], dict[str, Any]], Any]


@functools.cache
def handler(op: Op) -> Handler:
    """The function that runs `op` on global tensors, below autograd."""
    name = base_name(op)
    if op in _BY_OVERLOAD:
        return _BY_OVERLOAD[op]
    if dtensor.is_composite(op):  # only autograd takes these apart, and it is off in inference mode
        return lambda op, args, kwargs: op.decompose(*args, **kwargs)
    if torch.Tag.inplace_view in op.tags:
        return view_ops.in_place
    if torch.Tag.nondeterministic_seeded in op.tags:
        return random_ops.random
    if name.startswith(("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad")):
        return _foreach_norm if name == "_foreach_norm" else _foreach
    if any(argument.is_out for argument in dtensor.schema(op).arguments):
        return functools.partial(run, by_rule=is_pointwise(op))
    return _BY_NAME.get(name, run)


def _is_whole(args: Sequence[Any]) -> bool:
    return all(arg._layout.is_whole for arg in args if isinstance(arg, GlobalTensor))


def _reduced_dims(dims: list[int] | None, ndim: int) -> list[int]:
    return [dim % ndim for dim in dims or range(ndim)] if ndim else []


def _mean(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A sum over the global count. DTensor averages the ranks' means, which is wrong for uneven pieces."""
    x, named = args[0], by_name(op, args, kwargs)
    dtype = named["dtype"] or x.dtype
    if _is_whole(args) or not (dtype.is_floating_point or dtype.is_complex):
        return run(op, args, kwargs, by_rule=False)
    dims, wide = _reduced_dims(named.get("dim"), x.ndim), torch.promote_types(dtype, torch.float32)
    total = aten.sum.dim_IntList(x, dims, named.get("keepdim", False), dtype=wide)
    return (total / math.prod(x.shape[dim] for dim in dims)).to(dtype)


def _norm(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A norm across a split dim, from the sum of the pieces' powers."""
    x, named = args[0], by_name(op, args, kwargs)
    order, reduced = named["ord"], _reduced_dims(named["dim"], x.ndim)
    if any(entry.dim in reduced for entry in x.sbp) and x.dtype.is_floating_point and x.numel():
        dtype = named["dtype"] or x.dtype
        if order == math.inf and len(reduced) == x.ndim and not named["keepdim"]:
            return x.abs().max().to(dtype)
        if 0 < order < math.inf:
            powers = x.to(torch.promote_types(dtype, torch.float32)).abs().pow_(order)
            total = powers.sum(reduced, named["keepdim"])
            return convert(total, summed(total.sbp)).pow(1 / order).to(dtype)
    return run(op, args, kwargs)


def _elementwise_loss(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Each element's loss, and then their mean or sum over all ranks."""
    named = by_name(op, args, kwargs)
    if _is_whole(args) or named["reduction"] == NO_REDUCTION:
        return run(op, args, kwargs)
    losses = run(op, list({**named, "reduction": NO_REDUCTION}.values()), {})
    return losses.mean() if named["reduction"] == MEAN else losses.sum()


def _elementwise_loss_backward(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    named = by_name(op, args, kwargs)
    if named["reduction"] == MEAN and not _is_whole(args):
        count = torch.broadcast_shapes(named["self"].shape, named["target"].shape).numel()
        named.update(grad_output=named["grad_output"] / count, reduction=SUM)
    return run(op, list(named.values()), {})


def _nll_loss(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A mean is the sum over all ranks, divided by their total weight."""
    named = by_name(op, args, kwargs)
    if _is_whole(args) or named["reduction"] != MEAN:
        return run(op, args, kwargs)
    total, weight = run(op, list({**named, "reduction": SUM}.values()), {})
    return total / weight, weight


def _vendor_batch_norm(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """cuDNN cannot take statistics from outside, so its calls go to torch's own kernel."""
    results = aten.native_batch_norm.default(*args, **kwargs)
    return (*results, args[0].new_empty(0, dtype=torch.uint8)) if "cudnn" in base_name(op) else results


def _vendor_batch_norm_backward(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    x, grad, *statistics, eps = args[:8]
    return aten.native_batch_norm_backward.default(grad, x, *statistics, True, eps, [True, True, True])


def _sparse(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    raise UnimplementedError("a global tensor cannot be sparse", hint="leave out `sparse=True`")


def _on_pieces(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return op(*map(_pieces, args), **{name: _pieces(value) for name, value in kwargs.items()})


def _pieces(arg: Any) -> Any:
    if isinstance(arg, list):
        return [_pieces(each) for each in arg]
    return piece_of(arg) if isinstance(arg, GlobalTensor) else arg


def _foreach(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The multi-tensor operators of optimizers, whose lists may mix layouts and placements.

    Entries whose tensors are sharded alike share one call on their pieces. The others go one by one.
    """

    def select(indices: list[int]) -> list[Any]:
        return [[arg[index] for index in indices] if isinstance(arg, list) and arg else arg for arg in args]

    results: list[Any] = [None] * len(args[0])
    alike, pointwise = [], is_pointwise(op)
    for index in range(len(results)):
        entry = [arg[index] if isinstance(arg, list) and arg else arg for arg in args]
        if pointwise and _sharded_alike(entry):
            alike.append(index)
        elif any(isinstance(each, GlobalTensor) for each in entry):
            (results[index],) = as_list(run(op, select([index]), kwargs))
        else:
            (results[index],) = as_list(op(*select([index]), **kwargs))
    if alike:
        chosen = select(alike)
        for index, piece in zip(alike, _on_pieces(op, chosen, kwargs) or (), strict=False):
            like = args[0][index]._layout
            stride = dense_stride(like.shape, like.stride)
            layout = layout_of(like.mesh, like.sbp, like.shape, piece.dtype, stride)
            results[index] = wrap(layout.conform(piece), layout)
        named = by_name(op, chosen, kwargs)
        for name in written_names(op):
            for each in named[name]:
                mark_written(each)
    return results if dtensor.schema(op).returns else None


def _sharded_alike(entry: list[Any]) -> bool:
    """Whether the first tensor is no partial sum, and the others are sharded as it is or are scalars."""
    first = entry[0]._layout if isinstance(entry[0], GlobalTensor) else None
    if first is None or not first.is_member or partial_sum in first.sbp:
        return False
    for each in entry[1:]:
        if isinstance(each, GlobalTensor):
            other = each._layout
            same, scalar = (other.sbp, other.shape) == (first.sbp, first.shape), not other.shape
            if other.mesh is not first.mesh or not (same or (scalar and other.is_whole)):
                return False
        elif isinstance(each, torch.Tensor) and each.ndim:
            return False
    return True


def _foreach_norm(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    named = by_name(op, args, kwargs)
    return [torch.linalg.vector_norm(each, named["ord"], dtype=named.get("dtype")) for each in args[0]]


def _unscale(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """`GradScaler`'s check. Every rank of the job must hear of an overflow, or their scales would differ."""
    mesh = next(each for each in args[0] if isinstance(each, GlobalTensor))._layout.mesh
    _on_pieces(op, args, kwargs)
    if mesh.group is not None:
        with mesh.job.open("unscale"):
            dist.all_reduce(args[1], dist.ReduceOp.MAX, group=mesh.group)


_BY_OVERLOAD: dict[Op, Handler] = {
    **dict.fromkeys((aten.view.default, aten._unsafe_view.default), view_ops.reshape),
    **dict.fromkeys((aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims), view_ops.reshape),
    **dict.fromkeys((aten.detach.default, aten.add_.Tensor, aten.add.Tensor), leaf_gradients.accumulate),
    **dict.fromkeys((aten.clone.default, aten.copy_.default), leaf_gradients.accumulate),
    **dict.fromkeys((aten.is_pinned.default, aten.record_stream.default), _on_pieces),
    aten.as_strided.default: view_ops.as_strided,
    aten.is_same_size.default: lambda op, args, kwargs: args[0].shape == args[1].shape,
    aten._amp_foreach_non_finite_check_and_unscale_.default: _unscale,
}

_BY_NAME: dict[str, Handler] = {
    **dict.fromkeys(ELEMENTWISE_LOSSES, _elementwise_loss),
    **{f"{name}_backward": _elementwise_loss_backward for name in ELEMENTWISE_LOSSES},
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), _nll_loss),
    **dict.fromkeys(("cudnn_batch_norm", "miopen_batch_norm"), _vendor_batch_norm),
    **dict.fromkeys(("cudnn_batch_norm_backward", "miopen_batch_norm_backward"), _vendor_batch_norm_backward),
    "linalg_vector_norm": _norm,
    "mean": _mean,
    "_sparse_coo_tensor_with_dims_and_tensors": _sparse,
}
