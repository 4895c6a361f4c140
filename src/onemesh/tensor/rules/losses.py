"""Losses. A mean is a sum over all ranks, divided by a count over all ranks, and both travel in one call."""

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F

from onemesh._torch import functions, operators
from onemesh.tensor.plans import Operand, Plan, elementwise, match
from onemesh.tensor.rules.pointwise import operands_in
from onemesh.tensor.rules.table import Answer, Function, python_rule, rule

Tensor = torch.Tensor

NONE, MEAN, SUM = range(3)


def _reduced_later(func: Function, args: Any) -> Function | None:
    """If the call reduces: a function that takes each element's loss first."""
    at = operators.place_of(func.__name__, "reduction")
    if args[at] == NONE:
        return None

    def reduced(func: Function, /, *given: Any, **kwargs: Any) -> Tensor:
        losses: Tensor = func(*given[:at], NONE, *given[at + 1 :], **kwargs)
        return losses.mean() if given[at] == MEAN else losses.sum()

    return reduced


@rule(
    """mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits kl_div
    soft_margin_loss poisson_nll_loss hinge_embedding_loss margin_ranking_loss"""
)
def of_elements(func: Function, /, *args: Any, **kwargs: Any) -> Answer:
    return _reduced_later(func, args) or elementwise(operands_in(args, kwargs))


@rule("cosine_embedding_loss triplet_margin_loss multi_margin_loss multilabel_margin_loss")
def of_rows(func: Function, /, *args: Any) -> Answer:
    rows = [x for x in args[:3] if isinstance(x, Operand)]
    if (
        rows[0].ndim != 2
        or not all(x.ndim for x in rows)
        or (func.__name__[:7] == "triplet" and {x.ndim for x in rows} != {2})
    ):
        return None
    return _reduced_later(func, args) or match({x: ["row", "!class"][: x.ndim] for x in rows}, ["row"])


@rule("cross_entropy_loss nll_loss_nd")
def of_classes(
    func: Function,
    input: Operand,
    target: Operand,
    weight: Any,
    reduction: int,
    ignored: int,
    /,
    *smoothing: float,
) -> Answer:
    places, has_chances = list(range(input.ndim - 2)), input.shape == target.shape
    if input.ndim < 2 or not (has_chances or target.shape == (input.shape[0], *input.shape[2:])):
        return None
    if input.placement and input.dim == 1 and not (has_chances or weight or any(smoothing)):
        return _by_class
    labels = ["row", "!class", *places]
    operands: Any = {input: labels, target: labels if has_chances else ["row", *places]}
    if reduction == NONE:
        return match(operands, ["row", *places])
    if has_chances:
        return _reduced_later(func, (input, target, weight, reduction))
    if reduction == MEAN:
        return _mean_of_classes
    return match(operands, [], sums=True, func=_sum_and_count(func) if reduction == _BOTH else None)


_BOTH = 3  # in place of a reduction: the sum, and the count that a mean divides it by


def _sum_and_count(func: Function) -> Function:
    def both(input: Tensor, target: Tensor, weight: Any, _: int, ignored: int, *smoothing: float) -> Tensor:
        narrow = input.dtype in (torch.float16, torch.bfloat16)
        total = func(input, target, weight, NONE if narrow else SUM, ignored, *smoothing)
        total = total.sum(dtype=torch.float32) if narrow else total
        counted = target != ignored
        count = counted if weight is None else weight.detach()[target.where(counted, 0).long()] * counted
        return torch.stack([total, count.sum(dtype=total.dtype)])

    return both


@python_rule(F.cross_entropy)
def _cross_entropy(func: Function, input: Operand, target: Operand, /, **options: Any) -> Answer:
    """The usual mean, in one call."""
    defaults = dict.fromkeys(("weight", "size_average", "reduce")) | {"reduction": "mean"}
    if any(options[name] != value for name, value in defaults.items()) or input.axis.base is not input.axis:
        return None
    rest = None, _BOTH, options["ignore_index"], options["label_smoothing"]
    plan = of_classes(native := functions.cross_entropy, input, target, *rest)
    if not isinstance(plan, Plan) or not plan.sums:
        return None
    both = _sum_and_count(native)
    return dataclasses.replace(plan, func=lambda x, y, **_: both(x, y, *rest), then=_quotient)


def _quotient(both: Tensor, input: Tensor) -> Tensor:
    total, count = both.unbind()
    mean = total / count.detach()
    keeps = mean.dtype == input.dtype or torch.is_autocast_enabled(input.device.type)
    return mean if keeps else mean.to(input.dtype)


def _mean_of_classes(
    func: Function, input: Tensor, target: Tensor, weight: Any, _: int, /, *rest: Any
) -> Tensor:
    return _quotient(func(input, target, weight, _BOTH, *rest), input)


def _by_class(
    func: Function, input: Tensor, target: Tensor, _: None, reduction: int, ignored: int, /, *rest: Any
) -> Any:
    """Logits whose classes are sharded, as a split head gives them: two small sums, and no gather."""
    counted, widens = target != ignored, torch.is_autocast_enabled(input.device.type)
    x = input.float() if input.dtype in (torch.float16, torch.bfloat16) else input
    losses = -x.gather(1, target.where(counted, 0).long().unsqueeze(1)).squeeze(1)
    losses = (losses + x.logsumexp(1) if func.__name__ == "cross_entropy_loss" else losses).where(counted, 0)
    result = losses if reduction == NONE else losses.sum() / (counted.sum() if reduction == MEAN else 1)
    return result if widens else result.to(input.dtype)


@rule("ctc_loss")
def ctc(func: Function, scores: Operand, targets: Operand, /, *args: Any) -> Answer:
    frames, lengths, _, reduction, *_ = args
    if scores.ndim != 3 or not (isinstance(frames, Operand) and isinstance(lengths, Operand)):
        return None
    if reduction != NONE or targets.ndim == 1:
        return _ctc
    rows: Any = {
        scores: ["!time", "row", "!class"],
        targets: ["row", "!place"],
        frames: ["row"],
        lengths: ["row"],
    }
    return match(rows, ["row"], needs_rows=True)


def _ctc(
    func: Function, scores: Tensor, targets: Tensor, frames: Tensor, lengths: Tensor, /, *args: Any
) -> Tensor:
    if targets.ndim == 1:  # the rows' targets, end to end
        taken = torch.arange(int(lengths.max()), device=targets.device) < lengths.to(targets.device)[:, None]
        targets = torch.zeros_like(taken, dtype=targets.dtype).masked_scatter(taken, targets)
    losses: Tensor = func(scores, targets, frames, lengths, args[0], NONE, *args[2:])
    if args[1] == MEAN:
        return (losses / lengths.to(losses).clamp(min=1)).mean()
    return losses.sum() if args[1] == SUM else losses
