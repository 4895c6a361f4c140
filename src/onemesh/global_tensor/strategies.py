"""Sharding strategies for the operators that DTensor lacks, or gets wrong where a dim does not divide.

As with DTensor's `register_sharding`, a function lists the ways in which a call can run along one dim of a
placement. They are not registered there, since that would change every DTensor of the process. To run a call
whole on every rank is always possible, and is not listed.
"""

import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from onemesh._torch.dtensor import Op
from onemesh.global_tensor.op_call import Call, Operand, base_name, by_name
from onemesh.global_tensor.sbp import Sbp, broadcast, partial_sum, split

NO_REDUCTION, MEAN, SUM = 0, 1, 2
EXTREMES = (torch.ops.aten.max.default, torch.ops.aten.min.default)
ELEMENTWISE_LOSSES = ["mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy"]
ELEMENTWISE_LOSSES += ["binary_cross_entropy_with_logits"]

_ACTIVATIONS = (
    "celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu mish silu softplus softshrink"
)
_POINTWISE = {
    name + end for name in (*_ACTIVATIONS.split(), *ELEMENTWISE_LOSSES) for end in ("", "_backward")
}
_POINTWISE |= {"_prelu_kernel", "_prelu_kernel_backward", "log_sigmoid_backward", "native_dropout_backward"}
_POINTWISE |= {"threshold", "_to_copy", "alias", "clone", "copy", "detach", "fill", "zero", "masked_fill"}
_POINTWISE |= {"floor_divide", "complex", "polar", "_conj", "_neg_view"}
_POINTWISE |= {"_fused_adam", "_fused_adamw", "_fused_sgd", "_fused_adagrad"}
_ADDITIVE = {"add", "sub", "neg", "alias", "clone", "copy", "detach", "zero", "_to_copy"}
_SPATIAL = re.compile(r"_?(adaptive_)?(avg|max)_pool(?=\dd)|_?upsample_\D+|(reflection|replication)_pad")


class Strategy(NamedTuple):
    """The sbp of the inputs, and of all results or of each. Inputs that it does not name are broadcast."""

    inputs: dict[Operand, Sbp]
    outputs: Sbp | tuple[Sbp, ...]


@functools.cache
def is_pointwise(op: Op) -> bool:
    """Whether each element of the result depends only on the same element of each argument."""
    name = base_name(op)
    if name.startswith("_foreach_"):
        return name not in ("_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm")
    return name in _POINTWISE or (torch.Tag.pointwise in op.tags and name != "equal")


@functools.cache
def ignores_numbers(op: Op) -> bool:
    """Whether only the types of an operator's numbers matter to its plan. Optimizers keep changing theirs."""
    return is_pointwise(op) and "reduction" not in by_name(op, (), {})


def strategies_for(op: Op) -> Callable[[Call], Iterator[Strategy]] | None:
    """What lists the strategies of an operator; None if they are left to DTensor."""
    if is_pointwise(op):
        return _pointwise
    if op in EXTREMES:
        return _extreme
    return _by_samples if _SPATIAL.match(base_name(op)) else _STRATEGIES.get(base_name(op))


def _pointwise(call: Call) -> Iterator[Strategy]:
    """Any dim may be split. A partial sum passes through what is linear in it."""
    shape = tuple((call.written or call.results)[0].shape)
    if call.named.get("reduction", NO_REDUCTION) != NO_REDUCTION and not call.name.endswith("_backward"):
        return
    for dim in range(-len(shape), 0):
        spanning = [each for each in call.operands if each.ndim >= -dim and each.shape[dim] == shape[dim]]
        yield Strategy({each: split(each.ndim + dim) for each in spanning}, split(len(shape) + dim))

    name = call.name.removeprefix("_foreach_")
    dtypes = {each.dtype for each in (*call.operands, *call.results) if each is not None}
    if not all(dtype.is_floating_point for dtype in dtypes) and (len(dtypes) > 1 or torch.bool in dtypes):
        return  # rounding to an integer is not linear
    if name in _ADDITIVE and (name not in ("add", "sub") or call.named.get("other") in call.operands):
        yield Strategy(dict.fromkeys(call.operands, partial_sum), partial_sum)
    elif name == "mul" or (name == "div" and call.named.get("rounding_mode") is None):
        for factor in call.operands_of("self", "other") if call.name == "mul" else call.operands_of("self"):
            if not call.written or factor in call.written:
                yield Strategy({factor: partial_sum}, partial_sum)


def _like(call: Call) -> Iterator[Strategy]:
    """A new tensor takes the splits of its model, if it has the same shape."""
    model = call["self"]
    if model.shape == tuple(call.results[0].shape):
        for dim in range(model.ndim):
            yield Strategy({model: split(dim)}, split(dim))
        yield Strategy({model: partial_sum}, partial_sum if call.name == "new_empty_strided" else broadcast)
    else:
        for have in set(model.layout.sbp):
            yield Strategy({model: have}, broadcast)


def _extreme(call: Call) -> Iterator[Strategy]:
    """`max()` and `min()` of all elements. Their kernel compares the pieces' extremes."""
    return (Strategy({call["self"]: split(dim)}, broadcast) for dim in range(call["self"].ndim))


def _along_dim(call: Call) -> Iterator[Strategy]:
    """Operators that mix elements only along `dim`. `cat` skips shape (0,), as of an empty cache of keys."""
    ndim = max(each.ndim for each in call.operands)
    operands = [each for each in call.operands if call.name != "cat" or each.shape != (0,)]
    for dim in range(ndim):  # `gather` lets the other sizes differ
        if dim != call["dim"] % ndim and len({each.shape[dim : dim + 1] for each in operands}) == 1:
            yield Strategy(dict.fromkeys(operands, split(dim)), split(dim))


def _selection(call: Call) -> Iterator[Strategy]:
    """`slice`, `select`, `unbind` and their backwards. DTensor's rules misread a negative `dim`."""
    x, result = call.operands[0], call.results[0] if call.results else call.operands[0]
    is_backward = call.name.endswith("backward")
    whole, part = (result, x) if is_backward else (x, result)
    cut = call["dim"] % whole.ndim
    yield Strategy({x: partial_sum}, partial_sum)
    for dim in range(whole.ndim):
        if dim != cut or whole.shape == part.shape:
            inner = split(dim - (dim > cut and part.ndim < whole.ndim))
            yield Strategy({x: inner}, split(dim)) if is_backward else Strategy({x: split(dim)}, inner)


def _by_samples(call: Call) -> Iterator[Strategy]:
    """Layers that treat each index of their leading dims alone. Gradients of weights are partial sums."""
    x, mask = call.operands[0], call.named.get("attn_mask")
    if "normalized_shape" in call.named:
        leading = x.ndim - len(call["normalized_shape"])
    elif "query" in call.named:  # rows, and heads unless several share a key
        leading = 2 if call["query"].shape[1] == call["key"].shape[1] else 1
    elif _SPATIAL.match(call.name) and (spatial := re.search(r"(\d)d", call.name)):  # rows and channels
        leading = x.ndim - int(spatial[1])
    else:  # rows, which an image of three dims lacks
        leading = int("group_norm" in call.name or x.ndim >= 4)
    for dim in range(leading):
        shared = call.operands_of("weight", "bias")
        if mask is not None and (mask.ndim < 4 or mask.shape[dim] != x.shape[dim]):
            shared.append(mask)
        inputs = {each: split(dim) for each in call.operands if each not in shared}
        has_weights = call.name.endswith("norm_backward")
        yield Strategy(inputs, (split(dim), partial_sum, partial_sum) if has_weights else split(dim))


def _no_empty_piece(call: Call, size: int) -> bool:
    """Whether no piece of a dim of this size can be empty, however the placement cuts it."""
    ranks = len(call.mesh.placement.members)
    return size > 0 and (size % ranks == 0 or size >= ranks**2)


def _convolution(call: Call) -> Iterator[Strategy]:
    """By rows, by output channels or by input channels."""
    x, weight, bias, flip = call["input"], call["weight"], call["bias"], int(call["transposed"])
    yield Strategy({x: split(0)}, split(0))
    if call["groups"] == 1 and _no_empty_piece(call, weight.shape[flip]):
        yield Strategy({weight: split(flip), bias: split(0)}, split(1))
    if call["groups"] == 1 and _no_empty_piece(call, x.shape[1]):
        yield Strategy({x: split(1), weight: split(1 - flip), bias: partial_sum}, partial_sum)


def _convolution_backward(call: Call) -> Iterator[Strategy]:
    grad, x, weight, flip = call["grad_output"], call["input"], call["weight"], int(call["transposed"])
    yield Strategy({grad: split(0), x: split(0)}, (split(0), partial_sum, partial_sum))
    if call["groups"] == 1 and _no_empty_piece(call, weight.shape[flip]):
        yield Strategy({grad: split(1), weight: split(flip)}, (partial_sum, split(flip), split(0)))
    if call["groups"] == 1 and _no_empty_piece(call, x.shape[1]):
        yield Strategy({x: split(1), weight: split(1 - flip)}, (split(1), split(1 - flip), broadcast))


def _batch_norm(call: Call) -> Iterator[Strategy]:
    """Its kernels combine the ranks' statistics, so that what is per channel comes out broadcast."""
    x = call["input"]
    large = [each for each in call.operands if each.ndim > 1]
    for dim in range(x.ndim):
        if dim != 1:
            yield Strategy(dict.fromkeys(large, split(dim)), (split(dim), broadcast, broadcast))
        elif _no_empty_piece(call, x.shape[1]):
            inputs = {each: split(int(each in large)) for each in call.operands}
            yield Strategy(inputs, (split(1), split(0), split(0)))


def _nll_loss(call: Call) -> Iterator[Strategy]:
    """A mean needs the total weight, so its forward is run as a sum and divided afterwards."""
    x, target, each = call["self"], call["target"], call["reduction"] == NO_REDUCTION
    for dim in range(target.ndim if x.ndim > 1 else 0):
        inputs = {x: split(dim + (dim > 0)), target: split(dim)}
        if call.name.endswith("backward"):
            yield Strategy({**inputs, call["grad_output"]: split(dim) if each else broadcast}, inputs[x])
        elif call["reduction"] != MEAN:
            yield Strategy(inputs, (split(dim), broadcast) if each else partial_sum)


def _embedding(call: Call) -> Iterator[Strategy]:
    weight, indices = call["weight"], call["indices"]
    yield from (Strategy({indices: split(dim)}, split(dim)) for dim in range(indices.ndim))
    yield Strategy({weight: split(1)}, split(indices.ndim))
    if _no_empty_piece(call, weight.shape[0]):
        yield Strategy({weight: split(0)}, partial_sum)


def _embedding_backward(call: Call) -> Iterator[Strategy]:
    grad, indices = call["grad_output"], call["indices"]
    yield Strategy({grad: split(indices.ndim)}, split(1))
    for dim in range(0 if call["scale_grad_by_freq"] else indices.ndim):
        yield Strategy({grad: split(dim), indices: split(dim)}, partial_sum)


def _index_put(call: Call) -> Iterator[Strategy]:
    """`x[indices] = values`. DTensor's rule counts one dim for each index, but a mask spans several."""
    x, values, indices = call["self"], call["values"], call.operands_of("indices")
    masks = [each for each in indices if each.dtype in (torch.bool, torch.uint8)]
    if not indices or any(mask.ndim == 0 for mask in masks):
        return
    spans = [each for each in call["indices"] for _ in range(each.ndim if each in masks else 1)]
    indexed = [dim for dim, each in enumerate(spans) if each is not None]
    free = [dim for dim in range(x.ndim) if dim not in indexed]
    # `x[indices]` has the indices' dims in their place if they are adjacent, and otherwise in front.
    start = indexed[0] if indexed[-1] - indexed[0] < len(indexed) else 0
    picked = max(1 if each in masks else each.ndim for each in indices)
    extra = values.ndim - len(free) - picked
    sizes = (1,) * -extra + tuple(values.shape[max(extra, 0) :])
    for order, dim in enumerate(free):
        at = order if dim < start else order + picked
        if sizes[at] == 1:
            yield Strategy({x: split(dim)}, split(dim))
        elif sizes[at] == x.shape[dim]:
            yield Strategy({x: split(dim), values: split(at + extra)}, split(dim))
    # A lone mask can be cut too, if all that it selects get the same values.
    covered = x.shape[start : start + len(indexed)]
    if len(indices) == len(masks) == 1 and sizes[start] == 1 and masks[0].shape == covered:
        yield from (Strategy({x: split(dim), masks[0]: split(dim - start)}, split(dim)) for dim in indexed)


_STRATEGIES: dict[str, Callable[[Call], Iterator[Strategy]]] = {
    name: strategies
    for strategies, names in {
        _like: "empty_like zeros_like ones_like full_like new_empty new_zeros new_ones new_full "
        "new_empty_strided",
        _along_dim: "cat glu glu_backward _safe_softmax unsafe_split unsafe_split_with_sizes "
        "gather scatter scatter_add scatter_reduce",
        _by_samples: "grid_sampler_2d grid_sampler_2d_backward im2col pixel_shuffle pixel_unshuffle "
        "native_group_norm native_group_norm_backward native_layer_norm native_layer_norm_backward "
        "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward",
        _selection: "slice select unbind slice_backward select_backward",
        _convolution: "convolution",
        _convolution_backward: "convolution_backward",
        _batch_norm: "native_batch_norm native_batch_norm_backward",
        _nll_loss: "nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward",
        _embedding: "embedding",
        _embedding_backward: "embedding_dense_backward",
        _index_put: "index_put _index_put_impl _unsafe_index_put",
    }.items()
    for name in names.split()
}
