"""`run.sum`, `run.mean` and `run.gather`: of the whole batch, or of the ranks' own values."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from onemesh._util import pytree
from onemesh._util.pytree import PerRow
from onemesh.step.collectives import gather, reduce, whole_values
from onemesh.step.collectives.weights import Weights
from onemesh.step.current.step import Step
from onemesh.tensor import redistribute
from onemesh.tensor.context import context
from onemesh.tensor.sharded import Sharded, is_sharded


def total(step: Step, x: Any) -> Any:
    return _reduced(step, "sum", x, lambda own: reduce.total(step, own))


def mean(step: Step, x: Any, weight: Any, weights: Weights) -> Any:
    return _reduced(step, "mean", x, lambda own: reduce.mean(step, own, weight, weights))


def _of_whole_batch(step: Step) -> bool:
    return step.exact and (step.batch is not None or step.part is not None)


def _ranks_for(step: Step, kind: str, x: Any) -> contextlib.AbstractContextManager[None]:
    """The block in which to combine `x`: a world of one if it is of the whole batch, else all ranks."""
    if _of_whole_batch(step):
        whole_values.require_alike(step, f"run.{kind}", x)
        return step.active.by_itself()
    if kind != "mean" and step.totals_are_whole and step.mesh.rows.size > 1:
        whole_values.refuse_totals(step, step.mesh.rows, f"run.{kind}", x)
    return contextlib.nullcontext()


def _reduced(step: Step, kind: str, x: Any, combine: Callable[[Any], Any]) -> Any:
    """A sharded tensor stands for all ranks already, and counts once."""
    whole, leaves = _of_whole_batch(step), [leaf for _, leaf in pytree.leaves(x)]
    once = [type(leaf) is Sharded and (whole or _has_rows(leaf)) for leaf in leaves]
    pairs = list(zip(leaves, once, strict=True))
    own = pytree.with_leaves(x, [None if counted else redistribute.settle(leaf) for leaf, counted in pairs])
    with _ranks_for(step, kind, x):
        results = [leaf for _, leaf in pytree.leaves(combine(own))]
    results = [
        _widened(old, kind) if counted else new for (old, counted), new in zip(pairs, results, strict=True)
    ]
    step.events.values_reduced(kind, result := pytree.with_leaves(x, results))
    return result


def _has_rows(node: Any) -> bool:
    return any(is_sharded(redistribute.settle(x)) for x in pytree.tensors(node))


def _widened(x: torch.Tensor, kind: str) -> torch.Tensor:
    if x.is_floating_point() or x.is_complex():
        return x.clone()
    return x.to(torch.int64 if kind == "sum" else torch.get_default_dtype(), copy=True)


def gathered(step: Step, x: Any, pad_value: float) -> Any:
    for tensor in pytree.tensors(x) if context.part is not None else ():
        if is_sharded(tensor, context.part.axis):
            context.part.require_apart(tensor._layout.owners)  # type: ignore[attr-defined]
    if _of_whole_batch(step) or not (step.exact and _has_rows(x)):
        ranks = _ranks_for(step, "gather", x)
        x = pytree.map_tensors(redistribute.whole, x)
        with ranks:
            return gather.gather(step, x, pad_value, quiet=_of_whole_batch(step))

    # A batch's tensors count once, and so do the rows' items. What lies beside them is each rank's own.
    def is_leaf(node: Any) -> bool:
        return (
            isinstance(node, PerRow)
            or not _has_rows(node)
            or (type(node) is list and all(map(_has_rows, node)))
        )

    leaves = dict(pytree.leaves(x, is_leaf))
    own = {path: leaf for path, leaf in leaves.items() if not _has_rows(leaf)}
    found = gathered(step, own, pad_value) if own else {}
    results = [
        found[path] if path in own else pytree.map_tensors(redistribute.whole, leaf)
        for path, leaf in leaves.items()
    ]
    return pytree.with_leaves(x, results, is_leaf)
