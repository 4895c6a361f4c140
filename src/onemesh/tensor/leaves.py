"""Find the leaves that get a partial gradient, though they are no parameters of a placed model.

A learned temperature is one. They are found where a replicated tensor meets a sharded one, so the long
stretches of a graph that run on shards are never walked.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from onemesh._torch import autograd
from onemesh.tensor.axis import Axis
from onemesh.tensor.sharded import axes_of, unwrap

Tensor = torch.Tensor

# The ids of the leaves that need no further look: placed parameters, and those in `free`.
known: set[int] = set()
# By id, each other leaf that was met, with the axes along which it is a shard. All ranks have one order.
free: dict[int, tuple[weakref.ref[Tensor], list[Axis]]] = {}
# For each custom Function whose backward is running: the ids that `free` had before.
earlier: list[set[int]] = [set()]
_excluded: dict[int, weakref.ref[Tensor]] = {}


def _watch(leaf: Tensor) -> weakref.ref[Tensor]:
    def forget(_: object, name: int = id(leaf)) -> None:
        known.discard(name)
        free.pop(name, None)
        _excluded.pop(name, None)

    known.add(id(leaf))
    return weakref.ref(leaf, forget)


def exclude(parameter: Tensor) -> None:
    """Leave out a placed model's parameter, whose gradient the buckets or FSDP2 sum."""
    free.pop(id(parameter), None)
    _excluded[id(parameter)] = _watch(parameter)


def forget_all() -> None:
    for each in known, free, _excluded:
        each.clear()


def add(leaf: Tensor) -> None:
    """Enter a leaf, which may be sharded."""
    plain, layouts = unwrap(leaf)
    if id(plain) not in known:
        free[id(plain)] = _watch(plain), axes_of(layouts)


def drop(leaf: Tensor) -> None:
    known.discard(id(leaf))
    free.pop(id(leaf), None)


def note(whole: Tensor) -> None:
    """Enter the leaves in the graph of a replicated tensor that requires a gradient."""
    node: Any = whole.grad_fn
    if node is None:
        add(whole)
        return
    todo: list[Any] = [node]
    for node in todo:
        if type(node) is autograd.LEAF_NODE:
            add(node.variable)
        elif not (node.metadata.get("noted") or _joins_rows(node)):
            node.metadata["noted"] = True
            todo += [child for child, _ in node.next_functions if child is not None]


def _joins_rows(node: Any) -> bool:
    """Whether what lies behind a node was sharded along the outermost axis."""
    return any(not axis.depth for axis in joined_by(node))


def joined_by(node: Any) -> tuple[Axis, ...]:
    """The axes along which a node made a whole tensor of shards."""
    axes: tuple[Axis, ...] = getattr(node, "axes", ()) if isinstance(node, autograd.CUSTOM_NODE) else ()
    return axes


@dataclass
class Graph:
    """What a backward pass will meet.

    Attributes:
        leaves: The tensors that will get a gradient.
        axes: Those along which it will call other ranks.
        nodes: All that were walked.
    """

    leaves: list[Tensor] = field(default_factory=list)
    axes: set[Axis] = field(default_factory=set)
    nodes: set[Any] = field(default_factory=set)


def walk_graph(roots: Iterable[Any], everything: bool = False) -> Graph:
    """Walk the graph under `roots`: `everything`, or only as far as the tensors are replicated."""
    found, todo = Graph(), list[Any]()
    node: Any
    for root in roots:
        plain, layouts = unwrap(root) if isinstance(root, Tensor) else (root, ())
        found.axes.update(axes := axes_of(layouts))
        node = plain.grad_fn if isinstance(plain, Tensor) else plain.node
        if node is None and plain.requires_grad:
            found.leaves.append(plain)
        elif node is not None and (everything or all(axis.depth for axis in axes)):
            todo.append(node)
    seen = found.nodes
    seen.update(todo)
    for node in todo:
        if type(node) is autograd.LEAF_NODE:
            found.leaves.append(node.variable)
            continue
        if axes := joined_by(node):  # type: ignore[assignment]
            found.axes.update(axes)
            if not everything and any(not axis.depth for axis in axes):
                continue
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                todo.append(child)
    return found
