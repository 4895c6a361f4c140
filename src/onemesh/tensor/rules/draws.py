"""Functions that draw. Each runs on its shard, and `random.stream` tells the kernel where that lies."""

from typing import Any

import torch.nn.functional as F

from onemesh.tensor.plans import Operand, Plan, elementwise, same
from onemesh.tensor.rules.pointwise import as_leaf, operands_in
from onemesh.tensor.rules.table import Answer, Function, python_rule, rule, writes


def _drawing(plan: Plan | None, x: Operand, kwargs: dict[str, Any]) -> Plan | None:
    """A script's own generator gives torch's numbers, which only the whole has."""
    if plan is None or plan.outputs[0] is None or not x.numel or kwargs.get("generator") is not None:
        return None
    plan.draws = [plan.outputs[0].dim]
    return plan


@rule(
    """uniform_ normal_ bernoulli_ exponential_ cauchy_ log_normal_ geometric_ random_ bernoulli normal
    rand_like randn_like randint_like poisson _standard_gamma"""
)
def fill(func: Function, /, *args: Any, **kwargs: Any) -> Answer:
    if kwargs.get("requires_grad"):
        return as_leaf
    operands = operands_in(args, kwargs)
    return _drawing(elementwise(operands, writes(func)), operands[0], kwargs)


@rule("dropout dropout_ alpha_dropout alpha_dropout_ native_dropout")
def dropout(func: Function, /, input: Operand, p: float, train: bool) -> Plan | None:
    return _drawing(same(input), input, {}) if train is not False and p else same(input)


@python_rule(F.dropout)
def _dropout(func: Function, /, input: Operand, p: float, training: bool, inplace: bool) -> Plan | None:
    return dropout(func, input, p, training)


@rule("feature_dropout feature_dropout_ feature_alpha_dropout feature_alpha_dropout_")
def feature_dropout(func: Function, /, input: Operand, p: float, train: bool) -> Plan | None:
    plan = dropout(func, input, p, train)
    if plan and plan.draws and input.dim > 1:  # one number serves a whole channel
        plan.draws = []
    return plan


@rule("rrelu rrelu_")
def rrelu(func: Function, input: Operand, lower: float, upper: float, training: bool, /) -> Plan | None:
    return _drawing(same(input), input, {}) if training else same(input)


@rule("_sample_dirichlet")
def dirichlet(func: Function, /, input: Operand, **kwargs: Any) -> Plan | None:
    return _drawing(same(input), input, kwargs) if input.dim < input.ndim - 1 else None


@rule("multinomial")
def multinomial(func: Function, /, input: Operand, *args: Any, **kwargs: Any) -> Plan | None:
    return _drawing(same(input), input, kwargs) if (input.ndim, input.dim) == (2, 0) else None
