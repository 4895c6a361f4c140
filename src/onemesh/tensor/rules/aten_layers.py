"""The aten operators of `torch.nn`'s layers and their backwards. `aten.py` says who calls them.

A sharded batch gives the gradients of weights as partial sums.
"""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from typing import Any

import torch

from onemesh.tensor import redistribute
from onemesh.tensor.owners import Owners, Placement
from onemesh.tensor.plans import Labels, Operand, Plan, fixed, match
from onemesh.tensor.rules.losses import MEAN, SUM
from onemesh.tensor.rules.table import Answer, Function, operator
from onemesh.tensor.sharded import map_tensors

Tensor = torch.Tensor


def _leading(count: int, *tensors: Any) -> dict[Any, Labels]:
    """The labels of tensors of which only the first `count` dims, such as the rows, may be sharded."""
    return {x: [*range(count), *fixed(*range(count, x.ndim))] for x in tensors if isinstance(x, Operand)}


def _masked(func: Function, wanted: Sequence[bool]) -> Function:
    """A backward that keeps to its output mask. Some kernels also give gradients that are not `wanted`."""
    return lambda *args: tuple(x if wants else None for x, wants in zip(func(*args), wanted, strict=True))


def _gradients(func: Function, operands: dict[Any, Labels], wanted: Any, *results: Labels) -> Plan | None:
    """The plan of a backward with an output mask."""
    labels = list(itertools.compress(results, wanted))
    return (
        match(operands, *labels, sums=True, func=_masked(func, wanted), needs_rows=True) if labels else None
    )


def _convolved(x: Operand, weight: Operand, transposed: bool, groups: int) -> tuple[Labels, Labels, Labels]:
    """The labels of input, weight and output: rows, and without groups also the channels."""
    ins, outs = ("in", "out") if groups == 1 else fixed("in", "out")
    places = fixed(*range(2, x.ndim))
    return (
        ["row", ins, *places],
        [*([ins, outs] if transposed else [outs, ins]), *places],
        ["row", outs, *places],
    )


def _by_groups(
    groups: int, lead: Operand, dims: dict[Any, int]
) -> tuple[Owners, dict[Operand, Placement]] | None:
    """If `lead` is sharded between groups of channels: their owners, and each tensor's placement.

    Args:
        dims: For each tensor, the dim that runs through the groups.
    """
    if groups == 1 or not lead.placement or lead.dim != dims[lead] or lead.owners.size % groups:
        return None
    if (owners := lead.owners.factor(1, lead.owners.size // groups)) is None or not lead.axis.held(
        owners
    ).everyone:
        return None
    return owners, {
        x: Placement(dim, owners.merged(1, x.shape[dim] // groups)) for x, dim in dims.items() if x
    }


@operator("convolution")
def convolution(func: Function, x: Operand, weight: Operand, bias: Any, /, *rest: Any) -> Answer:
    if found := _by_groups(rest[5], x if x.placement else weight, {x: 1, weight: 0, bias: 0}):
        owners, inputs = found
        outs, mine = weight.shape[1] if rest[3] else weight.shape[0] // rest[5], x.axis.held(owners).count
        return Plan(inputs, [Placement(1, owners.merged(1, outs))], lambda *args: func(*args[:-1], mine))
    ins, weights, outs = _convolved(x, weight, rest[3], rest[5])
    plan = match({x: ins, weight: weights, bias: outs[1:2]}, outs, sums=True, needs_rows=True)
    return _then_bias if plan and plan.sums and bias else plan


def _then_bias(func: Function, x: Tensor, weight: Tensor, bias: Tensor, /, *rest: Any) -> Any:
    return func(x, weight, None, *rest) + bias.view(-1, *[1] * (x.ndim - 2))


@operator("convolution_backward")
def convolution_backward(func: Function, grad: Operand, x: Operand, weight: Operand, /, *rest: Any) -> Answer:
    ins, weights, outs = _convolved(x, weight, rest[4], rest[6])

    def local(grad: Tensor, x: Tensor, weight: Tensor, _: Any, /, *more: Any) -> Any:
        return func.default(grad, x, weight, [grad.shape[1]], *more)  # type: ignore[attr-defined]

    if found := _by_groups(rest[6], x if x.placement else weight, {grad: 1, x: 1, weight: 0}):
        (owners, inputs), wanted = found, rest[7]
        results = inputs[x], inputs[weight], Placement(0, inputs[grad].owners)
        mine = _masked(lambda *args: local(*args[:-2], x.axis.held(owners).count, wanted), wanted)
        return Plan(inputs, list(itertools.compress(results, wanted)), mine)
    plan = _gradients(local, {grad: outs, x: ins, weight: weights}, rest[7], ins, weights, outs[1:2])
    return _bias_apart if plan and plan.sums and rest[7][2] and not plan.inputs[grad] else plan


def _bias_apart(func: Function, grad: Tensor, /, *args: Any) -> Any:
    """The gradient of the bias is no sum over the input channels."""
    of_x, of_weight, _ = func(grad, *args[:-1], [*args[-1][:2], False])
    return of_x, of_weight, grad.sum([0, *range(2, grad.ndim)])


_SPATIAL = " ".join(
    f"{name}{end}"
    for end in ("", "_backward")
    for name in """
    avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d
    max_pool2d_with_indices max_pool3d_with_indices reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d upsample_linear1d upsample_bilinear2d
    upsample_bicubic2d upsample_trilinear3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa upsample_nearest1d
    upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d""".split()  # noqa: SIM905
)


@operator(f"{_SPATIAL} max_unpool2d max_unpool3d")
def spatial(func: Function, x: Operand, /, *args: Any) -> Plan | None:
    """[rows, channels, *places], sharded on rows or channels."""
    count = x.ndim - int(re.findall(r"(\d)d", func.__name__)[0])

    def resized(grad: Tensor, size: Any, whole: Sequence[int], /, *more: Any) -> Any:
        return func(grad, size, [*grad.shape[:count], *whole[count:]], *more)

    is_told = "upsample" in func.__name__ and func.__name__.endswith("_backward")
    return match(_leading(count, x, *args), range(count), func=resized if is_told else None, needs_rows=True)


@operator("im2col grid_sampler_2d grid_sampler_3d grid_sampler_2d_backward grid_sampler_3d_backward")
def of_images(func: Function, x: Operand, /, *args: Any) -> Plan | None:
    return match(_leading(int(x.ndim > 3), x, *args), [0], needs_rows=True)


@operator("native_layer_norm")
def layer_norm(func: Function, x: Operand, shape: Sequence[int], /, *args: Any) -> Plan | None:
    count = x.ndim - len(shape)
    return match(_leading(count, x), range(count), needs_rows=True)


@operator("native_layer_norm_backward")
def layer_norm_backward(func: Function, grad: Operand, x: Operand, shape: Any, /, *args: Any) -> Plan | None:
    count = x.ndim - len(shape)
    return _gradients(func, _leading(count, grad, x, *args[:2]), args[-1], range(count), [], [])


@operator("native_group_norm")
def group_norm(func: Function, x: Operand, weight: Any, bias: Any, /, *rest: Any) -> Plan | None:
    """It is told its rows, channels and groups, which are here those of the shard."""
    width = x.shape[1] // rest[3]

    def local(x: Tensor, weight: Any, bias: Any, /, *_: Any) -> Any:
        return func(x, weight, bias, *x.shape[:2], rest[2], x.shape[1] // width, rest[4])

    if found := _by_groups(rest[3], x, {x: 1, weight: 0, bias: 0}):
        return Plan(found[1], [x.sharded, Placement(1, found[0])], _on_dense(local))
    return match(_leading(1, x), [0], func=_on_dense(local), needs_rows=True)


@operator("native_group_norm_backward")
def group_norm_backward(func: Function, /, *args: Any) -> Plan | None:
    (grad, x, mean, inverse, weight), (places, groups, wanted) = args[:5], args[7:]

    def local(*given: Any) -> Any:
        rows, channels = given[1].shape[:2]
        return func(*given[:5], rows, channels, places, channels * groups // x.shape[1], wanted)

    if found := _by_groups(groups, x, {grad: 1, x: 1, mean: 1, inverse: 1, weight: 0}):
        results = x.sharded, *[Placement(0, x.owners)] * 2
        return Plan(found[1], list(itertools.compress(results, wanted)), _masked(_on_dense(local), wanted))
    return _gradients(_on_dense(local), _leading(1, *args[:4]), wanted, [0], [], [])


def _on_dense(func: Function) -> Function:
    """For a kernel whose tensors must share one memory format, which one that has moved may have lost."""
    return lambda *args: func(*map_tensors(lambda x: x.contiguous(), args))


@operator("embedding")
def embedding(func: Function, weight: Operand, indices: Operand, /, *args: Any) -> Plan | None:
    """Where the table is sharded by words, a rank gives zeros for the indices that others hold."""
    if indices.placement or weight.dim or not (held := weight.axis.held(weight.owners)).in_order:
        rows = list(range(indices.ndim))
        return match({weight: ["!word", "width"], indices: rows}, [*rows, "width"], needs_rows=True)

    def local(shard: Tensor, indices: Tensor, /, *_: Any) -> Any:
        mine = indices - (held.start or 0)
        # An index outside the whole table stays outside, and raises as on one device.
        elsewhere = ((mine < 0) | (mine >= held.count)) & (indices >= 0) & (indices < held.owners.size)
        return torch.embedding(shard, mine.masked_fill_(elsewhere, 0)).masked_fill_(elsewhere[..., None], 0)

    # A residual stream that began as a partial sum would stay one, and be summed at each of its uses.
    plan = Plan({weight: weight.sharded}, [None], local, sums=True, then=lambda x, _: redistribute.whole(x))
    return plan if held.everyone else None


@operator("embedding_dense_backward")
def embedding_backward(func: Function, grad: Operand, indices: Operand, /, *args: Any) -> Plan | None:
    rows = fixed(*range(indices.ndim)) if args[2] else list(range(indices.ndim))  # scaled by frequency
    return match({grad: [*rows, "width"], indices: rows}, ["!word", "width"], sums=True, needs_rows=True)


def _classes(x: Operand, target: Operand) -> tuple[list[Any], list[Any]]:
    places = list(range(target.ndim))
    return [*places[:1], "!class", *places[1:]], places


@operator("nll_loss_forward nll_loss2d_forward")
def nll_loss(func: Function, x: Operand, target: Operand, weight: Any, reduction: int, /, *_: Any) -> Answer:
    """Each row's loss, or their sum; and the total weight, which only a sum has."""
    scores, places = _classes(x, target)
    if reduction == MEAN:
        return _mean_and_weight
    if reduction == SUM:
        return match({x: scores, target: places}, [], sums=True, needs_rows=True)
    plan = match({x: scores, target: places}, places, needs_rows=True)
    return plan and dataclasses.replace(plan, outputs=[*plan.outputs, None])


def _mean_and_weight(func: Function, x: Tensor, target: Tensor, weight: Any, _: int, ignored: int, /) -> Any:
    total, count = redistribute.whole(torch.stack(func(x, target, weight, SUM, ignored))).unbind()
    return total / count, count


@operator("nll_loss_backward nll_loss2d_backward")
def nll_loss_backward(func: Function, grad: Operand, x: Operand, target: Operand, /, *_: Any) -> Plan | None:
    scores, places = _classes(x, target)
    return match({grad: places, x: scores, target: places}, scores, needs_rows=True)


_ATTENTION = "flash_attention_for_cpu flash_attention efficient_attention cudnn_attention".split()  # noqa: SIM905


def _by_rows_and_heads(
    args: Sequence[Any], kwargs: dict[str, Any], query: Operand, key: Operand
) -> Plan | None:
    """Heads that share a key stay together. A mask broadcasts, and seeds are whole."""
    labels = ["row", "head" if key.shape[1] > 1 or query.shape[1] == 1 else "!head", "!token", "!width"]
    operands: dict[Any, Labels] = {x: labels[: x.ndim] for x in args if isinstance(x, Operand) and x.ndim > 2}
    return match(operands | {kwargs.get("attn_mask"): labels}, labels[:2], scaled="head", needs_rows=True)


@operator(" ".join(f"_scaled_dot_product_{name}" for name in _ATTENTION))
def attention(func: Function, /, *args: Any, **kwargs: Any) -> Answer:
    """The output and its log-sum-exp are sharded, and the seeds that follow them are not."""
    if "cudnn" in func.__name__ and not args[4]:  # it would leave the second out
        return lambda _, *given, **named: func(*given[:4], True, *given[5:], **named)
    plan = _by_rows_and_heads(args, kwargs, *args[:2])
    return plan and dataclasses.replace(plan, outputs=[*plan.outputs, *plan.outputs, None])


@operator(" ".join(f"_scaled_dot_product_{name}_backward" for name in _ATTENTION))
def attention_backward(func: Function, /, *args: Any, **kwargs: Any) -> Plan | None:
    plan = _by_rows_and_heads(args, kwargs, *args[1:3])
    return plan and dataclasses.replace(plan, outputs=[*(plan.inputs[x] for x in args[1:4]), *plan.outputs])
