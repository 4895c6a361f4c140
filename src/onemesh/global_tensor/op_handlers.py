"""Which function runs each aten operator, private ones too, since torch's own code calls those.

Most go to `op_runner.run`. The others take lists, draw, change a shape, or are rewritten in terms of others.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from onemesh._torch.operators import Op, arguments, describe
from onemesh.errors import UnimplementedError
from onemesh.global_tensor import leaf_gradients, random_ops, view_ops
from onemesh.global_tensor.core import GlobalTensor, convert, mark_written, piece_of, wrap
from onemesh.global_tensor.layouts import dense_stride, layout_of
from onemesh.global_tensor.op_runner import run
from onemesh.global_tensor.planning import are_alike
from onemesh.global_tensor.sbp import summed
from onemesh.tensor import rules
from onemesh.tensor.sharded import map_tensors

aten = torch.ops.aten

Handler = Callable[[Op, Sequence[Any], dict[str, Any]], Any]

_OF_LISTS = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad")
_VIEWS = (
    "alias diagonal expand narrow permute select slice split split_with_sizes t transpose unbind unsqueeze"
)
_VIEW_COPIES = {f"{name}_copy" for name in _VIEWS.split()}
_NOT_ELEMENTWISE = ("_foreach_max", "_foreach_powsum", "_foreach_mm")


@functools.cache
def handler(op: Op) -> Handler:
    """The function that runs `op` on global tensors, below autograd."""
    found = _handler(op)
    return functools.partial(_view, found) if op.is_view and not describe(op).composite else found


def _view(handle: Handler, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Under `inference_mode`, a view of an ordinary tensor must be an ordinary one, to share its version."""
    if not torch.is_inference_mode_enabled() or args[0].is_inference():
        return handle(op, args, kwargs)
    with torch.inference_mode(False):
        return handle(op, args, kwargs)


def _handler(op: Op) -> Handler:
    operator = describe(op)
    if found := _BY_OVERLOAD.get(op) or _BY_NAME.get(operator.name):
        return found
    if operator.composite:  # only autograd takes these apart, and it is off in inference mode
        return lambda op, args, kwargs: op.decompose(*args, **kwargs)
    if operator.reshapes:
        return view_ops.in_place
    if operator.draws:
        return random_ops.random
    if operator.name.startswith(_OF_LISTS):
        return _foreach
    if operator.name in _VIEW_COPIES and not operator.written:
        return _view_copy
    if set(operator.written) & set(list(operator.arguments)[operator.positional :]):
        return _into
    return run


def _into(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A call with `out=`. An elementwise one is computed first, and then copied; any other runs whole."""
    out = kwargs.get("out")
    if out is not None and rules.is_elementwise(op):
        result = op.overloadpacket(*args, **{name: value for name, value in kwargs.items() if name != "out"})
        if (result.shape, result.dtype) == (out.shape, out.dtype):
            return out.copy_(result)
    return run(op, args, kwargs, by_rule=False)


def _view_copy(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    views = getattr(aten, describe(op).name.removesuffix("_copy"))(*args, **kwargs)
    return map_tensors(lambda view: view.clone(memory_format=torch.contiguous_format), views)


def _vendor_batch_norm(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """cuDNN cannot take statistics from outside, so its calls go to torch's own kernel."""
    results = aten.native_batch_norm.default(*args, **kwargs)
    return (*results, args[0].new_empty(0, dtype=torch.uint8)) if "cudnn" in describe(op).name else results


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

    Entries whose tensors lie alike share one call on their pieces. The others go one by one.
    """

    def select(indices: list[int]) -> list[Any]:
        return [[arg[index] for index in indices] if isinstance(arg, list) and arg else arg for arg in args]

    results: list[Any] = [None] * len(args[0])
    alike, elementwise = [], describe(op).name not in _NOT_ELEMENTWISE
    for index in range(len(results)):
        entry = [arg[index] if isinstance(arg, list) and arg else arg for arg in args]
        if elementwise and _lie_alike(entry):
            alike.append(index)
        else:
            results[index] = (_one_entry(op, select([index]), kwargs, entry, elementwise) or [None])[0]
    if alike:
        chosen = select(alike)
        for index, piece in zip(alike, _on_pieces(op, chosen, kwargs) or (), strict=False):
            like = args[0][index]._layout
            stride = dense_stride(like.shape, like.stride)
            layout = layout_of(like.mesh, like.sbp, like.shape, piece.dtype, stride)
            results[index] = wrap(layout.conform(piece), layout)
        for each in _written(op, chosen, kwargs):
            mark_written(each)
    return None if describe(op).written else results


def _written(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    named = arguments(op, args, kwargs)
    return [each for name in describe(op).written for each in named[name]]


def _lie_alike(entry: list[Any]) -> bool:
    first = entry[0]
    if not (isinstance(first, GlobalTensor) and first._layout.is_member):
        return False
    local = (x for x in entry if isinstance(x, torch.Tensor) and not isinstance(x, GlobalTensor))
    return are_alike([x._layout for x in entry if isinstance(x, GlobalTensor)]) and not any(
        x.ndim for x in local
    )


def _one_entry(op: Op, args: list[Any], kwargs: dict[str, Any], entry: list[Any], elementwise: bool) -> Any:
    """The tensors of one entry are laid out as its first, as an optimizer's state must be after a change."""
    first, tensors = entry[0], [x for x in entry if isinstance(x, GlobalTensor)]
    if not tensors:
        return op(*args, **kwargs)
    if describe(op).written and not any(x._layout.is_member for x in tensors):
        return None  # some fused optimizers have no meta kernel
    if elementwise and first is tensors[0]:
        like = (x for x in tensors if (x.shape, x._layout.mesh) == (first.shape, first._layout.mesh))
        copies = {id(x): convert(x, summed(first.sbp)) for x in like}
        if _lie_alike([copies.get(id(x), x) for x in entry]):
            given = [[copies.get(id(x), x) for x in arg] if isinstance(arg, list) else arg for arg in args]
            result = _foreach(op, given, kwargs)
            for x in _written(op, args, kwargs):
                if copies.get(id(x), x) is not x:
                    x.copy_(copies[id(x)])
            return result
    return run(op, args, kwargs, by_rule=False)


def _foreach_norm(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    named = describe(op).arguments | arguments(op, args, kwargs)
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
    **dict.fromkeys(("cudnn_batch_norm", "miopen_batch_norm"), _vendor_batch_norm),
    **dict.fromkeys(("cudnn_batch_norm_backward", "miopen_batch_norm_backward"), _vendor_batch_norm_backward),
    "_foreach_norm": _foreach_norm,
    "_sparse_coo_tensor_with_dims_and_tensors": _sparse,
}
