"""What `torch.nn`'s layers call: convolutions, pooling, norms, embeddings, attention and recurrence."""

import re
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from onemesh.tensor.plans import Operand, Plan, along, fixed, match, same
from onemesh.tensor.rules.products import balanced
from onemesh.tensor.rules.table import Answer, Function, python_rule, rule

Tensor = torch.Tensor

_SPATIAL = """
    conv{n}d conv_transpose{n}d max_pool{n}d max_pool{n}d_with_indices avg_pool{n}d adaptive_avg_pool{n}d
    adaptive_max_pool{n}d upsample_nearest{n}d _upsample_nearest_exact{n}d max_unpool{n}d
"""


def _by_sample(x: Operand, *others: Any, **options: Any) -> Plan | None:
    """Dim 0 of these operands holds samples, and so does that of the results."""
    operands = {one: [0, *fixed(*range(1, one.ndim))] for one in (x, *others) if isinstance(one, Operand)}
    return match(operands, [0], **options) if all(one.shape[:1] == x.shape[:1] for one in operands) else None


@rule(" ".join(_SPATIAL.format(n=n) for n in (1, 2, 3)))
@rule("upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d")
@rule("_upsample_bilinear2d_aa _upsample_bicubic2d_aa")
def spatial(func: Function, /, input: Operand, *args: Any, **kwargs: Any) -> Plan | None:
    dims = int(re.findall(r"(\d)d", func.__name__)[0])
    paired = args[:1] if "unpool" in func.__name__ else ()
    return balanced(_by_sample(input, *paired), input) if input.ndim == dims + 2 else None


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
) -> Plan | None:
    """Sharded queries meet gathered keys. Under a causal mask, the heads are dealt out instead."""
    batch: list[Any] = list(range(max(query.ndim, key.ndim, value.ndim) - 2))
    queries = "!query" if is_causal else "query"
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
    )
    if plan and plan.outputs[0] and dropout_p:
        dim = plan.outputs[0].dim
        plan.draws = [dim, -1] if dim == len(batch) else [dim]
        plan.func = lambda *args, **kwargs: F.scaled_dot_product_attention(*args, **kwargs)  # keyed, on a GPU
    return plan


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
