"""The front of `run.sum`, `run.mean` and `run.gather`. It decides which leaves are each rank's own.

A sharded tensor stands for all ranks already, and counts once. So does a plain value while a batch is
current: it is combined in a world of one. `reduce` and `gather` combine the rest over the ranks.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from onemesh._util import pytree
from onemesh._util.pytree import PerRow
from onemesh.step.collectives import gather, reduce, replicated_values
from onemesh.step.collectives.mean_weights import Weights
from onemesh.step.current.step import Step
from onemesh.tensor import redistribute
from onemesh.tensor.context import context
from onemesh.tensor.sharded import Sharded, is_sharded


def total(step: Step, x: Any) -> Any:
    return _reduced(step, "sum", x, lambda own: reduce.total(step, own))


def mean(step: Step, x: Any, weight: Any, weights: Weights) -> Any:
    return _reduced(step, "mean", x, lambda own: reduce.mean(step, own, weight, weights))


def _reduced(step: Step, kind: str, x: Any, combine: Callable[[Any], Any]) -> Any:
    leaves = [leaf for _, leaf in pytree.leaves(x)]
    sharded = {
        at: leaf
        for at, leaf in enumerate(leaves)
        if type(leaf) is Sharded and (step.sees_whole_batch or _has_shards(leaf))
    }
    own = [None if at in sharded else redistribute.resolve(leaf) for at, leaf in enumerate(leaves)]
    with _world_for(step, kind, x):
        results = [leaf for _, leaf in pytree.leaves(combine(pytree.with_leaves(x, own)))]
    for at, leaf in sharded.items():
        results[at] = _counted_once(leaf, kind)
    step.events.values_reduced(kind, result := pytree.with_leaves(x, results))
    return result


def _counted_once(x: torch.Tensor, kind: str) -> torch.Tensor:
    """The sum or mean of one term: a copy, in the dtype that more terms would give."""
    if x.is_floating_point() or x.is_complex():
        return x.clone()
    return x.to(torch.int64 if kind == "sum" else torch.get_default_dtype(), copy=True)


def gathered(step: Step, x: Any, pad_value: float) -> Any:
    for tensor in pytree.tensors(x) if context.part is not None else ():
        if is_sharded(tensor, context.part.axis):
            context.part.require_apart(tensor._layout.owners)  # type: ignore[attr-defined]
    if step.sees_whole_batch or not (step.exact and _has_shards(x)):
        world = _world_for(step, "gather", x)
        x = pytree.map_tensors(redistribute.whole, x)
        with world:
            return gather.gather(step, x, pad_value, warns=not step.sees_whole_batch)

    # After their loop, a batch's tensors and its rows' items count once. What lies beside them is joined.
    def is_leaf(node: Any) -> bool:
        has_items = isinstance(node, PerRow) or (type(node) is list and all(map(_has_shards, node)))
        return has_items or not _has_shards(node)

    leaves = dict(pytree.leaves(x, is_leaf))
    own = {path: leaf for path, leaf in leaves.items() if not _has_shards(leaf)}
    joined = gathered(step, own, pad_value) if own else {}
    results = [
        joined[path] if path in own else pytree.map_tensors(redistribute.whole, leaf)
        for path, leaf in leaves.items()
    ]
    return pytree.with_leaves(x, results, is_leaf)


def _world_for(step: Step, kind: str, x: Any) -> contextlib.AbstractContextManager[None]:
    """Check `x`, and give the block in which to combine it: a world of one, or that of all ranks."""
    if step.sees_whole_batch:
        replicated_values.require_replicated(step, f"run.{kind}", x)
        return step.active.by_itself()
    if kind != "mean" and step.totals_are_whole and step.mesh.rows.size > 1:
        replicated_values.refuse_replicated(step, step.mesh.rows, f"run.{kind}", x)
    return contextlib.nullcontext()


def _has_shards(node: Any) -> bool:
    return any(is_sharded(redistribute.resolve(x)) for x in pytree.tensors(node))
