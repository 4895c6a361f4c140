"""What `torch.nn`'s layers call: convolutions, pooling, norms, embeddings, attention and recurrence."""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from onemesh._torch import compiler
from onemesh.tensor import redistribute
from onemesh.tensor.axis import Axis
from onemesh.tensor.collectives import exchange
from onemesh.tensor.context import context
from onemesh.tensor.owners import Kind, Owners, Placement
from onemesh.tensor.plans import Operand, Plan, along, fixed, match, same
from onemesh.tensor.random import stream
from onemesh.tensor.rules.products import balanced
from onemesh.tensor.rules.table import Answer, Function, python_rule, rule
from onemesh.tensor.sharded import axes_of, from_local, is_sharded, layout_of, rewrap, unwrap

Tensor = torch.Tensor

_SPATIAL = """
    conv{n}d conv_transpose{n}d max_pool{n}d max_pool{n}d_with_indices avg_pool{n}d adaptive_avg_pool{n}d
    adaptive_max_pool{n}d upsample_nearest{n}d _upsample_nearest_exact{n}d max_unpool{n}d
"""


def _by_sample(x: Operand, *others: Any, **options: Any) -> Plan | None:
    """[samples, ...] -> [samples, ...], where only dim 0 may be sharded."""
    operands = {one: [0, *fixed(*range(1, one.ndim))] for one in (x, *others) if isinstance(one, Operand)}
    return match(operands, [0], **options) if all(one.shape[:1] == x.shape[:1] for one in operands) else None


@rule(" ".join(_SPATIAL.format(n=n) for n in (1, 2, 3)))
@rule("upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d")
@rule("_upsample_bilinear2d_aa _upsample_bicubic2d_aa")
def spatial(func: Function, /, input: Operand, *args: Any, **kwargs: Any) -> Answer:
    if func.__name__ == "conv1d" and input.placement and (input.ndim, input.dim) == (3, 2):
        return _conv_on_stretches
    dims = int(re.findall(r"(\d)d", func.__name__)[0])
    paired = args[:1] if "unpool" in func.__name__ else ()
    return balanced(_by_sample(input, *paired), input) if input.ndim == dims + 2 else None


def _conv_on_stretches(
    func: Function,
    /,
    input: Any,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    """`conv1d` sharded along time. Each rank fetches the few positions before its own, as a halo."""
    layout, axis = input._layout, input._layout.axis
    step, sides, gap = (
        one[0] if isinstance(one, list | tuple) else one for one in (stride, padding, dilation)
    )
    reach = gap * (weight.shape[-1] - 1)
    if isinstance(sides, str):
        before, after = (reach // 2, reach - reach // 2) if sides == "same" else (0, 0)
    else:
        before = after = sides
    if axis.base is not axis or not layout.held.in_order or min(layout.held.counts) < reach + step:
        return NotImplemented
    ends = np.cumsum(layout.held.counts) + before
    ends[-1] += after
    lasts = (ends - 1 - reach) // step + 1  # of each rank's outputs
    counts, rank = np.diff(lasts, prepend=0), axis.rank
    mine = F.pad(input._local, (before * (rank == 0), after * (rank == axis.size - 1)))
    if reach:
        tail = from_local(input._local[..., -reach:], axis, Placement(2, axis.even(reach * axis.size)))
        tails = redistribute.local_as(tail, axis, None)
        mine = torch.cat([tails[..., max(rank - 1, 0) * reach : rank * reach], mine], 2)
    skipped = int(lasts[rank - 1] * step - (ends[rank - 1] - reach)) if rank else 0
    weights = (None if x is None else redistribute.local_as(x, axis, None) for x in (weight, bias))
    result = func(mine[..., skipped:], *weights, step, 0, gap, groups)
    return from_local(result, axis, Placement(2, Owners.of(counts)))


@rule("pixel_shuffle pixel_unshuffle im2col channel_shuffle")
def of_images(func: Function, /, input: Operand, *args: Any, **kwargs: Any) -> Plan | None:
    return _by_sample(input, needs_rows=True) if input.ndim > 3 else None


@rule("col2im")
def col2im(func: Function, /, input: Operand, *args: Any, **kwargs: Any) -> Plan | None:
    return _by_sample(input) if input.ndim == 3 else None


@rule("grid_sampler")
def grid_sampler(func: Function, /, input: Operand, grid: Operand, *args: Any) -> Plan | None:
    return _by_sample(input, grid)


@rule("group_norm")
def group_norm(func: Function, /, input: Operand, *args: Any, **kwargs: Any) -> Plan | None:
    return _by_sample(input)


@rule("instance_norm")
def instance_norm(
    func: Function, /, input: Operand, weight: Any, bias: Any, mean: Any, var: Any, own: bool, *rest: Any
) -> Plan | None:
    return None if own and (mean or var) else _by_sample(input, needs_rows=True)


@rule("layer_norm rms_norm")
@python_rule(F.layer_norm)
def layer_norm(
    func: Function, /, input: Operand, normalized_shape: Sequence[int], *args: Any, **kwargs: Any
) -> Plan | None:
    return along(input, range(-len(normalized_shape), 0))


@rule("embedding")
def embedding(
    func: Function,
    weight: Operand,
    indices: Operand,
    /,
    padding: int = -1,
    by_frequency: bool = False,
    *rest: Any,
) -> Plan | None:
    rows = list(range(indices.ndim))
    return None if by_frequency else match({weight: ["!word", "width"], indices: rows}, [*rows, "width"])


@python_rule(F.embedding)
def _embedding(func: Function, indices: Operand, weight: Operand, /, **options: Any) -> Plan | None:
    return (
        None if options["max_norm"] else embedding(func, weight, indices, -1, options["scale_grad_by_freq"])
    )


@rule("one_hot")
def one_hot(func: Function, /, tensor: Operand, num_classes: Any = -1) -> Answer:
    if isinstance(num_classes, int) and num_classes < 0:
        return lambda _, /, tensor, num_classes=-1: func(tensor, int(tensor.max()) + 1)
    return same(tensor)


@rule("scaled_dot_product_attention")
def attention(
    func: Function,
    /,
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Answer:
    """[rows, heads, tokens, d]. Sharded tokens become sharded heads by an all-to-all, as in Ulysses.

    That evens out causal work, and leaves the kernel as it is. But a mask of queries by keys would be whole
    on every rank, so with one, sharded queries meet gathered keys.
    """
    batch: list[Any] = list(range(max(query.ndim, key.ndim, value.ndim) - 2))
    stretched = query.ndim > 2 and any(x.placement and x.dim == x.ndim - 2 for x in (query, key, value))
    masked = attn_mask is not None and attn_mask.shape[-2:-1] == query.shape[-2:-1]
    joined = bool(query.placement) and query.owners.kind is Kind.JOINED and query.axis.base is not query.axis
    by_heads = is_causal or (stretched and not (masked or joined) and query.shape[-3] >= query.axis.size)
    if by_heads and stretched and options.get("enable_gqa") and key.shape[-3] % query.axis.size:
        return _with_more_key_heads
    queries = "!query" if by_heads else "query"
    if dropout_p and query.axis.group.device.type == "cuda" and query.axis.base is query.axis:
        batch[1:], queries = fixed(*batch[1:]), "!query"  # the fused kernels' masks can start only at a row
    plan = match(
        {
            query: [*batch, queries, "!width"],
            key: [*batch, "!key", "!width"],
            value: [*batch, "!key", "!value"],
            attn_mask: [*batch, queries, "!key"],
        },
        [*batch, queries, "!value"],
        scaled=batch[-1] if batch and options.get("enable_gqa") else None,
        deals=batch[::-1],
        needs_rows=True,
        shortcut=functools.partial(_on_own_heads, query.axis) if stretched else None,
    )
    if plan and plan.outputs[0] and dropout_p:
        dim = plan.outputs[0].dim
        plan.draws = [dim, -1] if dim == len(batch) else [dim]
        plan.func = lambda *args, **kwargs: F.scaled_dot_product_attention(*args, **kwargs)  # keyed, on a GPU
    return plan


def _has_own_heads(axis: Axis, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a deeper axis shards the heads of this rank's stretches evenly."""
    peeled = [unwrap(x) for x in args[:3]]
    by_heads = [
        len(axes_of(each)) == len(each) == 2 and each[0].axis is axis and each[1].dim == x.ndim - 3
        for x, each in peeled
    ]
    if by_heads != [True] * 3:
        return False
    mask = kwargs.get("attn_mask", args[3] if args[3:] else None)
    return (
        all(len(set(inner.held.counts)) == 1 and inner.held.in_order for _, (_, inner) in peeled)
        and (mask is None or mask.shape[-3:-2] in ((), (1,)))
        and not (axis.group.device.type == "cuda" and (kwargs.get("dropout_p") or any(args[4:5])))
    )


def _on_own_heads(axis: Axis, /, *args: Any, **kwargs: Any) -> Any:
    """Where `tensor` shards the heads of the stretches, they move without a gather of the heads."""
    if compiler.is_tracing() or not any(other.depth > axis.depth for other in context.axes):
        return NotImplemented
    if not all(exchange(axis, _has_own_heads(axis, args, kwargs))):  # each rank's shard has its own layout
        return NotImplemented
    peeled = [unwrap(x) for x in args[:3]]
    heads = peeled[0][1][1]
    own: Any = (from_local(x, outer.axis, outer.placement) for x, (outer, _) in peeled)
    with stream.at(heads.axis, heads.placement, [heads.dim]):
        result = F.scaled_dot_product_attention(*own, *args[3:], **kwargs)
    plain, layouts = unwrap(result)
    return rewrap(
        from_local(plain, heads.axis, heads.placement),
        [
            layout_of(one.axis, [*plain.shape[:-3], heads.owners.size, *plain.shape[-2:]], one.placement)
            for one in layouts
        ],
    )


def _with_more_key_heads(
    func: Function, /, query: Any, key: Any, value: Any, *args: Any, **options: Any
) -> Any:
    """Each rank needs the keys of its queries' heads."""
    ranks = next(x._layout.axis.size for x in (query, key, value) if is_sharded(x))
    heads, own = query.shape[-3], key.shape[-3]
    more = math.lcm(own, ranks) if heads % ranks == 0 else heads
    key, value = (x.repeat_interleave(more // own, -3) for x in (key, value))
    return F.scaled_dot_product_attention(query, key, value, *args, **options | {"enable_gqa": more < heads})


@rule("lstm gru rnn_tanh rnn_relu")
def recurrent(func: Function, input: Operand, state: Any, weights: Any, /, *rest: Any) -> Answer:
    if isinstance(rest[0], list | tuple):  # a packed sequence
        return None
    _, layers, dropout, training, _, batch_first = rest
    labels = ["row", "!time", "!in"] if batch_first else ["!time", "row", "!in"]
    states = state if isinstance(state, list | tuple) else [state]
    plan = match(
        {input: labels, **{one: ["!layer", "row", "!width"] for one in states}},
        labels,
        ["!layer", "row"],
        deals=["row"],
        func=lambda x, state, *rest: func(x, _dense(state), *rest),
        needs_rows=True,
    )
    if plan is None or not (training and dropout and layers > 1):
        return plan
    plan.draws = [1]
    return (
        plan if not (torch.cuda.is_initialized() and torch.backends.cudnn.enabled) else None
    )  # it draws inside


def _dense(state: Any) -> Any:
    return state.contiguous() if isinstance(state, Tensor) else [one.contiguous() for one in state]


@rule("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def cell(func: Function, input: Operand, state: Any, /, *weights: Any) -> Plan | None:
    return (
        _by_sample(input, *(state if isinstance(state, list | tuple) else [state]))
        if input.ndim == 2
        else None
    )
