"""Hand each operator to the code that runs it. Some are first rewritten in terms of others."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from onemesh._torch import dtensor
from onemesh._torch.dtensor import Op
from onemesh.errors import UnimplementedError
from onemesh.global_tensor import conversion, draws, execution, foreach, gradients, rules, views
from onemesh.global_tensor.calls import base_name, by_name
from onemesh.global_tensor.core import GlobalTensor, piece_of
from onemesh.global_tensor.rules import MEAN, NO_REDUCTION, SUM
from onemesh.global_tensor.sbp import summed

aten = torch.ops.aten

Handler = Callable[[Op, Sequence[Any], dict[str, Any]], Any]


def dispatch(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run `op`, below autograd."""
    return _handler(op)(op, args, kwargs)


@functools.cache
def _handler(op: Op) -> Handler:
    name = base_name(op)
    if op in _BY_OVERLOAD:
        return _BY_OVERLOAD[op]
    if dtensor.is_composite(op):  # only autograd takes these apart, and it is off in inference mode
        return lambda op, args, kwargs: op.decompose(*args, **kwargs)
    if torch.Tag.inplace_view in op.tags:
        return views.in_place
    if torch.Tag.nondeterministic_seeded in op.tags:
        return draws.random
    if name.startswith("_foreach_") or name in (
        "_fused_adam",
        "_fused_adamw",
        "_fused_sgd",
        "_fused_adagrad",
    ):
        return foreach.foreach
    if any(argument.is_out for argument in dtensor.schema(op).arguments):
        return execution.run if rules.is_pointwise(op) else functools.partial(execution.run, by_rule=False)
    return _BY_NAME.get(name, execution.run)


def _is_whole(args: Sequence[Any]) -> bool:
    return all(arg._layout.is_whole for arg in args if isinstance(arg, GlobalTensor))


def _mean(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A sum over the global count. The mean of the ranks' means is wrong where pieces differ in size."""
    x, named = args[0], by_name(op, args, kwargs)
    dtype = named["dtype"] or x.dtype
    if _is_whole(args) or not (dtype.is_floating_point or dtype.is_complex):
        return execution.run(op, args, kwargs, by_rule=False)
    count = math.prod(x.shape[dim] for dim in rules.reduced_dims(named.get("dim"), x.ndim))
    wide = torch.promote_types(dtype, torch.float32)
    total = aten.sum.dim_IntList(x, named.get("dim"), named.get("keepdim", False), dtype=wide)
    mean = total / count
    return mean if wide == dtype else aten._to_copy.default(mean, dtype=dtype)


def _norm(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A norm across a split dim, from the sum of the pieces' powers."""
    x, named = args[0], by_name(op, args, kwargs)
    order, reduced = named["ord"], rules.reduced_dims(named["dim"], x.ndim)
    if any(entry.dim in reduced for entry in x.sbp) and x.dtype.is_floating_point and x.numel():
        dtype = named["dtype"] or x.dtype
        if order == math.inf and len(reduced) == x.ndim and not named["keepdim"]:
            return x.abs().max().to(dtype)
        if 0 < order < math.inf:
            powers = x.to(torch.promote_types(dtype, torch.float32)).abs().pow_(order)
            total = powers.sum(sorted(reduced), named["keepdim"])
            return (
                conversion.convert(total, total._layout.converted(summed(total.sbp))).pow(1 / order).to(dtype)
            )
    return execution.run(op, args, kwargs)


def _elementwise_loss(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    named = by_name(op, args, kwargs)
    if _is_whole(args) or named["reduction"] == NO_REDUCTION:
        return execution.run(op, args, kwargs)
    losses = execution.run(op, list({**named, "reduction": NO_REDUCTION}.values()), {})
    return losses.mean() if named["reduction"] == MEAN else losses.sum()


def _elementwise_loss_backward(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    named = by_name(op, args, kwargs)
    if named["reduction"] == MEAN and not _is_whole(args):
        count = torch.broadcast_shapes(named["self"].shape, named["target"].shape).numel()
        named.update(grad_output=named["grad_output"] / count, reduction=SUM)
    return execution.run(op, list(named.values()), {})


def _nll_loss(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    named = by_name(op, args, kwargs)
    if _is_whole(args) or named["reduction"] != MEAN:
        return execution.run(op, args, kwargs)
    total, weight = execution.run(op, list({**named, "reduction": SUM}.values()), {})
    return total / weight, weight


def _vendor_batch_norm(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """cuDNN cannot take statistics from outside, so its calls go to torch's own kernel."""
    results = aten.native_batch_norm.default(*args, **kwargs)
    return (
        (*results, args[0].new_empty(0, dtype=torch.uint8)) if base_name(op).startswith("cudnn") else results
    )


def _vendor_batch_norm_backward(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    x, grad, *statistics, eps = args[:8]
    return aten.native_batch_norm_backward.default(grad, x, *statistics, True, eps, [True, True, True])


def _sparse(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    raise UnimplementedError("a global tensor cannot be sparse", hint="leave out `sparse=True`")


def _on_piece(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return op(piece_of(args[0]), *args[1:], **kwargs)


_BY_OVERLOAD: dict[Op, Handler] = {
    **dict.fromkeys((aten.view.default, aten._unsafe_view.default), views.reshape),
    **dict.fromkeys((aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims), views.reshape),
    **dict.fromkeys((aten.detach.default, aten.add_.Tensor, aten.add.Tensor), gradients.accumulate),
    **dict.fromkeys((aten.clone.default, aten.copy_.default), gradients.accumulate),
    **dict.fromkeys((aten.is_pinned.default, aten.record_stream.default), _on_piece),
    aten.as_strided.default: views.as_strided,
    aten.is_same_size.default: lambda op, args, kwargs: args[0].shape == args[1].shape,
    aten._amp_foreach_non_finite_check_and_unscale_.default: foreach.unscale,
}

_BY_NAME: dict[str, Handler] = {
    **dict.fromkeys(rules.ELEMENTWISE_LOSSES, _elementwise_loss),
    **{f"{name}_backward": _elementwise_loss_backward for name in rules.ELEMENTWISE_LOSSES},
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), _nll_loss),
    **dict.fromkeys(("cudnn_batch_norm", "miopen_batch_norm"), _vendor_batch_norm),
    **dict.fromkeys(("cudnn_batch_norm_backward", "miopen_batch_norm_backward"), _vendor_batch_norm_backward),
    "linalg_vector_norm": _norm,
    "mean": _mean,
    "_sparse_coo_tensor_with_dims_and_tensors": _sparse,
}
