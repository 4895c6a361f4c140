"""Rules by the names of aten's operators, which is how the calls of global tensors arrive.

Those come from below autograd, so backward's operators need rules too. Every positional argument is given.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from onemesh._torch import functions, operators
from onemesh.tensor import redistribute
from onemesh.tensor.owners import Placement
from onemesh.tensor.plans import Operand, Plan, along, elementwise, match, same
from onemesh.tensor.rules import (  # noqa: F401  (their rules are entered again here)
    indexing,
    joins,
    layers,
    losses,
    pointwise,
    products,
    reductions,
    selections,
    views,
)
from onemesh.tensor.rules.table import RULES, Answer, Function, operator, writes
from onemesh.tensor.sharded import is_sharded

Tensor = torch.Tensor

# These take the arguments of torch's function of the same name.
_AS_IN_PYTHON = """
    addmm addmv all amax amin any baddbmm binary_cross_entropy binary_cross_entropy_with_logits bmm bucketize
    cat channel_shuffle col2im constant_pad_nd count_nonzero cummax cummin cumprod cumprod_ cumsum cumsum_
    diag_embed diagonal dot empty_like expand flip full_like gather glu histc huber_loss index_add_ index_copy
    index_copy_ index_fill index_fill_ index_reduce index_select isin kthvalue linalg_solve_triangular
    linalg_vector_norm logcumsumexp logsumexp mean mm mse_loss mv nansum ones_like permute pixel_shuffle
    pixel_unshuffle prod repeat roll scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_
    searchsorted select smooth_l1_loss soft_margin_loss sort split split_with_sizes stack std std_mean sum t
    transpose tril tril_ triu triu_ unbind unfold unsafe_split unsqueeze var var_mean view view_as_complex
    view_as_real zeros_like
"""
RULES.update({f"aten::{name}": RULES[name] for name in _AS_IN_PYTHON.split()})
operator("unsafe_split_with_sizes")(views.split)

_UNTAGGED = frozenset(
    """alias clone detach _conj _neg_view _to_copy _prelu_kernel _prelu_kernel_backward elu_backward
    hardsigmoid_backward hardswish_backward hardtanh_backward leaky_relu_backward log_sigmoid_backward
    mish_backward softplus_backward softshrink_backward hardshrink_backward threshold""".split()  # noqa: SIM905
)


@functools.cache
def is_elementwise(op: Any) -> bool:
    """Whether each element of an operator's results depends only on the same element of each argument."""
    name = operators.describe(op).name
    if f"aten::{name}" in RULES or name == "equal":
        return False
    return operators.describe(op).pointwise or name in _UNTAGGED or pointwise.is_pointwise(name)


@functools.cache
def for_operator(op: Any) -> Callable[..., Answer] | None:
    """The rule for an aten operator."""
    packet, name = getattr(op, "overloadpacket", op), functions.native_name(op) or ""
    if not name.startswith("aten::"):
        return None
    if name not in RULES:
        return pointwise.each if packet is not op and is_elementwise(op) else None

    def on_packet(_: Function, /, *args: Any, **kwargs: Any) -> Answer:
        """Rules go by `func.__name__`, and may call `func` with the arguments of another overload."""
        answer = RULES[name](packet, *args, **kwargs)
        return (lambda _, *given, **named: answer(packet, *given, **named)) if callable(answer) else answer

    return on_packet


@operator("new_empty new_empty_strided new_zeros new_ones new_full")
def new(func: Function, x: Operand, size: Sequence[int], /, *rest: Any, **options: Any) -> Plan:
    """A new tensor is sharded as its model if it has that's shape, and is otherwise whole."""
    if tuple(size) != x.shape:
        return Plan({x: x.sharded}, [None])
    if func.__name__ == "new_empty_strided":
        return same(x, lambda shard, *_, **named: torch.empty_like(shard, **named))
    return same(x, lambda shard, _, *more, **named: func(shard, shard.shape, *more, **named))


@operator("slice")
def sliced(func: Function, x: Operand, dim: int, /, *span: Any) -> Answer:
    index = (*[slice(None)] * x.wrap(dim), slice(*span))
    return same(x) if x.wrap(dim) != x.dim else lambda _, x, *rest: x[index]


@operator("slice_backward select_backward")
def unsliced(func: Function, grad: Operand, sizes: Sequence[int], dim: int, /, *rest: Any) -> Plan | None:
    """[...] -> zeros of `sizes` around it. Only a slice that takes all may lie along the sharded dim."""
    at = dim % len(sizes)
    to = grad.dim + (grad.ndim < len(sizes) and at <= grad.dim)
    if to == at:
        return same(grad, lambda shard, *_: shard.clone()) if grad.shape == tuple(sizes) else None
    return same(grad, functools.partial(_resized, func, grad.dim, to), Placement(to, grad.owners))


def _resized(func: Function, dim: int, to: int, shard: Tensor, sizes: Sequence[int], /, *rest: Any) -> Any:
    """Call an operator that is told the shape of its result, whose dim `to` is the shard's `dim`."""
    return func(shard, [*sizes[:to], shard.shape[dim], *sizes[to + 1 :]], *rest)


@operator("slice_scatter select_scatter")
def overwritten(func: Function, x: Operand, source: Operand, dim: int, /, *rest: Any) -> Plan | None:
    labels: list[Any] = ["!" if at == x.wrap(dim) else at for at in range(x.ndim)]
    return match({x: labels, source: [one for one in labels if one != "!" or source.ndim == x.ndim]}, labels)


@operator("index _unsafe_index", composite=True)
def index(func: Function, x: Any, indices: Sequence[Tensor | None], /) -> Any:
    return x[indexing.as_index(indices)]


@operator("index_put index_put_ _index_put_impl_ _unsafe_index_put", composite=True)
def index_put(func: Function, x: Any, indices: Any, values: Any, accumulate: bool, /, *_: Any) -> Any:
    """`x[mask] = values` is a `where` if all that the mask selects get the same values."""
    (dim, mask), *others = ((dim, entry) for dim, entry in enumerate(indices) if entry is not None)
    rest = x.ndim - dim - mask.ndim
    fits = mask.dtype == torch.bool and mask.shape == x.shape[dim : dim + mask.ndim]
    if others or not fits or values.ndim > rest:
        x = x if writes(func) else _sharded_as(values, x, dim, others[-1][0] if others else dim)
        return indexing.put(func, x, indices, values, accumulate)
    new = torch.where(mask.to(x.device)[(..., *[None] * rest)], x + values if accumulate else values, x)
    return x.copy_(new) if writes(func) else new


@operator("index_add", composite=True)
def index_add(func: Function, x: Any, dim: int, index: Tensor, source: Tensor, /, **options: Any) -> Any:
    at = dim % max(x.ndim, 1)
    return indexing.at_indices(func, _sharded_as(source, x, at, at), dim, index, source, **options)


def _sharded_as(values: Any, x: Tensor, first: int, last: int) -> Tensor:
    """The zeros that an index's backward fills, sharded as its gradient on a dim that is not indexed."""
    if is_sharded(x) or not is_sharded(values):
        return x
    layout = values._layout
    dim = layout.dim if layout.dim < first else layout.dim + x.ndim - values.ndim
    if first <= dim <= last or not 0 <= dim < x.ndim or x.shape[dim] != layout.owners.size:
        return x
    return redistribute.shard(x, layout.axis, Placement(dim, layout.owners))


@operator("_softmax _log_softmax _safe_softmax")
def softmax(func: Function, x: Operand, dim: int, /, *rest: Any) -> Plan | None:
    return along(x, [dim])


@operator("_softmax_backward_data _log_softmax_backward_data glu_backward")
def along_backward(func: Function, grad: Operand, saved: Operand, dim: int, /, *rest: Any) -> Plan | None:
    return along(grad, [dim], saved)


@operator("argmax argmin max min median nanmedian mode")
def picked(func: Function, x: Operand, /, *args: Any) -> Answer:
    """Along the sharded dim, another one is sharded first."""
    if args and isinstance(args[0], int) and x.wrap(args[0]) == x.dim:
        return along(x, args[:1], keepdim=args[1], needs_rows=True)
    return RULES[func.__name__](func, x, *args)


@operator("topk")
def topk(func: Function, x: Operand, k: int, dim: int, /, *rest: Any) -> Plan | None:
    return along(x, [dim])


@operator("_fft_c2c _fft_c2r _fft_r2c")
def fft(func: Function, x: Operand, dims: Sequence[int], /, *rest: Any) -> Plan | None:
    return along(x, dims, needs_rows=True)


@operator("rot90")
def rot90(func: Function, x: Operand, turns: int, dims: Sequence[int], /) -> Plan | None:
    return along(x, dims)


@operator("unfold_backward")
def folded(func: Function, grad: Operand, sizes: Sequence[int], dim: int, /, *rest: Any) -> Plan | None:
    inside = grad.dim != dim % len(sizes) and grad.dim < len(sizes)
    return same(grad, functools.partial(_resized, func, grad.dim, grad.dim)) if inside else None


@operator("norm", composite=True)
def norm(func: Function, x: Tensor, order: Any = 2, /, *dims: Any, **options: Any) -> Any:
    return torch.linalg.vector_norm(x, 2 if order is None else order, *dims, **options)


@operator("aminmax", composite=True)
def aminmax(func: Function, x: Tensor, /, dim: int | None = None, keepdim: bool = False) -> Any:
    return tuple(extreme(x, () if dim is None else dim, keepdim) for extreme in (torch.amin, torch.amax))


@operator(
    """cholesky_inverse cholesky_solve _linalg_det _linalg_eigh _linalg_slogdet linalg_cholesky_ex linalg_eig
    linalg_inv_ex linalg_ldl_factor_ex linalg_matrix_exp linalg_qr _linalg_solve_ex triangular_solve"""
)
def of_matrices(func: Function, /, *args: Any, **options: Any) -> Plan | None:
    """[..., i, j], sharded on a batch dim that all have."""
    operands = pointwise.operands_in(args, options)
    if len({(x.ndim, x.shape[:-2]) for x in operands}) > 1:
        return None
    batch = list(range(operands[0].ndim - 2))
    return match(dict.fromkeys(operands, (*batch, "!i", "!j")), batch, needs_rows=True)


@operator("linalg_cross")
def cross(func: Function, a: Operand, b: Operand, /, dim: int = -1) -> Plan | None:
    return along(a, [dim], b)


@operator("log_sigmoid_forward", composite=True)
def log_sigmoid(func: Function, x: Tensor, /) -> Any:
    """With the buffer that the CPU's backward reads. A GPU's kernel would give an empty one."""
    return torch.nn.functional.logsigmoid(x), x.abs().neg_().exp_()


@operator(
    """mse_loss_backward smooth_l1_loss_backward huber_loss_backward soft_margin_loss_backward
    binary_cross_entropy_backward"""
)
def loss_backward(func: Function, /, *args: Any) -> Answer:
    """That of a mean is that of a sum, divided by the global count."""
    at = operators.place_of(func.__name__, "reduction")
    if args[at] != losses.MEAN:
        return elementwise(pointwise.operands_in(args, {}))
    count = torch.broadcast_shapes(args[1].shape, args[2].shape).numel()
    return lambda _, grad, *rest: func(grad / count, *rest[: at - 1], losses.SUM, *rest[at:])
