"""The sharding rules that DTensor lacks, or that it gets wrong where a dim does not divide.

A rule lists the ways in which a call can run along one dim of a placement. To run it whole on every rank
is always possible, and is not listed.
"""

import functools
import re
from collections.abc import Iterator

import torch

from onemesh._torch.dtensor import Op
from onemesh.global_tensor.calls import Call, Operand, Option, Rule, base_name
from onemesh.global_tensor.sbp import broadcast, partial_sum, split

NO_REDUCTION, MEAN, SUM = 0, 1, 2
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


def is_pointwise(op: Op) -> bool:
    """Whether each element of the result depends only on the same element of each argument."""
    name = base_name(op)
    if name.startswith("_foreach_"):
        return name not in ("_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm")
    return name in _POINTWISE or (torch.Tag.pointwise in op.tags and name != "equal")


@functools.cache
def rule_for(op: Op) -> Rule | None:
    """Our rule for an operator, if we have one."""
    name = base_name(op)
    if is_pointwise(op):
        return _pointwise
    return _spatial if _SPATIAL.match(name) else _RULES.get(name)


def _pointwise(call: Call) -> Iterator[Option]:
    shape = tuple((call.written or call.results)[0].shape)
    if call.named.get("reduction", NO_REDUCTION) != NO_REDUCTION and not call.name.endswith("_backward"):
        return
    for dim in range(-len(shape), 0):
        spanning = [each for each in call.operands if each.ndim >= -dim and each.shape[dim] == shape[dim]]
        yield Option({each: split(each.ndim + dim) for each in spanning}, split(len(shape) + dim))

    name = call.name.removeprefix("_foreach_")
    dtypes = {each.dtype for each in (*call.operands, *call.results) if each is not None}
    if not all(dtype.is_floating_point for dtype in dtypes) and (len(dtypes) > 1 or torch.bool in dtypes):
        return  # rounding to an integer is not linear
    if name in _ADDITIVE and (name not in ("add", "sub") or call.named.get("other") in call.operands):
        yield Option(dict.fromkeys(call.operands, partial_sum), partial_sum)
    elif name == "mul" or (name == "div" and call.named.get("rounding_mode") is None):
        for factor in call.operands_of("self") + (call.operands_of("other") if call.name == "mul" else []):
            if not call.written or factor in call.written:
                yield Option({factor: partial_sum}, partial_sum)


def _like(call: Call) -> Iterator[Option]:
    """A new tensor takes the splits of its model, if it has the same shape."""
    model = call["self"]
    if model.shape == tuple(call.results[0].shape):
        for dim in range(model.ndim):
            yield Option({model: split(dim)}, split(dim))
        yield Option({model: partial_sum}, partial_sum if call.name == "new_empty_strided" else broadcast)
    else:
        for have in set(model.layout.sbp):
            yield Option({model: have}, broadcast)


def _expand(call: Call) -> Iterator[Option]:
    x, shape = call["self"], call.results[0].shape
    added = len(shape) - x.ndim
    yield Option({x: partial_sum}, partial_sum)
    for dim in range(x.ndim):
        if x.shape[dim] == shape[dim + added]:
            yield Option({x: split(dim)}, split(dim + added))


def reduced_dims(dims: int | list[int] | None, ndim: int) -> set[int]:
    """The dims that a reduction's `dim` argument names."""
    listed = [dims] if isinstance(dims, int) else dims or range(ndim)
    return {dim % ndim for dim in listed} if ndim else set()


def _reduction(call: Call) -> Iterator[Option]:
    x, dtype = call["self"], call.results[0].dtype
    reduced = reduced_dims(call.named.get("dim"), x.ndim)
    adds = call.name == "sum" and dtype != torch.bool
    for dim in range(x.ndim):
        if dim not in reduced:
            lost = 0 if call.named.get("keepdim") else sum(other < dim for other in reduced)
            yield Option({x: split(dim)}, split(dim - lost))
        elif adds:
            yield Option({x: split(dim)}, partial_sum)
    if adds and x.dtype.is_floating_point and dtype.is_floating_point:
        yield Option({x: partial_sum}, partial_sum)


def _extreme(call: Call) -> Iterator[Option]:
    """`max()` and `min()` of all elements: the kernel compares the pieces' extremes."""
    if len(call.named) > 1:
        yield from _reduction(call)
    else:
        yield from (Option({call["self"]: split(dim)}, broadcast) for dim in range(call["self"].ndim))


def _spatial(call: Call) -> Iterator[Option]:
    """Pooling, upsampling and padding treat each row and channel alone."""
    found = re.search(r"(\d)d", call.name)
    for dim in range(call.operands[0].ndim - int(found[1]) if found else 0):
        yield Option(dict.fromkeys(call.operands, split(dim)), split(dim))


def _by_rows(call: Call) -> Iterator[Option]:
    if call.operands[0].ndim >= 4 and call.results[0] is not None and call.results[0].ndim >= 3:
        yield Option(dict.fromkeys(call.operands, split(0)), split(0))


def _fills_all(call: Call, size: int) -> bool:
    """Whether no piece of a dim of this size can be empty, however the placement cuts it."""
    ranks = len(call.mesh.placement.members)
    return size > 0 and (size % ranks == 0 or size >= ranks**2)


def _convolution(call: Call) -> Iterator[Option]:
    x, weight, bias, flip = call["input"], call["weight"], call["bias"], int(call["transposed"])
    yield Option({x: split(0)}, split(0))
    if call["groups"] == 1 and _fills_all(call, weight.shape[flip]):
        yield Option({weight: split(flip), bias: split(0)}, split(1))
    if call["groups"] == 1 and _fills_all(call, x.shape[1]):
        yield Option({x: split(1), weight: split(1 - flip), bias: partial_sum}, partial_sum)


def _convolution_backward(call: Call) -> Iterator[Option]:
    grad, x, weight, flip = call["grad_output"], call["input"], call["weight"], int(call["transposed"])
    yield Option({grad: split(0), x: split(0)}, (split(0), partial_sum, partial_sum))
    if call["groups"] == 1 and _fills_all(call, weight.shape[flip]):
        yield Option({grad: split(1), weight: split(flip)}, (partial_sum, split(flip), split(0)))
    if call["groups"] == 1 and _fills_all(call, x.shape[1]):
        yield Option({x: split(1), weight: split(1 - flip)}, (split(1), split(1 - flip), broadcast))


def _batch_norm(call: Call) -> Iterator[Option]:
    """Its kernels combine the ranks' statistics, so that what is per channel comes out broadcast."""
    x: Operand = call["input"]
    large = [each for each in call.operands if each.ndim > 1]
    for dim in range(x.ndim):
        if dim != 1:
            yield Option(dict.fromkeys(large, split(dim)), (split(dim), broadcast, broadcast))
        elif _fills_all(call, x.shape[1]):
            inputs = {each: split(int(each in large)) for each in call.operands}
            yield Option(inputs, (split(1), split(0), split(0)))


def _group_norm(call: Call) -> Iterator[Option]:
    by_row = dict.fromkeys((each for each in call.operands if each.ndim > 1), split(0))
    yield Option(by_row, (split(0), partial_sum, partial_sum) if call.name.endswith("backward") else split(0))


def _layer_norm(call: Call) -> Iterator[Option]:
    x = call["input"]
    by_row = [each for each in call.operands if each not in (call["weight"], call["bias"])]
    for dim in range(x.ndim - len(call["normalized_shape"])):
        outputs = (split(dim), partial_sum, partial_sum) if call.name.endswith("backward") else split(dim)
        yield Option(dict.fromkeys(by_row, split(dim)), outputs)


def _nll_loss(call: Call) -> Iterator[Option]:
    """A mean needs the total weight, so its forward is run as a sum and divided afterwards."""
    x, target, each = call["self"], call["target"], call["reduction"] == NO_REDUCTION
    for dim in range(target.ndim if x.ndim > 1 else 0):
        inputs = {x: split(dim + (dim > 0)), target: split(dim)}
        if call.name.endswith("backward"):
            yield Option({**inputs, call["grad_output"]: split(dim) if each else broadcast}, inputs[x])
        elif call["reduction"] != MEAN:
            yield Option(inputs, (split(dim), broadcast) if each else partial_sum)


def _embedding(call: Call) -> Iterator[Option]:
    weight, indices = call["weight"], call["indices"]
    yield from (Option({indices: split(dim)}, split(dim)) for dim in range(indices.ndim))
    yield Option({weight: split(1)}, split(indices.ndim))
    if _fills_all(call, weight.shape[0]):
        yield Option({weight: split(0)}, partial_sum)


def _embedding_backward(call: Call) -> Iterator[Option]:
    grad, indices = call["grad_output"], call["indices"]
    yield Option({grad: split(indices.ndim)}, split(1))
    for dim in range(0 if call["scale_grad_by_freq"] else indices.ndim):
        yield Option({grad: split(dim), indices: split(dim)}, partial_sum)


def _attention(call: Call) -> Iterator[Option]:
    """Attention on the CPU, by rows and by heads. A mask may have size 1 in either."""
    query, mask = call["query"], call["attn_mask"]
    for dim in range(2 if query.shape[1] == call["key"].shape[1] else 1):
        inputs = {each: split(dim) for each in call.operands if each is not mask}
        if mask is not None and mask.ndim == 4 and mask.shape[dim] == query.shape[dim]:
            inputs[mask] = split(dim)
        yield Option(inputs, split(dim))


def _selection(call: Call) -> Iterator[Option]:
    """`slice`, `select`, `unbind` and their backwards, along every dim but the one that they cut."""
    x, result = call.operands[0], call.results[0] if call.results else call.operands[0]
    is_backward = call.name.endswith("backward")
    whole, part = (result, x) if is_backward else (x, result)
    cut = call["dim"] % whole.ndim
    yield Option({x: partial_sum}, partial_sum)
    for dim in range(whole.ndim):
        if dim != cut or whole.shape == part.shape:
            inner = split(dim - (dim > cut and part.ndim < whole.ndim))
            yield Option({x: inner}, split(dim)) if is_backward else Option({x: split(dim)}, inner)


def _cat(call: Call) -> Iterator[Option]:
    """torch skips a tensor of shape (0,), which is how a cache of keys and values starts."""
    ndim = call.results[0].ndim
    joined = [each for each in call.operands if each.ndim == ndim]
    if len({each.dtype for each in joined}) == 1:
        yield Option(dict.fromkeys(joined, partial_sum), partial_sum)
    for dim in set(range(ndim)) - reduced_dims(call["dim"], ndim):
        yield Option(dict.fromkeys(joined, split(dim)), split(dim))


def _along_dim(call: Call) -> Iterator[Option]:
    """Operators that mix elements only along their `dim` argument. `gather` lets the other sizes differ."""
    ndim = call.operands[0].ndim
    for dim in set(range(ndim)) - reduced_dims(call["dim"], ndim):
        if len({each.shape[dim : dim + 1] for each in call.operands}) == 1:
            yield Option(dict.fromkeys(call.operands, split(dim)), split(dim))


def _index_put(call: Call) -> Iterator[Option]:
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
            yield Option({x: split(dim)}, split(dim))
        elif sizes[at] == x.shape[dim]:
            yield Option({x: split(dim), values: split(at + extra)}, split(dim))
    # A lone mask can be cut too, if all that it selects get the same values.
    covered = x.shape[start : start + len(indexed)]
    if len(indices) == len(masks) == 1 and sizes[start] == 1 and masks[0].shape == covered:
        yield from (Option({x: split(dim), masks[0]: split(dim - start)}, split(dim)) for dim in indexed)


_RULES: dict[str, Rule] = {
    name: rule
    for rule, names in {
        _like: "empty_like zeros_like ones_like full_like new_empty new_zeros new_ones new_full "
        "new_empty_strided",
        _expand: "expand",
        _reduction: "sum argmax argmin amax amin",
        _extreme: "max min",
        _by_rows: "grid_sampler_2d grid_sampler_2d_backward im2col pixel_shuffle pixel_unshuffle",
        _convolution: "convolution",
        _convolution_backward: "convolution_backward",
        _batch_norm: "native_batch_norm native_batch_norm_backward",
        _group_norm: "native_group_norm native_group_norm_backward",
        _layer_norm: "native_layer_norm native_layer_norm_backward",
        _nll_loss: "nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward",
        _embedding: "embedding",
        _embedding_backward: "embedding_dense_backward",
        _attention: "_scaled_dot_product_flash_attention_for_cpu "
        "_scaled_dot_product_flash_attention_for_cpu_backward",
        _cat: "cat",
        _index_put: "index_put _index_put_impl _unsafe_index_put",
        _selection: "slice select unbind slice_backward select_backward",
        _along_dim: "glu glu_backward _safe_softmax unsafe_split unsafe_split_with_sizes "
        "gather scatter scatter_add scatter_reduce",
    }.items()
    for name in names.split()
}
