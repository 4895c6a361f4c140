"""After backward, a leaf's gradient has the leaf's layout.

A broadcast weight that met a split batch gets a partial sum. Left so, every operator of the optimizer
would add it up again. These are instead added up at the end of backward, in a few large buckets.
"""

from collections.abc import Sequence
from typing import Any

import torch

from onemesh._torch import autograd, dtensor
from onemesh._torch.operators import Op
from onemesh._util import bucket_plan
from onemesh.global_tensor import network
from onemesh.global_tensor.core import GlobalTensor, convert, memory_of, piece_of, rebind, wrap
from onemesh.global_tensor.layouts import Layout
from onemesh.global_tensor.op_runner import run
from onemesh.global_tensor.sbp import broadcast, partial_sum, summed

_DETACH = torch.ops.aten.detach.default

_backward, _leaves = -1, list[GlobalTensor]()


def accumulate(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The operators with which autograd writes a `.grad`. Watching them needs no hook on any leaf."""
    x, detaches = args[0], op is _DETACH
    leaf = dtensor.accumulating_leaf()
    if isinstance(leaf, GlobalTensor) and isinstance(x, GlobalTensor) and _is_like(x._layout, leaf._layout):
        _finish_later(leaf)
        if detaches and _partial_dims(x._layout, leaf._layout) is None:
            x = _laid_out(x, leaf)  # now, so that a split weight's whole gradient is not kept
        elif op is torch.ops.aten.add_.Tensor and x is leaf.grad and isinstance(args[1], GlobalTensor):
            _make_partial(x, _partial_dims(args[1]._layout, x._layout) or [])
    if detaches:
        return wrap(piece_of(x).detach(), x._layout, memory_of(x))
    return run(op, args, kwargs)


def _is_like(layout: Layout, other: Layout) -> bool:
    return layout.mesh is other.mesh and layout.shape == other.shape


def _finish_later(leaf: GlobalTensor) -> None:
    """Have `_finish` lay out this leaf's gradient when the running backward pass ends."""
    global _backward, _leaves
    if autograd.backward_id() != _backward or not _leaves:
        _backward, _leaves = autograd.backward_id(), []
        dtensor.after_backward(lambda leaves=_leaves: _finish(leaves))  # type: ignore[misc]
    _leaves.append(leaf)


def _partial_dims(grad: Layout, leaf: Layout) -> list[int] | None:
    """The placement's dims along which `grad` has yet to be summed; None if it needs more than that."""
    if summed(grad.sbp) != summed(leaf.sbp):
        return None
    return [dim for dim, entry in enumerate(grad.sbp) if entry is partial_sum]


def _laid_out(grad: GlobalTensor, leaf: GlobalTensor) -> GlobalTensor:
    target = grad._layout.with_sbp(summed(leaf.sbp))
    if grad.requires_grad:
        with torch.enable_grad():
            return convert(grad, target.sbp)
    return wrap(network.convert(piece_of(grad), grad._layout, target, "gradients"), target)


def _make_partial(grad: GlobalTensor, dims: list[int]) -> None:
    """Turn a finished gradient back into a partial sum, so that adding another needs no exchange."""
    layout = grad._layout
    if any(layout.sbp[dim] is broadcast for dim in dims):
        target = layout.with_sbp(tuple(partial_sum if d in dims else sbp for d, sbp in enumerate(layout.sbp)))
        rebind(grad, network.convert(piece_of(grad), layout, target, "gradients"), target)


def _finish(leaves: list[GlobalTensor]) -> None:
    """Give each gradient its leaf's layout. Those that only need a sum share all-reduces."""
    groups: dict[tuple[Any, ...], list[GlobalTensor]] = {}
    for leaf in {id(leaf): leaf for leaf in leaves}.values():
        grad = leaf.grad
        if isinstance(grad, GlobalTensor) and (dims := _partial_dims(grad._layout, leaf._layout)) != []:
            if dims is None or grad.requires_grad:
                leaf.grad = _laid_out(grad, leaf)
            else:
                groups.setdefault((grad._layout.mesh, *dims), []).append(grad)
    leaves.clear()
    for (_, *dims), grads in groups.items():
        entries = [(place, grad._layout.numel, grad._layout.dtype) for place, grad in enumerate(grads)]
        for bucket in bucket_plan.plan(entries):
            _sum_bucket([grads[place] for place in bucket.members], tuple(dims))


def _sum_bucket(grads: list[GlobalTensor], dims: tuple[int, ...]) -> None:
    mesh, pieces = grads[0]._layout.mesh, [piece_of(grad) for grad in grads]
    if mesh.index is not None:
        flat = torch.cat([piece.reshape(-1) for piece in pieces])
        parts = network.all_reduce(flat, mesh, dims, "gradients").split([piece.numel() for piece in pieces])
        pieces = [part.view_as(piece) for part, piece in zip(parts, pieces, strict=True)]
    for grad, piece in zip(grads, pieces, strict=True):
        layout = grad._layout.with_sbp(summed(grad._layout.sbp))
        rebind(grad, layout.conform(piece), layout)
