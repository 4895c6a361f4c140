"""`run.sum`, `run.mean` and `run.gather`: whether they are of the whole batch, or of the ranks' own values."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from onemesh._util import nest
from onemesh.step.collectives import gather, reduce, whole_values
from onemesh.step.collectives.weights import Weights
from onemesh.step.current.step import Step
from onemesh.tensor import redistribute
from onemesh.tensor.sharded import Sharded, is_sharded

_CURE = "If the values are each rank's own, call it under `with run.using(None):`"


def _of_whole_batch(step: Step) -> bool:
    return step.exact and (step.batch is not None or step.part is not None)


def total(step: Step, x: Any) -> Any:
    return _reduced(step, "sum", x, lambda own: reduce.total(step, own))


def mean(step: Step, x: Any, weight: Any, weights: Weights) -> Any:
    return _reduced(step, "mean", x, lambda own: reduce.mean(step, own, weight, weights))


def _reduced(step: Step, kind: str, x: Any, combine: Callable[[Any], Any]) -> Any:
    """A sharded tensor stands for all ranks already, and counts once."""
    whole, leaves = _of_whole_batch(step), [leaf for _, leaf in nest.leaves(x)]
    once = [type(leaf) is Sharded and (whole or is_sharded(redistribute.settle(leaf))) for leaf in leaves]
    own = nest.with_leaves(
        x, [None if counted else _plain(leaf) for leaf, counted in zip(leaves, once, strict=True)]
    )
    if not whole and kind == "sum" and step.totals_are_whole and step.mesh.rows.size > 1:
        whole_values.refuse_totals(step.mesh.rows, "run.sum", own, _CURE)
    with whole_values.as_on_one_rank(step, kind, x) if whole else contextlib.nullcontext():
        results = [leaf for _, leaf in nest.leaves(combine(own))]
    result = nest.with_leaves(
        x,
        [
            _widened(leaf, kind) if counted else new
            for leaf, new, counted in zip(leaves, results, once, strict=True)
        ],
    )
    step.events.values_reduced(kind, result)
    return result


def _plain(leaf: Any) -> Any:
    return redistribute.settle(leaf) if type(leaf) is Sharded else leaf


def _widened(x: torch.Tensor, kind: str) -> torch.Tensor:
    if x.is_floating_point() or x.is_complex():
        return x.clone()
    return x.to(torch.int64 if kind == "sum" else torch.get_default_dtype(), copy=True)


def gathered(step: Step, x: Any, pad_value: float) -> Any:
    sharded = [is_sharded(redistribute.settle(tensor)) for tensor in nest.tensors(x)]
    if step.part is not None and step.part.tensors is not None and any(sharded):
        step.part.tensors.require_apart(next(filter(is_sharded, nest.tensors(x)))._layout.owners)  # type: ignore[attr-defined]
    if _of_whole_batch(step) or (step.exact and any(sharded)):
        whole = nest.map_tensors(redistribute.whole, x)
        with whole_values.as_on_one_rank(step, "gather", x):
            return gather.gather(step, whole, pad_value, quiet=True)
    if step.totals_are_whole and step.mesh.rows.size > 1:
        whole_values.refuse_totals(step.mesh.rows, "run.gather", x, _CURE)
    return gather.gather(step, nest.map_tensors(redistribute.whole, x), pad_value)
