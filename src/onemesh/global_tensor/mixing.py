"""Refuse a user's call that mixes local and global tensors.

The check is on the call that the user wrote. Below it, torch makes plain tensors of its own (zeros, a causal
mask), from global shapes and alike on every rank, and operators take those as broadcast.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from onemesh._torch import dtensor
from onemesh._util.shards import is_global
from onemesh.errors import PlacementError

# These read only the shape, dtype or device of their second tensor.
_READ_NO_VALUES = {"to", "type_as", "view_as", "reshape_as", "expand_as", "is_same_size", "result_type"}
_READ_NO_VALUES |= {"_has_compatible_shallow_copy_type"}
# The modules around these make a local state of zeros when they are given none.
_RECURRENT = {name + end for name in ("lstm", "gru", "rnn_tanh", "rnn_relu") for end in ("", "_cell")}


def check(func: Callable[..., Any], values: Sequence[Any]) -> None:
    """Raise if a local tensor other than a plain scalar is among the arguments."""
    local = _find(values, _is_local)
    if local is None or dtensor.replicates_implicitly():
        return
    name = getattr(func, "__name__", str(func))
    if name in _RECURRENT:
        local = _find(values, lambda t: _is_local(t) and (t is values[0] or t.requires_grad or bool(t.any())))
    if local is not None and name not in _READ_NO_VALUES:
        what = (
            "an assignment" if name == "__set__" else f"`{name.strip('_') if name.endswith('__') else name}`"
        )
        raise error(what, local, _find(values, is_global))


def error(what: str, local: torch.Tensor, other: Any) -> PlacementError:
    """The error for `local` beside the global tensor `other`."""
    if local.ndim == 0 and local.requires_grad:
        return PlacementError(
            f"{what} got a local scalar that requires grad beside a global tensor on {other.placement}; "
            "a 0-dim local tensor may join global ones only if `requires_grad` is False",
            hint="to train it, make it global: `om.to_global(module, placement, om.sbp.broadcast)` on the "
            "module that holds it, or the same call on the scalar; otherwise pass `x.detach()`",
        )
    return PlacementError(
        f"{what} got a local tensor of shape {list(local.shape)} beside a global one on {other.placement}",
        hint="make it global with `om.to_global(x, placement, sbp)`, where sbp is broadcast if it is the "
        "same on all ranks; or take the other's piece with `om.to_local`",
    )


def _is_local(tensor: torch.Tensor) -> bool:
    return not is_global(tensor) and (tensor.ndim > 0 or tensor.requires_grad)


def _find(values: Sequence[Any], test: Callable[[torch.Tensor], bool]) -> torch.Tensor | None:
    for value in values:
        if isinstance(value, torch.Tensor):
            if test(value):
                return value
        elif isinstance(value, list | tuple) and (found := _find(value, test)) is not None:
            return found
    return None
